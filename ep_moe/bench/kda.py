"""KDA prefill and decode in bf16 with heads of width 128, each checked against the token-by-token recurrence in fp32.

Three scopes: `kda` is the recurrence alone, `fused` is all that lies between a layer's projections, and `layer` is
the whole step. The floor moves each input and result once, at the card's copy bandwidth.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_moe.attention import KDA, KDAState, MetadataBuilder
from ep_moe.bench import measure
from ep_moe.bench.peers import PeerTimes, time_beside, try_each
from ep_moe.kernels import kda
from ep_moe.kernels.attention.kda import reference
from ep_moe.kernels.attention.kda.decode import kda_decode
from ep_moe.kernels.attention.kda.packing import Requests
from ep_moe.kernels.attention.kda.prefill import kda_prefill

_WIDTH, _HIDDEN, _LOWER_BOUND = 128, 4096, -5.0


@dataclass
class Result:
    scope: str
    us: float
    floor_us: float
    error: float
    peers: PeerTimes


@torch.no_grad()
def run_case(heads: int, batch: int, length: int, device: torch.device, peers: Sequence[str] = ()) -> Iterator[Result]:
    """A `length` of 1 is a decode, timed as graph replays. Longer prompts start from a zero state, and run eagerly."""
    yield _time_recurrence(heads, batch, length, device, peers)
    yield from _time_layer(heads, batch, length, device)


def _time_recurrence(heads: int, batch: int, length: int, device: torch.device, peers: Sequence[str]) -> Result:
    q, k, v, g = torch.randn(4, batch * length, heads, _WIDTH, device=device)
    q, k, v = F.normalize(q, dim=2).bfloat16(), F.normalize(k, dim=2).bfloat16(), v.bfloat16()
    g, beta = _LOWER_BOUND * (g - 3).sigmoid(), torch.randn_like(q[..., 0]).sigmoid()
    starts, decoding = torch.arange(batch + 1, dtype=torch.int32, device=device) * length, length == 1
    state = decoding * torch.randn(batch, heads, _WIDTH, _WIDTH, device=device)
    expected = torch.empty_like(g), state.clone()
    reference.recur_packed(*expected, [q, k, v, g, beta], starts)

    def call() -> tuple[Tensor, Tensor]:
        return kda(q, k, v, g, beta, state=state, cu_seqlens=starts) if decoding else kda(q, k, v, g, beta)

    def peer_call(adapter: Any) -> Callable[[], Any]:
        inputs = [tensor.unflatten(0, (batch, length)) for tensor in (q, k, v, g, beta)]
        theirs = adapter.kda_decode(inputs, state) if decoding else adapter.kda_prefill(inputs, _LOWER_BOUND)
        out, final = theirs()
        measure.checked_error("it", [out.flatten(0, 1), final], expected)
        return measure.graphed(theirs) if decoding else theirs

    error = measure.checked_error("kda", call(), expected)
    theirs = try_each(peers, "kda-decode" if decoding else "kda-prefill", peer_call)
    return _timed("kda", call, decoding, [q, k, v, g, beta, v, *[state] * (1 + decoding)], error, theirs)


def _time_layer(heads: int, batch: int, length: int, device: torch.device) -> Iterator[Result]:
    bf16: dict[str, Any] = {"device": device, "dtype": torch.bfloat16}
    layer, decoding = KDA(_HIDDEN, heads, _WIDTH, lower_bound=_LOWER_BOUND, **bf16), length == 1
    layer.forget_gate.dt_bias.normal_(-3, 1)
    x, slots = torch.randn(batch * length, _HIDDEN, **bf16), torch.randperm(batch, device=device).int()
    builder = MetadataBuilder(batch, length + 1, max_num_seqs=batch, max_model_len=length + 1, device=device)
    metadata = builder.build([length] * batch, [length + decoding] * batch, [[block] for block in range(batch)])
    first = KDAState(batch, heads, _WIDTH, **bf16)
    first.recurrent.normal_(0, 0.1), first.conv.normal_()
    state = KDAState(batch, heads, _WIDTH, **bf16)

    (weights, eps), projections = layer._mixing_weights(x), layer._project(x)
    out = torch.empty_like(projections[0])
    requests, starts = Requests(slots, metadata.seq_lens), metadata.query_start_loc
    mixed, final = out.float(), first.recurrent.clone()
    reference.mix(mixed, final, first.conv.clone(), projections, weights, requests, starts.tolist(), _LOWER_BOUND, eps)

    def fused() -> Tensor:
        operands = out, state.recurrent, state.conv, projections, weights, slots, metadata.seq_lens
        if decoding:
            kda_decode(*operands, _LOWER_BOUND, eps)
        else:
            kda_prefill(*operands, starts, _LOWER_BOUND, eps)
        return out

    states = [state.recurrent, state.conv] * (1 + decoding)
    scopes = [("fused", fused, mixed, [*projections, out, *states])]
    if decoding:  # in a prefill the projections' products set the floor, and they are cuBLAS's
        projected = F.linear(mixed, layer.o_proj.weight.float())
        scopes.append(
            ("layer", lambda: layer.step(x, state, metadata, slots), projected, [*layer.parameters(), *states])
        )
    for scope, call, expected, moved in scopes:
        state.recurrent.copy_(first.recurrent), state.conv.copy_(first.conv)
        error = measure.checked_error(scope, [call(), state.recurrent], [expected, final])
        yield _timed(scope, call, decoding, moved, error, {})


def _timed(
    scope: str, call: Callable[[], Any], graph: bool, moved: Sequence[Tensor], error: float, theirs: dict[str, Any]
) -> Result:
    floor_us = sum(tensor.nbytes for tensor in moved) / measure.copy_bytes_per_us()
    (us,), peer_times = time_beside([measure.graphed(call) if graph else call], theirs, sustained=not graph)
    return Result(scope, us, floor_us, error, peer_times)
