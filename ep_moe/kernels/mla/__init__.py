"""Multi-head latent attention: paged decode, prefill, and the store into the cache. docs/attention.md describes it."""

from ep_moe.kernels.mla.decode import mla_decode
from ep_moe.kernels.mla.merge import merge_attention

__all__ = ["merge_attention", "mla_decode"]
