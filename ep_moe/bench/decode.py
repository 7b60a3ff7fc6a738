"""Decode steps of a whole model with random weights: the Engine, transformers' `generate`, and the floor."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.bench import measure
from ep_moe.engine import Completion, Engine, SamplingParams
from ep_moe.engine.cache_sizes import cache_bytes
from ep_moe.engine.scheduler import Limits
from ep_moe.models.decoder import Decoder
from ep_moe.models.families import build_model
from ep_moe.models.loading.loader import allocate
from ep_moe.models.loading.vocabulary import Vocabulary
from ep_moe.models.loading.weight_map import weight_slices
from ep_moe.moe import Experts
from ep_moe.training.replay import replay_routing

# fmt: off
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096,
         "mscale": 0.707, "mscale_all_dim": 0.707}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": dict(
        model_type="qwen3_moe", num_hidden_layers=48, hidden_size=2048, vocab_size=151936, num_attention_heads=32,
        num_key_value_heads=4, head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
        norm_topk_prob=True, max_position_embeddings=40960, rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    ),
    "deepseek-v2-lite": dict(
        model_type="deepseek_v2", num_hidden_layers=27, hidden_size=2048, vocab_size=102400, num_attention_heads=16,
        q_lora_rank=None, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
        first_k_dense_replace=1, intermediate_size=10944, n_routed_experts=64, n_shared_experts=2,
        num_experts_per_tok=6, moe_intermediate_size=1408, max_position_embeddings=163840, rope_parameters=_YARN,
    ),
}
# fmt: on

_STEP_TOKENS, _BLOCK_SIZE = 8192, 64
_TIMED_STEPS, _STOCK_STEPS, _WARM_UP = 32, 8, 4
_LOGPROB_TOLERANCE = 0.1  # of the mean difference: rounding gives a fraction of it, and a wrong model about 4


@dataclass(frozen=True)
class DecodeResult:
    ms: float
    eager_ms: float
    transformers_ms: float
    floor_ms: float
    experts_read: float  # in a layer and step, on average
    prefill_tokens_per_second: float
    logprob_error: float


class _Run(NamedTuple):
    completions: list[Completion]
    ms: float
    positions: Tensor  # [timed steps, requests]: the token that each step ran
    prefill_seconds: float


def random_model(name: str, device: torch.device, **overrides: Any) -> Decoder:
    """Each matrix keeps the scale of its input, so that tokens stay apart and spread over the experts."""
    config = transformers.AutoConfig.for_model(**MODELS[name] | overrides, eos_token_id=None)
    model = build_model(config)
    generator = torch.Generator(device).manual_seed(0)
    for key in model.state_dict():
        weight = allocate(model, key, device, torch.bfloat16)
        if weight.ndim == 1:
            weight.fill_(1)
        else:
            weight.normal_(0, 1 if "embed" in key else weight.shape[-1] ** -0.5, generator=generator)
    return model


def run_decode(model: Decoder, batch: int, context: int, bytes_per_us: float) -> DecodeResult:
    prompts = torch.randint(model.config.vocab_size, (batch, context), generator=torch.Generator().manual_seed(0))
    eager, graphed = (run_engine(model, prompts, cuda_graphs) for cuda_graphs in (False, True))
    if eager.completions != graphed.completions:
        raise measure.WrongResultError("graph replay and eager steps give different tokens or log-probabilities")
    step_bytes, experts_read = _bytes_of_a_step(model, graphed)
    stock = _stock_model(model)
    return DecodeResult(
        ms=graphed.ms,
        eager_ms=eager.ms,
        transformers_ms=_stock_ms(stock, prompts),
        floor_ms=step_bytes / bytes_per_us / 1000,
        experts_read=experts_read,
        prefill_tokens_per_second=prompts.numel() / graphed.prefill_seconds,
        logprob_error=_checked_logprobs(stock, graphed.completions[-1]),
    )


def run_engine(model: Decoder, prompts: Tensor, cuda_graphs: bool) -> _Run:
    """By the host's clock, over steps in which every request decodes."""
    batch, context = prompts.shape
    # The first request already decodes while the last one's prompt runs.
    new_tokens = cdiv(prompts.numel(), _STEP_TOKENS - batch) + 2 * _WARM_UP + _TIMED_STEPS
    longest = context + new_tokens
    limits = Limits(batch, _STEP_TOKENS, longest, _BLOCK_SIZE, batch * (cdiv(longest, _BLOCK_SIZE) + 1))
    vocabulary = Vocabulary(model.config.vocab_size)
    engine = Engine(model, vocabulary, limits, None, reuse_prefixes=False, cuda_graphs=cuda_graphs)
    params = SamplingParams(temperature=0, max_tokens=new_tokens, logprobs=True, routing=True)
    times, positions = [], []
    done: dict[int, Completion] = {}
    start = time.perf_counter()
    for progress in engine._steps(prompts, params):
        if len(progress) == batch:
            times.append(time.perf_counter())
            positions.append([len(request.tokens) - 2 for request, _ in sorted(progress, key=lambda p: p[0].index)])
        done |= {request.index: completion for request, completion in progress if completion}
    ms = 1000 * (times[_WARM_UP + _TIMED_STEPS] - times[_WARM_UP]) / _TIMED_STEPS
    timed = torch.tensor(positions[_WARM_UP + 1 :][:_TIMED_STEPS])
    return _Run([done[index] for index in range(batch)], ms, timed, times[0] - start)


def _bytes_of_a_step(model: Decoder, run: _Run) -> tuple[float, float]:
    """The dense weights, the experts that were really chosen and the cached tokens, each read once."""
    stacks = [module for module in model.modules() if isinstance(module, Experts)]
    expert_bytes = sum(stack[0].nbytes for stack in stacks[0].parameters())
    unread = len(stacks) * stacks[0].num_experts * expert_bytes + model.embed_tokens.weight.nbytes
    dense_bytes = sum(weight.nbytes for weight in model.parameters()) - unread
    by_request = zip(run.completions, run.positions.T, strict=True)
    ids = torch.cat([done.routing[:, steps] for done, steps in by_request if done.routing is not None], 2)
    experts_read = 1 + (ids.sort().values.diff() != 0).sum(2).double().mean().item()
    cached_bytes = (run.positions + 1).sum(1).double().mean().item() * cache_bytes(model, 1)[0]
    return dense_bytes + len(stacks) * experts_read * expert_bytes + cached_bytes, experts_read


def _stock_model(model: Decoder) -> Any:
    """transformers' model on the same memory: a second copy of the weights would not fit."""
    with torch.device("meta"):
        stock = transformers.AutoModelForCausalLM.from_config(model.config, dtype=torch.bfloat16)
    views = {
        name: model.get_parameter(piece.target)[slice(None) if piece.slots else piece.rows]
        for name, piece in weight_slices(model)
    }
    stock.load_state_dict(views, assign=True)
    stock.model.rotary_emb = type(stock.model.rotary_emb)(model.config).to(stock.device)
    return stock.eval()


class _Clock(list[float]):
    """A streamer for `generate`, which hands it each step's tokens on the host."""

    def put(self, tokens: Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def _stock_ms(stock: Any, prompts: Tensor) -> float:
    clock, prompts = _Clock(), prompts.to(stock.device)
    stock.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=_WARM_UP + _STOCK_STEPS, do_sample=False,
        prefill_chunk_size=cdiv(_STEP_TOKENS, len(prompts)), streamer=clock,
    )  # fmt: skip
    return 1000 * torch.tensor(clock[_WARM_UP:], dtype=torch.float64).diff().median().item()


@torch.no_grad()
def _checked_logprobs(stock: Any, done: Completion) -> float:
    """Against transformers' on the same tokens, with the same experts: near-ties would flip them."""
    assert done.routing is not None
    tokens, new = torch.tensor([done.prompt_token_ids + done.token_ids], device=stock.device), len(done.token_ids)
    with replay_routing(stock, done.routing[:, None]):
        logits = stock(tokens, logits_to_keep=new + 1).logits[0, :-1]
    expected = logits.float().log_softmax(1)[range(new), done.token_ids].cpu()
    error = (torch.tensor(done.logprobs) - expected).abs().mean().item()
    if not error <= _LOGPROB_TOLERANCE:
        raise measure.WrongResultError(f"log-probabilities are {error} from transformers', over {_LOGPROB_TOLERANCE}")
    return error
