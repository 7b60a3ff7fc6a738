"""Acts on another library's module without importing it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}  # an import uses only the first finder that answers


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module: now if it is loaded, or else at the end of its import."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        if name not in _waiting:
            sys.meta_path.insert(0, _Finder(name))
        _waiting.setdefault(name, []).append(action)


class _Finder:
    def __init__(self, name: str) -> None:
        self._name = name

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            for action in _waiting[name]:
                action(module)

        loader.exec_module = execute_and_act
        return spec
