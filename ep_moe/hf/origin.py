"""Remembers the checkpoint that a model was loaded from, so that an export can hold what training did not load.

Examples are a vision tower, multi-token prediction layers and the processor's files.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils.modules import layer_of, plain_name
from ep_moe.hf.compat import conversion_rules, ignored_on_load, is_model, set_conversion_rules
from ep_moe.hf.configs import load_config
from ep_moe.hf.conversion import targets_of
from ep_moe.hf.files import FLOATS, checksum, main_dtype, stored_tensors
from ep_moe.hf.hub import INDEX, PROCESSOR_FILES, SINGLE_FILE, pin_revision
from ep_moe.hf.packed_slices import plain_slices
from ep_moe.hf.peft import family_names
from ep_moe.hf.quantization import Quantization
from ep_moe.moe.module_state import own_state, state_of

_ADVICE = "pass source=, a folder with that checkpoint, or carry_over=False to export only what training loaded"
_MIN_SIMILARITY = 0.25  # trained weights stay well above this cosine, and unrelated ones are near 0
_MAX_KEPT = 2**31  # elements: 4 GiB in 16 bits, which holds a vision tower


class SourceLostError(FileNotFoundError):
    """What training did not load of a checkpoint cannot be found."""


@dataclass
class Origin:
    folder: Path
    config: Any
    files: dict[str, bytes]  # config.json, and the processor's
    loaded: set[str]  # the stored tensors that the model holds
    kept: dict[str, Tensor]  # copies of the others, so that the folder may be deleted
    unloaded: dict[str, int]  # or only their checksums, if they are too large to copy
    stored_in_fp32: dict[str, Tensor]  # the few such tensors of a 16-bit checkpoint, by their names in the model
    quantization: Quantization | None = None  # by which `unloaded` is widened

    def unloaded_tensors(self, folder: Path | None) -> Iterator[dict[str, Tensor]]:
        """A layer of experts at a time, and all others together. `folder` holds the checkpoint if it has moved."""
        if self.kept:
            yield self.kept
        if not self.unloaded:
            return
        folder, layers = folder or self.folder, defaultdict(list)
        for key in self.unloaded:
            layers[layer_of(key) if "expert" in key else ""].append(key)

        try:
            with stored_tensors(str(folder.absolute())) as slices:
                stored = plain_slices(slices, self.quantization)
                for keys in layers.values():
                    tensors = {key: stored[key][...].clone() for key in keys if key in stored}
                    for key in keys:
                        if key not in tensors or checksum({key: tensors[key]}) != self.unloaded[key]:
                            raise ValueError(f"{key} is not as it was at loading")
                    yield tensors
        except (OSError, ValueError) as error:
            raise SourceLostError(f"'{folder}' lacks what training did not load ({error}): {_ADVICE}") from error


def note_origin(model: nn.Module) -> None:
    """Call it before the weights change, and before FSDP2 gives the model a class that transformers does not know."""
    found = list(filter(is_model, model.modules()))
    if found and not (state := own_state(found[0])).origin_noted:
        state.origin, state.origin_noted = _find_origin(found[0]), True
    for module in found:
        if conversion_rules(module) is None:
            from transformers.conversion_mapping import get_model_conversion_mapping

            rules = get_model_conversion_mapping(module, add_legacy=False)
            set_conversion_rules(module, [rule for rule in rules if type(rule).__name__ != "PrefixChange"])


def origin_of(model: Any, source: Path | None) -> Origin | None:
    """What `note_origin` found, or None for fresh weights. `source` is the checkpoint's folder, if that has moved.

    Raises SourceLostError unless everything that training did not load can still be read.
    """
    origin = state_of(model).origin
    if source is not None and origin is None:
        raise ValueError(f"source is '{source}', but the model was not loaded from a checkpoint as a language model")
    if source is not None and isinstance(origin, str):
        with stored_tensors(str(source)) as stored:
            return read_origin(model, source, stored)
    if not isinstance(origin, str):
        for _ in origin.unloaded_tensors(source) if origin else ():
            pass
        return origin
    if _may_be_partial(model):
        reason = f"the checkpoint of this {model.config.model_type} may hold more than training loaded, but {origin}"
        raise SourceLostError(f"{reason}: {_ADVICE}")
    return None


def resized_embeddings(model: nn.Module) -> set[Tensor]:
    """The parameters of the embeddings and the head, if the vocabulary has another size than in the checkpoint."""
    inner: Any = next(filter(is_model, model.modules()), None)
    if inner is None or not isinstance(origin := state_of(inner).origin, Origin):
        return set()
    if inner.config.get_text_config().vocab_size == origin.config.get_text_config().vocab_size:
        return set()
    return {*inner.get_input_embeddings().parameters(), *inner.get_output_embeddings().parameters()}


def stored_first_rows(model: Any, name: str, wanted: list[str]) -> list[list[Tensor]]:
    """Of the model's `wanted` matrices, in each copy of the checkpoint `name` that this machine has and can read."""
    found, tensors = [], _tensors(model)
    for folder in _folders(name):
        with suppress(OSError, ValueError), stored_tensors(str(folder)) as stored:
            targets = targets_of(model, stored, tensors).items()
            parts = {target: stored[key] for key, (target, converter, _) in targets if not converter}
            if all(target in parts and parts[target].get_dtype() in FLOATS for target in wanted):
                found.append([parts[target][:1].flatten().clone() for target in wanted])
    return found


def read_origin(
    model: Any, folder: Path, stored: Mapping[str, Any], writes: bool = True, quantization: Quantization | None = None
) -> Origin:
    """Also narrows the model's conversion rules to this checkpoint's. Only a rank that `writes` reads tensors.

    With a `quantization`, `stored` comes from `plain_slices`.
    """
    config = load_config(folder)
    if type(model.config) not in (type(config), type(config.get_text_config())):
        raise ValueError(f"'{folder}' holds a {config.model_type}, but the model is a {model.config.model_type}")
    quantised = bool(getattr(config, "quantization_config", None))
    tensors = _tensors(model)
    targets = targets_of(model, stored, tensors)
    used = {id(converter) for target, converter, _ in targets.values() if target in tensors}
    # Multi-token prediction layers may store their experts in another way than the layers that were loaded.
    rules = conversion_rules(model) or []
    set_conversion_rules(model, [rule for rule in rules if (id(rule) in used if _converts(rule) else rule.was_used())])

    resized = config.get_text_config().num_hidden_layers != model.config.get_text_config().num_hidden_layers
    parts = {_part_of(name) for name in tensors}
    lists = {re.sub(r"\d+\.$", "", part) for part in parts}

    def is_unloaded(target: str) -> bool:
        part = _part_of(target)
        if target in tensors or target.endswith("rotary_emb.inv_freq") or (quantised and part in parts):
            return False
        return not (resized and re.sub(r"\d+\.$", "", part) in lists)  # layers that the caller took out stay out

    unloaded = [key for key, (target, _, _) in targets.items() if is_unloaded(target)]
    if quantised and (packed := [key for key in unloaded if stored[key].get_dtype() not in FLOATS]):
        raise ValueError(f"{packed[0]} in '{folder}' is quantised, and cannot go into an export of plain weights")
    is_16_bit = main_dtype(stored) in (torch.bfloat16, torch.float16)
    stored_in_fp32 = {
        target: stored[key][...].clone()
        for key, (target, converter, _) in targets.items()
        if writes and is_16_bit and target in tensors and not converter and stored[key].get_dtype() == "F32"
    }
    fits = sum(math.prod(stored[key].get_shape()) for key in unloaded) <= _MAX_KEPT
    names = [name for name in ("config.json", *PROCESSOR_FILES) if (folder / name).is_file()]
    return Origin(
        folder.resolve(),
        config,
        {name: (folder / name).read_bytes() for name in names},
        {key for key, (target, _, _) in targets.items() if target in tensors},
        {key: stored[key][...].clone() for key in unloaded if writes and fits},
        {key: checksum({key: stored[key][...]}) for key in unloaded if writes and not fits},
        stored_in_fp32,
        quantization,
    )


def _converts(rule: Any) -> bool:
    from transformers.core_model_loading import WeightConverter

    return isinstance(rule, WeightConverter)


def _part_of(name: str) -> str:
    """The tensor's layer, or outside the layers its module."""
    return layer_of(name) or name.rpartition(".")[0]


def _tensors(model: Any) -> dict[str, Tensor]:
    named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    tensors = {plain_name(name): tensor for name, tensor in named}
    return {own: tensors[name] for name, own in family_names(model, tensors).items()}


def _find_origin(model: Any) -> Origin | str | None:
    """For a model that transformers loaded, which remembers only a name. A string is the reason for a failure."""
    name = str(model.name_or_path)
    if conversion_rules(model) is None or name in ("", "None") or not model.can_generate():
        return None
    _forget_dequantising(model)
    try:
        scores = {folder: _similarity(model, folder) for folder in _folders(name)}
        if max(scores.values(), default=0) <= _MIN_SIMILARITY:
            return f"no folder or cached download of '{name}' has the model's weights as safetensors"
        folder = max(scores, key=scores.__getitem__)
        if not Path(name).is_dir() and _is_multimodal(model.config):
            pin_revision(name, folder.name, None)  # downloads the processor's files
        with stored_tensors(str(folder)) as stored:
            return read_origin(model, folder, stored)
    except (OSError, ValueError) as error:  # training can go on without it
        return f"it cannot be read ({error})"


def _forget_dequantising(model: Any) -> None:
    """Drop the rules that dequantised the weights: reversed for saving, they would quantise them again."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = conversion_rules(model) or []
    if any("Dequantize" in type(step).__name__ for rule in rules if _converts(rule) for step in rule.operations):
        plain = [rule for rule in get_model_conversion_mapping(model) if _converts(rule)]
        set_conversion_rules(model, [rule for rule in rules if not _converts(rule)] + plain)


def _folders(name: str) -> list[Path]:
    """The folder, or the commits of that name in the Hub's cache with the latest first, if they have weights."""
    from huggingface_hub.constants import HF_HUB_CACHE

    commits = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}").glob("snapshots/*")
    folders = [Path(name)] if Path(name).is_dir() else sorted(commits, key=lambda folder: -folder.stat().st_mtime)
    return [folder for folder in folders if (folder / INDEX).is_file() or (folder / SINGLE_FILE).is_file()]


def _similarity(model: Any, folder: Path) -> float:
    """The mean cosine similarity between the first rows of the model's matrices and those in `folder`."""
    tensors, cosines = _tensors(model), []
    with stored_tensors(str(folder)) as stored:
        for key, (target, converter, _) in targets_of(model, stored, tensors).items():
            tensor, part = tensors.get(target), stored[key]
            plain = not converter and len(part.get_shape()) == 2 and part.get_dtype() in FLOATS
            if plain and tensor is not None and not tensor.is_meta:
                ours, theirs = tensor.detach()[:1].cpu(), part[:1].to(tensor.dtype)
                if ours.shape == theirs.shape:
                    cosines.append(torch.cosine_similarity(ours.double(), theirs.double()).nan_to_num().item())
    return sum(cosines) / max(len(cosines), 1)


def _is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config or config.base_config_key == "text_config"


def _may_be_partial(model: Any) -> bool:
    has_mtp_layers = getattr(model.config, "num_nextn_predict_layers", 0)
    return bool(_is_multimodal(model.config) or has_mtp_layers or ignored_on_load(model))
