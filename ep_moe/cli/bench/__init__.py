"""`ep-moe bench`."""
