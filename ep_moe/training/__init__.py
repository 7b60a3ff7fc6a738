"""Training across ranks: `parallelize`, load balancing, adapters, checkpoints and exports."""
