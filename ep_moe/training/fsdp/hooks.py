"""Keeps the gradient contract through each forward and backward pass of a parallelized model.

FSDP2 assumes that all ranks run the same units and use the same parameters, and mixes up their gradients if they do
not. Here the ranks' CPUs compare both. What differs is filled in where it can be, and raises on all ranks otherwise.
"""

import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ep_moe._utils import torch_compat
from ep_moe._utils.torch_compat import after_backward, in_backward, outside_selective_checkpoint
from ep_moe.parallel.cpu_group import CpuGroup
from ep_moe.parallel.meshes import Meshes
from ep_moe.training.fsdp import plain_parameters
from ep_moe.training.fsdp.replicated import Place, Replicas
from ep_moe.training.stale_optimizers import refuse_optimizers_without

_CALLS = "every rank must make the same calls"
_TRAINED = "every rank must train the same parameters"
_REACHED = "every rank's loss must reach the same layers"


class Passes:
    """Lives in the hooks of `model`, whose `roots` the user calls."""

    def __init__(
        self,
        model: nn.Module,
        roots: list[nn.Module],
        experts: set[nn.Module],
        replicated: list[Place],
        meshes: Meshes,
        host: CpuGroup,
    ) -> None:
        self._model, self._experts, self._replicated, self._host = model, experts, replicated, host
        self._replicas = Replicas(meshes, host)
        self._units: dict[Any, str] = {
            m: name or "the model" for name, m in model.named_modules() if isinstance(m, FSDPModule)
        }
        self._one_root = len(roots) == 1
        self._held: list[Tensor] = []  # the trained parameters that the modules held before the last pass
        self._trained_names: list[str] = []
        self._train_dense: set[nn.Module] = set()  # units with such parameters
        self._calls: list[str] = []  # since the ranks last compared
        self._ends: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # the nodes at which units reduce
        self._forced: set[nn.Module] = set()  # units whose input was made to need a gradient
        self._backward_runs = self._gradient_flows = self._looked = False

        for unit, name in self._units.items():
            is_all = roots == [unit]  # it reduces last, whatever its input needs
            note_end = functools.partial(self._note_end, None if is_all else name)
            torch_compat.hook_weakly(unit, self._begin_backward, note_end)
            unit.register_forward_pre_hook(torch_compat.restart_if_reduced, prepend=True)
            if unit not in experts:
                torch_compat.reduce_what_any_rank_used(unit, host.on_any_rank)
            if not (is_all or host.alone):
                unit.register_forward_pre_hook(self._enter_unit, with_kwargs=True, prepend=True)
        for root in roots:
            root.register_forward_pre_hook(self._begin_forward, prepend=True)
            if not host.alone:
                root.register_forward_hook(self._end_forward)
        plain_parameters.watch_optimizers(model, host)

    @torch.compiler.disable
    def _begin_forward(self, root: nn.Module, args: tuple) -> None:
        if in_backward():
            return
        self._backward_runs = self._gradient_flows = False
        look = torch.is_grad_enabled() and (self._one_root or not self._looked)
        held = torch_compat.trainable_parameters(self._model) if look else self._held
        changed = list(map(id, held)) != list(map(id, self._held))
        trained = {name: p for name, p in self._named(self._model).items() if p.requires_grad} if changed else {}
        names = [f"{name} {list(p.shape)}" for name, p in trained.items()] if changed else self._trained_names
        complaint = self._complaint(trained) if changed else None
        self._compare(f"a forward pass of {self._units[root]}", {_TRAINED: names}, complaint)
        if changed:
            self._follow(list(trained.values()))
        self._held, self._trained_names, self._looked = held, names, self._looked or look

    @torch.compiler.disable
    def _end_forward(self, root: nn.Module, *unused: object) -> None:
        if not in_backward():
            self._compare(f"the end of {self._units[root]}")

    def _named(self, module: nn.Module) -> dict[str, Tensor]:
        """The parameters that an optimizer holds, also while FSDP2 has gathered them."""
        units = [unit for unit in module.modules() if isinstance(unit, FSDPModule)]
        sharded = dict(pair for unit in units for pair in torch_compat.sharded_by_gathered(unit).items())
        return {name: sharded.get(parameter, parameter) for name, parameter in module.named_parameters()}

    def _complaint(self, trained: dict[str, Tensor]) -> str | None:
        units = [module for module in self._model.modules() if isinstance(module, FSDPModule)]
        names = {parameter: name for name, parameter in self._named(self._model).items()}
        known: set[Any] = {parameter for module in self._experts for parameter in module.parameters()}
        known.update(owner._parameters[name] for owner, name in self._replicated)
        for unit in units:
            known.update(held := torch_compat.sharded_parameters(unit))
            for parameter in torch_compat.overwritten_parameters(unit):
                name = names.get(parameter, "a parameter")
                return f"{name} has replaced one that is already split: replace its module, or do it before parallelize"
            by_dtype = {p.dtype: names.get(p) for p in held if p.requires_grad}
            if len(by_dtype) > 1:
                found = " and ".join(f"{name} is {dtype}" for dtype, name in by_dtype.items())
                return f"{found}, and FSDP2 trains one dtype in a layer: unfreeze them before parallelize"
        for name, parameter in trained.items():
            if isinstance(parameter, DTensor) and parameter not in known:
                return f"{name} copies a split parameter, as PEFT's modules_to_save does: do that before parallelize"
        return self._peft_complaint()

    def _peft_complaint(self) -> str | None:
        for name, module in self._model.named_modules():
            if (adapted := torch_compat.children_of(module).get("base_layer")) in self._experts:
                return f"{name} adds PEFT's adapters to split experts, which it cannot do: use ep_moe.add_lora for them"
            width = getattr(module, "out_features", None)
            if isinstance(adapted, nn.Linear) and width not in (None, adapted.out_features):
                return f"PEFT has sized the adapter of {name} for one rank's shard: upgrade to PEFT 0.22"
        return None

    def _follow(self, trained: list[Any]) -> None:
        replicated = {owner._parameters[name] for owner, name in self._replicated}
        whole = [parameter for parameter in trained if parameter in replicated or not isinstance(parameter, DTensor)]
        added = self._replicas.follow(whole, self._begin_backward)
        plain_parameters.clear(added)
        if added and len(added) == len(trained):
            refuse_optimizers_without(self._model, added)
        of_experts = {p for module in self._experts for p in self._named(module).values() if isinstance(p, DTensor)}
        dense = set(trained) - of_experts
        self._train_dense = {unit for unit in self._units if not dense.isdisjoint(self._named(unit).values())}
        if self._held:  # the first pass reads them itself
            for unit in self._units:
                torch_compat.reread_dtypes(unit)

    @torch.compiler.disable
    def _enter_unit(self, unit: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        """A unit reduces when its input's gradient is ready, so its input must need one on all ranks or on none."""
        floats = [
            value for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and value.is_floating_point()
        ]
        needed = any(value.requires_grad for value in floats)
        if not in_backward():
            call, needed_anywhere = f"a call of {self._units[unit]}", needed
            # A rank that goes another way must meet the others before it waits for them in a collective. But a rank
            # with bad input skips the experts, and waits in their dispatch to say so.
            if unit in self._experts and (self._gradient_flows or not torch.is_grad_enabled()):
                self._calls.append(call)
            else:
                needed_anywhere = self._compare(call, flag=needed)
            if not torch.is_grad_enabled():
                return None
            self._gradient_flows |= needed_anywhere or unit in self._train_dense
            (self._forced.add if self._gradient_flows else self._forced.discard)(unit)
        if needed or not floats or unit not in self._forced:
            return None

        def swapped(value: Any) -> Any:
            return value.detach().requires_grad_() if value is floats[0] else value

        return tuple(map(swapped, args)), {name: swapped(value) for name, value in kwargs.items()}

    def _note_end(self, name: str | None, node: Any) -> None:
        if name is not None:
            self._ends[node] = name

    @torch.compiler.disable
    def _begin_backward(self) -> None:
        if self._backward_runs:
            return
        reached = [name for node, name in self._ends.items() if torch_compat.backward_reaches(node)]
        self._compare("a backward pass", {_REACHED: reached})
        self._backward_runs = True
        after_backward(lambda: after_backward(self._end_backward))  # so that it comes after FSDP2's own end

    def _end_backward(self) -> None:
        self._backward_runs = self._gradient_flows = self._looked = False
        self._replicas.average()
        self._host.flush()

    def _compare(
        self, call: str, facts: dict[str, list[str]] | None = None, complaint: str | None = None, flag: bool = False
    ) -> bool:
        calls, self._calls = [*self._calls, call], []
        with outside_selective_checkpoint():  # a recomputation does not come here
            return self._host.check_same({_CALLS: calls, **(facts or {})}, complaint, flag)
