"""Notices adapters that were trained on another base model of the same shape.

The routers tell: quantisation leaves them alone, and training changes them. Our files hold a sample of their weights.
PEFT's only name their base, whose routers are then read if it is on this machine.
"""

import json
import warnings
from collections.abc import Container
from pathlib import Path

import torch
from torch import Tensor

from ep_moe.hf.compat import is_model
from ep_moe.hf.origin import stored_first_rows
from ep_moe.parallel.dtensor import full_tensor
from ep_moe.training.adapters.targets import Modules

_VALUES = 16  # of a router's first row
_TOLERANCE = 2**-7  # of the norm: twice what rounding to bf16 can move it
_ADVICE = "load them into that model, or pass check_base=False"


class BaseSample:
    """Of the first and the last router. Every rank builds it."""

    def __init__(self, modules: Modules) -> None:
        self._model = modules.by_path[""]
        self._rows: dict[str, Tensor] = {}  # by the name in the model without its wrappers
        self._keys: list[str] = []  # in the state dict
        for path in dict.fromkeys(modules.routers[:1] + modules.routers[-1:]):
            for name, weight in modules.by_path[path].named_parameters():
                if weight.ndim == 2 and weight.is_floating_point() and "lora" not in name:
                    self._rows[f"{path}.{name}"] = full_tensor(weight.detach())[0, :_VALUES].float().cpu()
                    self._keys.append(modules.prefix(path) + name)
                    break

    def __str__(self) -> str:
        return json.dumps([[float(f"{x:.4g}") for x in row.tolist()] for row in self._rows.values()]).replace(" ", "")

    def check(self, source: str, sample: str | None, base: str | None, replaced: Container[str]) -> None:
        """`sample` and the name `base` are what the adapters say of theirs. They bring the `replaced` weights."""
        own = str(getattr(self._model, "name_or_path", None) or "")
        if sample is not None:
            candidates = [[torch.tensor(row) for row in json.loads(sample)]]
        elif not base or not is_model(self._model) or (own and Path(base).resolve() == Path(own).resolve()):
            return
        else:
            candidates = stored_first_rows(self._model, base, list(self._rows))
        if not candidates and own:
            warnings.warn(f"{source} is for '{base}', which is not here to compare with '{own}'", stacklevel=3)
        if candidates and not any(self._matches(rows, replaced) for rows in candidates):
            named = f" ('{base}')" if base else ""
            raise ValueError(f"the adapters in {source} were trained on other base weights{named}: {_ADVICE}")

    def _matches(self, rows: list[Tensor], replaced: Container[str]) -> bool:
        for key, ours, row in zip(self._keys, self._rows.values(), rows, strict=False):
            theirs = row[:_VALUES].float()
            differs = theirs.shape != ours.shape or (ours - theirs).norm() > _TOLERANCE * theirs.norm()
            if differs and key not in replaced:
                return False
        return True
