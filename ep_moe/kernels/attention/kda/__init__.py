"""Kimi Delta Attention: the recurrence, and the kernels of a whole layer around it. docs/kda.md describes it."""
