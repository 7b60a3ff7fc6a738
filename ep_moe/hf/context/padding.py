"""Attention on padded rows without transformers' mask [B, 1, S, S], which a long sequence has no room for.

The model gets a mask of ones, and a row's padding and its real tokens run as documents. The padding's results are then
made those of the real mask, since a loss may read them: a token on the left sees nothing, and one on the right sees
the real tokens.
"""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_moe._utils.selective_checkpoint import kept_output
from ep_moe._utils.tensors import autocast
from ep_moe.hf.compat import attention_of
from ep_moe.hf.documents import FUSED_ATTENTION
from ep_moe.hf.fusion.attention import pattern_of
from ep_moe.kernels.attention.documents import FLASH_WIDTH, Documents, document_attention


class PaddedRows(NamedTuple):
    real: Tensor  # bool [B, S]
    lengths: list[int]  # three for each row: of the padding on its left, its tokens, and the padding on its right
    documents: Documents

    @classmethod
    def of(cls, mask: Any, tokens: Tensor) -> Self | None:
        """None unless `mask` is 2-D and has padding, but only at the ends of its rows."""
        if not isinstance(mask, Tensor) or mask.shape != tokens.shape[:2]:
            return None
        real = mask.cpu() != 0
        left, right = (real.cumsum(1) == 0).sum(1), (real.flip(1).cumsum(1) == 0).sum(1) * real.any(1)
        lengths = torch.stack([left, real.sum(1), right], 1)
        if real.all() or lengths.sum() != real.numel():
            return None
        sizes = lengths.flatten().tolist()
        return cls(real.to(tokens.device), sizes, Documents.of(list(filter(None, sizes)), tokens.device))


def can_do_without_mask(config: Any, modules: list[Any]) -> bool:
    """In eager attention, a query that sees nothing gives zeros only if it has a sink."""
    has_sinks = all(getattr(module, "sinks", None) is not None for module in modules)
    is_causal = all(getattr(each, "is_causal", True) for each in (config, *modules))
    return is_causal and attention_of(config) in [FUSED_ATTENTION + name for name in ("sdpa", *["eager"] * has_sinks)]


def attend_to_padded(
    rows: PaddedRows, attend: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor:
    """As `attend` would if `mask` had the padding. q is [B, N, S, ·], and the result [B, S, N, ·]."""
    pattern = None if mask is None else pattern_of(mask)
    has_more = options.get("dropout") or any(options.get(name) is not None for name in ("softcap", "position_bias"))
    if has_more or (mask is not None and pattern is None):
        return attend(module, q, k, v, _with_padding(rows.real, pattern.dense() if pattern else mask), **options)[0]
    scale, window = options.get("scaling") or q.shape[3] ** -0.5, pattern.window if pattern else None
    sinks = options.get("s_aux") if attention_of(module.config.own).endswith("eager") else None  # SDPA ignores them
    settings = scale, window, sinks

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = list(document_attention(q, k, v, rows.documents, *settings).split(rows.lengths))
        queries, keys, values = (x.split(rows.lengths) for x in (q, k, v))
        for left in range(0, len(out), 3):
            out[left] = torch.zeros_like(out[left])
            if rows.lengths[left + 2]:
                out[left + 2] = _after_the_end(queries[left + 2], keys[left + 1], values[left + 1], *settings)
        return torch.cat(out).unflatten(0, rows.real.shape)

    return kept_output(run, *(autocast(x).transpose(1, 2).flatten(0, 1) for x in (q, k, v)))


def _after_the_end(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, sinks: Tensor | None) -> Tensor:
    """For queries [T, N, ·] that come right after the keys, and see nothing else."""
    count, width, mask = len(q), v.shape[2], None
    if window is not None:  # only the first queries reach a key
        q, k, v = q[: window - 1], k[max(len(k) - window + 1, 0) :], v[max(len(v) - window + 1, 0) :]
        if not len(q):
            return v.new_zeros(count, q.shape[1], width)
        mask = q.new_ones(len(q), len(k), dtype=torch.bool).triu_(len(k) - window + 1)
    is_fast = q.itemsize == 2 and mask is None and q.shape[2] == width <= FLASH_WIDTH
    if sinks is not None or (q.is_cuda and not is_fast):  # with grouped keys, SDPA would then hold all the scores
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if sinks is not None:  # one more key, whose score comes from two more columns: its leading bits, and the rest
        score = sinks.to(torch.promote_types(q.dtype, torch.float32)) / scale
        columns = torch.stack([score, score - score.to(q.dtype)], 1).to(q.dtype)
        k = torch.cat([F.pad(k, (0, 8)), F.pad(columns, (k.shape[2], 6))[None]])
        q, v = F.pad(q, (0, 8), value=1), F.pad(v, (0, 8, 0, 0, 0, 1))
        mask = None if mask is None else F.pad(mask, (0, 1), value=True)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    return F.pad(out[0].transpose(0, 1)[..., :width], (0, 0, 0, 0, 0, count - q.shape[2]))


def _with_padding(real: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        mask = real.new_ones(real.shape[1], real.shape[1]).tril_()
    if mask.dtype == torch.bool:
        return mask & real[:, None, None]
    return mask.masked_fill(~real[:, None, None], torch.finfo(mask.dtype).min)
