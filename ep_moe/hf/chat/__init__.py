"""Applies a model's chat template: to build prompts, and to find the assistant's tokens for the loss mask."""
