"""`fused_experts` beside its peers, transformers' `grouped_mm` and the floor, each checked against an fp32 loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_moe.bench import measure
from ep_moe.bench.cases import Inputs, Shape, Workload, random_inputs
from ep_moe.bench.peers import PeerTimes, time_beside, try_each
from ep_moe.kernels import fused_experts


@dataclass
class Result:
    us: float
    eager_us: float  # differs from `us` when decoding, where that is a graph replay
    transformers_us: float
    floor_us: float
    error: float
    transformers_error: float
    saved_mib: float | None
    transformers_saved_mib: float | None
    peers: PeerTimes


def run_case(shape: Shape, workload: Workload, device: torch.device, peers: Sequence[str] = ()) -> Result:
    inputs = random_inputs(shape, workload, device)
    d_out = torch.randn_like(inputs.x)

    def step(forward: Callable[[], Tensor], leaves: list[Tensor] = inputs.leaves) -> list[Tensor]:
        out = forward()
        return [out, *torch.autograd.grad(out, leaves, d_out.to(out.dtype))] if workload.training else [out]

    wide = Inputs(*(t.detach().float().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in inputs))
    expected = [result.detach() for result in step(partial(experts_loop, *wide), wide.leaves)]
    del wide

    def to_time(forward: Callable[[], Tensor], leaves: list[Tensor] = inputs.leaves) -> Callable[[], list[Tensor]]:
        call = partial(step, forward, leaves)
        return measure.graphed(call) if workload.decoding else call

    def peer_step(adapter: Any) -> Callable[[], list[Tensor]]:
        arranged, wanted = inputs, list(expected)
        if adapter.INTERLEAVED:
            arranged = inputs._replace(gate_up_proj=_interleaved(inputs.gate_up_proj))
            wanted[2:3] = map(_interleaved, wanted[2:3])  # its gradient, in training
        call = to_time(adapter.experts(arranged), arranged.leaves)
        measure.checked_error("it", call(), wanted)
        return call

    ours, theirs = partial(fused_experts, *inputs), _transformers(shape, inputs)
    our_step = to_time(ours)
    error = measure.checked_error("ep_moe", our_step(), expected)
    their_error = measure.checked_error("transformers", step(theirs), expected)
    if workload.decoding:
        (us,), peer_times = time_beside([our_step], try_each(peers, "experts-decode", peer_step))
        floor_us, their_us = _reading_us(inputs), measure.microseconds(partial(step, theirs))
    else:
        peer_steps = try_each(peers, "experts-train" if workload.training else "experts-forward", peer_step)
        own = [our_step, _balanced_gemms(inputs, workload.training)]
        (us, floor_us), peer_times = time_beside(own, peer_steps, sustained=True)
        their_us = measure.sustained_microseconds(partial(step, theirs))
    return Result(
        us=us,
        eager_us=measure.microseconds(partial(step, ours)) if workload.decoding else us,
        transformers_us=their_us,
        floor_us=floor_us,
        error=error,
        transformers_error=their_error,
        saved_mib=measure.saved_mib(ours) if workload.training else None,
        transformers_saved_mib=measure.saved_mib(theirs) if workload.training else None,
        peers=peer_times,
    )


def _interleaved(gate_up: Tensor) -> Tensor:
    """A copy with gate and up rows in turn."""
    return torch.stack(gate_up.detach().chunk(2, 1), 2).flatten(1, 2).requires_grad_(gate_up.requires_grad)


def experts_loop(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(gate_up_proj.unbind(), down_proj.unbind(), strict=True)):
        token, slot = torch.where(ids == expert)
        gate, up = F.linear(x[token], gate_up).chunk(2, 1)
        out.index_add_(0, token, F.linear(F.silu(gate) * up, down) * weights[token, slot, None])
    return out


def _transformers(shape: Shape, inputs: Inputs) -> Callable[[], Tensor]:
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    config = MixtralConfig(
        hidden_size=shape.hidden,
        intermediate_size=shape.width,
        num_local_experts=shape.experts,
        experts_implementation="grouped_mm",
    )
    with torch.device("meta"):
        module = MixtralExperts(config)
    del module.gate_up_proj, module.down_proj
    module.gate_up_proj, module.down_proj = inputs.gate_up_proj, inputs.down_proj
    # bf16 weights, as most families pass them: with fp32 ones it would work on fp32 rows, and be slower.
    return lambda: module(inputs.x, inputs.ids, inputs.weights.to(inputs.x.dtype))


def _reading_us(inputs: Inputs) -> float:
    expert_bytes = inputs.gate_up_proj[0].nbytes + inputs.down_proj[0].nbytes
    return len(inputs.ids.unique()) * expert_bytes / measure.read_bytes_per_us()


def _balanced_gemms(inputs: Inputs, training: bool) -> Callable[[], list[Tensor]]:
    """The same GEMMs in cuBLAS, with equal rows for every expert and nothing else to do."""
    gate_up, down = inputs.gate_up_proj.detach(), inputs.down_proj.detach()
    experts, hidden, width = down.shape
    rows = max(1, inputs.ids.numel() // experts)
    x, pre, activations = (down.new_empty(experts, rows, size).normal_() for size in (hidden, 2 * width, width))
    products = [(x, gate_up.mT), (activations, down.mT)]
    if training:
        products += [(x, down), (x.mT, activations), (pre, gate_up), (pre.mT, x)]
    return lambda: [torch.bmm(*operands) for operands in products]
