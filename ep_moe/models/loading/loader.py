"""Gives a model on the meta device its weights. A rank reads only its own experts, and one of them at a time."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils.modules import owner_of
from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import Gate, Linear, PackedEmbedding, PackedLinear, can_stay_packed
from ep_moe.models.loading.checkpoint import Checkpoint, SafetensorsCheckpoint, Stored, naming
from ep_moe.models.loading.weight_map import WeightSlice, match, our_name
from ep_moe.moe import Experts
from ep_moe.moe.quantized import QuantizedExperts, QuantizedLinear

_ALWAYS_FP32 = re.compile(r"e_score_correction_bias|conv1d|dt_bias|A_log|_hc\.(base|scale)")


def open_checkpoint(name_or_path: str | os.PathLike, revision: str | None = None) -> Checkpoint:
    """Reads the config, but no weights yet."""
    name = os.fspath(name_or_path)
    if name.lower().endswith(".gguf") and not os.path.isdir(name):
        try:
            from ep_moe.models.loading.gguf_file import GgufCheckpoint
        except ModuleNotFoundError as error:
            raise ValueError(f"'{name}' needs the gguf package: install ep-moe with its `gguf` extra") from error
        return GgufCheckpoint(name)
    if os.path.isfile(name):
        raise ValueError(f"the model '{name}' is a file: give a .gguf file, or the folder that holds config.json")
    return SafetensorsCheckpoint(name, revision)


def load(
    model: Decoder,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    fp8_activations: bool = True,
    first_layers: Sequence[int] = (),
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Every name, shape and format is checked before the first tensor is read.

    `meanwhile` is called once `first_layers` are loaded, and all that is outside the layers.
    """
    later = tuple(f"layers.{index}." for index in range(len(model.layers)) if index not in first_layers)
    with checkpoint.tensors(lambda name: our_name(model, name, checkpoint.renames) is not None) as stored:
        has_head = not stored.keys().isdisjoint(("lm_head.weight", "output.weight"))
        if model.lm_head is None and has_head:  # like transformers, we believe the tensor and not the config
            model.lm_head = Linear(model.config.hidden_size, model.config.vocab_size, False, device="meta")
        loader = _Loader(model, checkpoint, stored, device, dtype)
        loader.run(lambda name: not name.startswith(later), fp8_activations)
        if model.lm_head is None and isinstance(model.embed_tokens, PackedEmbedding):
            model.lm_head = model.embed_tokens.head
        meanwhile()
        loader.run(lambda name: name.startswith(later), fp8_activations)


def checksum(model: Decoder) -> int:
    """Of the norms and routers: they are small, whole on every rank, and differ between any two checkpoints."""
    weights = [module.weight.flatten() for module in model.modules() if isinstance(module, (nn.RMSNorm, Gate))]
    return zlib.crc32(torch.cat(weights).view(torch.uint8).cpu().numpy().data)


def allocate(model: Decoder, target: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Replace one of the model's meta tensors by an empty real one."""
    tensor = torch.empty(getattr(*owner_of(model, target)).shape, device=device, dtype=dtype_for(target, dtype))
    replace_tensor(model, target, tensor)
    return tensor


def dtype_for(target: str, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if _ALWAYS_FP32.search(target) else dtype


def replace_tensor(model: Decoder, target: str, tensor: Tensor) -> None:
    owner, kind = owner_of(model, target)
    is_parameter = isinstance(getattr(owner, kind), nn.Parameter)
    setattr(owner, kind, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


class _Loader:
    def __init__(
        self, model: Decoder, source: Checkpoint, stored: dict[str, Stored], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._model, self._source, self._stored, self._device, self._dtype = model, source.name, stored, device, dtype
        self._by_target: dict[str, dict[str, WeightSlice]] = defaultdict(dict)
        shapes = {name: tensor.shape for name, tensor in stored.items()}
        for name, piece in match(model, f"'{source.name}'", shapes, source.renames).items():
            if (problem := stored[name].problem) is not None:
                raise ValueError(f"in '{source.name}', {name} {problem}")
            if stored[name].format and stored[name].transposed != piece.transposed:
                raise ValueError(f"in '{source.name}', {name} is {stored[name].format}, packed along the wrong axis")
            self._by_target[piece.target][name] = piece
        self._to_pack = {path: module for path, module in model.named_modules() if self._stays_packed(path, module)}

    def run(self, is_wanted: Callable[[str], bool], fp8_activations: bool) -> None:
        packed = self._to_pack
        for target, slices in self._by_target.items():
            path, _, kind = target.rpartition(".")
            if is_wanted(target) and (path not in packed or kind.endswith("bias")):
                tensor = allocate(self._model, target, self._device, self._dtype)
                for name, piece in slices.items():
                    for view, index in piece.views(tensor):
                        part = piece.arranged(self._read(name, index))
                        view.copy_(part if isinstance(part, Tensor) else part.dequantize())
        for path in filter(is_wanted, packed):
            self._model.set_submodule(path, self._packed(path, packed[path]))
        for module in self._model.modules():
            if isinstance(module, (QuantizedLinear, QuantizedExperts)):
                module.fp8_activations = fp8_activations

    def _stays_packed(self, path: str, module: nn.Module) -> bool:
        if isinstance(module, Experts):
            first, down = (self._formats(f"{path}.{kind}") for kind in ("gate_up_proj", "down_proj"))
            if len(first) > 1 or len(down) > 1 or (None in first) != (None in down):
                found = ", ".join(f"{name} is {format or 'plain'}" for format, name in [*first.items(), *down.items()])
                raise ValueError(
                    f"in '{self._source}', {found}: expected gate and up alike, and down packed if they are"
                )
            return None not in first and len(module.down_proj) > 0
        if self._model.is_exact:  # training widens the dense matrices
            return False
        return can_stay_packed(path, module) and any(self._formats(f"{path}.weight"))

    def _formats(self, target: str) -> dict[str | None, str]:
        """The formats that `target` is stored in, each with the name of a tensor that has it."""
        return {self._stored[name].format: name for name in self._by_target[target]}

    def _packed(self, path: str, module: Any) -> nn.Module:
        if isinstance(module, Experts):
            gate_up, down = (self._stack(f"{path}.{kind}") for kind in ("gate_up_proj", "down_proj"))
            return QuantizedExperts(
                gate_up, down, activation=module.activation, limit=module.limit, dispatcher=module.dispatcher,
                gate_up_bias=module.gate_up_proj_bias, down_bias=module.down_proj_bias,
            )  # fmt: skip
        parts = [self._read(name, None) for name in self._by_target[f"{path}.weight"]]
        if isinstance(module, nn.Embedding):
            return PackedEmbedding(parts[0], self._dtype)
        return PackedLinear(
            [p.to(self._device, self._dtype) if isinstance(p, Tensor) else p for p in parts], module.bias
        )

    def _stack(self, target: str) -> QuantizedWeight:
        by_slot = defaultdict(list)
        for name, piece in self._by_target[target].items():
            for slot, index in (piece.slots or {}).items():
                by_slot[slot].append(piece.arranged(self._read(name, index)))
        return QuantizedWeight.stack([QuantizedWeight.cat(by_slot.pop(slot)) for slot in sorted(by_slot)])

    def _read(self, name: str, index: int | None) -> Any:
        with naming(self._source):
            return self._stored[name].read(index, self._device)
