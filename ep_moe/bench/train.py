"""Forward and backward of a whole bf16 model: after `parallelize`, as stock transformers runs it, and with its peers.

With LoRA, every layer is checkpointed, and the other ways take their adapters from PEFT.
"""

import gc
import multiprocessing
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ep_moe.bench import measure
from ep_moe.bench.cases import SHAPES, Shape
from ep_moe.bench.models import MODELS
from ep_moe.bench.peers import version_of
from ep_moe.hf.compat import enable_activation_checkpointing
from ep_moe.hf.experts import matrix_layout
from ep_moe.hf.packed_experts import ENCODERS, pack_experts
from ep_moe.hf.peft_format import split_experts
from ep_moe.parallel.dtensor import local_tensor
from ep_moe.training.adapters import add_lora
from ep_moe.training.parallelize import parallelize
from ep_moe.training.pretrained import from_config

_MOST_LAYERS = 48
_STEPS_TO_GRAPHS = 3  # from then on, ours may run as CUDA graphs
# Rounding sends a few tokens to other experts, so gradients agree in size and direction, not value by value.
_LEAST_COSINE = 0.95
_OTHERS_ATTENTION = {"gpt_oss": "flex_attention"}  # it has no SDPA, and its eager attention would not fit


@dataclass(frozen=True)
class Case:
    shape: Shape = SHAPES["qwen3"]
    vocab_size: int = 151936
    batch_size: int = 4
    seq_len: int = 4096
    layers: int = 10
    documents: tuple[int, int] | None = None  # the least and the most tokens in a packed document
    lora_rank: int | None = None
    family: str = "qwen3_moe"
    quantize: str | None = None  # the other ways get the same weights, widened again
    checked_layers: int | None = None  # if they fit with no more. Ours then runs alone, with an optimizer.
    exact: bool = False  # our mode


CASES = {
    "full": Case(),
    "packed": Case(documents=(512, 512)),
    "packed-16k": Case(batch_size=1, seq_len=16384, documents=(512, 512)),
    "packed-uneven": Case(batch_size=1, seq_len=16384, documents=(32, 992)),
    "small": Case(batch_size=1, seq_len=2048),
    "lora-4k": Case(batch_size=1, layers=48, lora_rank=16),
    "lora-16k": Case(batch_size=1, seq_len=16384, layers=48, lora_rank=16),
    "lora-4k-nf4": Case(batch_size=1, layers=48, lora_rank=16, quantize="nf4"),
    "deepseek-v2-lite": Case(Shape(2048, 1408, 64, 6), 102400, family="deepseek_v2"),
    "gpt-oss-20b": Case(Shape(2880, 2880, 32, 4), 201088, layers=4, family="gpt_oss"),
    "gpt-oss-120b": Case(
        Shape(2880, 2880, 128, 4), 201088, batch_size=1, layers=36, lora_rank=8, family="gpt_oss", quantize="mxfp4",
        checked_layers=2,
    ),
}  # fmt: skip


class Way(NamedTuple):
    who: str  # "transformers", "ep_moe" or a peer
    compiled: bool = False


@dataclass
class Result:
    who: str
    compiled: bool
    layers: int
    ms: float | None = None  # None if it ran out of memory
    tokens_per_second: float | None = None
    peak_gib: float | None = None
    loss: float | None = None


def run_case(case: Case, ways: Sequence[Way], device: torch.device) -> Iterator[Result]:
    """Each way is checked against the first that fits in memory, so ours come last."""
    if case.checked_layers is not None and case.layers > case.checked_layers:
        yield from run_case(replace(case, layers=case.checked_layers), ways, device)
        yield _measure_with_optimizer(case, device)
        return
    expected: list[Tensor] = []
    for way in sorted((way for way in ways if _applies(way, case)), key=lambda way: way.who == "ep_moe"):
        if way.who == "ep_moe" and not expected:
            raise measure.WrongResultError("no other way fits in memory, so nothing can check ours: take fewer layers")
        free_memory()
        try:
            result, outcome = (_measure_apart if way.who == "unsloth" else _measure)(case, way, device)
        except torch.OutOfMemoryError:
            result, outcome = Result(*way, case.layers), []
        if outcome:
            _check(way.who, outcome, expected := expected or outcome)
        yield result


def run_both_modes(case: Case, device: torch.device) -> Iterator[Result]:
    """Ours in plain mode, and then in exact mode, which is checked against it."""
    expected: list[Tensor] = []
    for exact in (False, True):
        free_memory()
        result, outcome = _measure(replace(case, exact=exact), Way("ep_moe"), device)
        _check("exact mode", outcome, expected := expected or outcome)
        yield result


def layers_that_fit(case: Case, device: torch.device) -> int:
    """For stock transformers, from its peaks with one and two layers, leaving a twentieth of the card free."""

    def peak(layers: int) -> float:
        free_memory()
        return measure.peak_gib(lambda: _step(*_build(replace(case, layers=layers), Way("transformers"), device)))

    one, two = peak(1), peak(2)
    return max(1, min(_MOST_LAYERS, 1 + int((0.95 * measure.free_gib() - one) / (two - one))))


def _applies(way: Way, case: Case) -> bool:
    return way.who != "unsloth" or (case.lora_rank is not None and case.family == "qwen3_moe")


def free_memory() -> None:
    """Of the model before this one."""
    gc.collect()
    gc.collect()  # the first frees its autograd graph, which hid cycles
    torch.cuda.empty_cache()


def _config(case: Case) -> Any:
    """Qwen3's attention follows the hidden size: heads of 128, twice as wide as the model, and 8 to a key."""
    hidden, width, experts, top_k = case.shape
    heads = max(1, hidden // 64)
    own = {
        "qwen3_moe": dict(
            num_attention_heads=heads, num_key_value_heads=heads // 8 if heads % 8 == 0 else heads, head_dim=128,
            moe_intermediate_size=width, num_experts=experts, norm_topk_prob=True,
        ),
        "deepseek_v2": MODELS["deepseek-v2-lite"] | dict(moe_intermediate_size=width, n_routed_experts=experts),
        "gpt_oss": dict(intermediate_size=width, num_local_experts=experts),
    }[case.family]  # fmt: skip
    sizes = dict(vocab_size=case.vocab_size, hidden_size=hidden, num_hidden_layers=case.layers, use_cache=False)
    return transformers.AutoConfig.for_model(**own | sizes | dict(model_type=case.family, num_experts_per_tok=top_k))


def _build(case: Case, way: Way, device: torch.device) -> tuple[Any, dict[str, Tensor]]:
    attention = None if way.who == "ep_moe" else _OTHERS_ATTENTION.get(case.family)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            _config(case), dtype=torch.bfloat16, experts_implementation="grouped_mm", attn_implementation=attention
        )
        # Of unit size, or attention's output would drown the tokens, and send them all to the same experts.
        torch.nn.init.normal_(model.model.embed_tokens.weight)
    if case.family == "gpt_oss":  # its wide experts would drown the tokens too, and magnify each flip of the routing
        for layer in model.model.layers:
            layer.mlp.experts.down_proj.detach().div_(4)
    if case.quantize:
        _quantize(model, case.quantize, keep_packed=way.who == "ep_moe")
    return model.train(), _inputs(case, device)


@torch.no_grad()
def _quantize(model: Any, format: str, keep_packed: bool) -> None:
    for layer in model.model.layers:
        if keep_packed:
            pack_experts(layer.mlp.experts, format)
            continue
        *names, transposed = matrix_layout(layer.mlp.experts)
        for weight in (getattr(layer.mlp.experts, name) for name in names):
            for some in (weight.mT if transposed else weight).split(16):
                some.copy_(ENCODERS[format](some).dequantize(some.dtype))


def _inputs(case: Case, device: torch.device) -> dict[str, Tensor]:
    ids = torch.randint(case.vocab_size, (case.batch_size, case.seq_len), device=device)
    inputs = {"input_ids": ids, "labels": ids}
    if case.documents is not None:
        draw, positions = random.Random(0), list[int]()
        while len(positions) < case.seq_len:
            positions += range(draw.randint(*case.documents))
        inputs["position_ids"] = torch.tensor(positions[: case.seq_len], device=device).expand_as(ids)
    return inputs


def _step(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss.detach()


def _measure(case: Case, way: Way, device: torch.device) -> tuple[Result, list[Tensor]]:
    with ExitStack() as patches:
        model, inputs = _prepare(case, way, device, patches)
        for _ in range(_STEPS_TO_GRAPHS if way.who == "ep_moe" else 1):
            loss = _step(model, inputs)
        outcome = _outcome(loss, model, case)
        return _timed(case, way, lambda: _step(model, inputs), loss.item()), outcome


def _measure_apart(case: Case, way: Way, device: torch.device) -> tuple[Result, list[Tensor]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, case, way, device).result()


def _measure_with_optimizer(case: Case, device: torch.device) -> Result:
    """The wide model would not fit, so the check is that the loss of the one batch falls."""
    free_memory()
    torch.manual_seed(0)
    model = from_config(_config(case), dtype=torch.bfloat16, quantize=case.quantize).train()
    torch.nn.init.normal_(local_tensor(model.model.embed_tokens.weight))
    enable_activation_checkpointing(model, use_reentrant=False)
    assert case.lora_rank is not None
    add_lora(model, case.lora_rank)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True)
    inputs, losses = _inputs(case, device), list[Tensor]()

    def step() -> None:
        losses.append(_step(model, inputs))
        optimizer.step()

    for _ in range(_STEPS_TO_GRAPHS):
        step()
    result = _timed(case, Way("ep_moe"), step, losses[0].item())
    if not losses[-1] < losses[0]:
        raise measure.WrongResultError(f"the loss went from {losses[0]} to {losses[-1]}, expected it to fall")
    return result


def _timed(case: Case, way: Way, step: Callable[[], object], loss: float) -> Result:
    peak, ms = measure.peak_gib(step), measure.wall_milliseconds(step)
    return Result(*way, case.layers, ms, 1000 * case.batch_size * case.seq_len / ms, peak, loss)


def _prepare(case: Case, way: Way, device: torch.device, patches: ExitStack) -> tuple[Any, dict[str, Tensor]]:
    if way.who == "unsloth":
        from ep_moe.bench.peers import _unsloth

        _unsloth.patch()
    model, inputs = _build(case, way, device)
    # Liger's loss and norms stand in for Unsloth's own, which only its loader applies.
    if way.who == "liger" or (way.who == "unsloth" and version_of("liger")):
        from ep_moe.bench.peers import _liger

        patches.enter_context(_liger.patched(model))
    if case.lora_rank:
        enable_activation_checkpointing(model, use_reentrant=False)
        _add_adapters(model, way, case.lora_rank)
    if way.who == "ep_moe":
        parallelize(model, exact=case.exact)
    if way.compiled:  # layer by layer, so that one compilation serves them all
        torch.compiler.reset()
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    return model, inputs


def _add_adapters(model: Any, way: Way, rank: int) -> None:
    if way.who == "ep_moe":
        add_lora(model, rank)
    else:
        import peft

        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        settings = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=[], target_parameters=targets)
        peft.get_peft_model(model, settings)
    generator = torch.Generator(model.device).manual_seed(0)
    for factor in _adapters(model, rank, torch.Tensor.detach):  # the same for every way, and none of zeros
        factor.copy_(torch.randn(factor.shape, generator=generator, device=model.device)).mul_(0.02)


def _adapters(model: Any, rank: int, part: Any) -> Iterator[Tensor]:
    """`part(parameter)` of each layer's a [E, r, K] and b [E, N, r], for the first matrix and then the second."""
    for layer in model.model.layers:
        experts = layer.mlp.experts
        if getattr(experts, "lora", None) is not None:
            yield from map(part, experts.lora.parameters())
            continue
        for wrapper in sorted((experts, experts.base_layer), key=lambda wrapper: wrapper.parameter_name, reverse=True):
            a, b = (part(factor["default"].weight) for factor in (wrapper.lora_A, wrapper.lora_B))
            yield from split_experts(a, b, len(a) // rank)


def _outcome(loss: Tensor, model: Any, case: Case) -> list[Tensor]:
    """The loss, the norms of all gradients, and parts of a few."""

    def gradient(parameter: Any) -> Tensor:
        return local_tensor(parameter.grad)

    if case.lora_rank:
        grads = list(_adapters(model, case.lora_rank, gradient))
        samples = grads[:4]
    else:
        grads, layers = list(map(gradient, model.parameters())), model.model.layers
        samples = [gradient(layers[0].self_attn.o_proj.weight), *map(gradient, layers[-1].mlp.parameters())]
    norms = torch.stack([torch.linalg.vector_norm(grad, dtype=torch.float32) for grad in grads])
    return [tensor.cpu() for tensor in (loss, norms, *(grad.flatten()[: 2**22].float() for grad in samples))]


def _check(who: str, outcome: list[Tensor], expected: list[Tensor]) -> None:
    measure.checked_error(who, outcome[:2], expected[:2])
    cosines = [
        torch.cosine_similarity(got, want, 0, eps=0).item() for got, want in zip(outcome[2:], expected[2:], strict=True)
    ]
    if not all(cosine >= _LEAST_COSINE for cosine in cosines):
        raise measure.WrongResultError(
            f"{who}'s gradients have the cosines {cosines}, expected at least {_LEAST_COSINE}"
        )
