"""The kernels of dispatch and combine. They check no arguments and record no gradients.

Shapes: T tokens, K experts a token, H hidden size, N rows in a buffer, W values in a row, E experts.
"""
