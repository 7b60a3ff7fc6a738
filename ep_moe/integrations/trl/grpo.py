"""TRL's `GRPOTrainer`, with the Engine in place of its generation and our forward pass in place of its own.

Rewards, advantages, losses and batching stay TRL's. What the Engine knows of each row travels in TRL's batches, and so
through its shuffling and splitting. compat.py lists the private methods that are overridden here.
"""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
import transformers
import trl
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ep_moe.hf.documents import keeps_documents_apart
from ep_moe.integrations.trl import compat, resume, settings
from ep_moe.integrations.trl.reference import Reference
from ep_moe.integrations.trl.rollouts import Rollouts, engine_for
from ep_moe.integrations.trl.scoring import Scorer, balance_loss
from ep_moe.moe.lora import BaseLoRA
from ep_moe.moe.module_state import cp_size_of, training_group
from ep_moe.parallel.collectives import fail_together
from ep_moe.training.parallelize import parallelize

_DIFFERENCE = "sampling/sampling_logp_difference"  # as TRL calls it with vLLM
# Our entries in a batch, beside resume.ROUTING.
_SAMPLED = "engine_logprobs"  # [B, ·], from the completion's start; NaN where the Engine wrote no token
_SAMPLED_AT = "engine_step"  # the number of optimizer steps before the rollouts


class GRPOTrainer(trl.GRPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`, and `engine_options` for `Engine.from_model`. Every rank makes one."""

    def __init__(self, *args: Any, engine_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        compat.check_release()
        given = inspect.signature(trl.GRPOTrainer).bind(*args, **kwargs).arguments
        model = given["model"]
        name = model if isinstance(model, str) else model.config.name_or_path
        config = given.get("args") or trl.GRPOConfig(f"{name.split('/')[-1]}-GRPO")
        settings.check_arguments(config, given)
        if isinstance(model, str):
            transformers.set_seed(config.seed)
            options = config.model_init_kwargs or {}
            model = settings.load_model(model, options)
            if given.get("processing_class") is None:
                revision = options.get("revision")
                given["processing_class"] = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        elif config.model_init_kwargs:
            raise ValueError("model_init_kwargs would have no effect, since the model is already loaded")
        elif training_group(model) is None:
            parallelize(model)
        if (cp_size := cp_size_of(model)) > 1:
            raise ValueError(f"cp_size is {cp_size}, but in GRPO each rank trains on rollouts of its own")
        with _changed(config, beta=0.0, model_init_kwargs=None):  # or TRL would make a reference model, and warn
            super().__init__(**given | {"model": model, "args": config})

        self.beta, self.ref_model = config.beta, Reference(self.model) if config.beta else None
        for module in self.model.modules() if config.disable_dropout else ():
            if isinstance(module, BaseLoRA):
                module.dropout = 0.0
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        self.engine = engine_for(self.model, tokenizer, config, engine_options or {})
        end_tokens = [token for token in self.eos_token_ids if token is not None]
        self._rollouts = Rollouts(self.engine, self.model, settings.sampling_params(config, end_tokens))
        trains_entropy = bool(config.entropy_coef or config.use_adaptive_entropy)
        can_pack = keeps_documents_apart(self.model, 1)
        self._scorer = Scorer(config.temperature, can_pack, self.pad_to_multiple_of or 1, trains_entropy)
        self._rows: compat.Batch = {}  # our entries for the rows that TRL is scoring
        self._generations = 0, 0  # an optimizer step, and how often it has generated

    def train(self, *args: Any, **kwargs: Any) -> Any:
        compat.set_buffer(self, 0, None)  # or it would go on with the rollouts of an earlier call
        self._generations = 0, 0
        return super().train(*args, **kwargs)

    def _get_train_sampler(self, dataset: Any = None) -> resume.SeededByEpoch:
        return resume.SeededByEpoch(super()._get_train_sampler(dataset), self)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> compat.Batch:
        with fail_together(training_group(self.model)):
            settings.check_only_text(inputs)
        return super()._generate_and_score_completions(inputs) | self._rows

    def _generate(self, prompts: list[Any]) -> tuple:
        step, count = self.state.global_step, None  # an evaluation repeats, and does not change the training
        if self.model.training:
            count = self._generations[1] if self._generations[0] == step else 0
            self._generations = step, count + 1
        with self._rollouts.awake((self.args.seed, step, count)):
            returned = super()._generate(prompts)
        out = compat.Generated(*returned[: len(compat.Generated._fields)])
        assert out.logprobs is not None
        sampled = [torch.tensor(row) for row in out.logprobs]
        for row, is_own in zip(sampled, out.tool_mask or (), strict=False):
            row[torch.tensor(is_own) == 0] = math.nan
        self._rows = {
            _SAMPLED: pad_sequence(sampled, batch_first=True, padding_value=math.nan).to(self.args.device),
            _SAMPLED_AT: torch.tensor(step),
        }
        tokens = [prompt + completion for prompt, completion in zip(out.prompt_ids, out.completion_ids, strict=True)]
        if (routing := self._rollouts.routing(tokens)) is not None:
            self._rows[resume.ROUTING] = routing
        # TRL's off-policy mask expects them at the temperature. Without any, it takes the trainer's own.
        return returned if self.temperature == 1 else (*out._replace(logprobs=None), *returned[len(out) :])

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any) -> tuple:
        with fail_together(training_group(self.model)):
            if images and any(images):
                raise ValueError("a tool or an environment gave an image, but the Engine takes only text")
        done = self._rollouts.sample(prompt_ids, self.args.process_index)
        return [list(each.token_ids) for each in done], [list(each.logprobs or ()) for each in done], None

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> tuple:
        with compat.tool_turns_together(self):
            return super()._tool_call_loop(*args, **kwargs)

    def _compute_loss(self, model: Any, inputs: compat.Batch) -> Tensor:
        self._rows = inputs
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **of_images: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        is_reference, size = isinstance(model, Reference), batch_size or len(input_ids)
        routing = None if is_reference else self._rows.get(resume.ROUTING)  # the reference chooses its own experts
        parts, balances = [], []
        with model.swapped_in() if is_reference else nullcontext():
            for rows in (slice(start, start + size) for start in range(0, len(input_ids), size)):
                batch = input_ids[rows], attention_mask[rows], logits_to_keep
                replayed = None if routing is None else routing[rows]
                with self.accelerator.autocast():
                    parts.append(self._scorer(self.model if is_reference else model, *batch, replayed, compute_entropy))
                if compute_aux_loss:
                    balances.append(balance_loss(self.model))
        logprobs, entropies, raw_logprobs = map(torch.cat, zip(*parts, strict=True))
        if not is_reference and self._rows[_SAMPLED_AT] == self.state.global_step:  # the weights are still the Engine's
            self._log_difference(raw_logprobs.detach(), attention_mask[:, -logits_to_keep:])
        return logprobs, entropies if compute_entropy else None, torch.stack(balances).mean() if balances else None

    def _log_difference(self, logprobs: Tensor, mask: Tensor) -> None:
        sampled = self._rows[_SAMPLED]
        sampled = F.pad(sampled, (0, logprobs.shape[1] - sampled.shape[1]), value=math.nan)  # or cuts it
        known = mask.bool() & ~sampled.isnan()
        differences = (logprobs - sampled).abs().where(known, 0)
        own = torch.stack([differences.max(), differences.sum(), known.sum()])
        largest, total, count = self.accelerator.gather(own[None]).unbind(1)
        earlier = compat.metric(self, f"{_DIFFERENCE}/max")
        earlier[:] = [max([largest.max().item(), *earlier])]  # TRL would log the mean of the maxima
        compat.metric(self, f"{_DIFFERENCE}/mean").append((total.sum() / count.sum().clamp(min=1)).item())

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        resume.save_rollouts(self, output_dir)  # first, since what follows makes the folder a checkpoint
        super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        resume.load_rollouts(self, checkpoint)


@contextmanager
def _changed(config: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(config, name) for name in values}
    vars(config).update(values)
    try:
        yield
    finally:
        vars(config).update(before)
