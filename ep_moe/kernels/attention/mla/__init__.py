"""Multi-head latent attention (MLA): paged and sparse decode, prefill, and the KV cache's update.

B requests, T tokens, N heads. A latent has r channels, and a head dn without RoPE, dr with RoPE and dv of values.
"""

from ep_moe.kernels.attention.mla.decode import mla_decode
from ep_moe.kernels.attention.mla.merge import merge_attention
from ep_moe.kernels.attention.mla.sparse import sparse_mla

__all__ = ["merge_attention", "mla_decode", "sparse_mla"]
