"""`ep-moe serve`."""
