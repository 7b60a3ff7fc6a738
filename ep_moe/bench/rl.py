"""What reinforcement learning costs on one GPU, at Qwen3-30B-A3B's widths with random weights.

Each function yields its figures as it has them, by name, after a check of the results.
"""

import math
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import tokenizers
import torch
import transformers
from huggingface_hub import constants

from ep_moe.bench import generate, measure, models, train
from ep_moe.engine import Completion, Engine, SamplingParams
from ep_moe.hf.fusion.loss import token_logprobs
from ep_moe.models.exact import make_exact
from ep_moe.parallel.dtensor import local_tensor
from ep_moe.training.adapters import add_lora
from ep_moe.training.pretrained import from_config
from ep_moe.training.replay import replay_routing

Figures = Iterator[tuple[str, float]]

MODEL = "qwen3-30b-a3b"
_LORA_RANK = 16
_FULL_LAYERS = 10  # the trainer's weights and the Engine's copy both fit
_BLOCK_SIZE = 64  # the Engine's default
_REPEATS = 3
_DIFFERENCE = "sampling/sampling_logp_difference"


@dataclass(frozen=True)
class Batch:
    """Of one GRPO step."""

    prompts: int = 8
    generations: int = 8  # for each prompt
    prompt_tokens: int = 256
    new_tokens: int = 256
    rows_in_a_pass: int = 16


BATCH = Batch()


def generation_cost(layers: int | None, device: torch.device) -> Figures:
    """The `mixed` job in both modes, on the same weights. Each is checked against transformers."""
    model = models.random_model(MODEL, device, **_with_layers(layers))
    job, no_floor = generate.JOBS["mixed"], generate.Rates(math.inf, math.inf)
    plain = generate.run_job(model, job, no_floor, 0)
    yield "plain new tokens/s", plain.new_tokens_per_second
    make_exact(model)
    exact = generate.run_job(model, job, no_floor, 0)
    yield "exact new tokens/s", exact.new_tokens_per_second
    yield "cost, %", 100 * (exact.seconds / plain.seconds - 1)


def training_cost(layers: int | None, device: torch.device) -> Figures:
    """The `full` case in both modes."""
    case, times = replace(train.CASES["full"], layers=layers or train.CASES["full"].layers), []
    for mode, result in zip(("plain", "exact"), train.run_both_modes(case, device), strict=True):
        assert result.ms is not None and result.peak_gib is not None
        times.append(result.ms)
        yield f"{mode} ms", result.ms
        yield f"{mode} peak GiB", result.peak_gib
    yield "cost, %", 100 * (times[1] / times[0] - 1)


def full_update(layers: int | None, exact: bool) -> Figures:
    model = random_model(layers or _FULL_LAYERS, exact)
    yield from update_times(model, _engine(model))


def adapter_update(layers: int | None, exact: bool) -> Figures:
    model = _with_adapters(layers, exact)
    yield from update_times(model, _engine(model))


def update_times(model: Any, engine: Engine) -> Figures:
    """The trained weights change before each update, and the Engine must then agree with the trainer again."""
    trained = [local_tensor(p) for p in model.parameters() if p.requires_grad]
    yield "trained parameters, millions", sum(map(torch.Tensor.numel, trained)) / 1e6
    yield "cache tokens", engine.cache_tokens
    engine.update_weights(model)
    engine.wake()
    before = _sample(engine)
    for weight in trained:
        weight.add_(torch.randn_like(weight), alpha=0.02 if weight.dtype == torch.float32 else 0.004)
    yield "update ms", median(_milliseconds(lambda: engine.update_weights(model)) for _ in range(_REPEATS))
    after = _sample(engine)
    if after.logprobs == before.logprobs:
        raise measure.WrongResultError("the update has changed nothing")
    _check_against_trainer(model, after, engine.exact)
    engine.sleep()
    engine.wake()  # the first one moves the cache, and so captures the graphs again
    sleeps, wakes = zip(
        *[(_milliseconds(engine.sleep), _milliseconds(engine.wake)) for _ in range(_REPEATS)], strict=True
    )
    if _sample(engine) != after:
        raise measure.WrongResultError("the Engine answers differently after it has slept")
    yield "sleep ms", median(sleeps)
    yield "wake ms", median(wakes)


def grpo_step(layers: int | None, exact: bool, keep: Callable[[tuple[Any, Engine]], None]) -> Figures:
    """The second of two steps, which has trained adapters and AdamW's state. `keep` gets the model and its Engine."""
    import datasets  # type: ignore[import-untyped]
    import trl

    from ep_moe.integrations.trl import GRPOTrainer

    constants.HF_HUB_DISABLE_TELEMETRY = True  # or TRL would report the run to the Hub
    model, moments = _with_adapters(layers, exact), list[float]()
    words, draw = [f"w{token}" for token in range(model.config.vocab_size)], random.Random(0)
    texts = [" ".join(draw.choices(words, k=BATCH.prompt_tokens)) for _ in range(2 * BATCH.prompts)]

    def note_time(*unused: Any, **also_unused: Any) -> None:
        _synchronize()
        moments.append(time.perf_counter())

    def even_tokens(completion_ids: list[list[int]], **unused: Any) -> list[float]:
        note_time()
        return [sum(token % 2 == 0 for token in row) / len(row) for row in completion_ids]

    clock = transformers.TrainerCallback()
    clock.on_step_begin = clock.on_step_end = note_time
    with tempfile.TemporaryDirectory() as folder:
        args = trl.GRPOConfig(
            folder, max_steps=2, per_device_train_batch_size=BATCH.rows_in_a_pass, num_generations=BATCH.generations,
            gradient_accumulation_steps=BATCH.prompts * BATCH.generations // BATCH.rows_in_a_pass,
            max_completion_length=BATCH.new_tokens, generation_kwargs={"eos_token_id": []}, learning_rate=1e-4,
            logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True,
            use_cpu=model.device.type == "cpu",
        )  # fmt: skip
        trainer = GRPOTrainer(
            model, even_tokens, args, datasets.Dataset.from_dict({"prompt": texts}), callbacks=[clock],
            processing_class=_tokenizer(words), engine_options=_engine_options(),
        )  # fmt: skip
        trainer.remove_callback(transformers.PrinterCallback)
        peak = measure.peak_gib(trainer.train)
    logs, (start, sampled, end) = trainer.state.log_history[:2], moments[3:]
    for log in logs:
        _check_difference(log[f"{_DIFFERENCE}/mean"], exact)
        if not 0 < log["grad_norm"] < math.inf:
            raise measure.WrongResultError(f"the gradient's norm is {log['grad_norm']}")
    yield "new tokens", logs[1]["completions/mean_length"] * BATCH.prompts * BATCH.generations
    yield "step s", end - start
    yield "of which rollouts, s", sampled - start
    yield "peak GiB", peak
    yield "largest difference", max(log[f"{_DIFFERENCE}/max"] for log in logs)
    yield "mean difference", logs[1][f"{_DIFFERENCE}/mean"]
    keep((model, trainer.engine))


def random_model(layers: int | None, exact: bool) -> Any:
    """For training, in bf16. Its embeddings have unit size, or all tokens would take the same experts."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**models.MODELS[MODEL] | _with_layers(layers), eos_token_id=None)
    model = from_config(config, dtype=torch.bfloat16, exact=exact)
    torch.nn.init.normal_(local_tensor(model.model.embed_tokens.weight))
    return model


def _with_adapters(layers: int | None, exact: bool) -> Any:
    return add_lora(random_model(layers, exact), _LORA_RANK, targets="all")


def _with_layers(layers: int | None) -> dict[str, Any]:
    return {} if layers is None else {"num_hidden_layers": layers}


def _engine_options() -> dict[str, Any]:
    rows, longest = BATCH.prompts * BATCH.generations, BATCH.prompt_tokens + BATCH.new_tokens
    return {"max_batch_size": rows, "max_seq_len": longest, "cache_tokens": rows * (longest + _BLOCK_SIZE)}


def _engine(model: Any) -> Engine:
    return Engine.from_model(model, **_engine_options())


def _tokenizer(words: list[str]) -> Any:
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: token for token, word in enumerate(words)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=words[-1])


def _sample(engine: Engine) -> Completion:
    params = SamplingParams(max_tokens=min(BATCH.new_tokens, 32), seed=0, logprobs=True, routing=True, ignore_eos=True)
    return engine.generate([list(range(min(BATCH.prompt_tokens, 32)))], params)[0]


@torch.no_grad()
def _check_against_trainer(model: Any, done: Completion, exact: bool) -> None:
    assert done.routing is not None
    tokens = torch.tensor([done.prompt_token_ids + done.token_ids], device=model.device)
    with replay_routing(model, done.routing[:, None].masked_fill(torch.tensor(exact), -1)):  # exact mode needs none
        logprobs = token_logprobs(model, tokens)[0, -len(done.token_ids) :].cpu()
    _check_difference((logprobs - torch.tensor(done.logprobs)).abs().mean().item(), exact)


def _check_difference(mean: float, exact: bool) -> None:
    if not mean <= (limit := 0 if exact else models.LOGPROB_TOLERANCE):
        raise measure.WrongResultError(f"the Engine's log-probabilities are {mean} from the trainer's, over {limit}")


def _milliseconds(call: Callable[[], object]) -> float:
    _synchronize()
    start = time.perf_counter()
    call()
    _synchronize()
    return 1000 * (time.perf_counter() - start)


def _synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
