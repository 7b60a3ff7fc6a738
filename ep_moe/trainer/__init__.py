"""What `ep-moe train` runs: the data pipeline, the training step, its backends, the logs and the run's folder."""
