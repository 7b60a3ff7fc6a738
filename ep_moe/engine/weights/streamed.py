"""An update from an iterator of (name, tensor) with some or all weights, whose sender may drop or reuse each tensor.

A wrong name or shape may come last, and must change nothing. So this rank's part of each tensor is set aside until the
iterator ends: on the device while half of its free memory lasts, and then on the host.
"""

import functools
import re
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ep_moe._utils.modules import plain_name
from ep_moe.engine.weights.adapters import FactorSlot, clear_adapters_of, fit_adapters, has_effect
from ep_moe.engine.weights.shards import select
from ep_moe.engine.weights.source import check_plain
from ep_moe.engine.weights.store import Weights
from ep_moe.hf.peft_format import BASE_LAYER, PREFIX
from ep_moe.models.layers import PackedEmbedding, PackedLinear
from ep_moe.models.loading.weight_map import EMBEDDING, HEAD, WeightSlice, our_name, slices_by_any_name
from ep_moe.moe.quantized import QuantizedExperts
from ep_moe.parallel.collectives import Group, all_gather_object, check_same, fail_together
from ep_moe.parallel.dtensor import full_tensor

_PACKED = PackedEmbedding, PackedLinear, QuantizedExperts
_ADAPTER_NAME = re.compile(r"(?<=\.lora_[AB])\.[^.]+(?=\.weight$)")  # PEFT leaves it out of what it saves


class StreamedUpdate:
    """It reads the iterator to its end when it is made. Nothing changes before `apply`."""

    def __init__(self, weights: Weights, pairs: Iterable[tuple[str, Tensor]], group: Group) -> None:
        self._weights, self._group = weights, group
        self._slices: Callable[[bool], dict[str, WeightSlice]] = functools.cache(
            functools.partial(slices_by_any_name, weights.model)
        )
        self._factors = {_ADAPTER_NAME.sub("", name): slot for name, slot in weights.factors.items()} | weights.factors
        self._parts: dict[str, tuple[WeightSlice, Tensor | None]] = {}  # None where a shared weight has those values
        self._bases: set[str] = set()  # those that PEFT's names mark as lying under an adapter
        self._factor_parts: dict[str, Tensor] = {}
        self._head: Tensor | None = None  # of a model that ties it
        self._room = _free_bytes(weights.device) // 2
        with fail_together(group):
            self._read(pairs)
        names = sorted([*self._parts, *self._factor_parts])
        check_same("the number of new tensors", len(names), group)
        check_same("the checksum of the new tensors' names", zlib.crc32(repr(names).encode()), group)

    @torch.inference_mode(False)
    @torch.no_grad()
    def apply(self) -> None:
        """Senders merge adapters into their matrices, so a matrix replaces its adapters too, unless it is a base."""
        weights, had_adapters = self._weights, False
        weights.fingerprints = {}
        with fail_together(self._group):
            for name in list(self._parts):
                piece, part = self._parts.pop(name)
                if name not in self._bases:
                    had_adapters |= clear_adapters_of(weights, piece)
                    weights.merged.discard((piece.target, piece.rows.start))
                if part is not None:
                    piece.write(weights.own(piece.target), part.to(weights.device))
                weights.note_written(piece)
            for name, part in self._factor_parts.items():
                self._factors[name].write(part.to(weights.device))
        if (
            had_adapters
            and not self._factor_parts
            and not any(all_gather_object(has_effect(weights.model), self._group))
        ):
            fit_adapters(weights, {}, {})

    def _read(self, pairs: Iterable[Any]) -> None:
        first_error: Exception | None = None
        for pair in pairs:  # to the end in any case, since the sender's gathers are collectives
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)
            tensor = full_tensor(pair[1]) if is_pair and isinstance(pair[1], DTensor) else pair[1] if is_pair else None
            try:
                if not is_pair:
                    raise TypeError(f"the new weights hold a {type(pair).__name__}, expected pairs of name and tensor")
                if first_error is None:
                    self._take(pair[0], tensor)
            except (ValueError, TypeError, RuntimeError) as error:
                first_error = first_error or error
                self._parts.clear()
            del pair, tensor
        if first_error is not None:
            raise first_error
        if self._head is not None:
            _, embedding = self._parts.get(EMBEDDING, (None, None))
            embedding = self._weights["embed_tokens.weight"] if embedding is None else embedding
            if not torch.equal(self._head.to(embedding.device), embedding):
                raise ValueError(f"{HEAD} differs from {EMBEDDING}, but the Engine's model ties them")

    def _take(self, given: str, tensor: Any) -> None:
        check_plain(given, tensor)
        weights, tensor, name = self._weights, tensor.detach(), plain_name(given).removeprefix(PREFIX)
        if (slot := self._factors.get(name)) is not None:
            self._take_factor(name, slot, tensor)
            return
        if (ours := our_name(weights.model, name.replace(BASE_LAYER, ""), None)) is None:
            return
        is_tied_head = ours == HEAD and weights.model.lm_head is None
        piece = self._slices(False).get(EMBEDDING if is_tied_head else ours) or self._slices(True).get(ours)
        if piece is None:
            hint = ": pass the model itself, unless the Engine runs that adapter unmerged already" * ("lora" in name)
            raise ValueError(f"the new weights hold {given}, which the model does not have{hint}")
        _check_shape(given, tensor, piece.shape)
        if ours in self._parts:
            raise ValueError(f"the new weights hold {given} twice")
        path, _, kind = piece.target.rpartition(".")
        if "bias" not in kind and isinstance(weights.model.get_submodule(path), _PACKED):
            raise ValueError(f"the Engine's {path} is quantised, so it cannot take {given}")
        if BASE_LAYER in name and (piece.target, piece.rows.start) in weights.merged:
            raise ValueError(f"the Engine has merged an adapter into {given}, and would lose it: pass the model itself")
        if BASE_LAYER in name and weights.factors:
            self._bases.add(ours)
        if is_tied_head:
            self._head = self._set_aside(tensor, weights.dtype)
        elif weights.shares_equal(piece, part := select(tensor, piece.experts), BASE_LAYER in name):
            self._parts[ours] = piece, None
        else:
            self._parts[ours] = piece, self._set_aside(part, weights[piece.target].dtype)

    def _take_factor(self, name: str, slot: FactorSlot, tensor: Tensor) -> None:
        _check_shape(name, tensor, slot.shape)
        part = select(slot.arrange(tensor) if slot.arrange else tensor, slot.experts)
        self._factor_parts[name] = self._set_aside(part, part.dtype)

    def _set_aside(self, part: Tensor, dtype: torch.dtype) -> Tensor:
        self._room -= part.numel() * dtype.itemsize
        return part.to(self._weights.device if self._room >= 0 and part.is_cuda else "cpu", dtype, copy=True)


def _check_shape(name: str, tensor: Tensor, shape: Iterable[int]) -> None:
    if list(tensor.shape) != list(shape):
        raise ValueError(f"{name} has shape {list(tensor.shape)} in the new weights, but {list(shape)} in the model")


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
