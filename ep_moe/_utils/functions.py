"""Where a Python function comes from, and copies of it that see other values."""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any


def home_of(function: Any) -> str:
    """The module whose code it is, or "". A wrapper copies `__module__` from what it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def with_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    """A copy of the function, inside copies of its decorators, that sees other values under these global names."""
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        return rewrapped(function, with_globals(inner, names))
    return _copy(function, function.__globals__ | names, function.__closure__)


def rewrapped(wrapper: Any, inner: Callable) -> FunctionType:
    """A copy of a decorator's wrapper that calls `inner`."""
    cells = (CellType(inner) if cell.cell_contents is wrapper.__wrapped__ else cell for cell in wrapper.__closure__)
    return _copy(wrapper, wrapper.__globals__, tuple(cells))


def _copy(function: Any, scope: dict[str, Any], cells: tuple[CellType, ...] | None) -> FunctionType:
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
