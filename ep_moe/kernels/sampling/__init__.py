"""Top-k and top-p sampling without a sort of the vocabulary.

A row is cut into chunks, and three kernels follow one another:

summarize  reads the row once, for each chunk's maximum and mass.
propose    draws a few tokens from a row without top-k, and weighs what ranks before each of them.
finish     takes the first of those that top-p keeps. Other rows are settled from the few chunks that can matter.

The path a row takes, and the order of its sums, depend on that row alone. So does its draw.
"""
