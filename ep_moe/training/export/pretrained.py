"""Writes a trained model as a folder that stock transformers loads."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ep_moe._utils.checks import FLOAT_DTYPES, check_choice
from ep_moe._utils.files import explain_write_errors
from ep_moe.hf.origin import Origin, SourceLostError, note_origin, origin_of
from ep_moe.moe.module_state import state_of
from ep_moe.parallel.collectives import Group, fail_together, is_first
from ep_moe.sharding.state import group_of
from ep_moe.training.export.config import generation_config, save_config, save_processor
from ep_moe.training.export.folder import Draft, drafting
from ep_moe.training.export.weights import Weights

_RESCUED = "trained-only"


def export_pretrained(
    model: nn.Module,
    path: str | os.PathLike,
    *,
    dtype: torch.dtype | None = None,
    tokenizer: Any = None,
    stop_token_ids: Iterable[int] = (),
    source: str | os.PathLike | None = None,
    carry_over: bool = True,
) -> None:
    """Write the model under the family's names on disk, with adapters merged, in place of the one in `path`.

    Every rank calls it. The first one writes, and holds one layer at a time. `dtype` defaults to the weights' own.
    The model will stop at `stop_token_ids` and at the EOS of `tokenizer`, which is saved with it. What training did
    not load of its checkpoint is carried over, from the folder `source` if that checkpoint has moved.
    """
    path, source = Path(path), None if source is None else Path(source)
    group, draft, origin, lost = group_of(model), None, None, None
    with ExitStack() as stack:
        with fail_together(group), explain_write_errors(path):
            check_choice("dtype", dtype, (None, *FLOAT_DTYPES))
            if source is not None and not carry_over:
                raise ValueError(f"source is '{source}', but carry_over is False")
            inner = _transformers_model(model)
            note_origin(inner)
            try:
                origin = origin_of(inner, source) if carry_over and is_first(group) else None
            except SourceLostError as error:  # it may end the program, which must not cost the training
                lost, path = error, path / _RESCUED
            weights = Weights(inner, dtype, origin.wide if origin else {})
            generation = generation_config(inner, tokenizer, stop_token_ids)
            if is_first(group):
                onto_source = _is_source(path, inner, source)
                if onto_source and (weights.has_adapters or not carry_over):
                    raise ValueError(f"the export would lose the base model in '{path}': choose another folder")
                draft = stack.enter_context(drafting(path))
                for tensors in origin.unloaded_tensors(source) if origin else ():
                    draft.add_shard(tensors)
        for names in weights.by_layer:
            _write_layer(weights, names, draft, group, path)
        with fail_together(group), explain_write_errors(path):
            if draft is not None:
                save_config(inner, origin, weights.dtype, weights.untied, draft.path)
                if generation is not None:
                    # Not its save_pretrained, which refuses some settings that published models have.
                    generation.to_json_file(draft.path / "generation_config.json")
                if tokenizer is not None:
                    tokenizer.save_pretrained(draft.path)
                if origin is not None:
                    _check_names(inner, origin, draft.keys | weights.left_out)
                    save_processor(origin, draft.path)
                draft.publish(keep_others=onto_source)
                stack.close()
            if lost is not None:
                raise FileNotFoundError(f"{lost}. For now, what training loaded is in '{path}'") from lost


def _transformers_model(model: nn.Module) -> Any:
    """The model inside wrappers such as torch.compile's, PEFT's or DeepSpeed's engine."""
    from transformers import PreTrainedModel

    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"model is a {type(model).__name__}, expected a transformers model: use save_checkpoint")
    inside = set(inner.parameters())
    if outside := [name for name, parameter in model.named_parameters() if parameter not in inside]:
        raise TypeError(
            f"model is a {type(model).__name__} whose {outside[0]} has no place in an export, expected a transformers "
            "model: use save_checkpoint"
        )
    return inner


def _is_source(path: Path, model: Any, source: Path | None) -> bool:
    folders = [source, getattr(state_of(model).origin, "folder", None)]
    return any(folder is not None and folder.resolve() == path.resolve() for folder in folders)


def _write_layer(weights: Weights, names: list[str], draft: Draft | None, group: Group, path: Path) -> None:
    layer, failure = {}, None
    for name in names:
        gathered = weights.gather(name)
        try:
            if draft is not None and failure is None:
                layer[name] = weights.finish(name, *gathered)
        except Exception as error:  # the other ranks go on gathering this layer
            failure = error
        del gathered
    with fail_together(group), explain_write_errors(path):
        if failure is not None:
            raise failure
        if draft is not None:
            draft.add_shard(weights.as_on_disk(layer))


def _check_names(model: Any, origin: Origin, written: set[str]) -> None:
    """The source's architecture finds the language model only under the source's names."""
    if type(model.config) is not type(origin.config) and (missing := origin.loaded - written):
        raise ValueError(
            f"the export would lack {min(missing)}, which a {origin.config.model_type} needs: "
            "pass carry_over=False to export the language model alone"
        )
