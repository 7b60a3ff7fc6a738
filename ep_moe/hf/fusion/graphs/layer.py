"""Decides when a layer gets a graph, captures it, and replays it."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ep_moe._utils import torch_compat
from ep_moe._utils.cuda_graphs import GraphedFunction, GraphPool, addresses_of
from ep_moe._utils.torch_compat import version_of
from ep_moe.hf.compat import collected_outputs, collecting_apart, is_checkpointed
from ep_moe.hf.experts import is_experts, matrix_layout, matrix_shape
from ep_moe.hf.fusion.graphs.arguments import Arguments, arguments_of
from ep_moe.hf.fusion.graphs.contents import Contents, Slot
from ep_moe.hf.fusion.norms import FUSED_LAYER
from ep_moe.hf.routers import deferred_routing
from ep_moe.kernels.routing.workspace import current_workspace_manager
from ep_moe.moe.module_state import own_state, state_of

GRAPHED = "layer as a CUDA graph"  # as `fused_parts` names it

# Capturing waits until the optimizer has its state, so that the peak of memory is known, and until a shape recurs.
_EAGER_STEPS = 2
_MAX_GRAPHS = 8  # for a layer
_MAX_WAITING = 64  # shapes that are remembered while they have no graph
# Python takes as long for a layer as an H100 does for this many products in the forward pass, with their backward.
_HOST_WORK = 5.5e11
_COPY_WORK = 350  # in the same unit: copying one parameter's gradient out of the graph
_CAST_WORK = 5 * _COPY_WORK  # the same in fp32, with the casts of the parameter and of its gradient
_PLAIN = (Tensor, nn.Parameter, DTensor)


def graph_layers(model: nn.Module, pool: GraphPool, casts: bool) -> None:
    """For what the user calls of a fused model that runs whole on one GPU. With `casts`, in mixed precision."""
    layers = [module for module in model.modules() if FUSED_LAYER in state_of(module).fused]
    steps = _Steps(pool)
    for layer in layers:
        state = own_state(layer)
        state.graphs, state.graph_tokens = LayerGraphs(steps, casts), _max_tokens(layer, casts)
    if layers:
        model.register_forward_pre_hook(steps.begin_pass)
        model.register_forward_hook(steps.end_pass, always_call=True)


@dataclass(eq=False)
class _Steps:
    """Counts the model's training steps, however many passes each has."""

    pool: GraphPool
    count: int = 0
    in_pass: bool = False
    generation: int = 0  # of the layers' graphs, which are captured together so that they share no activations
    is_outdated: bool = False  # a layer has dropped its graphs
    _version: int = -1

    @torch.compiler.disable
    def begin_pass(self, model: nn.Module, args: tuple) -> None:
        self.pool.release()
        self.in_pass = torch.is_grad_enabled()
        self.generation, self.is_outdated = self.generation + self.is_outdated, False
        trained = next((p for p in model.parameters() if p.requires_grad and p.is_leaf), None) if self.in_pass else None
        if trained is not None:
            self.count += trained.grad is None or version_of(trained) != self._version
            self._version = version_of(trained)

    @torch.compiler.disable
    def end_pass(self, *unused: object) -> None:
        self.pool.release()
        self.in_pass = False


class _Call(NamedTuple):
    layer: nn.Module
    forward: Callable
    slots: list[Slot]  # of the inputs that follow the arguments', and then of the weights
    arguments: Arguments
    inputs: list[Tensor]  # the arguments' tensors come first
    weights: list[Tensor]


class _Graph(NamedTuple):
    function: GraphedFunction
    routers: list[Callable[[Tensor, Tensor], None]]  # each tells a tracker of its ids and logits
    collected: list[str]  # the key of each tensor that the model's caller has asked for
    finish: Callable[..., None] | None  # updates the KV cache


class LayerGraphs:
    """One layer's graphs, by the shapes of its arguments."""

    def __init__(self, steps: _Steps, casts: bool) -> None:
        self._steps, self._casts = steps, casts
        self._generation = steps.generation
        self._contents: Contents | None = None
        self._weights_key: object = None
        self._graphs: dict[Hashable, _Graph | None] = {}  # None where the capture was refused
        self._waiting: dict[Hashable, set[int]] = {}  # the steps in which such a call was seen

    def __reduce__(self) -> tuple:
        return LayerGraphs, (self._steps, self._casts)

    def run(self, forward: Callable, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """`forward(layer, *args, **kwargs)`."""
        if len(args) == 1 and self._suits(layer, args[0]) and (arguments := arguments_of(layer, args[0], kwargs)):
            if self._contents is None or not self._contents.is_current(layer):
                self._forget(layer)
                self._contents, self._weights_key = Contents(layer, self._casts), None
                if not self._contents.is_known:
                    own_state(layer).graph_tokens = 0  # so that torch.compile takes it
            if (contents := self._contents).can_be_graphed():
                inputs = [*arguments.tensors, *(table[name].clone() for table, name in contents.biases)]
                inputs += [table[name] for table, name in contents.casts]
                weights = [table[name] for table, name in contents.weights]
                slots = contents.biases + contents.casts + contents.weights
                call = _Call(layer, forward, slots, arguments, inputs, weights)
                if graph := self._graph_for(call):
                    return _replay(graph, call)
        return forward(layer, *args, **kwargs)

    def _suits(self, layer: nn.Module, x: Any) -> bool:
        if not torch.is_grad_enabled() or type(x) is not Tensor or x.device != self._steps.pool.device:
            return False
        is_watched = (
            torch_compat.in_dispatch_mode()
            or torch_compat.in_function_mode()
            or torch_compat.in_func_transform()
            or torch_compat.has_global_hooks()
            or torch.is_anomaly_enabled()
            or (torch_compat.has_saved_tensor_hooks() and not is_checkpointed(layer))
        )
        if is_watched or torch_compat.in_backward() or current_workspace_manager() is not None:
            return False
        return x.numel() > 0 and self._steps.pool.is_usable()

    def _forget(self, layer: nn.Module) -> None:
        """All layers then start again, in the next pass."""
        self._steps.is_outdated |= any(self._graphs.values()) and self._generation == self._steps.generation
        self._graphs, self._waiting, self._generation = {}, {}, self._steps.generation
        _report(layer, False)

    def _graph_for(self, call: _Call) -> _Graph | None:
        layer, weights, x, steps = call.layer, call.weights, call.inputs[0], self._steps
        if not all(type(weight) in _PLAIN for weight in weights):
            return None
        with torch_compat.without_torch_function():
            weights_key = addresses_of(weights), [(w.dtype, w.shape, w.stride(), w.requires_grad) for w in weights]
        if weights_key != self._weights_key or self._generation != steps.generation:
            self._forget(layer)
            self._weights_key, own_state(layer).graph_tokens = weights_key, _max_tokens(layer, self._casts)
        if x.numel() > own_state(layer).graph_tokens * x.shape[-1]:
            return None
        keep = not torch_compat.has_saved_tensor_hooks()
        shapes = [(tensor.dtype, tensor.shape, tensor.requires_grad) for tensor in call.inputs]
        key = call.arguments.key, keep, _numerics(x.device), *collected_outputs(), *shapes
        if key in self._graphs or len(self._graphs) == _MAX_GRAPHS or not steps.in_pass:
            return self._graphs.get(key)
        seen = self._waiting[key] = self._waiting.pop(key, set()) | {steps.count}
        if len(self._waiting) > _MAX_WAITING:
            del self._waiting[next(iter(self._waiting))]
        if len(seen) > _EAGER_STEPS:
            self._graphs[key] = _capture(steps.pool, call, keep) if steps.pool.has_room() else None
            _report(layer, any(self._graphs.values()))
        return self._graphs.get(key)


def _capture(pool: GraphPool, call: _Call, keep: bool) -> _Graph | None:
    slots, count, found = call.slots, len(call.arguments.tensors), list[Any]()

    def function(inputs: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        """The layer's output, each router's ids and logits, what transformers collects, and what goes to the cache."""
        originals = [table[name] for table, name in slots]
        kwargs, cache = call.arguments.with_tensors(inputs[:count])
        _fill(slots, inputs[count:] + weights)
        try:
            with deferred_routing() as routed, collecting_apart() as collected:
                output = call.forward(call.layer, inputs[0], **kwargs)
        finally:
            _fill(slots, originals)
        found[:] = [each.report for each in routed], [key for key in collected for _ in collected[key]], cache.finish
        routings = [tensor for each in routed for tensor in (each.ids, each.logits)]
        return [output, *routings, *itertools.chain(*collected.values()), *cache.tensors]

    graphed = GraphedFunction.capture(pool, function, call.inputs, call.weights, keep)
    return None if graphed is None else _Graph(graphed, *found)


def _replay(graph: _Graph, call: _Call) -> Tensor:
    output, *others = graph.function(call.inputs, call.weights)
    for report in graph.routers:
        report(others.pop(0), others.pop(0))
    for key in graph.collected:
        collected_outputs()[key].append(others.pop(0))
    if graph.finish is not None:
        graph.finish(call.arguments.cache, *others)
    return output


def _fill(slots: list[Slot], tensors: Sequence[Tensor]) -> None:
    for (table, name), tensor in zip(slots, tensors, strict=True):
        table[name] = tensor


def _numerics(device: torch.device) -> tuple:
    """The global settings that choose kernels and dtypes."""
    cuda = torch.backends.cuda
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
    )


def _max_tokens(layer: nn.Module, casts: bool) -> int:
    """With more, the GPU is the slower of the two, and copying in and out of a graph would only add to its time."""
    active, top_k = 0, max((vars(module).get("top_k", 1) for module in layer.modules()), default=1)
    for module in layer.modules():
        if is_experts(module):
            shapes = (matrix_shape(module, name) for name in matrix_layout(module)[:2])
            active += top_k * sum(outputs * inputs for _, outputs, inputs in shapes)
        elif isinstance(module, nn.Linear):
            active += module.in_features * module.out_features
    trained = sum(parameter.numel() for parameter in layer.parameters() if parameter.requires_grad)
    return int((_HOST_WORK - (_CAST_WORK if casts else _COPY_WORK) * trained) / max(active, 1))


def _report(layer: nn.Module, graphed: bool) -> None:
    own_state(layer).fused = [FUSED_LAYER, *[GRAPHED] * graphed]
