"""Raises where DeepSpeed would mix up gradients, or leave a parameter untrained.

ZeRO 1 and 2 join the gradients that a rank has into buckets, ZeRO 2 in the order in which they are computed, and take
the other ranks' buckets to be alike. So the ranks' CPUs compare the parameters when a backward pass starts, and their
order when it ends.
"""

import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ep_moe._utils.torch_compat import after_backward, backward_id, backward_reaches, in_backward, leaves
from ep_moe.parallel.cpu_group import CpuGroup

_RULE = "ZeRO 1 and 2 need every rank to use the same parameters in one order, unlike stage 0 and ep_moe.parallelize"


class GradientGuard:
    """Registers itself in the hooks of `model`, which keep it alive."""

    def __init__(self, model: nn.Module, experts: set[nn.Module], stage: int, cpus: CpuGroup) -> None:
        self._names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._stage, self._cpus = stage, cpus
        self._compared: set[int] = set()  # autograd's tasks; reentrant checkpointing starts one for each layer
        self._nodes: list[Any] = []  # the autograd nodes that accumulate each parameter's gradient
        self._order: list[str] = []
        model.register_forward_pre_hook(self._check_trained)
        if stage == 2 and not cpus.alone:
            for parameter, name in self._names.items():
                parameter.register_post_accumulate_grad_hook(functools.partial(_note, self._order, name))
        if stage and not cpus.alone:
            for module in model.modules():
                if not experts.isdisjoint(module.modules()):
                    module.register_forward_hook(self._hook_outputs)

    def __deepcopy__(self, memo: dict) -> "GradientGuard":
        idle = object.__new__(GradientGuard)  # DeepSpeed does not train the copy
        idle._names = {}
        return idle

    @torch.compiler.disable
    def _check_trained(self, model: nn.Module, args: tuple) -> None:
        if self._names and torch.is_grad_enabled() and not in_backward():
            self._compared.clear()
            self._nodes.clear()
            for name, parameter in model.named_parameters():
                if parameter.requires_grad and parameter not in self._names:
                    raise RuntimeError(
                        f"{name} was added or unfrozen after deepspeed.initialize, and would not train: do it before"
                    )

    @torch.compiler.disable
    def _hook_outputs(self, module: nn.Module, args: tuple, output: Any) -> None:
        compare = weakref.WeakMethod(self._compare)  # the model holds its last graph, which must not hold the model
        for leaf in leaves(output) if self._names else ():
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(lambda _: method() if (method := compare()) else None)

    def _compare(self) -> None:
        if (task := backward_id()) in self._compared:
            return
        self._compared.add(task)
        self._nodes = self._nodes or [get_gradient_edge(parameter).node for parameter in self._names]
        try:
            used = list(map(backward_reaches, self._nodes))
        except RuntimeError:  # under `torch.autograd.grad`, of whose gradients DeepSpeed sees nothing
            return
        self._cpus.check_same({_RULE: list(itertools.compress(self._names.values(), used))})
        if self._stage == 2:
            after_backward(self._compare_order)

    def _compare_order(self) -> None:
        order = self._order.copy()
        self._order.clear()
        self._cpus.check_same({_RULE: order})


def _note(order: list[str], name: str, parameter: Tensor) -> None:
    order.append(name)
