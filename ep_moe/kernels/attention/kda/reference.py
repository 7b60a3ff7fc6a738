"""The recurrence, and the layer around it, in plain PyTorch."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_moe._utils.tensors import widen
from ep_moe.kernels.attention.kda.features import NORM_EPS
from ep_moe.kernels.attention.kda.packing import Requests


def recur_packed(out: Tensor, states: Tensor, inputs: Sequence[Tensor], starts: Tensor) -> None:
    """`inputs` are q, k, v, g and beta. The states are updated in place."""
    for state, (start, end) in zip(states, pairwise(starts.tolist()), strict=True):
        recur(out[start:end], state, *(tensor[start:end].to(state.dtype) for tensor in inputs))


def recur(out: Tensor, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> None:
    rows = out, q[:, :, None], k[:, :, None], v[:, :, None], g.exp()[..., None], beta[..., None, None]
    with torch.autocast(q.device.type, enabled=False):
        for result, query, key, value, decay, strength in zip(*rows, strict=True):
            state.mul_(decay).addcmul_(key.mT, strength * (value - key @ state))
            result.copy_((query @ state)[:, 0])


def begin_requests(
    out: Tensor, recurrent: Tensor, history: Tensor, requests: Requests, starts: Sequence[int]
) -> Iterator[tuple[int, int, int]]:
    """Each request's slot, first row and end. It zeroes the state of a new request, and the output of padding."""
    num_slots, taken = len(recurrent), set()
    spans = list(zip(requests.slots.tolist(), requests.seq_lens.tolist(), pairwise(starts), strict=True))
    for slot in (slot for slot, seq_len, _ in spans if seq_len):
        if not 0 <= slot < num_slots or slot in taken:
            raise ValueError(f"state_slots holds {slot}, expected 0 to {num_slots - 1}, each at most once")
        taken.add(slot)
    for slot, seq_len, (start, end) in spans:
        if seq_len == 0:
            out[start:end] = 0
            continue
        if seq_len == end - start:
            recurrent[slot], history[slot] = 0, 0
        yield slot, start, end


def mix(
    out: Tensor,
    recurrent: Tensor,
    history: Tensor,
    projections: Sequence[Tensor],
    weights: Sequence[Tensor],
    requests: Requests,
    starts: Sequence[int],
    lower_bound: float | None,
    eps: float,
) -> None:
    """What `kda_prefill` and `kda_decode` compute."""
    _, heads, width, _ = recurrent.shape
    taps, a_log, dt_bias, norm_weight = (weight.to(recurrent.dtype) for weight in weights)
    for slot, start, end in begin_requests(out, recurrent, history, requests, starts):
        *qkv, f, z, b = (tensor[start:end] for tensor in projections)
        window = torch.cat([history[slot], torch.cat(qkv, 1)])
        history[slot] = window[end - start :]
        convolved = sum(window[tap : tap + end - start] * taps[:, 0, tap] for tap in range(taps.shape[2]))
        q, k, v = F.silu(convolved).unflatten(1, (3, heads, width)).unbind(1)  # type: ignore[arg-type]
        q, k = (each * (each.square().sum(2, keepdim=True) + NORM_EPS.value).rsqrt() for each in (q, k))
        rate, forget = a_log.exp().view(heads, 1), (f + dt_bias).view_as(k)
        g = -rate * F.softplus(forget, threshold=40) if lower_bound is None else lower_bound * (rate * forget).sigmoid()
        result = torch.empty_like(v)
        recur(result, recurrent[slot], q * width**-0.5, k, v, g, widen(b).sigmoid())
        out[start:end] = F.rms_norm(result, [width], norm_weight, eps).flatten(1) * widen(z).sigmoid()
