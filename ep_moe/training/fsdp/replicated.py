"""Parameters that every rank holds whole, and whose gradients are averaged at the end of each backward pass.

They are those that FSDP2 cannot take: a scalar, one whose dtype differs from its layer's, and any that is added later.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ep_moe._utils.torch_compat import foreach
from ep_moe.parallel.cpu_group import CpuGroup
from ep_moe.parallel.dtensor import copy_from_first, local_tensor
from ep_moe.parallel.meshes import Meshes
from ep_moe.training.fsdp.expert_shards import as_dtensor

Place = tuple[nn.Module, str]


def replicate(layer: nn.Module, parameters: set[Any], meshes: Meshes, dtype: torch.dtype | None) -> list[Place]:
    """Make these parameters of `layer` DTensors, like the rest. They are plain tensors of `dtype` while it runs."""
    places = [(m, name) for m in layer.modules() for name, p in m._parameters.items() if p in parameters]
    spread = functools.cache(lambda parameter: as_dtensor(parameter, meshes.dense, meshes.device, by_expert=False))
    by_module = defaultdict(list)
    for owner, name in places:
        setattr(owner, name, spread(owner._parameters[name]))
        for module in {layer, owner}:  # the owner may be recomputed alone
            by_module[module].append((owner, name))
    for module, own in by_module.items():
        swap = _Swap(own, dtype)
        module.register_forward_pre_hook(swap.begin)
        module.register_forward_hook(swap.end, always_call=True)
    return places


class _Swap:
    def __init__(self, places: list[Place], dtype: torch.dtype | None) -> None:
        self._places, self._dtype = places, dtype
        self._held: list[tuple[Any, str, DTensor]] = []

    @torch.compiler.disable
    def begin(self, *unused: object) -> None:
        for owner, name in self._places:
            if isinstance(parameter := owner._parameters[name], DTensor):
                self._held.append((owner, name, parameter))
                part: Any = parameter.to_local()
                owner._parameters[name] = part.to(self._dtype) if self._dtype and part.is_floating_point() else part

    @torch.compiler.disable
    def end(self, *unused: object) -> None:
        while self._held:
            owner, name, parameter = self._held.pop()
            owner._parameters[name] = parameter


class Replicas:
    def __init__(self, meshes: Meshes, host: CpuGroup) -> None:
        self.parameters: list[Tensor] = []
        self._meshes, self._host = meshes, host
        self._seen = torch.utils.weak.WeakIdKeyDictionary()

    def follow(self, parameters: list[Tensor], before_gradient: Callable[[], None]) -> list[Any]:
        """Average these from now on. Returns the plain ones that are new, which now have the first rank's values."""
        self.parameters = parameters
        new = [parameter for parameter in parameters if parameter not in self._seen]
        weak = weakref.WeakMethod(before_gradient)  # type: ignore[arg-type]
        for parameter in new:
            self._seen[parameter] = None
            parameter.register_hook(lambda _: method() if (method := weak()) else None)
        plain = [parameter for parameter in new if not isinstance(parameter, DTensor)]
        copy_from_first(plain, self._meshes.device, self._meshes.group)
        return plain

    @torch.no_grad()
    def average(self) -> None:
        """What earlier passes have left in a gradient is the same on all ranks, and so stays as it is."""
        if not self.parameters or self._host.alone:
            return
        by_dtype = defaultdict(list)
        used = self._host.on_any_rank([parameter.grad is not None for parameter in self.parameters])
        for parameter, is_used in zip(self.parameters, used, strict=True):
            if is_used:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                by_dtype[parameter.dtype].append(local_tensor(parameter.grad))
        for dtype, grads in by_dtype.items():
            joined = torch.cat([grad.flatten() for grad in grads]).to(torch.promote_types(dtype, torch.float32))
            dist.all_reduce(joined, group=self._meshes.group)
            parts = joined.div_(self._meshes.group.size()).to(dtype).split([grad.numel() for grad in grads])
            foreach("copy_", grads, [part.view(grad.shape) for part, grad in zip(parts, grads, strict=True)])
