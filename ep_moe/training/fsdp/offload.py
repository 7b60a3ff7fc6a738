"""Keeps experts in host memory, and brings each layer's to the device while it runs. FSDP2 does so for what it shards.

A weight has one copy on the device, whose storage is resized to nothing when it is not needed. So autograd and
checkpointing may save it, and yet hold no memory. Autograd runs a module's nodes together, so the start of one
module's backward pass is the end of the last one's. Two modules' copies are filled at a time: the running one's, and on
a side stream the next one's. Gradients go straight to `.grad`, and backward waits for them as it ends.

Between passes all copies are empty, so none goes stale. On a CPU the same code runs, with streams that do nothing.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from ep_moe._utils.fsdp_compat import sharded_parameters
from ep_moe._utils.modules import owner_of
from ep_moe._utils.torch_compat import (
    after_backward,
    allocate_meta_tensors,
    dtensor_parts,
    in_backward,
    outside_selective_checkpoint,
    own_tensors,
    replace_local,
    reshape_without_view,
)
from ep_moe.hf.experts import matrix_layout
from ep_moe.moe.module_state import own_state, state_of, trackers_of
from ep_moe.parallel.dtensor import replica_groups, with_local
from ep_moe.parallel.host_memory import CHUNK, Downloads, PinnedPool, pinned, side_stream
from ep_moe.training.fsdp.local import CallOnce

_AUTOCAST = (torch.bfloat16, torch.float16, torch.float32)


def offloads_by_module(
    roots: list[nn.Module], device: torch.device, dtype: torch.dtype | None
) -> dict[nn.Module, "ExpertOffload"]:
    offloads = {root: ExpertOffload(root, device, dtype) for root in roots}
    return {module: offload for root, offload in offloads.items() for module in root.modules()}


def shard_unit(module: nn.Module, offload: bool, **options: Any) -> None:
    """`fully_shard`. It moves the unsharded parameters to the GPU, where they would pile up while anyone holds them."""
    if not offload:
        fully_shard(module, **options)
        return
    whole = {p: p.data for p in module.parameters() if not (isinstance(p, DTensor) or p in options["ignored_params"])}
    fully_shard(module, offload_policy=CPUOffloadPolicy(options["mesh"].device_type == "cuda"), **options)
    for parameter, values in whole.items():
        parameter.data = values


def to_host(parameter: nn.Parameter) -> nn.Parameter:
    """For a DTensor that has just been split."""
    if parameter.is_meta:
        return parameter
    local = dtensor_parts(parameter)[0].detach()
    return nn.Parameter(with_local(parameter, pinned(local, local.device)), parameter.requires_grad)


def allocate_offloaded(model: nn.Module, device: torch.device) -> None:
    """Give each meta tensor memory: on the host if it is offloaded, and otherwise on `device`."""
    of_units = {p for module in model.modules() if isinstance(module, FSDPModule) for p in sharded_parameters(module)}
    experts = [module for module in model.modules() if state_of(module).offload is not None]
    on_host = of_units.union(*(module.parameters() for module in experts))
    allocate_meta_tensors(model, lambda tensor: torch.device("cpu") if tensor in on_host else device)
    for parameter in (parameter for module in experts for parameter in module.parameters()):
        _pinned_shard(parameter, device)
    for tracker in trackers_of(model):  # they have followed their routers' weights
        tracker.move_to(device)


class _Copy:
    """Of a parameter's shard, on the device and in the dtype to compute in."""

    def __init__(self, parameter: DTensor, dtype: torch.dtype, device: torch.device) -> None:
        self.parameter = parameter
        self.filled: Any = None  # an event
        with torch.inference_mode(False):
            self.tensor = torch.empty(dtensor_parts(parameter)[0].shape, dtype=dtype, device=device)
        self.tensor.untyped_storage().resize_(0)


class ExpertOffload:
    """For the experts of one module that the user calls. `dtype` is that of the mixed-precision policy."""

    def __init__(self, root: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        self.device, self._dtype = device, dtype
        self._streams, self._uploads = torch.get_device_module(device), side_stream(device, "uploads")
        self._downloads, self._gradients = Downloads(device), PinnedPool(device)
        self._modules: list[nn.Module] = []
        self._by_fsdp: list[set[str]] = []  # for each module, the parameters that are not ours to move
        self._copies: dict[tuple[int, str, torch.dtype], _Copy] = {}
        self._latest: dict[int, list[_Copy]] = {}  # those of each module's last call
        self._filled: list[_Copy] = []
        self._differentiating: list[_Copy] = []  # which a recomputation of other modules must not empty
        self._in_root = self._in_backward = False
        root.register_forward_pre_hook(functools.partial(self._cross_root, True))
        root.register_forward_hook(functools.partial(self._cross_root, False), always_call=True)

    def add(self, module: nn.Module, by_fsdp: set[str]) -> None:
        """In the order in which they usually run."""
        own_state(module).offload = self
        module.forward = functools.partial(self._forward, len(self._modules), module.forward)
        self._modules.append(module)
        self._by_fsdp.append(by_fsdp)

    @torch.compiler.disable
    def _cross_root(self, enters: bool, *unused: object) -> None:
        if not in_backward():
            self._in_root = enters
            self._settle()

    @torch.compiler.disable
    def _forward(self, index: int, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        recomputes, named = in_backward(), self._copies_for(index)
        own = self._latest[index] = list(named.values())
        if recomputes:
            self._begin_backward()
            ahead = self._latest.get(index - 1, [])
        else:
            has_next = self._in_root and index + 1 < len(self._modules)
            ahead = list(self._copies_for(index + 1).values()) if has_next else []
        try:
            self._fill_only(own, ahead)
            with self._in_place_of_parameters(self._modules[index], named):
                output = forward(*args, **kwargs)
        finally:
            if not recomputes:
                self._empty(own) if self._in_root else self._settle()
        if output.grad_fn is not None:
            weak = weakref.WeakMethod(self._before_gradient)  # or the graph would own the model
            output = reshape_without_view(output, output.shape)  # writing to a view in place would drop its hook
            output.register_hook(lambda _: _alive(weak)(index, own))
        return output

    def _copies_for(self, index: int) -> dict[str, _Copy]:
        module, kind, named = self._modules[index], self.device.type, {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if isinstance(parameter, DTensor) and name not in self._by_fsdp[index]:
                dtype = (parameter.is_floating_point() and self._dtype) or parameter.dtype
                if name in matrix_layout(module)[:2] and dtype in _AUTOCAST and torch.is_autocast_enabled(kind):
                    dtype = torch.get_autocast_dtype(kind)  # autograd would keep autocast's own copy
                copy = self._copies.get((index, name, dtype))
                if copy is None or copy.parameter is not parameter:
                    with outside_selective_checkpoint():
                        copy = self._copies[index, name, dtype] = _Copy(parameter, dtype, self.device)
                named[name] = copy
        return named

    @contextmanager
    def _in_place_of_parameters(self, module: nn.Module, named: dict[str, _Copy]) -> Iterator[None]:
        places = [(own_tensors(owner)[0], key) for owner, key in (owner_of(module, name) for name in named)]
        store = weakref.WeakMethod(self._store_gradient)
        try:
            for (table, key), copy in zip(places, named.values(), strict=True):
                table[key] = _OnDevice.apply(copy.parameter, copy, store)
            yield
        finally:
            for (table, key), copy in zip(places, named.values(), strict=True):
                table[key] = copy.parameter

    def _before_gradient(self, index: int, own: list[_Copy]) -> None:
        self._begin_backward()
        self._differentiating = own
        self._fill_only(own, self._latest.get(index - 1, []))

    def _begin_backward(self) -> None:
        if not self._in_backward:
            self._in_backward = True
            after_backward(CallOnce(self._settle))

    def _settle(self) -> None:
        """Empty all copies, and wait until the host may read gradients and change weights."""
        self._in_backward, self._differentiating = False, []
        self._empty(self._filled)
        self._downloads.finish()
        if self.device.type == "cuda":
            self._uploads.synchronize()

    def _fill_only(self, now: list[_Copy], ahead: list[_Copy]) -> None:
        """The current stream may then read `now`."""
        self._empty([copy for copy in self._filled if copy not in (*now, *ahead, *self._differentiating)])
        current = self._streams.current_stream(self.device)
        with torch.no_grad(), outside_selective_checkpoint():
            for copy in (*now, *ahead):
                if copy not in self._filled:
                    self._fill(copy, current)
        for copy in now:
            current.wait_event(copy.filled)

    def _fill(self, copy: _Copy, current: Any) -> None:
        source = _pinned_shard(copy.parameter, self.device)
        copy.tensor.untyped_storage().resize_(copy.tensor.nbytes)
        self._filled.append(copy)
        self._uploads.wait_stream(current)  # which may still be using that memory
        with self._streams.stream(self._uploads):
            # `data` has a version counter of its own, so autograd sees no change in what it saved.
            for target, part in zip(_chunks(copy.tensor.data), _chunks(source), strict=True):
                part = part if part.dtype == target.dtype else part.to(self.device, non_blocking=True)
                target.copy_(part, non_blocking=True)
        copy.filled = self._uploads.record_event()

    def _empty(self, copies: list[_Copy]) -> None:
        for copy in [copy for copy in copies if copy in self._filled]:
            self._streams.current_stream(self.device).wait_event(copy.filled)  # if it was fetched in vain
            copy.tensor.untyped_storage().resize_(0)
            self._filled.remove(copy)

    @torch.no_grad()
    def _store_gradient(self, parameter: DTensor, grad: Tensor) -> None:
        """It sums over the tokens of all ranks, so it is divided by their number."""
        self._begin_backward()
        grad, ranks = grad.contiguous(), parameter.device_mesh.size()
        if groups := replica_groups(parameter.device_mesh, parameter.placements):
            grad, ranks = grad.to(parameter.dtype) / ranks, 1
            for group in groups:
                dist.all_reduce(grad, group=group)
        adds = parameter.grad is not None
        if not adds:
            parameter.grad = with_local(parameter, self._gradients.empty(grad.shape, parameter.dtype))
        with self._downloads.of(grad):
            for target, part in zip(_chunks(dtensor_parts(parameter.grad)[0]), _chunks(grad), strict=True):
                part = part.to(target.dtype) if ranks == 1 else part.to(target.dtype) / ranks
                target.copy_(target.to(self.device, non_blocking=True).add_(part) if adds else part, non_blocking=True)


class _OnDevice(torch.autograd.Function):
    """A parameter's copy. Autograd gets no gradient from it, since it would read one that is still on its way."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor, copy: _Copy, store: weakref.WeakMethod) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.parameter, ctx.store = parameter, store
        return copy.tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None, None]:
        if grad is not None:
            _alive(ctx.store)(ctx.parameter, grad)
        return None, None, None


def _alive(method: weakref.WeakMethod) -> Callable:
    if (alive := method()) is None:
        raise RuntimeError("the model was deleted before its backward pass")
    return alive


def _pinned_shard(parameter: Tensor, device: torch.device) -> Tensor:
    """One that got its memory after `parallelize` is pinned now."""
    local = dtensor_parts(parameter)[0]
    if local.is_cpu:
        with torch.inference_mode(False), torch.no_grad():
            replace_local(parameter, local := pinned(local, device))
    return local


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(CHUNK)
