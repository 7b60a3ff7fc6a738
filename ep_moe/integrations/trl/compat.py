"""Every private name of TRL that the package uses, with its reason. tests/integrations/test_trl.py has the canaries.

TRL's one public hook, `rollout_func`, is experimental, serves no tools, and does not reach the loss.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import trl
from torch import Tensor

Batch = dict[str, Tensor]

# The methods that grpo.py overrides, with the parameters that it passes on by position.
OVERRIDDEN = {
    "_get_train_sampler": "dataset",
    "_generate_and_score_completions": "inputs",
    "_generate": "prompts",
    "_generate_single_turn": "prompt_ids images",
    "_tool_call_loop": "",
    "_compute_loss": "model inputs",
    "_get_per_token_logps_and_entropies": "model input_ids attention_mask logits_to_keep batch_size",
    "_save_optimizer_and_scheduler": "output_dir",
    "_load_optimizer_and_scheduler": "checkpoint",
}


class Generated(NamedTuple):
    """The first values that `_generate` returns. The rest differ between releases, and pass through."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    tool_mask: list[list[int]] | None  # 0 for the tokens that a tool wrote
    completions: list[Any]
    logprobs: list[list[float]] | None


def check_release() -> None:
    """TRL would silently stop calling an override whose method it has renamed."""
    for name, parameters in OVERRIDDEN.items():
        method, wanted = getattr(trl.GRPOTrainer, name, None), ["self", *parameters.split()]
        if method is None or list(inspect.signature(method).parameters)[: len(wanted)] != wanted:
            raise ImportError(f"TRL {trl.__version__} has another GRPOTrainer.{name}, expected that of 1.20 or 1.21")


def metric(trainer: Any, name: str) -> list[float]:
    """The values since the last log, which shows their mean. `log_metric` is only for reward functions."""
    return trainer._metrics["train" if trainer.model.training else "eval"][name]


def buffer_of(trainer: Any) -> tuple[int, list[Batch]]:
    """How many batches it has trained on, and those from its last rollouts. No checkpoint of TRL's holds either."""
    return trainer._step, trainer._buffered_inputs or []


def set_buffer(trainer: Any, count: int, batches: list[Batch] | None) -> None:
    """With None, TRL counts again from the optimizer's steps, and generates."""
    trainer._step, trainer._buffered_inputs = count, batches


@contextmanager
def tool_turns_together(trainer: Any) -> Iterator[None]:
    """Only with a vLLM server does a rank without tool calls stay in the loop while the others generate."""
    before = trainer.use_vllm, trainer.vllm_mode
    trainer.use_vllm, trainer.vllm_mode = True, "server"
    try:
        yield
    finally:
        trainer.use_vllm, trainer.vllm_mode = before
