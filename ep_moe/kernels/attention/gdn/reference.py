"""What `gdn_prefill` and `gdn_decode` compute, in plain PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_moe.kernels.attention.gdn.layout import Mixer
from ep_moe.kernels.attention.kda.features import NORM_EPS
from ep_moe.kernels.attention.kda.packing import Requests
from ep_moe.kernels.attention.kda.reference import begin_requests, recur


def mix(
    out: Tensor,
    recurrent: Tensor,
    history: Tensor,
    projected: Tensor,
    mixer: Mixer,
    requests: Requests,
    starts: Sequence[int],
) -> None:
    _, heads, key_dim, value_dim = recurrent.shape
    keys, values, group = mixer.key_heads * key_dim, heads * value_dim, heads // mixer.key_heads

    def by_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """As in the history."""
        q, k = (each.unflatten(1, (-1, key_dim)).repeat_interleave(group, 1) for each in (q, k))
        return torch.cat([q, k, v.unflatten(1, (heads, value_dim))], 2)

    def split(rows: Tensor, *widths: int) -> list[Tensor]:
        runs = mixer.key_heads if mixer.interleaved else 1
        return [part.flatten(1) for part in rows.unflatten(1, (runs, -1)).split([each // runs for each in widths], 2)]

    *qkv, z = split(projected[:, : -2 * heads], keys, keys, values, values)
    b, a = split(projected[:, -2 * heads :].to(recurrent.dtype), heads, heads)
    taps, a_log, dt_bias, norm = (weight.to(recurrent.dtype) for weight in mixer[:4])  # type: ignore[attr-defined]
    rows, taps = by_head(*qkv), by_head(*taps[:, 0].T.split([keys, keys, values], 1))
    g = -a_log.exp() * F.softplus(a + dt_bias, threshold=40)
    for slot, start, end in begin_requests(out, recurrent, history, requests, starts):
        window = torch.cat([history[slot], rows[start:end]])
        history[slot] = window[end - start :]
        convolved = torch.stack([window[tap : tap + end - start] * weight for tap, weight in enumerate(taps)]).sum(0)
        q, k, v = F.silu(convolved).split([key_dim, key_dim, value_dim], 2)
        q, k = (each * (each.square().sum(2, keepdim=True) + NORM_EPS.value).rsqrt() for each in (q, k))
        result = torch.empty_like(v)
        recur(result, recurrent[slot], q * key_dim**-0.5, k, v, g[start:end, :, None], b[start:end].sigmoid())
        out[start:end] = F.rms_norm(result, [value_dim], norm, mixer.eps).flatten(1) * F.silu(z[start:end].to(v.dtype))
