"""Maps a checkpoint's tensors to slices of a model's weights. This rank may hold only some of the experts."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.hf.files import check_shapes
from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import PackedEmbedding, PackedLinear
from ep_moe.moe import Experts, QuantizedExperts

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_NUMBER = re.compile(r"\.\d+\.")


class WeightSlice(NamedTuple):
    """Where a stored tensor of `shape` goes: to some output `rows` of the model's tensor `target`."""

    shape: Sequence[int]
    target: str
    rows: slice = slice(None)
    # For experts: each local slot that it fills, with the index on its first axis, or None if it is a single expert.
    slots: Mapping[int, int | None] | None = None
    transposed: bool = False  # an expert's matrix is stored [in, out]
    interleaved: bool = False  # an expert's gate and up rows alternate

    def arranged(self, part: Any) -> Any:
        """What was read for one of the `views`, in that view's layout. A packed matrix is always [out, in]."""
        part = part.T if self.transposed and isinstance(part, Tensor) else part
        if not self.interleaved:
            return part
        if isinstance(part, Tensor):
            return torch.cat([part[0::2], part[1::2]])
        return part.select_rows(torch.arange(part.shape[0], device=part.device).view(-1, 2).T.flatten())

    def views(self, tensor: Tensor) -> list[tuple[Tensor, int | None]]:
        """The parts of the target, each with the index to read."""
        if self.slots is None:
            return [(tensor[self.rows], None)]
        return [(tensor[slot, self.rows], index) for slot, index in self.slots.items()]

    @property
    def experts(self) -> list[int] | None:
        """For a stored tensor whose first axis is the expert: the one that each slot takes."""
        indices: Any = None if self.slots is None else list(self.slots.values())
        return None if indices is None or None in indices else indices

    def write(self, target: Tensor, part: Tensor) -> None:
        """`part` is the stored tensor, or those `experts` of it."""
        if self.experts is None:
            for view, _ in self.views(target):
                view.copy_(part)
        elif self.experts:
            part = part.mT if self.transposed else part
            halves = [part[:, 0::2], part[:, 1::2]] if self.interleaved else [part]
            for view, half in zip(target[:, self.rows].chunk(len(halves), 1), halves, strict=True):
                view.copy_(half)


def match(
    model: Decoder, source: str, shapes: Mapping[str, Sequence[int]], renames: Mapping[str, str] | None = None
) -> dict[str, WeightSlice]:
    """The slice of each tensor, by its name in `source`. Raises unless they fill the model exactly."""
    names: dict[str, str] = {}  # ours -> theirs
    for theirs in shapes:
        if (ours := our_name(model, theirs, renames)) and names.setdefault(ours, theirs) != theirs:
            raise ValueError(f"{source} holds one tensor twice: as {names[ours]} and as {theirs}")
    examples = {_NUMBER.sub(".0.", ours): theirs for ours, theirs in names.items()}
    slices = {names.get(ours) or _as_stored(ours, examples): piece for ours, piece in weight_slices(model, examples)}
    check_shapes(source, {name: shapes[name] for name in names.values()}, {k: p.shape for k, p in slices.items()})
    return slices


def our_name(model: Decoder, name: str, renames: Mapping[str, str] | None) -> str | None:
    """None for a stored tensor that the model skips."""
    for pattern, replacement in (renames or model.renames).items():
        name = re.sub(pattern, replacement, name)
    return None if any(re.search(pattern, name) for pattern in model.unused) else name


def weight_slices(model: Decoder, examples: Collection[str] = ()) -> Iterator[tuple[str, WeightSlice]]:
    """By transformers' names. `examples` are stored names, with 0 for each number. They tell what is stored fused."""
    return _slices(model, lambda name: _NUMBER.sub(".0.", name) in examples)


def slices_by_any_name(model: Decoder, per_expert: bool) -> dict[str, WeightSlice]:
    """Those that transformers' models hold, or those of the other ways to store them, such as expert by expert."""
    if not per_expert:
        return dict(_slices(model, lambda _: False))
    return dict([*_slices(model, lambda _: True), *_slices(model, lambda name: name.endswith("experts.gate_proj"))])


def is_adapter(path: str) -> bool:
    return not {"lora", "adapters"}.isdisjoint(path.split("."))


def plain_shapes(module: Any) -> dict[str, tuple[int, ...]]:
    """Of the module's own tensors, as they would be if it were not packed."""
    tensors = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    shapes = {kind: tuple(tensor.shape) for kind, tensor in tensors}
    if isinstance(module, (PackedLinear, PackedEmbedding)):
        runs: Any = getattr(module, "head", module).runs
        return {"weight": (sum(run.out_features for run in runs), runs[0].in_features)} | shapes
    return shapes


def _slices(model: Decoder, stores: Callable[[str], bool]) -> Iterator[tuple[str, WeightSlice]]:
    inside = "."  # the children of experts and of packed modules have no names in a checkpoint
    for path, module in model.named_modules(remove_duplicate=False):
        if path.startswith(inside) or is_adapter(path):
            continue
        if isinstance(module, (Experts, QuantizedExperts, PackedLinear, PackedEmbedding)):
            inside = f"{path}."
        parent, _, child = path.rpartition(".")
        name, owner = path if path == "lm_head" else f"model.{path}", model.get_submodule(parent)
        if isinstance(module, (Experts, QuantizedExperts)):
            if owner.transposed:
                yield from _transposed_slices(name, path, module)
                continue
            per_expert = any(stores(f"{name}.0.{part}_proj.weight") for part in ("gate", "down"))
            yield from _expert_slices(name, path, module, per_expert, per_expert or stores(f"{name}.gate_proj"))
            continue
        parts = getattr(owner, "fused", {}).get(child)
        for kind, shape in plain_shapes(module).items():
            start = 0
            for part, rows in (parts if parts and not stores(f"{name}.{kind}") else {child: shape[0]}).items():
                piece = WeightSlice((rows, *shape[1:]), f"{path}.{kind}", slice(start, start + rows))
                yield f"{name.removesuffix(child)}{part}.{kind}", piece
                start += rows


def _expert_slices(
    name: str, path: str, experts: Any, per_expert: bool, gate_apart: bool
) -> Iterator[tuple[str, WeightSlice]]:
    count, hidden, width = experts.num_experts, experts.hidden_size, experts.intermediate_size
    held = dict(enumerate(held_experts(experts)))
    first = {"gate_proj": (0, width), "up_proj": (width, 2 * width)} if gate_apart else {"gate_up_proj": (0, 2 * width)}
    matrices = {
        part: WeightSlice((b - a, hidden), f"{path}.gate_up_proj", slice(a, b)) for part, (a, b) in first.items()
    }
    matrices["down_proj"] = WeightSlice((hidden, width), f"{path}.down_proj")
    slots: dict[int, dict[int, int | None]] = {}
    for slot, expert in held.items():
        slots.setdefault(expert, {})[slot] = None
    for part, piece in matrices.items():
        if per_expert:
            yield from ((f"{name}.{e}.{part}.weight", piece._replace(slots=slots.get(e, {}))) for e in range(count))
        else:
            yield f"{name}.{part}", piece._replace(shape=(count, *piece.shape), slots=held)


def _transposed_slices(name: str, path: str, experts: Any) -> Iterator[tuple[str, WeightSlice]]:
    """gpt-oss's layout. Experts that are `interleaved` themselves keep the order of its rows."""
    held, hidden, width = dict(enumerate(held_experts(experts))), experts.hidden_size, experts.intermediate_size
    for matrix, inputs, outputs in (("gate_up_proj", hidden, 2 * width), ("down_proj", width, hidden)):
        reorders = matrix == "gate_up_proj" and not getattr(experts, "interleaved", False)
        for kind, shape in ((matrix, (inputs, outputs)), (f"{matrix}_bias", (outputs,))):
            piece = WeightSlice((experts.num_experts, *shape), f"{path}.{kind}", slots=held)
            yield f"{name}.{kind}", piece._replace(transposed=kind == matrix, interleaved=reorders)


def held_experts(experts: Any) -> list[int]:
    """The expert in each of this rank's slots."""
    return list(range(experts.num_experts) if experts.dispatcher is None else experts.dispatcher.local_experts)


def _as_stored(missing: str, examples: Mapping[str, str]) -> str:
    """What the checkpoint would call a tensor that it lacks, going by the same one in another layer or expert."""
    numbers = iter(_NUMBER.findall(missing))
    return _NUMBER.sub(lambda _: next(numbers), examples.get(_NUMBER.sub(".0.", missing), missing))
