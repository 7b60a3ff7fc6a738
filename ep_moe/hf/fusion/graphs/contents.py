"""What a decoder layer consists of, and whether a CUDA graph can stand for it."""

import functools
import inspect
import operator
from typing import Any

from torch import Tensor, nn

from ep_moe._utils.functions import home_of
from ep_moe._utils.torch_compat import children_of, hooks_of, is_compiled, own_tensors
from ep_moe.hf.compat import CHECKPOINT_FUNCTION, is_output_hook
from ep_moe.hf.fusion.attention import stock_attention
from ep_moe.hf.routers import BIAS_NAMES
from ep_moe.moe import Router
from ep_moe.moe.module_state import state_of

_KNOWN_CODE = ("ep_moe.", "kernels.", "peft.tuners.lora.", "torch.", "transformers.")  # transformers uses `kernels`

Slot = tuple[dict[str, Any], str]  # a module's table of parameters or of buffers, and a name in it


class Contents:
    def __init__(self, layer: Any, casts: bool) -> None:
        self._globals: list[tuple[dict[str, Any], str]] = []
        modules, _ = self._snapshot(layer)
        self._globals = [pair for module in modules for pair in _called_globals(type(module).forward)]
        parts, self._values = modules[1:], self._snapshot(layer)[1]
        around = [value for value in vars(layer).values() if is_compiled(value)]  # it has called us
        self.is_known = (
            stock_attention(layer.self_attn) is not None
            and all(_is_known(value) or any(value is call for call in around) for value in self._values)
            and all(is_output_hook(hook) for part in parts for hook in hooks_of(part))
        )
        tables = [table for module in modules for table in own_tensors(module)]
        slots = [(table, name) for table in tables for name in table if table[name] is not None]
        # Balancing may move the selection biases before the backward pass, so a graph takes copies of them.
        self.biases: list[Slot] = [slot for slot in slots if slot[1] in BIAS_NAMES]
        others = [slot for slot in slots if slot[1] not in BIAS_NAMES]
        # Under mixed precision, the layer has been handed new copies of its dense weights.
        self.casts: list[Slot] = [(table, name) for table, name in others if casts and type(table[name]) is Tensor]
        self.weights: list[Slot] = [
            (table, name) for table, name in others if not casts or type(table[name]) is not Tensor
        ]
        self._trackers = [tracker for part in parts if (tracker := state_of(part).tracker) is not None]
        self._dispatchers = [each for part in parts if (each := vars(part).get("dispatcher")) is not None]

    def is_current(self, layer: nn.Module) -> bool:
        _, values = self._snapshot(layer)
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))

    def can_be_graphed(self) -> bool:
        """A capacity, a replay or a placement changes the routing from outside the layer."""
        is_steered = any(each.capacity_factor is not None or each.replay is not None for each in self._trackers)
        return self.is_known and not is_steered and all(each.placement.is_identity for each in self._dispatchers)

    def _snapshot(self, layer: Any) -> tuple[list[Any], list[Any]]:
        """Its modules, and all that their code reads but parameters and buffers: settings, hooks and functions."""
        modules: list[Any] = [layer]
        values: list[Any] = [
            stock_attention(layer.self_attn),
            *vars(getattr(layer.self_attn, "config", layer)).values(),
        ]
        for module in modules:
            modules += [child for child in children_of(module).values() if child is not None]
            parameters, buffers = own_tensors(module)
            values += type(module).forward, *parameters, *buffers
            values += [tensor is None for tensor in (*parameters.values(), *buffers.values())]
            for name, value in vars(module).items():
                if name != CHECKPOINT_FUNCTION:
                    values.append(value)
                is_table = isinstance(value, (dict, list)) and value is not parameters and value is not buffers
                if is_table and value and "state_dict" not in name:
                    values += value.values() if isinstance(value, dict) else value
        return modules, values + [scope.get(name) for scope, name in self._globals]


def _called_globals(forward: Any) -> list[tuple[dict[str, Any], str]]:
    """The functions beside a family's class, such as its RoPE, which people patch."""
    function = inspect.unwrap(forward)
    scope, names = (
        getattr(function, "__globals__", {}),
        function.__code__.co_names if inspect.isfunction(function) else (),
    )
    return [(scope, name) for name in names if callable(scope.get(name)) and not inspect.isclass(scope[name])]


def _is_known(value: Any) -> bool:
    """False for the user's own code, and for a tensor in a plain attribute, which no graph would follow."""
    if isinstance(value, functools.partial):
        return all(map(_is_known, (value.func, *value.args)))
    if isinstance(value, nn.Module):  # our own router tells its tracker of a call itself
        return type(value).__module__.startswith(_KNOWN_CODE) and not isinstance(value, Router)
    if not callable(value) or inspect.isbuiltin(value):
        return not isinstance(value, Tensor)
    function = getattr(value, "__func__", value)
    is_known = home_of(function).startswith(_KNOWN_CODE) and not is_compiled(function)
    return is_known and _is_known(getattr(function, "__wrapped__", None))
