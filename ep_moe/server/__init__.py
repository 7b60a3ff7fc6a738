"""What `ep-moe serve` runs: a front end that speaks HTTP in a process of its own, and a worker on each rank."""
