"""Training across ranks. docs/training.md describes it."""
