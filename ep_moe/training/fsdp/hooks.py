"""The hooks that keep each gradient of a parallelized model equal to a single process's, for the mean loss.

FSDP2 assumes that all ranks run the same units (modules under `fully_shard`) and use the same parameters, and mixes up
their gradients if they do not. Here the ranks compare both on their CPUs, which does not wait for the GPU. A missing
gradient is filled in with zeros, and any other difference raises on all ranks.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ep_moe._utils import fsdp_compat, torch_compat
from ep_moe._utils.torch_compat import after_backward, foreach, in_backward, outside_selective_checkpoint
from ep_moe.kernels.experts.trimming import trim_pending
from ep_moe.moe.lora import DenseLoRA
from ep_moe.parallel.cpu_group import CpuGroup
from ep_moe.parallel.dtensor import copy_from_first, local_tensor
from ep_moe.parallel.meshes import Meshes
from ep_moe.training.fsdp.local import ParameterRef, replica_to_local
from ep_moe.training.optimizer_checks import note_averaged, refuse_optimizers_without

_CALLS = "every rank must make the same calls"
_TRAINED = "every rank must train the same parameters"
_REACHED = "every rank's loss must reach the same layers"


class FsdpHooks:
    """Registers itself in the hooks of `model`, which keep it alive. `roots` are the modules that the user calls."""

    def __init__(
        self,
        model: nn.Module,
        roots: list[nn.Module],
        experts: set[nn.Module],
        replicated: list[ParameterRef],
        meshes: Meshes,
        cpus: CpuGroup,
    ) -> None:
        self._model, self._experts, self._replicated, self._cpus = model, experts, replicated, cpus
        self._replicated_grads = _ReplicatedGradients(meshes, cpus)
        self._units: dict[Any, str] = {
            m: name or "the model" for name, m in model.named_modules() if isinstance(m, FSDPModule)
        }
        self._one_root = len(roots) == 1
        self._held: list[Tensor] = []  # the trained parameters that the modules held before the last pass
        self._trained_names: list[str] = []
        self._train_dense: set[nn.Module] = set()  # units with a trained parameter outside the experts
        self._calls: list[str] = []  # since the ranks last compared
        self._reducing_nodes: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # with their units' names
        self._forced: set[nn.Module] = set()  # units whose input was made to need a gradient
        self._gradient_flows = False  # on some rank, a unit of this pass trains or has an input that needs a gradient
        self._backward_runs = self._scanned = False

        for unit, name in self._units.items():
            is_only_root = roots == [unit]  # the only root reduces last, whatever its input needs
            note_node = functools.partial(self.note_reducing_node, None if is_only_root else name)
            fsdp_compat.hook_weakly(unit, self.begin_backward, note_node)
            unit.register_forward_pre_hook(fsdp_compat.restart_if_reduced, prepend=True)
            if unit not in experts:
                fsdp_compat.reduce_what_any_rank_used(unit, cpus.on_any_rank)
            if not (is_only_root or cpus.alone):
                unit.register_forward_pre_hook(self._enter_unit, with_kwargs=True, prepend=True)
        for root in roots:
            root.register_forward_pre_hook(self._begin_forward, prepend=True)
            if not cpus.alone:
                root.register_forward_hook(self._end_forward)

    @torch.compiler.disable
    def _begin_forward(self, root: nn.Module, args: tuple) -> None:
        if in_backward():
            return
        self._backward_runs = self._gradient_flows = False
        scan = torch.is_grad_enabled() and (self._one_root or not self._scanned)
        held = torch_compat.trainable_parameters(self._model) if scan else self._held
        changed = list(map(id, held)) != list(map(id, self._held))
        trained = {name: p for name, p in self._named(self._model).items() if p.requires_grad} if changed else {}
        names = [f"{name} {list(p.shape)}" for name, p in trained.items()] if changed else self._trained_names
        refusal = self._refusal(trained) if changed else None
        self.compare(f"a forward pass of {self._units[root]}", {_TRAINED: names}, refusal)
        if changed:
            self._track_trained(list(trained.values()))
        self._held, self._trained_names, self._scanned = held, names, self._scanned or scan

    @torch.compiler.disable
    def _end_forward(self, root: nn.Module, *unused: object) -> None:
        if not in_backward():
            self.compare(f"the end of {self._units[root]}")
            trim_pending()  # the last layer has no later one to do it

    def _named(self, module: nn.Module) -> dict[str, Tensor]:
        """The parameters that an optimizer holds, also while FSDP2 has gathered them."""
        units = [unit for unit in module.modules() if isinstance(unit, FSDPModule)]
        sharded = dict(pair for unit in units for pair in fsdp_compat.sharded_by_gathered(unit).items())
        return {name: sharded.get(parameter, parameter) for name, parameter in module.named_parameters()}

    def _replicas(self) -> set[Tensor]:
        """The DTensors that every rank holds whole: what `parallelize` replicated, and dense adapters added since."""
        added = [m for m in self._model.modules() if isinstance(m, DenseLoRA) and m.to_local is replica_to_local]
        return {getattr(*ref) for ref in self._replicated}.union(*(lora.parameters() for lora in added))

    def _refusal(self, trained: dict[str, Tensor]) -> str | None:
        """Why these parameters, which changed after `parallelize`, cannot be trained. None if they can."""
        units = [module for module in self._model.modules() if isinstance(module, FSDPModule)]
        names = {parameter: name for name, parameter in self._named(self._model).items()}
        known: set[Any] = {parameter for module in self._experts for parameter in module.parameters()}
        known.update(self._replicas())
        for unit in units:
            known.update(held := fsdp_compat.sharded_parameters(unit))
            for parameter in fsdp_compat.overwritten_parameters(unit):
                name = names.get(parameter, "a parameter")
                return f"{name} has replaced one that is already split: replace its module, or do it before parallelize"
            by_dtype = {p.dtype: names.get(p) for p in held if p.requires_grad}
            if len(by_dtype) > 1:
                found = " and ".join(f"{name} is {dtype}" for dtype, name in by_dtype.items())
                return f"{found}, and FSDP2 trains one dtype in a layer: unfreeze them before parallelize"
        for name, parameter in trained.items():
            if isinstance(parameter, DTensor) and parameter not in known:
                return f"{name} copies a split parameter, as PEFT's modules_to_save does: do that before parallelize"
        return self._peft_refusal()

    def _peft_refusal(self) -> str | None:
        for name, module in self._model.named_modules():
            if (adapted := torch_compat.children_of(module).get("base_layer")) in self._experts:
                return f"{name} adds PEFT's adapters to split experts, which it cannot do: use ep_moe.add_lora for them"
            width = getattr(module, "out_features", None)
            if isinstance(adapted, nn.Linear) and width not in (None, adapted.out_features):
                return f"PEFT has sized the adapter of {name} for one rank's shard: upgrade to PEFT 0.22"
        return None

    def _track_trained(self, trained: list[Any]) -> None:
        replicated = self._replicas()
        unsharded = [p for p in trained if p in replicated or not isinstance(p, DTensor)]
        added = self._replicated_grads.track(unsharded, self.begin_backward)
        note_averaged(added)
        if added and len(added) == len(trained):
            refuse_optimizers_without(self._model, added)
        of_experts = {p for module in self._experts for p in self._named(module).values() if isinstance(p, DTensor)}
        dense = set(trained) - of_experts
        self._train_dense = {unit for unit in self._units if not dense.isdisjoint(self._named(unit).values())}
        if self._held:  # the first pass reads them itself
            for unit in self._units:
                fsdp_compat.reread_dtypes(unit)

    @torch.compiler.disable
    def _enter_unit(self, unit: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        """A unit reduces when its input's gradient is ready, so its input must need one on all ranks or on none."""
        floats = [
            value for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and value.is_floating_point()
        ]
        needed = any(value.requires_grad for value in floats)
        if not in_backward():
            call, needed_anywhere = f"a call of {self._units[unit]}", needed
            # A rank that calls another unit must find out before it hangs in a collective. Calls of experts are only
            # noted, since a rank with bad input skips them and reports its error through their dispatch.
            if unit in self._experts and (self._gradient_flows or not torch.is_grad_enabled()):
                self._calls.append(call)
            else:
                needed_anywhere = self.compare(call, flag=needed)
            if not torch.is_grad_enabled():
                return None
            self._gradient_flows |= needed_anywhere or unit in self._train_dense
            (self._forced.add if self._gradient_flows else self._forced.discard)(unit)
        if needed or not floats or unit not in self._forced:
            return None

        def swapped(value: Any) -> Any:
            return value.detach().requires_grad_() if value is floats[0] else value

        return tuple(map(swapped, args)), {name: swapped(value) for name, value in kwargs.items()}

    def note_reducing_node(self, name: str | None, node: Any) -> None:
        if name is not None:
            self._reducing_nodes[node] = name

    @torch.compiler.disable
    def begin_backward(self) -> None:
        if self._backward_runs:
            return
        reached = [name for node, name in self._reducing_nodes.items() if torch_compat.backward_reaches(node)]
        self.compare("a backward pass", {_REACHED: reached})
        self._backward_runs = True
        after_backward(lambda: after_backward(self._end_backward))  # so that it comes after FSDP2's own end

    def _end_backward(self) -> None:
        self._backward_runs = self._gradient_flows = self._scanned = False
        self._replicated_grads.average()
        self._cpus.flush()

    def compare(
        self, call: str, facts: dict[str, list[str]] | None = None, refusal: str | None = None, flag: bool = False
    ) -> bool:
        calls, self._calls = [*self._calls, call], []
        with outside_selective_checkpoint():  # a recomputation does not come here
            return self._cpus.check_same({_CALLS: calls, **(facts or {})}, refusal, flag)


class _ReplicatedGradients:
    """Averages, when backward ends, the gradients of the parameters that are replicated or were added later."""

    def __init__(self, meshes: Meshes, cpus: CpuGroup) -> None:
        self._tracked: list[Tensor] = []
        self._meshes, self._cpus = meshes, cpus
        self._seen = torch.utils.weak.WeakIdKeyDictionary()

    def track(self, parameters: list[Tensor], before_gradient: Callable[[], None]) -> list[Any]:
        """Average these from now on. Returns the plain ones that are new, which now have the first rank's values."""
        self._tracked = parameters
        new = [parameter for parameter in parameters if parameter not in self._seen]
        weak = WeakMethod(before_gradient)  # type: ignore[arg-type]
        for parameter in new:
            self._seen[parameter] = None
            parameter.register_hook(lambda _: method() if (method := weak()) else None)
        plain = [parameter for parameter in new if not isinstance(parameter, DTensor)]
        copy_from_first(plain, self._meshes.device, self._meshes.group)
        return plain

    @torch.no_grad()
    def average(self) -> None:
        """Safe under gradient accumulation: what earlier passes added is equal on all ranks, and so is its mean."""
        if not self._tracked or self._cpus.alone:
            return
        by_dtype = defaultdict(list)
        used = self._cpus.on_any_rank([parameter.grad is not None for parameter in self._tracked])
        for parameter, is_used in zip(self._tracked, used, strict=True):
            if is_used:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                by_dtype[parameter.dtype].append(local_tensor(parameter.grad))
        for dtype, grads in by_dtype.items():
            joined = torch.cat([grad.flatten() for grad in grads]).to(torch.promote_types(dtype, torch.float32))
            dist.all_reduce(joined, group=self._meshes.group)
            parts = joined.div_(self._meshes.group.size()).to(dtype).split([grad.numel() for grad in grads])
            foreach("copy_", grads, [part.view(grad.shape) for part, grad in zip(parts, grads, strict=True)])
