"""Writes the files of an export beside its weights: the config, the generation config and the processor's."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ep_moe._utils.checks import check_range
from ep_moe.hf.compat import PATH_SETTING, keep_generation_config
from ep_moe.hf.configs import SAME_ARCHITECTURE
from ep_moe.hf.files import dtype_of
from ep_moe.hf.origin import Origin
from ep_moe.models.loading.vocabulary import end_tokens

# An export has no remote code, no quantised weights, and its weights under the usual file names.
_DROPPED = ("auto_map", "quantization_config", "transformers_weights")


def save_config(model: Any, origin: Origin | None, dtype: torch.dtype, untied: bool, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    if origin is not None and type(config) is not type(origin.config):  # training loaded the language model alone
        text, config = config, copy.deepcopy(origin.config)
        config.text_config = text
    config.architectures = _architectures(model, origin)
    for part in (config, config.get_text_config()) if untied else ():
        part.tie_word_embeddings = False
    for part in _all_configs(config):
        part.dtype = dtype
        for name in _DROPPED:
            vars(part).pop(name, None)
    if origin is None or _settings(config) != _settings(origin.config):
        config.save_pretrained(folder)
    else:  # keep the source's own keys and spelling, which other programs may need
        settings = json.loads(origin.files["config.json"])
        if settings.get("model_type") in SAME_ARCHITECTURE:  # which transformers reads only by its remote code
            settings["model_type"] = config.model_type
        _update_json(settings, config, None if dtype == dtype_of(origin.config) else str(dtype).removeprefix("torch."))
        (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def save_processor(origin: Origin, folder: Path) -> None:
    """Call it after saving the tokenizer, whose chat template replaces the processor's."""
    skipped = {"config.json", *(["chat_template.json"] if (folder / "chat_template.jinja").exists() else [])}
    for name in origin.files.keys() - skipped:
        (folder / name).write_bytes(origin.files[name])


def generation_config(model: Any, tokenizer: Any, stop_token_ids: Iterable[int]) -> Any:
    """The model's generation config, with these stop tokens added. None for a model that does not generate."""
    text_config = model.config.get_text_config()
    added = [*stop_token_ids, *end_tokens(tokenizer)]
    for token in added:
        check_range("a stop token's id", token, 0, text_config.vocab_size - 1, "the model's vocabulary")
    if not model.can_generate():
        return None
    config = copy.deepcopy(model.generation_config)
    own = end_tokens(config) or end_tokens(text_config)
    if not set(added) <= set(end_tokens(config)):
        config.eos_token_id = list(dict.fromkeys([*own, *added]))
        keep_generation_config(config)
    return config


def _architectures(model: Any, origin: Origin | None) -> list[str]:
    """Keep the source's, by which other programs recognize it, unless that was a bare model or a classifier."""
    names = (origin and origin.config.architectures) or []
    generating = [name for name in names if not name.endswith(("Model", "Classification", "QuestionAnswering"))]
    return generating or [type(model).__name__.removeprefix("FSDP")]


def _all_configs(config: Any) -> list[Any]:
    inner = [part for name in config.sub_configs if (part := getattr(config, name, None)) is not None]
    return [config, *(each for part in inner for each in _all_configs(part))]


def _settings(config: Any) -> Any:
    """The settings that decide what the model computes."""

    def kept(settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        ignored = (*_DROPPED, "dtype", "transformers_version", PATH_SETTING)
        return {key: kept(value) for key, value in settings.items() if key not in ignored}

    return kept(config.to_dict())


def _update_json(settings: dict[str, Any], config: Any, dtype: str | None) -> None:
    for name in _DROPPED:
        settings.pop(name, None)
    if dtype is not None:
        settings |= dict.fromkeys([name for name in ("dtype", "torch_dtype") if name in settings] or ["dtype"], dtype)
    for name in config.sub_configs:
        if isinstance(settings.get(name), dict):
            _update_json(settings[name], getattr(config, name), dtype)
