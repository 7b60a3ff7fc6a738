"""`moe_permute`, its sort included, and `moe_unpermute`, as fractions of the card's copy bandwidth."""

from dataclasses import dataclass

import torch

from ep_moe.bench import measure
from ep_moe.bench.cases import Shape, random_routing
from ep_moe.kernels import moe_permute, moe_unpermute


@dataclass
class Result:
    permute_us: float
    unpermute_us: float
    copy_us: float  # the same bytes at the card's copy bandwidth: each token and each row moves once


def run_case(shape: Shape, tokens: int, device: torch.device) -> Result:
    x = torch.randn(tokens, shape.hidden, device=device, dtype=torch.bfloat16)
    ids, weights = random_routing(shape, tokens, device)
    permute = measure.graphed(lambda: moe_permute(x, None, ids, shape.experts))
    rows, _, offsets, positions, _ = permute()
    order = ids.flatten().argsort(stable=True)
    if not torch.equal(rows, x[order // shape.top_k]):
        raise measure.WrongResultError("moe_permute does not give the rows in the order of a stable sort")
    permute_us = measure.microseconds(permute)

    out = torch.empty_like(x)
    unpermute = measure.graphed(lambda: moe_unpermute(out, rows, weights, positions, offsets))
    rows.normal_()
    unpermute()
    terms = rows[order.argsort()].unflatten(0, ids.shape) * weights[..., None]
    measure.checked_error("moe_unpermute", [out], [terms.sum(1)])
    return Result(permute_us, measure.microseconds(unpermute), (x.nbytes + rows.nbytes) / measure.copy_bytes_per_us())
