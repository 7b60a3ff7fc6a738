"""Paged grouped-query attention, for inference.

N query heads share M key heads of width D, in groups of G = N / M. The cache is [blocks, 2, M, block_size, D], keys
before values, so that one head's keys in a block are contiguous.
"""
