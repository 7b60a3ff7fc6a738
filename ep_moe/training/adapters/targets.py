"""Finds the modules that `add_lora` adapts, and says why a module cannot have an adapter.

Modules go by their paths in the model without its wrappers, as in `family_modules`.
"""

import dis
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from torch import nn

from ep_moe._utils.modules import plain_name
from ep_moe.hf.peft import family_modules, unwrapped
from ep_moe.moe.lora import is_plain_linear
from ep_moe.sharding.split import holds_experts

Targets = str | Sequence[str]

_ROUTERS = ("router", "gate")  # as the neighbour of an experts module
_METADATA = {"dtype", "device", "shape", "size"}


class Modules:
    """The modules of a model, by path."""

    def __init__(self, model: nn.Module) -> None:
        self.by_path: dict[str, Any] = family_modules(unwrapped(model))
        self._prefixes = {module: plain_name(f"{path}.").lstrip(".") for path, module in model.named_modules()}
        self.experts = dict.fromkeys(path for path, module in self.by_path.items() if holds_experts(module))
        blocks = {_parent(path) for path in self.experts}
        routers = {_join(block, name) for block in blocks for name in _ROUTERS}
        self.routers = [path for path in self.by_path if path in routers]

    def select(self, targets: Targets) -> list[str]:
        """The experts first, so that they start alike for one seed, whatever else is adapted."""
        if targets == "experts":
            return list(self.experts)
        if targets == "all":
            chosen = {*self.experts, *self._inside(self._layers())}
        elif isinstance(targets, (list, tuple, set)) and targets and all(isinstance(n, str) and n for n in targets):
            chosen = {path for name in targets for path in self._named(name)}
        else:
            raise ValueError(f"targets is {targets!r}, expected 'experts', 'all' or a list of module names")
        return [path for path in self.experts | self.by_path if path in chosen]

    def prefix(self, path: str) -> str:
        """What the names of this module's tensors start with in the model's state dict, wrappers included."""
        return self._prefixes[self.by_path[path]]

    def lora_prefix(self, path: str) -> str:
        return f"{self.prefix(path)}lora."

    def check(self, path: str) -> None:
        """Raise unless a dense adapter on this module would act as one merged into its weight does."""
        if obstacle := self._obstacle(path):
            raise ValueError(f"{path} cannot have an adapter: {obstacle}")

    def _named(self, name: str) -> list[str]:
        if name == "experts":
            return list(self.experts)
        if not (paths := [path for path in self.by_path if f".{path}".endswith(f".{name}")]):
            hint = ": the experts' matrices go by the name 'experts'" if name.endswith("_proj") else ""
            raise ValueError(f"targets names {name!r}, but the model has no such module{hint}")
        # A name such as "self_attn" stands for what "all" would adapt inside that module.
        own = [p for p in paths if p in self.experts or self._has_matrix(p)]
        for path in own:
            if path not in self.experts:
                self.check(path)
        if not (found := own + self._inside({*paths} - {*own})):
            raise ValueError(f"targets names {name!r}, but {paths[0]} holds no experts and no nn.Linear to adapt")
        return found

    def _has_matrix(self, path: str) -> bool:
        return getattr(getattr(self.by_path[path], "weight", None), "ndim", 0) > 1

    def _layers(self) -> set[str]:
        """The members of the outermost lists that hold experts. Without a list, the module around the experts."""
        layers = set()
        for path in self.experts:
            around = _ancestors(path)
            lists = [outer for outer in around if isinstance(self.by_path[outer], (nn.ModuleList, nn.Sequential))]
            if lists and isinstance(self.by_path[lists[0]], nn.ModuleList):
                layers.add(lists[0])
            else:  # a Sequential may also hold the embedding and the head
                layers.add([*around, path][around.index(lists[0]) + 1] if lists else _parent(path))
        return layers

    def _inside(self, outer: set[str]) -> list[str]:
        """The experts and the projections. What only chooses or weighs is left out: routers, indexers, scalar gates."""
        found = []
        for path, module in self.by_path.items():
            if outer.isdisjoint(around := _ancestors(path)) or not self.experts.keys().isdisjoint(around):
                continue
            chooses = not {*around, path}.isdisjoint(self.routers) or "indexer" in path.split(".")
            is_projection = is_plain_linear(module) and module.out_features > 1 and not chooses
            if path in self.experts or (is_projection and not self._obstacle(path)):
                found.append(path)
        return found

    def _obstacle(self, path: str) -> str | None:
        module = self.by_path[path]
        weight = getattr(module, "weight", None)
        if not (is_plain_linear(module) or (path in self.routers and getattr(weight, "ndim", 0) == 2)):
            return f"it is a {type(module).__name__}, expected experts, a router, or a plain nn.Linear"
        if not module.weight.is_floating_point() or module.weight.itemsize < 2:
            return f"its weight is {module.weight.dtype}"
        for outer in _ancestors(path):
            if outer in self.experts:
                return "it is a part of the experts"
            kind: Any = type(self.by_path[outer])
            inner = path.removeprefix(outer).lstrip(".")
            if any(f".{read}".endswith(f".{inner}") for read in _weights_read(kind)):
                return f"{kind.__name__} uses its weight without calling it, which would skip the adapter"
        return None


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _join(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".")


def _ancestors(path: str) -> list[str]:
    """The outermost first, which is the model."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts))]


@functools.cache
def _weights_read(kind: type) -> frozenset[str]:
    """Each X of `self.X.weight` in `forward` and the methods that it names, unless only for the dtype or the like.

    Running the module would not tell: Mamba's layers take the weight only on a GPU, for their fused kernel.
    """
    found, names = set(), ["forward"]
    for name in names:
        for function in (vars(base).get(name) for base in kind.__mro__ if base is not nn.Module):
            for code in _codes(inspect.unwrap(function).__code__) if inspect.isfunction(function) else ():
                names += [other for other in code.co_names if other not in names]
                for chain in _attribute_chains(code):
                    if "weight" in chain[1:] and _METADATA.isdisjoint(chain[(at := chain.index("weight", 1)) :][:2]):
                        found.add(".".join(chain[:at]))
    return frozenset(found)


def _codes(code: CodeType) -> list[CodeType]:
    """With its closures and comprehensions."""
    return [code, *(each for inner in code.co_consts if isinstance(inner, CodeType) for each in _codes(inner))]


def _attribute_chains(code: CodeType) -> Iterator[list[str]]:
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        elif chain and instruction.opname != "EXTENDED_ARG":
            yield chain
            chain = []
