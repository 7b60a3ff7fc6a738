"""Which rank holds which experts, and the load balancer (EPLB) that decides it."""
