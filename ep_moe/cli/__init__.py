"""The `ep-moe` command. Commands import torch and transformers only when they run, to keep `--help` quick."""
