"""One training step and one evaluation, each the same whatever the number of ranks."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ep_moe.trainer.backends import Backend
from ep_moe.trainer.data.packing import IGNORED, Batch, Sequences
from ep_moe.trainer.data.unpacking import empty_batch, unpack
from ep_moe.trainer.recipe import Recipe
from ep_moe.training import balance


class NotFiniteError(Exception):
    """Raised on every rank."""


@dataclass
class Trainer:
    backend: Backend
    recipe: Recipe
    micro_batch_size: int
    device: torch.device
    unpacks: bool  # for a model that would carry state from one packed document to the next

    def step(self, step: int, data: Sequences) -> tuple[dict[str, float], Tensor]:
        """Take step number `step`, counting from 1. Return its figures, and its load [layers, E]."""
        model, recipe, began = self.backend.model, self.recipe, time.perf_counter()
        places = range((step - 1) * recipe.batch_size, step * recipe.batch_size)
        batches = self._passes(data.batch(map(data.shuffled, share)) for share in self._own_shares(places))
        targets, tokens = self._total(sum(torch.stack([_count(batch), batch.real.sum()]) for batch in batches))
        sums = torch.zeros(3, device=self.device)
        for batch in batches:
            # The ranks' losses are averaged, and every target weighs the same, whichever rank has it.
            loss = self._summed_loss(batch) * (dist.get_world_size() / targets)
            share = batch.real.sum().item() * dist.get_world_size() / tokens if self.unpacks else 1 / len(batches)
            aux = balance.aux_loss(model) * share
            total = loss + recipe.aux_loss * aux if recipe.aux_loss else loss
            if recipe.z_loss:
                total = total + recipe.z_loss * balance.router_z_loss(model) * share
            self.backend.backward(total, batch is batches[-1])
            sums += torch.stack([total, loss, aux]).detach()
        mean_total, mean_loss, mean_aux = self._total(sums / dist.get_world_size())
        _check_finite("loss", mean_total, step)
        figures = {"loss": mean_loss, "aux_loss": mean_aux, "lr": recipe.lr_at(step)}
        if (norm := self.backend.update(figures["lr"])) is not None:
            _check_finite("gradient", norm, step)
            figures["grad_norm"] = norm

        load = balance.expert_load(model).cpu()
        figures["imbalance"] = (load.amax(1) / load.double().mean(1)).max().item()
        if recipe.capacity_factor is not None:
            figures["dropped"] = balance.dropped_tokens(model).sum().item() / load.sum().item()
        if recipe.bias_rate:
            balance.update_balance(model, recipe.bias_rate)
        balance.reset_load(model)
        return figures | {"tokens_per_second": tokens / (time.perf_counter() - began)}, load

    @torch.no_grad()
    def evaluate(self, data: Sequences, gives_up: Callable[[], object]) -> float | None:
        """The mean loss of all targets, or None once `gives_up`, which must agree on all ranks, is true."""
        self.backend.model.eval()
        together = self.micro_batch_size * dist.get_world_size()
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        try:
            # Ranks that run out of sequences go on with padding, to serve their experts.
            for share in self._own_shares(range(math.ceil(len(data) / together) * together)):
                if gives_up():
                    return None
                for batch in self._passes([data.batch(share)]):
                    sums += torch.stack([self._summed_loss(batch), _count(batch).to(self.device)])
        finally:
            self.backend.model.train()
        loss, targets = self._total(sums)
        return loss / targets

    def _passes(self, batches: Iterable[Batch]) -> list[Batch]:
        """Equally many on all ranks."""
        if not self.unpacks:
            return list(batches)
        passes = unpack(batches, self.micro_batch_size * self.recipe.seq_len)
        most = torch.tensor(len(passes), device=self.device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return passes + [empty_batch() for _ in range(int(most) - len(passes))]

    def _own_shares(self, places: range) -> list[range]:
        size = self.micro_batch_size
        starts = range(dist.get_rank() * size, len(places), dist.get_world_size() * size)
        return [places[start : start + size] for start in starts]

    def _summed_loss(self, batch: Batch) -> Tensor:
        ids, targets, positions, real = (field.to(self.device) for field in batch)
        isolation = {"position_ids": positions} if self.recipe.isolate_documents and not self.unpacks else {}
        logits = self.backend.model(input_ids=ids, routing_mask=real, use_cache=False, **isolation).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum")

    def _total(self, values: Any) -> list[float]:
        values = values.to(self.device)
        dist.all_reduce(values)
        return values.tolist()


def _count(batch: Batch) -> Tensor:
    return (batch.targets != IGNORED).sum()


def _check_finite(name: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise NotFiniteError(f"the {name} is not finite at step {step}: the run stops there, and its checkpoint stands")
