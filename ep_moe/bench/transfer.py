"""The dispatch kernels on one card, which holds every rank's buffer, as fractions of its copy bandwidth."""

from dataclasses import dataclass

import torch

from ep_moe._utils.tensors import cdiv
from ep_moe.bench import measure
from ep_moe.bench.cases import Shape, random_routing
from ep_moe.kernels.comm.address import SenderRows, address_into, empty_destinations
from ep_moe.kernels.comm.buffers import LINE, Peers
from ep_moe.kernels.comm.transfer import collect_into, pack_into, unpack_into
from ep_moe.parallel.dispatch.transports.base import Message, message_layout
from ep_moe.parallel.placement.layer import Placement

_UNWRITTEN = 255


@dataclass
class Result:
    pack_us: float
    pack_copy_us: float  # as many bytes at the card's copy bandwidth: each token and each row moves once
    combine_us: float
    combine_copy_us: float
    bytes_ratio: float  # the lines written in the buffers, over a bf16 row for each token and expert


def run_case(shape: Shape, tokens: int, ranks: int, fp8: bool, device: torch.device) -> Result:
    x = torch.randn(tokens, shape.hidden, device=device, dtype=torch.bfloat16)
    ids, weights = random_routing(shape, tokens, device)
    weights, placement, destinations = weights.float(), Placement(shape.experts, ranks), empty_destinations(ids)
    owners = torch.tensor([rank for rank, held in enumerate(placement.by_rank) for _ in held], device=device)[ids]
    visits = torch.stack([(owners == rank).any(1) for rank in range(ranks)])  # [ranks, T]

    def peers_of(buffers: torch.Tensor) -> Peers:
        distances = torch.arange(ranks, device=device) * (buffers.nbytes // ranks // LINE.value)
        return Peers(distances, torch.zeros((), dtype=torch.bool, device=device))

    layout = message_layout(x, weights, fp8)
    buffers = layout.new_buffer(x, ranks * tokens).fill_(_UNWRITTEN)
    message, peers = Message(*layout.views(buffers, len(buffers))), peers_of(buffers)
    sender_rows = SenderRows(0, ranks, tokens, first=0, step=0)
    replicas = placement.replica_table(device)
    address_into(destinations, message.weights, message.slots, peers, sender_rows, ids, weights, replicas)
    pack = measure.graphed(lambda: pack_into(message.values, message.scales, peers, x, destinations))
    written = int((buffers.view(-1, LINE.value) != _UNWRITTEN).any(1).sum()) * LINE.value
    arrived = x.new_empty(len(buffers), shape.hidden)
    unpack_into(arrived, message.values, message.scales, message.slots, None)
    measure.checked_error("pack", [arrived.view(ranks, *x.shape)], [x * visits[..., None]], fp8=fp8)

    row_lines = cdiv(x[0].nbytes, LINE.value)
    results = torch.randn(ranks, tokens, row_lines * LINE.value // 2, device=device, dtype=x.dtype)
    out, result_peers = torch.empty_like(x), peers_of(results)
    combine = measure.graphed(lambda: collect_into(out, results[0], result_peers, destinations))
    measure.checked_error("combine", [out], [(results[..., : shape.hidden].float() * visits[..., None]).sum(0)])

    rows, speed = int(visits.sum()), measure.copy_bytes_per_us()
    sent = message.values[0].nbytes + (0 if message.scales is None else message.scales[0].nbytes)
    pack_times = measure.microseconds(pack), (x.nbytes + rows * sent) / speed
    combine_times = measure.microseconds(combine), (tokens + rows) * x[0].nbytes / speed
    return Result(*pack_times, *combine_times, written / (ids.numel() * x[0].nbytes))
