"""An update from a whole model or state dict. Afterwards the Engine computes that model, with its adapters."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ep_moe._utils.rounding import round_stochastically
from ep_moe.engine.weights.adapters import fit_adapters, is_unmerged
from ep_moe.engine.weights.forms import check_forms, fit_forms
from ep_moe.engine.weights.shards import Shards, is_run, part_here, select
from ep_moe.engine.weights.source import LowRank, ranks_holding, read_source
from ep_moe.engine.weights.store import Weights, is_same_memory
from ep_moe.hf.experts import SCALES
from ep_moe.models.layers import Gate
from ep_moe.models.loading.weight_map import HEAD, WeightSlice, match
from ep_moe.moe.lora import merged_router
from ep_moe.parallel.collectives import Group, check_same, fail_together
from ep_moe.parallel.dtensor import full_tensor, local_tensor

_ELEMENTS_AT_ONCE = 2**22  # of a merge, which is in fp64


class _Item(NamedTuple):
    name: str
    tensor: Tensor
    piece: WeightSlice
    is_frozen: bool  # and the Engine takes it as it is, with nothing merged in


class WholeUpdate:
    """Every name and shape is checked on every rank when it is made, and nothing changes before `apply`."""

    def __init__(self, weights: Weights, given: nn.Module | Mapping[str, Tensor], group: Group) -> None:
        self._weights, self._group = weights, ranks_holding(given, group)
        self._is_state_dict = isinstance(given, Mapping)  # which does not tell what is frozen
        with fail_together(self._group):
            self._source = source = read_source(given)
            head = source.tensors.pop(HEAD, None) if weights.model.lm_head is None else None
            self._slices = self._match()
            check_forms(weights, source, self._slices)
            if weights.model.lm_head is None:
                self._check_tied(head)
            for name in source.merges:
                if name in source.packing:
                    raise ValueError(f"{name} is packed, so PEFT's change to it cannot be merged: use plain LoRA")
        check_same("the number of new tensors", len(self._slices), self._group)

    @torch.inference_mode(False)
    @torch.no_grad()
    def apply(self) -> None:
        """One tensor is gathered at a time."""
        weights, source = self._weights, self._source
        with fail_together(self._group):
            fit_forms(weights, source, self._slices)
            if any(piece.transposed for piece in self._slices.values()):  # their rows may now have another order
                self._slices = self._match()
            model, slices = weights.model, self._slices
            adapters = {name: own for name, own in source.adapters.items() if name in slices}
            unmerged = {name: own for name, own in adapters.items() if self._runs_unmerged(name)}
            fit_adapters(weights, unmerged, slices)
        merged = {*adapters, *source.merges} - {*unmerged}
        items = list(self._items(merged))
        factors = [factor for own in unmerged.values() for a, b, _ in own for factor in (a, b)]
        needs = {item.name: (item.tensor, item.piece.experts) for item in items}
        needs |= {f.name: (f.tensor, None if f.arrange else weights.factors[f.name].experts) for f in factors}
        last, weights.fingerprints = weights.fingerprints, {}
        shards = Shards(needs, {item.name for item in items if item.is_frozen}, last, self._group)

        parts = Counter(item.piece.target for item in items)
        for item in items:
            name, piece = item.name, item.piece
            if name in merged:
                piece.write(weights.own(piece.target), self._merged(name, piece, model))
                continue
            part = None if name in shards.unchanged else shards.fetch(name)
            if parts[piece.target] == 1 and (view := self._to_share(item)) is not None:
                weights.share(piece.target, view)
            elif part is not None and not (self._is_state_dict and weights.shares_equal(piece, part)):
                piece.write(weights.own(piece.target), part)
        for factor in factors:
            slot, part = weights.factors[factor.name], shards.fetch(factor.name)
            slot.write(select(factor.arrange(part), slot.experts) if factor.arrange else part)
        for target, tensor in weights.targets().items():
            if tensor.is_meta:  # on a rank without experts
                weights.own(target)
        own = (item.name for item in items if not weights.is_shared(item.piece.target))
        weights.fingerprints = {name: shards.fingerprints[name] for name in own if name in shards.fingerprints}
        weights.under_peft = {slices[name].target for name in source.under_peft if name in slices}
        weights.merged = {(slices[name].target, slices[name].rows.start) for name in merged if name in slices}
        weights.note_all_written()

    def _match(self) -> dict[str, WeightSlice]:
        source, model = self._source, self._weights.model
        shapes = source.shapes()
        if any(
            getattr(layer.mlp, "transposed", False) for layer in model.layers
        ):  # a packed matrix is [out, in] in every family
            shapes |= {name: (shapes[name][0], shapes[name][2], shapes[name][1]) for name in source.packing}
        return match(model, "the new weights", shapes)

    def _check_tied(self, head: Tensor | None) -> None:
        source = self._source
        embedding = next(name for name, piece in self._slices.items() if piece.target == "embed_tokens.weight")
        for name, other in ((HEAD, embedding), (embedding, HEAD)):
            if name in source.adapters or name in source.merges:
                raise ValueError(f"{name} has an adapter, but the Engine's model ties it to {other}")
        if head is not None:
            pair = local_tensor(head), local_tensor(source.tensors[embedding])
            if not (is_same_memory(*pair) or torch.equal(*pair)):
                raise ValueError(f"{HEAD} differs from {embedding}, but the Engine's model ties them")

    def _runs_unmerged(self, name: str) -> bool:
        return name not in self._source.merges and is_unmerged(self._weights.model, self._slices[name])

    def _items(self, merged: set[str]) -> Iterator[_Item]:
        source = self._source
        for name, piece in self._slices.items():
            if name not in source.packing:
                yield _Item(name, source.tensors[name], piece, name in source.frozen and name not in merged)
                continue
            stem = piece.target.removesuffix("_proj")
            for key, tensor, kind in (
                (name, source.tensors[name], "values"),
                (name + SCALES, source.scales[name], "scales"),
            ):
                target = f"{stem}.{kind}" if piece.slots else piece.target
                yield _Item(key, tensor, WeightSlice(tensor.shape, target, slots=piece.slots), True)

    def _to_share(self, item: _Item) -> Tensor | None:
        """The trainer's own memory, as the Engine's weight, if it can be that."""
        weights, piece, experts = self._weights, item.piece, item.piece.experts
        allowed = weights.shares if experts is None else weights.shares_experts and is_run(experts)
        # Balancing changes a selection bias, even where that is a frozen parameter.
        if not (allowed and item.is_frozen) or piece.interleaved or piece.target.endswith("correction_bias"):
            return None
        view = part_here(item.tensor, experts)
        if view is None or not view.is_contiguous() or view.data_ptr() % 16:
            return None
        view = view.mT if piece.transposed else view
        return view if weights.can_share(piece.target, view) else None

    def _merged(self, name: str, piece: WeightSlice, model: nn.Module) -> Tensor:
        """This rank's part of a tensor whose adapters cannot run unmerged."""
        source, dtype = self._source, self._weights.dtype
        whole = full_tensor(source.tensors[name])
        adapters = [_gathered(adapter) for adapter in source.adapters.get(name, ())]
        updates = [merge(full_tensor) for merge in source.merges.get(name, ())]
        if not updates and isinstance(model.get_submodule(piece.target.rpartition(".")[0]), Gate):
            whole = whole.to(dtype)
            with torch.autocast(whole.device.type, enabled=False):
                for a, b, scale in adapters:
                    whole = merged_router(whole, a, b, scale)
            return whole
        # Rounding to nearest would lose a small update. The name is the seed, so all ranks round alike.
        generator = torch.Generator(whole.device).manual_seed(zlib.crc32(name.encode()))
        out, step = torch.empty_like(whole, dtype=dtype), max(_ELEMENTS_AT_ONCE // whole.shape[1:].numel(), 1)
        for start in range(0, len(whole), step):
            rows = slice(start, start + step)
            wide = whole[rows].double()
            for a, b, scale in adapters:
                update = scale * b[rows].double() @ (a[rows] if a.ndim == 3 else a).double()
                wide = wide + (update.mT if piece.transposed else update)
            for merge in updates:
                wide = merge(wide, rows)
            out[rows] = round_stochastically(wide, dtype, generator) if dtype.itemsize == 2 else wide
        return select(out, piece.experts)


def _gathered(adapter: LowRank) -> tuple[Tensor, Tensor, float]:
    a, b = ((factor.arrange or Tensor.detach)(full_tensor(factor.tensor)) for factor in (adapter.a, adapter.b))
    return a, b, adapter.scale
