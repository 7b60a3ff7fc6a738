"""Maps a checkpoint's tensors to slices of a model's weights. This rank may hold only some of the experts."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.hf.files import check_shapes
from ep_moe.models.decoder import Decoder
from ep_moe.moe import Experts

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

    def stores(name: str) -> bool:
        return _NUMBER.sub(".0.", name) in examples

    for path, module in model.named_modules():
        parent, _, child = path.rpartition(".")
        name = path if path == "lm_head" else f"model.{path}"
        if isinstance(module, Experts) and model.get_submodule(parent).transposed:
            yield from _transposed_slices(name, path, module)
            continue
        if isinstance(module, Experts):
            per_expert = any(stores(f"{name}.0.{part}_proj.weight") for part in ("gate", "down"))
            yield from _expert_slices(name, path, module, per_expert, per_expert or stores(f"{name}.gate_proj"))
            continue
        parts = getattr(model.get_submodule(parent), "fused", {}).get(child)
        for kind, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            start = 0
            for part, rows in (parts if parts and not stores(f"{name}.{kind}") else {child: len(tensor)}).items():
                piece = WeightSlice((rows, *tensor.shape[1:]), f"{path}.{kind}", slice(start, start + rows))
                yield f"{name.removesuffix(child)}{part}.{kind}", piece
                start += rows


def _expert_slices(
    name: str, path: str, experts: Experts, per_expert: bool, gate_apart: bool
) -> Iterator[tuple[str, WeightSlice]]:
    count, hidden, width = experts.num_experts, experts.hidden_size, experts.intermediate_size
    held = _held(experts)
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


def _transposed_slices(name: str, path: str, experts: Experts) -> Iterator[tuple[str, WeightSlice]]:
    """gpt-oss's layout."""
    for kind, tensor in experts.named_parameters():
        shape, layout = (experts.num_experts, *tensor.shape[:0:-1]), (tensor.ndim == 3, kind.startswith("gate_up"))
        yield f"{name}.{kind}", WeightSlice(shape, f"{path}.{kind}", slice(None), _held(experts), *layout)


def _held(experts: Experts) -> dict[int, int]:
    """The expert in each of this rank's slots."""
    dispatcher = experts.dispatcher
    return dict(enumerate(range(experts.num_experts) if dispatcher is None else dispatcher.local_experts))


def _as_stored(missing: str, examples: Mapping[str, str]) -> str:
    """What the checkpoint would call a tensor that it lacks, going by the same one in another layer or expert."""
    numbers = iter(_NUMBER.findall(missing))
    return _NUMBER.sub(lambda _: next(numbers), examples.get(_NUMBER.sub(".0.", missing), missing))
