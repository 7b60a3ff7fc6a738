"""Reads a transformers checkpoint into a split model, each rank taking only its own parts from the files.

Names and layouts on disk differ from those in memory. transformers' own conversion rules are followed, but applied to
just the experts that this rank holds.
"""

import copy
import functools
import re
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ep_moe._utils.modules import owner_of
from ep_moe.hf.compat import conversion_rules, ignored_on_load, set_conversion_rules
from ep_moe.hf.experts import matrix_layout
from ep_moe.hf.files import FLOATS
from ep_moe.hf.packed_experts import fill_packed, make_room
from ep_moe.hf.packed_slices import PackedSlice
from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.parallel.dtensor import fill_from, local_tensor, own_slices

_QUANTISED = ("F8", "F4", "F6")


@dataclass
class Source:
    """The stored tensors that make one tensor of the model, or a few."""

    target: str
    converter: Any  # None if one stored tensor is the target as it stands
    parts: dict[str, list[tuple[str, Any]]] = field(default_factory=dict)  # by pattern: (key, lazy slice)
    is_packed: bool = False  # whether the model takes the stored bytes

    def only_part(self) -> Any:
        return next(iter(self.parts.values()))[0][1]

    def shapes(self, model: Any) -> dict[str, torch.Size]:
        converted = self._convert(model, lambda part: torch.empty(part.get_shape(), device="meta"))
        return {name: tensor.shape for name, tensor in converted.items()}

    def check_numbering(self) -> None:
        """Experts are stacked in the order of their keys, so a gap would shift all that follow."""
        for parts in self.parts.values() if self.converter and self._stacks_experts() else ():
            for expert, (key, _) in enumerate(parts):
                if len(parts) > 1 and int(re.findall(r"\.(\d+)\.", key)[-1]) != expert:
                    raise ValueError(f"the checkpoint has {key} where expert {expert} should be")

    def keep_packed(self, model: Any) -> None:
        """For a matrix of the experts: give it the format in which it is stored, unless that is plain."""
        module, name = owner_of(model, self.target)
        parts = [pair for pairs in self.parts.values() for pair in pairs]
        if not any(isinstance(part, PackedSlice) for _, part in parts):
            return
        for key, part in parts:
            if not isinstance(part, PackedSlice):
                raise ValueError(f"{key} is plain, and the rest of {self.target} is quantised: pass dequantize=True")
            if part.scheme != parts[0][1].scheme:
                raise ValueError(f"{key} and {parts[0][0]} are quantised in different ways: pass dequantize=True")
            if part.transposed != matrix_layout(module)[2] or not (self.converter is None or self._stacks_experts()):
                raise ValueError(f"{part.key} is stored in a layout that cannot stay packed: pass dequantize=True")
        self.is_packed = True
        make_room(module, name, self._packed(torch.device("meta"), slice(1)), self.target.rpartition(".")[0])

    def read_into(self, model: Any, state: dict[str, Tensor], packed: Container[str] = ()) -> None:
        """The `packed` matrices are encoded as they are read, unless they are stored so."""
        tensor = state[self.target]

        def fill(name: str, read: Callable[[slice], Any]) -> None:
            fill_packed(*owner_of(model, name), read, name.rpartition(".")[0])

        if self.is_packed:
            fill(self.target, functools.partial(self._packed, tensor.device))
        elif self.converter is None and self.target in packed:
            fill(self.target, self.only_part().__getitem__)
        elif self.converter is None:
            fill_from(tensor, self.only_part())
        elif not self._stacks_experts():
            for name, converted in self._convert(model, lambda part: part[...]).items():
                fill(name, converted.__getitem__) if name in packed else fill_from(state[name], converted)
        elif self.target in packed:
            fill(self.target, lambda experts: self._convert(model, lambda part: part[...], experts)[self.target])
        elif local_tensor(tensor).numel():
            experts, *within = own_slices(tensor)
            local_tensor(tensor).copy_(self._convert(model, lambda part: part[...], experts)[self.target][:, *within])

    def _packed(self, device: torch.device, experts: slice) -> QuantizedWeight:
        if self.converter is None:
            return self.only_part().packed(device, experts)
        in_order = [self.parts[pattern][experts] for pattern in self.converter.source_patterns if pattern in self.parts]
        stacks = [QuantizedWeight.stack([part.packed(device) for _, part in parts]) for parts in in_order]
        return QuantizedWeight.cat(stacks)

    def _stacks_experts(self) -> bool:
        stack, *others = [(type(step).__name__, getattr(step, "dim", None)) for step in self.converter.operations]
        return stack == ("MergeModulelist", 0) and others in ([], [("Concatenate", 1)])

    def _convert(self, model: Any, read: Callable[[Any], Tensor], chosen: slice = slice(None)) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.target: read(self.only_part())}
        converter = copy.deepcopy(self.converter)
        for pattern, parts in self.parts.items():
            for key, part in parts[chosen]:
                converter.add_tensor(self.target, key, pattern, read(part))
        try:
            converted = converter.convert(self.target, model=model, config=model.config)
        except RuntimeError as error:
            raise ValueError(f"the stored parts of {self.target} do not fit together: {error}") from error
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}


def targets_of(model: Any, keys: Iterable[str], tensors: Mapping[str, Tensor]) -> dict[str, tuple[str, Any, str]]:
    """For each stored key: its name in a model with these `tensors`, its converter if any, and the pattern that fits.

    A model that has no rules of its own yet is given its family's.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    if (rules := conversion_rules(model)) is None:
        set_conversion_rules(model, rules := get_model_conversion_mapping(model))
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    targets = {}
    for key in sorted(keys, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
        if target not in tensors and key in tensors:
            target, pattern = key, None
        targets[key] = target, by_pattern.get(pattern), pattern or key
    return targets


def match_sources(model: Any, stored: dict[str, Any]) -> tuple[list[Source], list[str]]:
    """Group the `stored` lazy slices by what they make in `model`. Also return the keys that it has no use for."""
    state = model.state_dict()
    ignored = [r"rotary_emb\.inv_freq", *ignored_on_load(model)]
    sources: dict[str, Source] = {}
    unused = []
    for key, (target, converter, pattern) in targets_of(model, stored, state).items():
        dtype, is_matrix = stored[key].get_dtype(), target in state and state[target].ndim > 1
        if dtype.startswith(_QUANTISED) or (is_matrix and state[target].is_floating_point() and dtype not in FLOATS):
            raise ValueError(f"{key} is quantised, of dtype {dtype}, in a way that the config does not describe")
        if target in state:
            source = sources.setdefault(target, Source(target, converter))
            source.parts.setdefault(pattern, []).append((key, stored[key]))
        elif not any(re.search(expression, target) for expression in ignored):
            unused.append(key)
    for source in sources.values():
        source.check_numbering()
    return list(sources.values()), unused
