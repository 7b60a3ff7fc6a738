"""`ep-moe generate`."""
