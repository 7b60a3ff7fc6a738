"""Reads a folder of PEFT's LoRA adapters as our own, for one model.

The config says which adapters the model should get, and the tensors must be exactly those. PEFT lets each have a scale
of its own. Ours share one, so any difference is multiplied into b.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ep_moe._utils.modules import plain_name
from ep_moe.hf.compat import is_model
from ep_moe.hf.experts import matrix_layout
from ep_moe.hf.files import check_shapes
from ep_moe.hf.peft import family_names, unwrapped
from ep_moe.hf.peft_format import (
    BASE_LAYER,
    CONFIG,
    PREFIX,
    WEIGHTS,
    LoraConfig,
    factor_keys,
    read_weights,
    split_experts,
)
from ep_moe.moe.lora import LoRASettings, is_plain_linear
from ep_moe.training.adapters.add import Ranks, checked_settings, new_adapter
from ep_moe.training.adapters.targets import Modules

_TEXT_MODEL = "language_model."  # a step in the names of a multimodal model, whose language model may be loaded alone


class _Matrix(NamedTuple):
    """One that PEFT adapts."""

    keys: tuple[str, str]  # of a and b in the file
    rank: int
    scale: float


class _Pair(NamedTuple):
    """The factors of one of our matrices."""

    names: tuple[str, str]  # of a and b in the model
    a: torch.Size
    b: torch.Size
    matrix: _Matrix | None  # None for a matrix of the experts that PEFT leaves alone

    def stored_shapes(self) -> dict[str, tuple[int, int]]:
        if self.matrix is None:
            return {}
        ranks = self.a[:-1].numel()  # of all experts together
        return {self.matrix.keys[0]: (ranks, self.a[-1]), self.matrix.keys[1]: (self.b[-2], ranks)}

    def values(self, stored: dict[str, Tensor], scale: float) -> tuple[Tensor, Tensor]:
        if self.matrix is None:  # with both at zero, neither gets a gradient
            return torch.zeros(self.a, device="cpu"), torch.zeros(self.b, device="cpu")
        a, b = (stored[key].float() for key in self.matrix.keys)
        b = b * (self.matrix.scale / scale)
        return split_experts(a, b, self.a[0]) if len(self.a) == 3 else (a, b)


def read_peft_folder(folder: Path, model: nn.Module, modules: Modules) -> tuple[dict[str, Tensor], Ranks, LoRASettings]:
    """The tensors by their names in `model`, once it has adapters of these ranks."""
    config, stored, source = LoraConfig(folder / CONFIG), read_weights(folder / WEIGHTS), f"'{folder}'"
    settings = checked_settings(*config.rank_and_alpha(), config.dropout)
    _check_stored(stored, source)
    is_wider = any(_TEXT_MODEL in key for key in stored) and not any(_TEXT_MODEL in path for path in modules.by_path)
    head = next((m.get_output_embeddings() for m in modules.by_path.values() if is_model(m)), None)
    ranks, pairs = {}, []
    for path in modules.experts | modules.by_path:
        theirs = re.sub(r"^model\.", f"model.{_TEXT_MODEL}", path) if is_wider else path
        if any(matrices := _matrices(config, modules, path, theirs, head)):
            ranks[path] = [matrix.rank if matrix else 1 for matrix in matrices]
            lora = new_adapter(modules.by_path[path], ranks[path], settings, "meta")
            factors = [(modules.lora_prefix(path) + name, p.shape) for name, p in lora.named_parameters()]
            for matrix, (name_a, a), (name_b, b) in zip(matrices, factors[::2], factors[1::2], strict=True):
                pairs.append(_Pair((name_a, name_b), a, b, matrix))
    wanted = {key: shape for pair in pairs for key, shape in pair.stored_shapes().items()}
    if config.all_linear and any(".experts." in key and ".lora_" in key and key not in wanted for key in stored):
        raise ValueError(
            f"target_modules is 'all-linear' in {source}, which does not give the ranks of its experts' adapters: "
            "load it with PEFT, and save it again"
        )
    check_shapes(source, {key: tensor.shape for key, tensor in stored.items() if ".lora_" in key}, wanted)
    if not ranks:
        raise ValueError(f"{source} holds no adapters")

    weights = {key.removeprefix(PREFIX).replace(BASE_LAYER, ""): t for key, t in stored.items() if key not in wanted}
    if is_wider:
        weights = {name.replace(_TEXT_MODEL, "", 1): tensor for name, tensor in weights.items()}
    tensors = _base_weights(weights, config, model, source)
    for pair in pairs:
        tensors.update(zip(pair.names, pair.values(stored, settings.alpha / settings.rank), strict=True))
    return tensors, ranks, settings


def _check_stored(stored: dict[str, Tensor], source: str) -> None:
    for key, tensor in stored.items():
        if re.search(r"\.experts\.\d+\.\w+\.lora_", key):
            raise ValueError(
                f"{source} holds {key}, for a model with a module for each expert, as in transformers 4: "
                "load it with PEFT, which converts it, and save it again"
            )
        if ".lora_" in key and not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise ValueError(f"{key} in {source} does not hold finite floats")


def _matrices(config: LoraConfig, modules: Modules, path: str, theirs: str, head: object) -> list[_Matrix | None]:
    """One for a dense module and two for experts, if PEFT adapts them. It knows the module as `theirs`."""
    module = modules.by_path[path]
    own = matrix_layout(module)[:2] if path in modules.experts else ("weight",)
    parameters = [name for name, _ in module.named_parameters(recurse=False)]
    targeted = [name for name in parameters if config.adapts_parameter(f"{theirs}.{name}")]
    if others := [name for name in targeted if name not in own]:
        raise ValueError(f"target_parameters names {path}.{others[0]}, which ep_moe cannot adapt")
    names = {name: f"{theirs}.{name}" for name in targeted}
    if not targeted and path and config.adapts_module(theirs, isinstance(module, nn.Linear) and module is not head):
        names = {"weight": theirs}
    if names and own == ("weight",):
        modules.check(path)
    if config.dropout and names and not is_plain_linear(module):
        raise ValueError(f"lora_dropout is {config.dropout}, which cannot be applied to {path}")
    found = {}
    for index, (name, full_name) in enumerate(names.items()):
        rank, alpha = config.rank_and_alpha(full_name)
        found[name] = _Matrix(factor_keys(theirs, index, len(names)), rank, alpha / rank)
    return [found.get(name) for name in own]


def _base_weights(weights: dict[str, Tensor], config: LoraConfig, model: nn.Module, source: str) -> dict[str, Tensor]:
    """Those that `modules_to_save` or `bias` trained, by their names in `model`. They replace the model's own."""
    root = unwrapped(model)
    state = {plain_name(name): tensor for name, tensor in root.state_dict(keep_vars=True).items()}
    prefix = plain_name(next(f"{path}." for path, module in model.named_modules() if module is root)).lstrip(".")
    names = {own: name for name, own in family_names(root, state).items()}
    tied = defaultdict(list)
    for own, name in names.items():
        tied[state[name]].append(own)
        if own not in weights and isinstance(state[name], nn.Parameter) and config.saves(own.rpartition(".")[0]):
            raise ValueError(f"{source} lacks {own}, which its modules_to_save names")
    for own in weights.keys() & names.keys():
        for other in tied[state[names[own]]]:
            is_copy = config.saves(own.rpartition(".")[0])  # PEFT's copy is tied to nothing
            if not torch.equal(weights[own], weights[other]) if other in weights else is_copy:
                raise ValueError(
                    f"{source} holds a new {own}, which the model ties to {other}: "
                    "train with ensure_weight_tying=True, or untie them first"
                )
    return {prefix + names.get(own, own): tensor for own, tensor in weights.items()}
