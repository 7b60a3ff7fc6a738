"""Keeps the experts evenly loaded: two losses, bias balancing, a capacity, and the counts to watch them by."""

import math
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from ep_moe.integrations.experts import find_experts, use_our_kernels
from ep_moe.integrations.routers import selection_biases, trackers_of, watch_routers
from ep_moe.kernels._runtime import widen
from ep_moe.kernels.load import count_pairs
from ep_moe.moe.recompute import in_backward
from ep_moe.moe.tracker import Forward, Tracker

_Model = TypeVar("_Model", bound=nn.Module)


def track_routing(model: _Model) -> _Model:
    """Let the functions here see the routers of a transformers model that is not parallelized. Returns the model."""
    watch_routers(model)
    watched(model)
    return model


def aux_loss(model: nn.Module) -> Tensor:
    """The balance loss of this rank's last forward pass, as a mean over layers. It is 1 at perfect balance.

    In a layer it is E times the sum over experts of (share of the choices) · (mean probability), without padding.
    """

    def balance(tracker: Tracker, last: Forward, logits: Tensor) -> Tensor:
        # A softmax of log-sigmoids gives each sigmoid's share of their sum.
        probabilities = (F.logsigmoid(logits) if tracker.score == "sigmoid" else logits).softmax(1)
        counts = count_pairs(last.ids, last.padding, logits.shape[1])
        return (probabilities * counts).sum(1) * logits.shape[1] / counts.sum().clamp(min=1)

    return _mean_over_tokens(model, balance)


def router_z_loss(model: nn.Module) -> Tensor:
    """The mean square of the logits' log-sum-exp in this rank's last forward pass, over layers and real tokens."""
    return _mean_over_tokens(model, lambda tracker, last, logits: logits.logsumexp(1).square())


def expert_load(model: nn.Module) -> Tensor:
    """int64 [layers, E]: the training tokens that chose each expert since the last reset. Every rank calls it."""
    return _counts(model)[:, :-1]


def dropped_tokens(model: nn.Module) -> Tensor:
    """int64 [layers]: the choices in `expert_load` that found their expert full. Every rank calls it."""
    return _counts(model)[:, -1]


def reset_load(model: nn.Module) -> None:
    for tracker in trackers_of(model):
        tracker.counts.zero_()


@torch.no_grad()
def update_balance(model: nn.Module, rate: float = 1e-3) -> None:
    """Move each selection bias by `rate`, up where the load is below the mean and down where above. Resets the load.

    Every rank calls it, after the optimizer step.
    """
    if not 0 <= rate < math.inf:
        raise ValueError(f"rate is {rate}, expected a finite number of at least 0")
    trackers = watched(model)
    biases: dict[Any, Tensor] = {router._tracker: bias for router, bias in selection_biases(model).items()}
    if not biases:
        raise ValueError(
            f"no router in {type(model).__name__} has a selection bias: use Router(selection_bias=True), or aux_loss"
        )
    for tracker, counts in zip(trackers, _counts(model), strict=True):
        if (bias := biases.get(tracker)) is not None:
            load = counts[: tracker.num_experts].to(bias.device)
            bias.view(-1)[: len(load)] += rate * (load.sum() - len(load) * load).sign()
    reset_load(model)


def set_capacity(model: _Model, factor: float | None) -> _Model:
    """In training, let an expert take at most `factor` times its even share of a rank's batch. None drops nothing."""
    if factor is not None and not 0 < factor < math.inf:
        raise ValueError(f"factor is {factor}, expected a positive number or None")
    for module in find_experts(model).values():
        use_our_kernels(module)  # they skip an id of -1
    for tracker in watched(track_routing(model)):
        tracker.capacity_factor = factor
    return model


def watched(model: nn.Module) -> list[Tracker]:
    if trackers := trackers_of(model):
        return trackers
    raise ValueError(
        f"{type(model).__name__} has no router that ep_moe can see: expected ep_moe.Router, or a transformers model "
        "that has been through parallelize or track_routing, and whose router returns its choice"
    )


def tie_losses_to_output(model: nn.Module) -> None:
    """FSDP2 starts its backward pass at the model's outputs, so the losses here must pass them even when used alone."""

    trackers = trackers_of(model)

    @torch.compiler.disable
    def forget(module: Any, args: tuple) -> None:
        if not in_backward():  # a layer may be skipped in this pass, and the model may ask for its own losses
            module._zero_of_output = None
            for tracker in trackers:
                tracker.last = None

    @torch.compiler.disable
    def remember(module: Any, args: tuple, output: Any) -> None:
        if outputs := [tensor for tensor in _tensors(output) if tensor.requires_grad]:
            module._zero_of_output = _Zero.apply(*outputs)
            if torch.__version__ < "2.13":  # its FSDP2 misses tensors in dataclasses
                module._get_fsdp_state()._register_pre_backward_hook(outputs)

    model.register_forward_pre_hook(forget)
    model.register_forward_hook(remember)


def _tensors(output: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            yield leaf
        elif is_dataclass(leaf):
            yield from _tensors([getattr(leaf, field.name) for field in fields(leaf)])


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return (None,) * len(ctx.needs_input_grad)


def _mean_over_tokens(model: nn.Module, by_token: Callable[[Tracker, Forward, Tensor], Tensor]) -> Tensor:
    losses = []
    for tracker in watched(model):
        if (last := tracker.last) is None:
            continue
        if last.cut_off and torch.is_grad_enabled():
            raise RuntimeError(
                "the router ran without a graph, as it does under reentrant checkpointing, so this loss would have no "
                "gradient: pass use_reentrant=False"
            )
        logits = widen(last.logits)
        if last.padding is None:
            losses.append(by_token(tracker, last, logits).sum() / max(len(logits), 1))
        else:
            terms = by_token(tracker, last, logits.masked_fill(last.padding, 0)).masked_fill(last.padding[:, 0], 0)
            losses.append(terms.sum() / (~last.padding).sum().clamp(min=1))
    if not losses:
        raise RuntimeError("the model has not run yet: the balancing losses are those of the last forward pass")
    ties = [module.__dict__.get("_zero_of_output") for module in model.modules()]
    mean = torch.stack([loss.to(losses[0].device) for loss in losses]).mean()
    return sum((tie for tie in ties if tie is not None), mean)


def _counts(model: nn.Module) -> Tensor:
    """[layers, E + 1] over all ranks. Layers with fewer experts are filled with zeros before the last column."""
    trackers = watched(model)
    most = max(tracker.num_experts for tracker in trackers)
    rows = [(tracker.counts.to(trackers[0].counts.device), most - tracker.num_experts) for tracker in trackers]
    counts = torch.stack([torch.cat([F.pad(row[:-1], (0, gap)), row[-1:]]) if gap else row for row, gap in rows])
    group = model.process_group if isinstance(model, DistributedDataParallel) else trackers[0].group
    if group is not None and group.size() > 1:
        dist.all_reduce(counts, group=group)
    return counts
