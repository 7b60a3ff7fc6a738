"""A differentiable function as two CUDA graphs, forward and backward, which behave as its eager calls do.

`torch.cuda.make_graphed_callables` hands out its static buffers, so a second call overwrites the results of the first,
and with them the gradients that autograd has kept. Here results are copied out, and a backward pass whose activations
have been overwritten replays the forward graph first. That also lets graphs share their memory.
"""

import functools
import gc
import itertools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ep_moe._utils.torch_compat import (
    dtensor_from,
    dtensor_parts,
    non_owning_view,
    version_of,
    without_saved_tensor_hooks,
)

_T = TypeVar("_T")
# Of inputs, which are copied in for each call, and weights, which are read where they are.
Function = Callable[[list[Tensor], list[Tensor]], list[Tensor]]

_KEPT_FRACTION = 1 / 16  # of the card: no capture begins once the activations that are kept take this much
_FREE_FRACTION = 1 / 10  # of the card, at least, beside the highest peak so far
_numbers = itertools.count()
_log = logging.getLogger(__name__)


class _BrokenCaptureError(RuntimeError):
    """torch's allocator and generator still take the capture to be running, so the process cannot go on."""


class GraphPool:
    """The memory that several graphs share. A replay may overwrite all of it but what was held during its capture."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.held: dict[int, object] = {}  # by a graph's number, what keeps later captures off its activations
        self.intact: dict[int, object] = {}  # by a graph's number, the call whose activations it still has
        self._graphs: WeakSet[Any] = WeakSet()
        self._handle: Any = None
        self._stream: Any = None  # for captures, which the default stream does not allow
        self._caller: tuple[int, int] | None = None
        self._reserved = self._kept = 0  # bytes

    def __reduce__(self) -> tuple:
        return pool_of, (self.device,)

    def release(self) -> None:
        """The graphs captured so far will not run together with later ones, so those may take their memory."""
        self.held, self._kept = {}, 0

    def has_room(self) -> bool:
        free, total = torch.cuda.mem_get_info(self.device)
        usable = free + torch.cuda.memory_reserved(self.device) - (self._reserved if self._graphs else 0)
        spare = usable - torch.cuda.max_memory_allocated(self.device)
        return self._kept < _KEPT_FRACTION * total and spare > _FREE_FRACTION * total

    def is_usable(self) -> bool:
        """Replays from a second thread or stream would race for the memory, and captures do not nest."""
        caller = threading.get_ident(), torch.cuda.current_stream(self.device).cuda_stream
        self._caller = self._caller if self._graphs else caller
        return caller == self._caller and not torch.cuda.is_current_stream_capturing()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Around the captures of one function.

        torch keeps cuBLAS's workspace by stream, and may free it when any graph goes. So nothing else runs on this
        stream, and the workspace comes from the pool. Few others take streams of high priority.
        """
        self._stream = self._stream or torch.cuda.Stream(self.device, priority=-1)
        free, total = torch.cuda.mem_get_info(self.device)
        if free < _FREE_FRACTION * total:  # during a capture, the allocator cannot give back its cache
            torch.cuda.empty_cache()
        if not self._graphs:  # torch frees a pool with its last graph
            self._handle, self._reserved = torch.cuda.graph_pool_handle(), 0
        allocated, reserved = torch.cuda.memory_allocated(self.device), torch.cuda.memory_reserved(self.device)
        self._stream.wait_stream(current := torch.cuda.current_stream(self.device))
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)
            self._kept += max(torch.cuda.memory_allocated(self.device) - allocated, 0)
            self._reserved += torch.cuda.memory_reserved(self.device) - reserved

    def runs_on_device_alone(self, run: Callable[[], object]) -> bool:
        """Whether `run` neither waits for the GPU, which would break a capture, nor draws random numbers."""
        mode, before = torch.cuda.get_sync_debug_mode(), self._random_state()
        with torch.random.fork_rng([self.device]), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                run()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
            draws = not torch.equal(before, self._random_state())
        return not draws and not any("called a synchronizing" in str(warning.message) for warning in caught)

    def _random_state(self) -> Tensor:
        return torch.cat([torch.get_rng_state(), torch.cuda.get_rng_state(self.device)])

    def capture(self, run: Callable[[], _T]) -> tuple[Callable[[], None], _T]:
        """The replay, and what `run` returned."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._handle, capture_error_mode="thread_local")  # a data loader may go on calling CUDA
        try:
            result = run()
        finally:
            try:
                graph.capture_end()
            except RuntimeError as error:
                raise _BrokenCaptureError("CUDA could not capture a layer: pass cuda_graphs=False") from error
        self._graphs.add(graph)
        return graph.replay, result

    def view(self, tensor: Tensor) -> Tensor:
        """Of a captured tensor. The pool keeps its memory, and may give it to later captures too."""
        return non_owning_view(tensor)


@functools.cache
def pool_of(device: torch.device) -> GraphPool:
    return GraphPool(device)


class GraphedFunction:
    """For inputs of one shape, and weights at one address."""

    @classmethod
    def capture(
        cls, pool: GraphPool, function: Function, inputs: Sequence[Tensor], weights: Sequence[Tensor], keep: bool
    ) -> "GraphedFunction | None":
        """None if the function cannot be replayed.

        With `keep`, the graphs captured until `pool.release` leave its activations alone. Without, it is checkpointed.
        """
        try:
            with without_saved_tensor_hooks(), _without_autocast_cache():
                _try_eagerly(pool, function, inputs, weights)
                with without_garbage_collection(), pool.capturing():
                    return cls(pool, function, inputs, weights, keep)
        except _BrokenCaptureError:
            raise
        except Exception:  # if the fault is the caller's, the eager call raises it
            _log.debug("a function runs without a CUDA graph", exc_info=True)
            return None

    def __init__(
        self, pool: GraphPool, function: Function, inputs: Sequence[Tensor], weights: Sequence[Tensor], keep: bool
    ) -> None:
        self._pool, self._number, self._spared = pool, next(_numbers), frozenset(pool.held)
        self._addresses = addresses_of(weights)

        def forward() -> tuple[list[Tensor], list[Tensor]]:
            sources = [*(torch.empty_like(x).requires_grad_(x.requires_grad) for x in inputs), *map(_leaf, weights)]
            return sources, function(sources[: len(inputs)], sources[len(inputs) :])

        def backward() -> tuple[list[Any], list[Any]]:
            d_outputs = [torch.empty_like(output) if output.requires_grad else None for output in outputs]
            return d_outputs, _gradients(outputs, d_outputs, sources, retain=keep)

        def views(tensors: Sequence[Any]) -> list[Any]:
            return [None if tensor is None else pool.view(_local(tensor)) for tensor in tensors]

        self._replay_forward, (sources, outputs) = pool.capture(forward)
        self._reached = [_sources_of(output, sources) for output in outputs]
        self._replay_backward, (d_outputs, grads) = pool.capture(backward)
        self._inputs, self._outputs = views(sources[: len(inputs)]), views(outputs)
        self._d_outputs, self._grads = views(d_outputs), views(grads)
        if keep:
            pool.held[self._number] = sources, outputs

    def __call__(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Sequence[Tensor]:
        with without_saved_tensor_hooks():  # or a checkpoint would run the function again, to get its inputs
            return _Replay.apply(self, *inputs, *weights)

    def _forward(self, call: object, sources: Sequence[Tensor]) -> None:
        self._overwrite()
        for static, given in zip(self._inputs, sources, strict=False):
            static.copy_(given)
        self._replay_forward()
        self._pool.intact[self._number] = call

    def _backward(self, call: object, sources: Sequence[Tensor], d_outputs: Sequence[Tensor | None]) -> list[Any]:
        if addresses_of(sources[len(self._inputs) :]) != self._addresses:
            raise RuntimeError("a parameter was moved or freed between the forward pass and its backward pass")
        if self._pool.intact.get(self._number) is not call:
            self._forward(call, sources)
        self._overwrite()
        reached: set[int] = set()
        for static, given, indices in zip(self._d_outputs, d_outputs, self._reached, strict=True):
            if given is not None and static is not None:
                static.copy_(given)
                reached |= indices
            elif static is not None:
                static.zero_()
        self._replay_backward()
        # An optimizer tells a missing gradient from one of zeros.
        return [
            _like(source, grad.clone()) if grad is not None and index in reached else None
            for index, (source, grad) in enumerate(zip(sources, self._grads, strict=True))
        ]

    def _overwrite(self) -> None:
        pool = self._pool
        pool.intact = {number: call for number, call in pool.intact.items() if number in self._spared}


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: GraphedFunction, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.graphed, ctx.call = graphed, object()
        ctx.save_for_backward(*sources)
        graphed._forward(ctx.call, sources)
        outputs = [static.clone() for static in graphed._outputs]
        ctx.mark_non_differentiable(*itertools.compress(outputs, [d is None for d in graphed._d_outputs]))
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple:
        return None, *ctx.graphed._backward(ctx.call, ctx.saved_tensors, d_outputs)


def addresses_of(weights: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([_local(weight).data_ptr() for weight in weights])


def _try_eagerly(pool: GraphPool, function: Function, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    """Finds what would break a capture, and loads the kernels."""
    sources = [*(_leaf(x.clone()) for x in inputs), *map(_leaf, weights)]
    versions = [version_of(_local(source)) for source in sources]

    def run() -> None:
        outputs = function(sources[: len(inputs)], sources[len(inputs) :])
        _gradients(outputs, [torch.zeros_like(output) for output in outputs], sources, retain=False)

    if not pool.runs_on_device_alone(run):
        raise RuntimeError("it waits for the GPU, or draws random numbers")
    if versions != [version_of(_local(source)) for source in sources]:
        raise RuntimeError("it changes an input or a weight in place")


def _gradients(outputs: list[Tensor], d_outputs: list[Any], sources: list[Tensor], retain: bool) -> list[Any]:
    pairs = [pair for pair in zip(outputs, d_outputs, strict=True) if pair[0].requires_grad]
    wanted = [source for source in sources if source.requires_grad]
    with torch.autocast(outputs[0].device.type, enabled=False):
        grads = torch.autograd.grad(
            [output for output, _ in pairs], wanted, [grad for _, grad in pairs], retain, allow_unused=True
        )
    found = iter(grads)
    return [next(found) if source.requires_grad else None for source in sources]


def _sources_of(output: Tensor, sources: list[Tensor]) -> set[int]:
    """The indices of those that the output's gradient reaches."""
    nodes: list[Any] = [output.grad_fn] if output.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        nodes += (new := {child for child, _ in node.next_functions if child is not None} - seen)
        seen |= new
    leaves = {id(output), *(id(node.variable) for node in nodes if hasattr(node, "variable"))}
    return {index for index, source in enumerate(sources) if id(source) in leaves}


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """A cast that was cached would be missing from the graph."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Destroying an older graph would break a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _leaf(tensor: Tensor) -> Tensor:
    """The same memory, without the hooks and the autograd nodes of the original, which belong to another stream."""
    return _like(tensor, _local(tensor).detach()).requires_grad_(tensor.requires_grad)


def _local(tensor: Tensor) -> Tensor:
    return dtensor_parts(tensor)[0] if isinstance(tensor, DTensor) else tensor


def _like(tensor: Tensor, local: Tensor) -> Tensor:
    return dtensor_from(local, dtensor_parts(tensor)[1]) if isinstance(tensor, DTensor) else local
