"""Writes a trained model as a folder that stock transformers loads."""

import copy
import json
import os
import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ep_moe.integrations.hub import INDEX, SINGLE_FILE
from ep_moe.kernels._checks import FLOAT_DTYPES, check_choice
from ep_moe.parallel.agreement import is_first, together
from ep_moe.parallel.shards import whole
from ep_moe.training.adapters import adapter_names, adapters_by_matrix
from ep_moe.training.state import group_of, logical_state, plain_name

_LAYER = re.compile(r".*?\.\d+\.")


def export_pretrained(model: nn.Module, path: str | os.PathLike, *, dtype: torch.dtype | None = None) -> None:
    """Write the config, and safetensors under the family's names on disk, with any adapters merged in.

    Every rank calls it. The first one writes, and holds one layer at a time. `dtype` defaults to the weights' own.
    """
    path, group = Path(path), group_of(model)
    drafts = path / ".export.partial"
    with together(group):
        check_choice("dtype", dtype, (None, *FLOAT_DTYPES))
        inner = _transformers_model(model)
        weights = _Weights(inner, dtype)
        if is_first(group):
            shutil.rmtree(drafts, ignore_errors=True)
            drafts.mkdir(parents=True)
    files: dict[str, str] = {}
    size = 0
    for number, names in enumerate(weights.by_layer, start=1):
        layer = {name: weights.gather(name, keep=is_first(group)) for name in names}
        with together(group):
            if is_first(group):
                filename = f"model-{number:05}-of-{len(weights.by_layer):05}.safetensors"
                layer = _as_on_disk(inner, layer)
                save_file(layer, drafts / filename, {"format": "pt"})
                files |= dict.fromkeys(layer, filename)
                size += sum(tensor.nbytes for tensor in layer.values())
        del layer
    with together(group):
        if is_first(group):
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (drafts / INDEX).write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")
            _save_configs(inner, weights.dtype, drafts)
            _publish(drafts, path)


class _Weights:
    def __init__(self, model: Any, dtype: torch.dtype | None) -> None:
        self._state = logical_state(model)
        parameters = {plain_name(name): parameter for name, parameter in model.named_parameters()}
        own_dtype = max(parameters.values(), key=Tensor.numel).dtype
        self.dtype = dtype or own_dtype
        self._cast = {name for name, parameter in parameters.items() if parameter.dtype == own_dtype}
        self._precise = list(model._get_dtype_plan(self.dtype))
        self._adapters = adapters_by_matrix(model, self._state)

        tied = {plain_name(name) for name, _ in model.named_parameters(remove_duplicate=False)} - parameters.keys()
        skipped = {*tied, *adapter_names(model), *(model._keys_to_ignore_on_save or ())}
        layers = defaultdict(list)
        for name in self._state:
            if name not in skipped:
                layers[match[0] if (match := _LAYER.match(name)) else ""].append(name)
        self.by_layer = list(layers.values())

    def gather(self, name: str, keep: bool) -> Any:
        """The tensor on the CPU, or None for a rank that only helps to gather it."""
        tensor = whole(self._state[name])
        adapter = self._adapters[name].map(whole) if name in self._adapters else None
        if not keep:
            return None
        cast = name in self._cast and not any(re.search(p.replace("*", ".*"), name) for p in self._precise)
        out = tensor.to("cpu", self.dtype if cast else tensor.dtype, copy=True)
        if adapter is not None:
            for expert in range(len(tensor)):
                out[expert] = adapter.merged(tensor, expert)
        return out


def _transformers_model(model: nn.Module) -> Any:
    """The model inside wrappers such as torch.compile's or DeepSpeed's engine."""
    from transformers import PreTrainedModel

    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None or set(inner.parameters()) != set(model.parameters()):
        raise TypeError(f"model is a {type(model).__name__}, expected a transformers model: use save_checkpoint")
    return inner


def _as_on_disk(model: Any, layer: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, layer).items()}


def _save_configs(model: Any, dtype: torch.dtype, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], dtype
    for part in config.sub_configs:
        if (sub_config := getattr(config, part, None)) is not None:
            sub_config.dtype = dtype
    config.save_pretrained(folder)
    if model.can_generate():
        # Not its save_pretrained, which refuses some settings that published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _publish(drafts: Path, path: Path) -> None:
    """The index goes first and comes back last, so a folder with files of two exports never loads."""
    for older in (path / INDEX, path / SINGLE_FILE, *path.glob("model-?????-of-?????.safetensors")):
        older.unlink(missing_ok=True)
    for file in sorted(drafts.iterdir(), key=lambda file: file.name == INDEX):
        file.replace(path / file.name)
    drafts.rmdir()
