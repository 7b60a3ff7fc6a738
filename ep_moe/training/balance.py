"""Keeps the experts evenly loaded: two losses, bias balancing, a capacity, and the counts to watch them by."""

import math
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ep_moe._utils.fsdp_compat import start_backward_at
from ep_moe._utils.modules import tensors_in
from ep_moe._utils.tensors import widen
from ep_moe._utils.torch_compat import after_backward, backward_retains_graph, in_backward
from ep_moe.hf.experts import use_our_kernels
from ep_moe.hf.routers import selection_biases, watch_routers
from ep_moe.kernels.routing.counts import count_pairs
from ep_moe.moe.module_state import ModuleState, own_state, routers_in, state_of, states_in, trackers_of
from ep_moe.moe.tracker import RouterCall, Tracker, routed_before_graph, seen_in_graph
from ep_moe.parallel.context import ContextGroup
from ep_moe.sharding.split import find_experts

_Model = TypeVar("_Model", bound=nn.Module)


def track_routing(model: _Model) -> _Model:
    """Let the functions here see the routers of a transformers model that is not parallelized. Returns the model."""
    watch_routers(model)
    require_trackers(model)
    return model


def aux_loss(model: nn.Module) -> Tensor:
    """The balance loss of this rank's last forward pass, as a mean over layers. It is 1 at perfect balance.

    In a layer it is E times the sum over experts of (fraction of the pairs) · (mean probability), without padding.
    A layer that ran twice counts as two. With `cp_size` it is that of the whole batch, and every rank calls it.
    """

    def balance(tracker: Tracker, call: RouterCall, logits: Tensor, counts: Tensor | None) -> Tensor:
        counts = count_pairs(call.ids, call.padding, logits.shape[1]) if counts is None else counts
        return (probabilities(tracker, logits) * counts).sum(1) * logits.shape[1] / counts.sum().clamp(min=1)

    def probabilities(tracker: Tracker, logits: Tensor) -> Tensor:
        if (score := tracker.scoring.score) is None:
            name, router = next(pair for pair in routers_in(model).items() if state_of(pair[1]).tracker is tracker)
            raise ValueError(
                f"the weights of {name} ({type(router).__name__}) follow neither a softmax nor a sigmoid of its "
                "logits, nor a score function that it holds, so its balance loss is not known"
            )
        if callable(score):
            scores = score(logits)
            return scores / scores.sum(1, keepdim=True).clamp(min=1e-20)
        # A softmax of log-sigmoids gives each sigmoid's share of their sum.
        return (F.logsigmoid(logits) if score == "sigmoid" else logits).softmax(1)

    calls = _last_pass(model)
    if balanced := [(tracker, call) for tracker, call in calls if not tracker.scoring.fixed_choice]:
        return _mean_over_tokens(model, balanced, balance)
    return _mean_over_tokens(model, calls, lambda tracker, call, logits, counts: 0 * logits[:, 0])


def router_z_loss(model: nn.Module) -> Tensor:
    """The mean square of the logits' log-sum-exp in this rank's last forward pass, over layers and real tokens."""
    return _mean_over_tokens(model, _last_pass(model), lambda _, call, logits, counts: logits.logsumexp(1).square())


def expert_load(model: nn.Module) -> Tensor:
    """int64 [layers, E]: the training tokens that chose each expert since the last reset. Every rank calls it."""
    return _counts(model)[:, :-1]


def dropped_tokens(model: nn.Module) -> Tensor:
    """int64 [layers]: the pairs in `expert_load` that found their expert full. Every rank calls it."""
    return _counts(model)[:, -1]


def reset_load(model: nn.Module) -> None:
    for tracker in trackers_of(model):
        tracker.counts.zero_()
    for state in states_in(model):
        if state.computed is not None:
            state.computed.zero_()


@torch.no_grad()
def update_balance(model: nn.Module, rate: float = 1e-3) -> None:
    """Move each selection bias by `rate`, up where the load is below the mean and down where above. Resets the load.

    Every rank calls it, after the optimizer step.
    """
    if not 0 <= rate < math.inf:
        raise ValueError(f"rate is {rate}, expected a finite number of at least 0")
    trackers = require_trackers(model)
    biases = {state_of(router).tracker: bias for router, bias in selection_biases(model).items()}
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
        use_our_kernels(module)  # which skip the id -1 of a dropped pair
    for tracker in require_trackers(track_routing(model)):
        tracker.capacity_factor = factor
    return model


def require_trackers(model: nn.Module) -> list[Tracker]:
    if trackers := trackers_of(model):
        return trackers
    raise ValueError(
        f"{type(model).__name__} has no router that ep_moe can see: expected ep_moe.Router, or a transformers model "
        "that has been through parallelize or track_routing, and whose router returns its choice"
    )


def anchor_losses_to_output(model: nn.Module) -> None:
    """FSDP2 starts its backward pass at the model's outputs, so even a balancing loss alone must depend on them."""
    state, trackers = own_state(model), trackers_of(model)

    @torch.compiler.disable
    def forget(module: Any, args: tuple) -> None:
        if not in_backward():  # the model may ask for its own losses
            state.anchor = None

    @torch.compiler.disable
    def remember(module: Any, args: tuple, output: Any) -> None:
        if outputs := [tensor for tensor in tensors_in(output) if tensor.requires_grad]:
            state.anchor = OutputAnchor(state, trackers, outputs)
            if torch.__version__ < "2.13":  # its FSDP2 misses tensors in dataclasses
                start_backward_at(module, outputs)
        elif output is None and sys.exc_info()[0] and not in_backward():  # it failed, and no backward pass will come
            for tracker in trackers:
                tracker.release_graph()

    model.register_forward_pre_hook(forget)
    model.register_forward_hook(remember, always_call=True)


class OutputAnchor:
    """A zero that depends on the outputs of the model's last pass, until a backward pass has used up their graph.

    The losses add it to their result. Kept any longer, the graph would keep the model alive through what activation
    checkpointing has saved in it.
    """

    def __init__(self, state: ModuleState, trackers: list[Tracker], outputs: list[Tensor]) -> None:
        self.zero, self._state, self._trackers = _Zero.apply(*outputs), state, trackers
        reached = weakref.WeakMethod(self._reached)
        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(lambda _: method() if (method := reached()) else None)

    def _reached(self) -> None:
        if not backward_retains_graph():
            after_backward(self._release)

    def _release(self) -> None:
        if self._state.anchor is self:
            self._state.anchor = None
            for tracker in self._trackers:
                tracker.release_graph()


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        # `new_zeros` would make deferred logits compute their values.
        return torch.zeros((), dtype=torch.float32, device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return (None,) * len(ctx.needs_input_grad)


def _last_pass(model: nn.Module) -> list[tuple[Tracker, RouterCall]]:
    """The routers' calls in the last call of `model`, or if it is not called itself, of the outermost modules in it."""
    trackers = require_trackers(model)
    if torch.compiler.is_compiling() and not routed_before_graph():
        here = [tracker for tracker in trackers if seen_in_graph(tracker.counts, False)]
        if here and not any(tracker.calls or tracker.traced for tracker in trackers if tracker not in here):
            return [(tracker, call) for tracker in here for call in tracker.traced]
    return _latest(model, trackers)


@torch.compiler.disable
def _latest(model: nn.Module, trackers: list[Tracker]) -> list[tuple[Tracker, RouterCall]]:
    Tracker.collect_traced()
    calls = [(tracker, call) for tracker in trackers for call in tracker.calls]
    if not calls:
        raise RuntimeError("the model has not run yet: the balancing losses are those of the last forward pass")
    inside = set(map(id, [*model.modules(), *trackers]))
    passes = [next(entry for entry in call.stack if entry[0] in inside) for _, call in calls]
    latest = dict(sorted(passes))
    return [call for call, (module, number) in zip(calls, passes, strict=True) if latest[module] == number]


def _mean_over_tokens(
    model: nn.Module,
    calls: list[tuple[Tracker, RouterCall]],
    by_token: Callable[[Tracker, RouterCall, Tensor, Tensor | None], Tensor],
) -> Tensor:
    """`by_token` also gets the whole batch's pairs for each expert, if the call saw only a part of it."""
    losses: list[Tensor] = []
    shares: list[Tensor] = []
    parts = [call for _, call in calls if call.split is not None]
    context = next((call.split.context for call in parts if call.split is not None), None)
    totals = iter(() if context is None else _totals(context, parts))
    for tracker, call in calls:
        if call.lacks_graph and torch.is_grad_enabled():
            raise RuntimeError(
                "the router ran without a graph, as it does under reentrant checkpointing, so this loss would have no "
                "gradient: pass use_reentrant=False"
            )
        logits = widen(call.logits)
        counts, tokens = (None, None) if call.split is None else next(totals)
        real: Tensor | int
        if call.padding is None:
            total, real = by_token(tracker, call, logits, counts).sum(), max(len(logits), 1)
        else:
            by_row = by_token(tracker, call, logits.masked_fill(call.padding, 0), counts)
            total, real = by_row.masked_fill(call.padding[:, 0], 0).sum(), (~call.padding).sum().clamp(min=1)
        (losses if tokens is None else shares).append(total / (real if tokens is None else tokens.clamp(min=1)))
    if context is not None:
        losses += context.sum("a balancing loss", torch.stack(shares)).unbind()
    mean = torch.stack([loss.to(losses[0].device) for loss in losses]).mean()
    return sum((state.anchor.zero for state in states_in(model) if state.anchor is not None), mean)


@torch.compiler.disable
def _totals(context: ContextGroup, calls: list[RouterCall]) -> list[tuple[Tensor, Tensor]]:
    """For each call, over all parts of its batch: the pairs of each expert, and the real tokens."""
    context.order.compare("a balancing loss")
    rows = []
    for ids, logits, padding, *_ in calls:
        tokens = ids.new_full((1,), len(ids), dtype=torch.int64) if padding is None else (~padding).sum(0)
        rows.append(torch.cat([count_pairs(ids, padding, logits.shape[1]), tokens]))
    dist.all_reduce(totals := torch.cat(rows), group=context.group)
    return [(row[:-1], row[-1]) for row in totals.split([len(row) for row in rows])]


def _counts(model: nn.Module) -> Tensor:
    """[layers, E + 1] over all ranks. Layers with fewer experts are filled with zeros before the last column."""
    trackers = require_trackers(model)
    most = max(tracker.num_experts for tracker in trackers)
    rows = [(tracker.counts.to(trackers[0].counts.device), most - tracker.num_experts) for tracker in trackers]
    counts = torch.stack([torch.cat([F.pad(row[:-1], (0, gap)), row[-1:]]) if gap else row for row, gap in rows])
    group = model.process_group if isinstance(model, DistributedDataParallel) else trackers[0].group
    if group is not None and group.size() > 1:
        dist.all_reduce(counts, group=group)
    return counts
