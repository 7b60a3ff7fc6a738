"""The `ep-moe` command. Commands import transformers only when they run, which `--help` need not wait for."""
