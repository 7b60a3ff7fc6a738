"""The trainer's forward pass: what TRL's loss needs of a batch, without its padding and without all its logits.

TRL pads prompts on the left. Here each row starts at position 0, as it did in the Engine.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ep_moe._utils.tensors import cdiv, widen
from ep_moe.hf.documents import transformers_model
from ep_moe.hf.fusion.loss import reduce_logits, target_entropies, target_logprobs
from ep_moe.kernels.dense.cross_entropy import IGNORE_INDEX
from ep_moe.kernels.routing.counts import count_pairs
from ep_moe.moe.module_state import trackers_of
from ep_moe.training.replay import replay_routing


class Scores(NamedTuple):
    """Each is fp32 [B, completion], with 0 for padding."""

    logprobs: Tensor  # at the temperature, as are the entropies
    entropies: Tensor  # 0 unless asked for
    raw_logprobs: Tensor  # at temperature 1, as the Engine reports them. They have no gradient.


class Scorer(NamedTuple):
    temperature: float
    can_pack: bool  # the model keeps the documents of a packed row apart
    pad_to: int  # cuDNN plans its attention anew for each length
    trains_entropy: bool  # or it is only logged

    def __call__(
        self, model: nn.Module, ids: Tensor, mask: Tensor, completion: int, routing: Tensor | None, entropies: bool
    ) -> Scores:
        """`ids` and `mask` are [B, S], and the last `completion` columns are scored.

        `routing` [B, ·, layers, K] is replayed for each row's real tokens.
        """
        rows, columns = mask.nonzero(as_tuple=True)
        positions = mask.cumsum(1)[rows, columns] - 1
        if packs := self.can_pack and len(ids) > 1:
            shape, places = (1, len(rows)), torch.arange(len(rows), device=ids.device)
        else:  # causal attention needs no mask for padding on the right
            length = cdiv(int(positions.max()) + 1, self.pad_to) * self.pad_to
            shape, places = (len(ids), length), rows * length + positions

        def laid_out(values: Tensor, fill: int, at: Tensor = places) -> Tensor:
            flat = values.new_full((shape[0] * shape[1], *values.shape[1:]), fill)
            return flat.index_copy(0, at, values).unflatten(0, shape)

        tokens, first = ids[rows, columns], ids.shape[1] - completion
        scored = (columns >= first).nonzero()[:, 0]
        predictors = places[scored] - 1
        targets = laid_out(tokens[scored], IGNORE_INDEX, predictors)
        inputs = {"position_ids": positions[None]} if packs else {"routing_mask": laid_out(torch.ones_like(tokens), 0)}
        if getattr(transformers_model(model).config.get_text_config(), "output_router_logits", False):
            inputs["output_router_logits"] = False  # type: ignore[assignment]

        def scores(logits: Tensor) -> Tensor:
            logprobs = target_logprobs(logits, targets, self.temperature)
            with torch.no_grad():
                raw = logprobs.detach() if self.temperature == 1 else target_logprobs(logits, targets)
            with torch.set_grad_enabled(self.trains_entropy and torch.is_grad_enabled()):
                spread = target_entropies(logits, targets, self.temperature) if entropies else torch.zeros_like(raw)
            return torch.stack([logprobs, spread, raw], -1)

        if routing is not None:
            routing = laid_out(routing.to(ids.device)[rows, positions], -1).permute(2, 0, 1, 3)
        with nullcontext() if routing is None else replay_routing(model, routing):
            found = reduce_logits(model, scores, input_ids=laid_out(tokens, 0), **inputs).flatten(0, 1)[predictors]
        table = found.new_zeros(len(ids), completion, 3).index_put((rows[scored], columns[scored] - first), found)
        return Scores(*table.unbind(2))


def balance_loss(model: nn.Module) -> Tensor:
    """TRL's, for the last forward pass: Mixtral's loss over the tokens of all layers together, without padding.

    transformers' function would hold a one-hot tensor [layers · tokens, K, experts].
    """
    calls = [call for tracker in trackers_of(model) for call in tracker.calls]
    if any(call.lacks_graph for call in calls):
        raise ValueError("use_reentrant leaves the balance loss no gradient: turn it off, or router_aux_loss_coef")
    experts, top_k = calls[0].logits.shape[1], calls[0].ids.shape[1]
    pairs = torch.stack([count_pairs(call.ids, call.padding, experts) for call in calls]).sum(0)
    probabilities = [F.softmax(widen(call.logits), 1) for call in calls]
    real = [p if call.padding is None else p * ~call.padding for call, p in zip(calls, probabilities, strict=True)]
    total, tokens = torch.stack([p.sum(0) for p in real]).sum(0), pairs.sum() / top_k
    return experts * (pairs / tokens * total / tokens).sum()
