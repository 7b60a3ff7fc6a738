"""Top-k and top-p sampling without a sort of the vocabulary.

A row is cut into chunks, and three kernels follow one another:

summarize  reads the row once, for each chunk's maximum and mass.
propose    draws a few tokens from a row without top-k, and sums the mass that ranks before each.
finish     takes the first of those that top-p keeps. Other rows are sampled from their few candidate chunks.

The path a row takes, and the order of its sums, depend on that row alone. So does its draw.
"""
