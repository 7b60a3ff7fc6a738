"""The local half of an MoE layer: sort, two grouped GEMMs around an activation, and the weighted sum.

x [T, H], gate_up_proj [E, 2F, H], down_proj [E, H, F], ids and weights [T, K] -> [T, H].
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from ep_moe._utils import checks
from ep_moe._utils.tensors import autocast, needs_grad
from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.common.ops import needs_custom_op
from ep_moe.kernels.experts.fused import fused_forward, fused_inference, fused_training
from ep_moe.kernels.experts.grouped import grouped_gemm
from ep_moe.kernels.routing.rows import combine, spread
from ep_moe.kernels.routing.sort import sort_pairs

_Branch = Callable[[Tensor, Tensor], Tensor]


def fused_experts(
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    max_pairs: int | None = None,
    expected_pairs: int | None = None,
    add: Tensor | None = None,
    lora: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
    lora_scale: float = 1.0,
    exact: bool = False,
) -> Tensor:
    """out[t] = sum over j of weights[t, j] · expert ids[t, j] applied to x[t]. Differentiable and deterministic.

    An id outside [0, E) means "not here": no work, no output and zero gradient. `activation` is "silu", "gelu",
    "gelu_tanh", "gpt_oss" or the ungated "relu2", whose first matrix is [E, F, H]. `limit` clamps gate and up.
    The gate rows come first, or alternate with the up rows if `interleaved`. `max_pairs` promises that at most so
    many ids are in range, and shrinks the buffers from T·K rows to that. `expected_pairs` is how many usually
    are: tiles suit that number, and rows past 1.5 times it are not saved for backward, but computed again.
    `add` [T, H], such as a shared expert's output, is added to the result: for a few tokens, in the same kernel.
    `lora` is a [E, r, K] and b [E, N, r] of the first matrix, then of the second, in any float dtype. Each matrix
    [E, N, K] then acts as if `lora_scale · b @ a` were added to it. With `exact`, a few tokens take the kernels that
    many do, so that on a GPU a token's bits do not depend on the others.
    """
    limit = None if limit is None else float(limit)
    function = Activation(activation, limit, interleaved)
    x, gate_up_proj, down_proj = autocast(x), autocast(gate_up_proj), autocast(down_proj)
    operands = x, gate_up_proj, down_proj, autocast(gate_up_bias), autocast(down_bias)
    num_rows = _check(*operands, ids, weights, max_pairs)
    experts, hidden, width = down_proj.shape
    checks.check_shape("gate_up_proj", gate_up_proj, experts, function.inputs * width, hidden)
    expected, saved = expected_and_saved_rows(num_rows, expected_pairs)
    if add is not None:
        add = autocast(add)
        checks.check_shape("add", add, *x.shape)
        checks.check_same_dtype(x=x, add=add)
        checks.check_operands(x=x, add=add)
    if lora is not None:
        check_lora(lora, x, gate_up_proj.shape, down_proj.shape)
    adapters: tuple = lora or (None, None, None, None)
    trains = needs_grad(*operands, weights, *adapters)
    is_eager = not needs_custom_op(*operands, weights, *adapters, ids, add)
    if not trains:
        if is_eager and lora is None and not (exact or needs_grad(add)):
            return fused_inference(operands, weights, ids, function, num_rows, expected, add)
        saved = 0
    settings = activation, limit, interleaved, float(lora_scale), num_rows, expected, saved
    arguments: tuple = *operands, weights, *adapters, ids, *settings
    out = fused_training(*arguments) if trains and is_eager else fused_forward(*arguments)[0]
    return out if add is None else out + add


def unfused_experts(
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    gate: Callable[[Tensor], Tensor],
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    max_pairs: int | None = None,
    beside: tuple[_Branch, _Branch] | None = None,
) -> Tensor:
    """`fused_experts` with any `gate` between the two GEMMs.

    It must treat each row alone: it sees the rows sorted by expert, followed by rows of zeros. `beside` holds a
    function for each GEMM, which takes its sorted input and the experts' offsets, and returns what to add to it.
    """
    x, gate_up_proj, down_proj, gate_up_bias, down_bias = (
        autocast(tensor) for tensor in (x, gate_up_proj, down_proj, gate_up_bias, down_bias)
    )
    num_rows = _check(x, gate_up_proj, down_proj, gate_up_bias, down_bias, ids, weights, max_pairs)
    offsets, positions, _ = sort_pairs(ids, down_proj.shape[0])

    def project(stage: int, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = grouped_gemm(rows, weight, offsets, bias=bias)
        return out if beside is None else out + beside[stage](rows, offsets)

    rows = project(0, spread(x, positions, offsets, num_rows), gate_up_proj, gate_up_bias)
    rows = project(1, gate(rows).to(x.dtype), down_proj, down_bias)
    return combine(rows, positions, offsets, weights).to(x.dtype)


def _check(
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    max_pairs: int | None,
) -> int:
    """Return the number of sorted rows to make room for."""
    checks.check_routed(x, ids, weights)
    checks.check_shape("gate_up_proj", gate_up_proj, "experts", "2F", x.shape[1])
    checks.check_expert_count("the number of experts in gate_up_proj", gate_up_proj.shape[0])
    checks.check_shape("down_proj", down_proj, gate_up_proj.shape[0], x.shape[1], "F")
    if gate_up_bias is not None:
        checks.check_shape("gate_up_bias", gate_up_bias, *gate_up_proj.shape[:2])
    if down_bias is not None:
        checks.check_shape("down_bias", down_bias, *down_proj.shape[:2])
    operands = dict(x=x, gate_up_proj=gate_up_proj, down_proj=down_proj, gate_up_bias=gate_up_bias, down_bias=down_bias)
    checks.check_same_dtype(**operands)
    checks.check_operands(**operands)
    return most_rows(ids, max_pairs)


def most_rows(ids: Tensor, max_pairs: int | None) -> int:
    if max_pairs is None:
        return ids.numel()
    checks.check_range("max_pairs", max_pairs, 0)
    return min(max_pairs, ids.numel())


def expected_and_saved_rows(num_rows: int, expected_pairs: int | None) -> tuple[int, int]:
    if expected_pairs is None:
        return num_rows, num_rows
    checks.check_range("expected_pairs", expected_pairs, 0)
    return min(expected_pairs, num_rows), min(expected_pairs * 3 // 2, num_rows)


def check_lora(lora: tuple[Tensor, ...], x: Tensor, gate_up_shape: Sequence[int], down_shape: Sequence[int]) -> None:
    if len(lora) != 4:
        raise ValueError(f"lora holds {len(lora)} tensors, expected a and b of gate_up_proj, then of down_proj")
    for name, shape, a, b in (("gate_up_proj", gate_up_shape, *lora[:2]), ("down_proj", down_shape, *lora[2:])):
        checks.check_shape(f"lora's a of {name}", a, shape[0], "rank", shape[2])
        checks.check_range(f"lora's rank of {name}", a.shape[1], 1)
        checks.check_shape(f"lora's b of {name}", b, *shape[:2], a.shape[1])
        checks.check_float(f"lora's a of {name}", a)
        checks.check_float(f"lora's b of {name}", b)
        checks.check_operands(**{"x": x, "lora's a": a, "lora's b": b})
