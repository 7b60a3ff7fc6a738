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
from ep_moe.hf.documents import transformers_model
from ep_moe.hf.origin import Origin, SourceLostError, note_origin, origin_of
from ep_moe.moe.module_state import state_of
from ep_moe.parallel.collectives import Group, fail_together, is_first
from ep_moe.sharding.state import group_of
from ep_moe.training.export.config import generation_config, save_config, save_processor
from ep_moe.training.export.folder import StagedExport, stage_export
from ep_moe.training.export.weights import Weights

_FALLBACK = "trained-only"  # the subfolder for the trained weights, if the rest of their checkpoint is lost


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
    """Write the model under the family's names on disk, widened and with adapters merged, over the one in `path`.

    Every rank calls it. The first one writes, and holds one layer at a time. `dtype` defaults to the weights' own.
    The model will stop at `stop_token_ids` and at the EOS of `tokenizer`, which is saved with it. What training did
    not load of its checkpoint is carried over, from the folder `source` if that checkpoint has moved.
    """
    path, source = Path(path), None if source is None else Path(source)
    group, staged, origin, lost = group_of(model), None, None, None
    with ExitStack() as stack:
        with fail_together(group), explain_write_errors(path):
            check_choice("dtype", dtype, (None, *FLOAT_DTYPES))
            if source is not None and not carry_over:
                raise ValueError(f"source is '{source}', but carry_over is False")
            inner = exported_model(model)
            note_origin(inner)
            try:
                origin = origin_of(inner, source) if carry_over and is_first(group) else None
            except SourceLostError as error:  # save the trained weights first, since the error may end the program
                lost, path = error, path / _FALLBACK
            weights = Weights(inner, dtype, origin.stored_in_fp32 if origin else {})
            generation = generation_config(inner, tokenizer, stop_token_ids)
            if is_first(group):
                sources = (source, getattr(state_of(inner).origin, "folder", None))
                onto_source = any(folder and folder.resolve() == path.resolve() for folder in sources)
                if onto_source and (weights.has_adapters or weights.packed or not carry_over):
                    raise ValueError(f"the export would lose the base model in '{path}': choose another folder")
                staged = stack.enter_context(stage_export(path))
                for tensors in origin.unloaded_tensors(source) if origin else ():
                    staged.add_shard(tensors)
        for names in weights.by_layer:
            _write_layer(weights, names, staged, group, path)
        with fail_together(group), explain_write_errors(path):
            if staged is not None:
                save_config(inner, origin, weights.dtype, weights.untied, staged.path)
                if generation is not None:
                    # Not its save_pretrained, which refuses some settings that published models have.
                    generation.to_json_file(staged.path / "generation_config.json")
                if tokenizer is not None:
                    tokenizer.save_pretrained(staged.path)
                if origin is not None:
                    _check_names(inner, origin, staged.keys | weights.left_out)
                    save_processor(origin, staged.path)
                staged.publish(keep_others=onto_source)
                stack.close()
            if lost is not None:
                raise FileNotFoundError(f"{lost}. For now, what training loaded is in '{path}'") from lost


def exported_model(model: nn.Module) -> Any:
    """The transformers model inside wrappers such as torch.compile's, PEFT's or DeepSpeed's engine."""
    if (inner := transformers_model(model)) is None:
        raise TypeError(f"model is a {type(model).__name__}, expected a transformers model: use save_checkpoint")
    inside = set(inner.parameters())
    if outside := [name for name, parameter in model.named_parameters() if parameter not in inside]:
        raise TypeError(
            f"model is a {type(model).__name__} whose {outside[0]} has no place in an export, expected a transformers "
            "model: use save_checkpoint"
        )
    return inner


def _write_layer(weights: Weights, names: list[str], staged: StagedExport | None, group: Group, path: Path) -> None:
    layer, failure = {}, None
    for name in names:
        gathered = weights.gather(name)
        try:
            if staged is not None and failure is None:
                layer[name] = weights.finish(name, *gathered)
        except Exception as error:  # raised below, as the other ranks go on gathering this layer
            failure = error
        del gathered
    with fail_together(group), explain_write_errors(path):
        if failure is not None:
            raise failure
        if staged is not None:
            staged.add_shard(weights.as_on_disk(layer))


def _check_names(model: Any, origin: Origin, written: set[str]) -> None:
    """The source's architecture finds the language model only under the source's names."""
    if type(model.config) is not type(origin.config) and (missing := origin.loaded - written):
        raise ValueError(
            f"the export would lack {min(missing)}, which a {origin.config.model_type} needs: "
            "pass carry_over=False to export the language model alone"
        )
