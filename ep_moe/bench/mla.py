"""MLA decode and prefill with DeepSeek-V3's widths, beside peers, plain PyTorch and the floor, checked against fp32."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.bench import measure
from ep_moe.bench.peers import PeerTimes, time_beside, try_each
from ep_moe.kernels import mla_decode
from ep_moe.kernels.attention.mla.prefill import mla_prefill

RANK, _ROPE, _HEAD, BLOCK = 512, 64, 128, 64
SCALE = (_HEAD + _ROPE) ** -0.5


@dataclass
class Result:
    us: float
    torch_us: float
    floor_us: float
    error: float
    peers: PeerTimes = field(default_factory=dict)


def run_decode(heads: int, batch: int, length: int, device: torch.device, peers: Sequence[str] = ()) -> Result:
    """Graph replays. Plain PyTorch gathers the blocks and takes two batched products."""
    blocks = batch * cdiv(length, BLOCK)
    q, cache = random_bf16(device, batch, heads, RANK + _ROPE), random_bf16(device, blocks, BLOCK, 1, RANK + _ROPE)
    table = torch.randperm(blocks, device=device).int().view(batch, -1)
    seq_lens = torch.full((batch,), length, dtype=torch.int32, device=device)
    parts = *q.split([RANK, _ROPE], -1), *cache.split([RANK, _ROPE], -1)

    def plain(q: Tensor, cache: Tensor) -> Tensor:
        keys = cache.index_select(0, table.flatten()).view(batch, -1, RANK + _ROPE)[:, :length]
        return (q * SCALE @ keys.mT).softmax(-1) @ keys[..., :RANK]

    def peer_call(adapter: Any) -> Callable[[], Tensor]:
        return measure.checked("it", measure.graphed(adapter.mla_decode(q, cache, table, seq_lens, SCALE)), expected)

    ours = measure.graphed(lambda: mla_decode(parts[0], parts[1], parts[2], parts[3], table, seq_lens, SCALE)[0])
    theirs, expected = measure.graphed(lambda: plain(q, cache)), [plain(q.float(), cache.float())]
    error = measure.checked_error("ep_moe", [ours()], expected)
    measure.checked_error("PyTorch", [theirs()], expected)
    reading_us = 2 * batch * length * (RANK + _ROPE) / measure.read_bytes_per_us()
    (us, torch_us), peer_times = time_beside([ours, theirs], try_each(peers, "mla-decode", peer_call))
    floor_us = max(reading_us, 2 * batch * heads * length * (2 * RANK + _ROPE) / flops_per_us())
    return Result(us, torch_us, floor_us, error, peer_times)


def run_prefill(heads: int, tokens: int, device: torch.device, peers: Sequence[str] = ()) -> Result:
    """One causal prompt. SDPA is given keys that already hold the shared RoPE part, which ours does not need."""
    q, kv = random_bf16(device, tokens, heads, _HEAD + _ROPE), random_bf16(device, tokens, heads, 2 * _HEAD)
    k_rope, starts = random_bf16(device, tokens, _ROPE), torch.tensor([0, tokens], dtype=torch.int32, device=device)
    keys = torch.cat([kv[..., :_HEAD], k_rope[:, None].expand(-1, heads, -1)], 2)
    by_head = [tensor.transpose(0, 1).contiguous()[None] for tensor in (q, keys, kv[..., _HEAD:])]

    def sdpa(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, keys, values, is_causal=True, scale=SCALE)[0].transpose(0, 1)

    ours, theirs = lambda: mla_prefill(q, kv, k_rope, starts, None, SCALE)[0], lambda: sdpa(*by_head)
    expected = [sdpa(*(tensor.float() for tensor in by_head))]
    error = measure.checked_error("ep_moe", [ours()], expected)
    measure.checked_error("SDPA", [theirs()], expected)
    floor_us = heads * tokens * tokens * (2 * _HEAD + _ROPE) / flops_per_us()
    calls = try_each(peers, "mla-prefill", lambda adapter: measure.checked("it", adapter.mla_prefill(theirs), expected))
    (us, torch_us), peer_times = time_beside([ours, theirs], calls, sustained=True)
    return Result(us, torch_us, floor_us, error, peer_times)


@functools.cache
def flops_per_us() -> float:
    """What cuBLAS reaches on a large square product, in a burst too short to heat the card."""
    a, b = random_bf16(torch.device("cuda"), 2, 8192, 8192)
    return 2 * 8192**3 / measure.microseconds(lambda: a @ b, 20)


def random_bf16(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)
