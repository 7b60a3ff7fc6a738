"""Dispatch and combine between the ranks of a job, beside a plain all-to-all. Every rank runs each case."""

import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ep_moe.bench import measure
from ep_moe.bench.cases import Shape, random_routing
from ep_moe.parallel import Dispatcher
from ep_moe.parallel.collectives import all_gather_object, fail_together, world_group

_CALLS = 30


@dataclass
class Result:
    transport: str
    dispatch_us: float
    dispatch_gb_per_s: float
    combine_us: float
    combine_gb_per_s: float
    round_trip_us: float  # both, as inference runs them
    all_to_all_us: float  # one way, of a bf16 row for each token and expert, already sorted
    all_to_all_gb_per_s: float


@torch.inference_mode()
def run_case(shape: Shape, tokens: int, fp8: bool, device: torch.device) -> Result:
    rank, world = dist.get_rank(), dist.get_world_size()
    x = torch.randn(tokens, shape.hidden, device=device, dtype=torch.bfloat16)
    ids, weights = (part.roll(rank, 0) for part in random_routing(shape, tokens, device))
    options: dict[str, Any] = {"dispatch_dtype": torch.float8_e4m3fn if fp8 else None}
    transport = Dispatcher(shape.experts, **options).describe(device)
    on_peers = transport.startswith("peer")
    dispatcher = Dispatcher(shape.experts, max_tokens=tokens if on_peers else None, **options)
    held = all_gather_object(dispatcher.local_experts, world_group())
    owners = torch.tensor([owner for owner, experts in enumerate(held) for _ in experts], device=device)[ids]
    visits = torch.stack([(owners == owner).any(1) for owner in range(world)]).sum(0)

    here = dispatcher.dispatch(x, ids, weights).wait()
    results = here.dequantized()
    calls: tuple[Callable[[], Any], ...] = (
        lambda: dispatcher.dispatch(x, ids, weights).wait(),
        lambda: dispatcher.combine(results, here.handle).wait(),
        lambda: dispatcher.run(lambda _: results, x, ids, weights),
    )
    dispatch, combine, round_trip = (measure.graphed(call) if on_peers else call for call in calls)
    outs = dispatcher.combine(dispatch().dequantized(), here.handle).wait(), combine(), round_trip()
    with fail_together(world_group()):
        measure.checked_error("the dispatch", outs, [x.float() * visits[:, None]] * 3, fp8=fp8)
    times = [_microseconds(call) for call in (dispatch, combine, round_trip)]
    dispatcher.check()

    rows = statistics.mean(all_gather_object(int((here.ids >= 0).any(1).sum()), world_group()))
    sent = here.x[0].nbytes + (0 if here.scales is None else here.scales[0].nbytes)
    plain_us = _plain_all_to_all(x, owners)
    return Result(
        transport, times[0], rows * sent / times[0] / 1e3, times[1], rows * x[0].nbytes / times[1] / 1e3, times[2],
        plain_us, ids.numel() * x[0].nbytes / plain_us / 1e3,
    )  # fmt: skip


def _plain_all_to_all(x: torch.Tensor, owners: torch.Tensor) -> float:
    rank, world = dist.get_rank(), dist.get_world_size()
    counts = all_gather_object(owners.flatten().bincount(minlength=world).tolist(), world_group())
    rows = x[owners.flatten().argsort() // owners.shape[1]]
    received = [theirs[rank] for theirs in counts]
    arrived = rows.new_empty(sum(received), x.shape[1])
    microseconds = _microseconds(lambda: dist.all_to_all_single(arrived, rows, received, counts[rank]))
    returned = torch.empty_like(rows)
    dist.all_to_all_single(returned, arrived, counts[rank], received)
    with fail_together(world_group()):
        measure.checked_error("all_to_all_single", [returned], [rows])
    return microseconds


def _microseconds(call: Callable[[], Any]) -> float:
    """The slowest rank's median. All make equally many calls, back to back."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_CALLS + 1)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    median = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
    return 1000 * max(all_gather_object(median, world_group()))
