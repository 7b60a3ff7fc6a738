"""The lightning indexer, which picks the keys of sparse attention. A pool is P consecutive tokens under one key."""

from ep_moe.kernels.attention.indexer.operators import expand_pools, index_scores, select_pools, update_pools

__all__ = ["expand_pools", "index_scores", "select_pools", "update_pools"]
