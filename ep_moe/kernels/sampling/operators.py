"""`sample` and `sample_logits`: their checks, how the vocabulary is cut into chunks, and the three launches."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe._utils import checks
from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.common.ops import writes_into
from ep_moe.kernels.common.runtime import gpu_of, launch, use_kernel
from ep_moe.kernels.sampling import reference
from ep_moe.kernels.sampling.finish import finish_kernel
from ep_moe.kernels.sampling.propose import propose_kernel
from ep_moe.kernels.sampling.summarize import summarize_kernel

_ROWS_AT_ONCE = 8192  # bounds the scratch and the grids
_PROGRAMS_PER_SM = 3  # of `propose_kernel`; each repeats its row's draws, so more are slower
_ROW_DTYPES = {
    "top_k": checks.INDEX_DTYPES,
    "top_p": (torch.float32,),
    "temperature": (torch.float32,),
    "min_p": (torch.float32,),
    "seeds": (torch.int64,),
    "positions": checks.INDEX_DTYPES,
    "bad_rows": (torch.bool,),
}
MAX_VOCAB = 2**22  # beyond it, one chunk no longer fits in a program's registers


def sample(
    probs: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    *,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    bad_rows: Tensor | None = None,
) -> Tensor:
    """Draw an id (int64 [B]) from each row of `probs` (fp32 [B, V]), after top-k and then top-p. The others are [B].

    Ties rank by lower id. `top_k <= 0` and `top_p >= 1` keep everything, and `top_p <= 0` gives the argmax.
    A draw depends only on its row, seed and position. Without `seeds`, torch's generator supplies them.
    A row with NaN, inf, a negative value or no mass gives id 0, and True in `bad_rows` if that is passed.
    """
    _check("probs", probs, (torch.float32,), top_k, top_p, seeds=seeds, positions=positions, bad_rows=bad_rows)
    if bad_rows is not None and not bad_rows.is_contiguous():
        raise ValueError(f"bad_rows has stride {bad_rows.stride(0)}, expected a contiguous tensor")
    ids = probs.new_empty(probs.shape[0], dtype=torch.int64)
    draw_tokens(ids, None, bad_rows, probs.detach(), top_k, top_p.detach(), None, None, _seeds(seeds, ids), positions)
    return ids


@torch.no_grad()
def sample_logits(
    logits: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    *,
    temperature: Tensor | None = None,
    min_p: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`sample` on softmax(logits / temperature), which is never stored. Return `(ids, logprobs)`, each [B].

    Temperature 0 gives the argmax. After top-p, min-p drops what is less likely than `min_p` times the top token.
    `logprobs` (fp32, no gradient) is log_softmax(logits) at the ids: before temperature and the filters.
    A row with NaN, +inf, only -inf or a setting out of range gives id 0 and a log-probability of NaN.
    """
    optional = {"temperature": temperature, "min_p": min_p, "seeds": seeds, "positions": positions}
    _check("logits", logits, checks.FLOAT_DTYPES, top_k, top_p, **optional)
    ids = logits.new_empty(logits.shape[0], dtype=torch.int64)
    logprobs = logits.new_empty(logits.shape[0], dtype=torch.float32)
    draw_tokens(ids, logprobs, None, logits.detach(), top_k, top_p, temperature, min_p, _seeds(seeds, ids), positions)
    return ids, logprobs


def _check(
    name: str, scores: Tensor, dtypes: tuple[torch.dtype, ...], top_k: Tensor, top_p: Tensor, **optional: Tensor | None
) -> None:
    checks.check_shape(name, scores, "rows", "vocabulary")
    checks.check_dtype(name, scores, dtypes)
    checks.check_range(f"the vocabulary of {name}", scores.shape[1], 1, MAX_VOCAB)
    given = {"top_k": top_k, "top_p": top_p} | {key: values for key, values in optional.items() if values is not None}
    for key, values in given.items():
        checks.check_shape(key, values, scores.shape[0])
        checks.check_dtype(key, values, _ROW_DTYPES[key])
    checks.check_operands(**{name: scores}, **given)


def _seeds(seeds: Tensor | None, ids: Tensor) -> Tensor:
    return torch.randint(2**63 - 1, ids.shape, device=ids.device) if seeds is None else seeds


@writes_into("ids", "logprobs", "bad_rows")
def draw_tokens(
    ids: Tensor,
    logprobs: Tensor | None,
    bad_rows: Tensor | None,
    scores: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    temperature: Tensor | None,
    min_p: Tensor | None,
    seeds: Tensor,
    positions: Tensor | None,
) -> None:
    """The scores are logits if `logprobs` is given."""
    run: Any = _run_kernels if use_kernel(scores) else reference.draw_tokens
    tensors = (ids, logprobs, bad_rows, scores, top_k, top_p, temperature, min_p, seeds, positions)
    if len(ids) <= _ROWS_AT_ONCE:
        run(*tensors)
        return
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        run(*(None if tensor is None else tensor[start : start + _ROWS_AT_ONCE] for tensor in tensors))


def _run_kernels(ids: Tensor, logprobs: Tensor | None, bad_rows: Tensor | None, scores: Tensor, *settings: Any) -> None:
    rows, vocab = scores.shape
    gpu = gpu_of(scores.device)
    plan = plan_for(vocab, logprobs is not None, gpu.has_pdl)
    shared = (scores, *scores.stride(), vocab, new_scratch(scores, plan))
    settings = tuple(None if values is None else values.contiguous() for values in settings)
    tiles = cdiv(vocab, plan.summarize_tile * plan.width)
    launch(summarize_kernel, rows * tiles, scores, *shared, *settings, plan, num_warps=4)
    # A small batch splits each row over enough programs to fill the card.
    parts = min(cdiv(vocab, plan.propose_tile * plan.width), cdiv(_PROGRAMS_PER_SM * gpu.multiprocessors, max(rows, 1)))
    pdl = {"launch_pdl": True} if plan.pdl else {}
    launch(propose_kernel, rows * parts, scores, *shared, parts, plan, num_warps=8, **pdl)
    launch(finish_kernel, rows, scores, *shared, ids, logprobs, bad_rows, plan, num_warps=16, **pdl)


@dataclass(frozen=True)
class Plan:
    """Compile-time sizes, chosen on an H100. None of them follows the batch."""

    logits: bool  # the scores are logits, not probabilities
    nothing: float  # the score of a token that cannot be drawn
    pdl: bool  # programmatic dependent launch
    width: int  # tokens in a chunk
    chunks: int  # in a row, padded to a power of two
    summarize_tile: int  # chunks that a program of each kernel reads at a time
    propose_tile: int
    finish_tile: int
    proposals: int = 4  # at p = 0.9, all fail in one row of 10000
    shortlist: int = 1024  # the most tokens that are ever sorted


@functools.cache
def plan_for(vocab: int, logits: bool, pdl: bool) -> Plan:
    span = max(next_power_of_2(vocab), 8192)
    width = max(128, span // 2048)  # a program holds one value per chunk in registers
    tiles = [tokens // width for tokens in (2048, 4096, 8192)]
    return Plan(logits, -torch.inf if logits else 0.0, pdl, width, span // width, *tiles)


class Scratch(NamedTuple):
    """The buffers that the kernels hand to one another."""

    k: Tensor  # [B] 0 without top-k, 1 for the argmax, -1 if a setting is out of range
    p: Tensor  # [B] inf without top-p
    scale: Tensor  # [B] log2(e) / temperature
    reach: Tensor  # [B] how far below the top logit min-p keeps tokens
    stream: Tensor  # [B] seed and position, hashed
    maxima: Tensor  # [B, chunks] inf where a score is not allowed
    masses: Tensor  # [B, chunks] for logits, relative to the chunk's maximum
    plain_masses: Tensor  # [B, chunks] the same at temperature 1
    proposals: Tensor  # [B, proposals] keys
    before: Tensor  # [B, tiles, proposals] the mass that ranks before each
    limit: Tensor  # [B] the most mass that may rank before a kept token
    candidates: Tensor  # [B, chunks] the chunks that can still hold the token
    shortlist: Tensor  # [B, 2, shortlist] keys as found, and sorted


def new_scratch(scores: Tensor, plan: Plan) -> Scratch:
    def new(dtype: torch.dtype, size: int = 1) -> Tensor:
        return scores.new_empty(scores.shape[0] * size, dtype=dtype)

    return Scratch(
        k=new(torch.int32),
        p=new(torch.float32),
        scale=new(torch.float32),
        reach=new(torch.float32),
        stream=new(torch.int64),
        maxima=new(torch.float32, plan.chunks),
        masses=new(torch.float64, plan.chunks),
        plain_masses=new(torch.float32, plan.chunks if plan.logits else 1),
        proposals=new(torch.int64, plan.proposals),
        before=new(torch.float32, plan.chunks // plan.propose_tile * plan.proposals),
        limit=new(torch.float64),
        candidates=new(torch.int32, plan.chunks),
        shortlist=new(torch.int64, 2 * plan.shortlist),
    )
