"""`ep-moe train`."""
