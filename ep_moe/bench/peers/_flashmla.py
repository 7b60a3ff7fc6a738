"""FlashMLA's dense decode and sparse prefill."""

from collections.abc import Callable

from flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from torch import Tensor

_RANK = 512


def mla_decode(q: Tensor, cache: Tensor, table: Tensor, seq_lens: Tensor, scale: float) -> Callable[[], Tensor]:
    plan = get_mla_metadata()[0]  # the first call fills it
    return lambda: flash_mla_with_kvcache(q[:, None], cache, table, seq_lens, _RANK, plan, softmax_scale=scale)[0][:, 0]


def sparse_prefill(q: Tensor, cache: Tensor, slots: Tensor, scale: float) -> Callable[[], Tensor]:
    return lambda: flash_mla_sparse_fwd(q, cache[:, None], slots[:, None], scale, _RANK)[0]
