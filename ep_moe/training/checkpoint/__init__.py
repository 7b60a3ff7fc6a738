"""`save_checkpoint` and `load_checkpoint`: training checkpoints that load at any world size."""
