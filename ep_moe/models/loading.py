"""Matches a checkpoint's tensors to their places in a model, of which this rank may hold only some experts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep_moe.integrations.sharding import shard_experts
from ep_moe.integrations.weights import check_shapes
from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import Linear
from ep_moe.moe import Experts

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_STORED_DTYPES = ("BF16", "F16", "F32", "F64")


class Place(NamedTuple):
    """Where a stored tensor of `shape` goes: all of it, or those `experts` of its first axis, or nothing."""

    shape: Sequence[int]
    target: Tensor | None
    experts: list[int] | None = None

    def fill(self, source: Any, first_expert: int = 0) -> None:
        """`source` slices like a tensor. One expert is read at a time, and no other rank's."""
        if self.target is None:
            return
        if self.experts is None:
            self.target.copy_(source[:])
        for slot, expert in enumerate(self.experts or ()):
            self.target[slot].copy_(source[expert - first_expert])


def allocate(model: Decoder, group: dist.ProcessGroup | None, device: torch.device, dtype: torch.dtype) -> Decoder:
    """Give a model on the meta device memory for this rank's share. Buffers keep their dtype."""
    model.requires_grad_(False)
    if group is not None and group.size() > 1:
        shard_experts(model, group)
    return model._apply(
        lambda meta: torch.empty_like(meta, device=device, dtype=dtype if isinstance(meta, nn.Parameter) else None)
    )


def untie_if_stored(model: Decoder, stored: Mapping[str, Any]) -> None:
    """A checkpoint may hold a head although its config ties it. Like transformers, we then believe the tensor."""
    if model.lm_head is None and HEAD in stored:
        model.lm_head = Linear(model.config.hidden_size, model.config.vocab_size, False, device="meta")


def match_stored(model: Decoder, source: str, stored: Mapping[str, Any]) -> dict[str, Place]:
    """`match` for the lazy slices of safetensors files."""
    places = match(model, source, {name: part.get_shape() for name, part in stored.items()})
    for name in places:
        if (dtype := stored[name].get_dtype()) not in _STORED_DTYPES:
            raise ValueError(f"{name} has dtype {dtype} in {source}, expected one of {', '.join(_STORED_DTYPES)}")
    return places


def match(model: Decoder, source: str, shapes: Mapping[str, Sequence[int]]) -> dict[str, Place]:
    """The place of each tensor, by its name in `source`. Raises unless they fill the model exactly."""
    spare = [f"model.layers.{len(model.layers) + extra}." for extra in range(model.spare_layers)]
    names: dict[str, str] = {}  # ours -> theirs
    for theirs in shapes:
        if theirs.startswith(tuple(spare)) or theirs.endswith("rotary_emb.inv_freq"):
            continue
        ours = theirs
        for pattern, replacement in model.renames.items():
            ours = re.sub(pattern, replacement, ours)
        if names.setdefault(ours, theirs) != theirs:
            raise ValueError(f"{source} holds one tensor twice: as {names[ours]} and as {theirs}")
    one_by_one = any(re.search(r"\.experts\.\d+\.", name) for name in names)
    by_ours = dict(places_of(model, one_by_one))
    places = {names.get(ours) or _as_stored(ours, names): place for ours, place in by_ours.items()}
    check_shapes(source, {name: shapes[name] for name in names.values()}, {k: p.shape for k, p in places.items()})
    return places


def places_of(model: Decoder, one_by_one: bool = False) -> Iterator[tuple[str, Place]]:
    """Under transformers' names. Experts are stacked in two tensors for each layer, or stored `one_by_one`."""
    for path, module in model.named_modules():
        parent, _, child = path.rpartition(".")
        path = path if path == "lm_head" else f"model.{path}"
        if isinstance(module, Experts):
            yield from _expert_places(path, module, one_by_one)
            continue
        parts = getattr(model.get_submodule(parent), "joined", {}).get(child)
        for kind, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            views = zip(parts, tensor.split(list(parts.values())), strict=True) if parts else [(child, tensor)]
            for name, view in views:
                yield f"{path.removesuffix(child)}{name}.{kind}", Place(view.shape, view)


def _expert_places(path: str, experts: Experts, one_by_one: bool) -> Iterator[tuple[str, Place]]:
    everyone = range(experts.num_experts)
    held = list(everyone) if experts.dispatcher is None else experts.dispatcher.local_experts
    if not one_by_one:
        for name, fused in experts.named_parameters():
            yield f"{path}.{name}", Place((len(everyone), *fused.shape[1:]), fused, held)
        return
    slots = {expert: slot for slot, expert in enumerate(held)}
    gate, up = experts.gate_up_proj.chunk(2, 1)
    for expert in everyone:
        for name, stack in (("gate_proj", gate), ("up_proj", up), ("down_proj", experts.down_proj)):
            target = stack[slots[expert]] if expert in slots else None
            yield f"{path}.{expert}.{name}.weight", Place(stack.shape[1:], target)


def _as_stored(missing: str, names: Mapping[str, str]) -> str:
    """What the checkpoint would call a tensor that it lacks, going by the same one in another layer or expert."""
    numbers = iter(re.findall(r"\.\d+\.", missing))
    pattern = re.sub(r"\.\d+\.", ".#.", missing)
    like = next((theirs for ours, theirs in names.items() if re.sub(r"\.\d+\.", ".#.", ours) == pattern), missing)
    return re.sub(r"\.\d+\.", lambda _: next(numbers), like)
