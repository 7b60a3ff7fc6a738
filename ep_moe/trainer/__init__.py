"""The trainer behind `ep-moe train`."""
