"""FlashInfer's MLA decode and samplers. Its first calls compile them with nvcc."""

from collections.abc import Callable
from functools import partial

import torch
from flashinfer import mla, sampling
from torch import Tensor

_RANK = 512
_WORKSPACE_BYTES = 2**27


def mla_decode(q: Tensor, cache: Tensor, table: Tensor, seq_lens: Tensor, scale: float) -> Callable[[], Tensor]:
    (batch, heads, width), block_size = q.shape, cache.shape[1]
    requests = torch.arange(batch + 1, device=q.device, dtype=torch.int32)
    attention = mla.BatchMLAPagedAttentionWrapper(q.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8))
    attention.plan(
        requests, requests * table.shape[1], table.flatten(), seq_lens, heads, _RANK, width - _RANK, block_size,
        causal=False, sm_scale=scale, q_data_type=q.dtype, kv_data_type=cache.dtype,
    )  # fmt: skip
    queries = [part.contiguous() for part in q.tensor_split([_RANK], 2)]
    return partial(attention.run, *queries, *cache[:, :, 0].tensor_split([_RANK], 2))


def sample(probs: Tensor, top_k: Tensor, top_p: Tensor, seeds: Tensor) -> Callable[[], Tensor]:
    most, draws = int(top_k.max()), {"seed": seeds[:1], "offset": torch.zeros_like(seeds[:1])}
    if not 0 < most < probs.shape[1]:
        return partial(sampling.top_p_sampling_from_probs, probs, top_p, **draws)
    # The bound lets it take its faster path for a small k.
    return partial(sampling.top_k_top_p_sampling_from_probs, probs, top_k.int(), top_p, top_k_max=most, **draws)
