"""Multi-head latent attention: paged and sparse decode, prefill, and the store. docs/attention.md describes it."""

from ep_moe.kernels.attention.mla.decode import mla_decode
from ep_moe.kernels.attention.mla.merge import merge_attention
from ep_moe.kernels.attention.mla.sparse import sparse_mla

__all__ = ["merge_attention", "mla_decode", "sparse_mla"]
