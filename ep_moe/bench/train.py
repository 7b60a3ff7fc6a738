"""Forward and backward of a whole bf16 model: after `parallelize`, and as stock transformers runs it."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from ep_moe.bench import measure
from ep_moe.bench.cases import Shape
from ep_moe.parallel.dtensor import local_tensor
from ep_moe.training.parallelize import parallelize

_MOST_LAYERS = 48
# Rounding sends a few tokens to other experts, so gradients agree in size and direction, not value by value.
_LEAST_COSINE = 0.95


@dataclass(frozen=True)
class Case:
    shape: Shape
    vocab_size: int
    batch_size: int
    seq_len: int


@dataclass
class Result:
    who: str
    compiled: bool
    layers: int
    ms: float
    tokens_per_second: float
    peak_gib: float
    loss: float


def run_case(case: Case, layers: int, compile_too: bool, device: torch.device) -> Iterator[Result]:
    expected: list[Tensor] = []
    for compiled in (False, True) if compile_too else (False,):
        for who in ("transformers", "ep_moe"):
            result, outcome = _measure(case, layers, who, compiled, device)
            expected = expected or outcome
            _check(who, outcome, expected)
            yield result


def layers_that_fit(case: Case, device: torch.device) -> int:
    """For stock transformers, from its peaks with one and two layers, leaving a twentieth of the card free."""
    one, two = (measure.peak_gib(lambda n=n: _step(*_build(case, n, device))) for n in (1, 2))  # type: ignore[misc]
    return max(1, min(_MOST_LAYERS, 1 + int((0.95 * measure.free_gib() - one) / (two - one))))


def _build(case: Case, layers: int, device: torch.device) -> tuple[Any, Tensor]:
    """Attention is Qwen3-30B-A3B's at its hidden size: heads of 128, twice as wide as the model, and 8 to a key."""
    hidden, width, experts, top_k = case.shape
    heads = max(1, hidden // 64)
    config = transformers.Qwen3MoeConfig(
        vocab_size=case.vocab_size,
        hidden_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 8 if heads % 8 == 0 else heads,
        head_dim=128,
        moe_intermediate_size=width,
        num_experts=experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=True,
        use_cache=False,
    )
    gc.collect()  # the model before this one
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )
        # Of unit size, or attention's output would drown the tokens, and send them all to the same experts.
        torch.nn.init.normal_(model.model.embed_tokens.weight)
        return model.train(), torch.randint(case.vocab_size, (case.batch_size, case.seq_len))


def _step(model: Any, ids: Tensor) -> Tensor:
    model.zero_grad()
    loss = model(ids, labels=ids).loss
    loss.backward()
    return loss.detach()


def _measure(case: Case, layers: int, who: str, compiled: bool, device: torch.device) -> tuple[Result, list[Tensor]]:
    model, ids = _build(case, layers, device)
    if who == "ep_moe":
        parallelize(model)
    if compiled:  # layer by layer, so that one compilation serves them all
        torch.compiler.reset()
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    loss = _step(model, ids)
    first = model.model.layers[0]
    norms = torch.stack([local_tensor(parameter.grad).float().norm() for parameter in model.parameters()])
    samples = (first.self_attn.o_proj.weight, first.mlp.gate.weight, first.mlp.experts.down_proj)
    outcome = [loss, norms, *(local_tensor(parameter.grad).flatten()[: 2**22].float() for parameter in samples)]
    outcome = [tensor.cpu() for tensor in outcome]
    peak = measure.peak_gib(lambda: _step(model, ids))
    ms = measure.microseconds(lambda: _step(model, ids), milliseconds=2000) / 1000
    return Result(who, compiled, layers, ms, 1000 * ids.numel() / ms, peak, loss.item()), outcome


def _check(who: str, outcome: list[Tensor], expected: list[Tensor]) -> None:
    measure.checked_error(who, outcome[:2], expected[:2])
    cosines = [
        torch.cosine_similarity(got, want, 0, eps=0).item() for got, want in zip(outcome[2:], expected[2:], strict=True)
    ]
    if not all(cosine >= _LEAST_COSINE for cosine in cosines):
        raise measure.WrongResultError(
            f"{who}'s gradients have the cosines {cosines}, expected at least {_LEAST_COSINE}"
        )
