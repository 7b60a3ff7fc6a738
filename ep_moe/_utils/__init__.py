"""What every layer of the package may use. Nothing here knows of experts."""
