"""Checks each forward pass of a transformers model for packed rows whose documents would see each other."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils.torch_compat import in_backward
from ep_moe.hf.compat import attention_of
from ep_moe.hf.documents import RECURRENT_LAYERS, has_only_attention, keeps_documents_apart, transformers_model
from ep_moe.parallel.cpu_group import CpuGroup

_PACKED = "position_ids start again within a row, which marks packed documents"


def guard_packed_rows(model: nn.Module, cpus: CpuGroup) -> None:
    """Before each forward pass on packed rows, turn off what would join the documents, or raise on all ranks."""
    if (inner := transformers_model(model)) is None:
        return
    names = list(inspect.signature(inner.forward).parameters)
    verdicts: dict[tuple[str, bool], bool] = {}

    def keeps_apart(rows: int) -> bool:
        key = attention_of(inner.config.get_text_config()), rows == 1
        if key not in verdicts:
            verdicts[key] = keeps_documents_apart(inner, rows)
        return verdicts[key]

    def changes_for(given: dict[str, Any]) -> dict[str, Any]:
        positions, mask = given.get("position_ids"), given.get("attention_mask")
        if positions is None:
            _refuse_other_marks(inner, given)
        if not isinstance(positions, Tensor) or positions.ndim < 2 or positions.shape[-1] < 2:
            return {}
        tokens = next((given[name] for name in ("input_ids", "inputs_embeds") if name in given), positions)
        is_2d = isinstance(mask, Tensor) and mask.ndim == 2
        own_mask = mask is not None and not is_2d  # a 4-D mask, with which the caller decides what attends to what
        apart = has_only_attention(inner) if own_mask else keeps_apart(len(tokens))
        has_text_axis = own_mask or text_positions(positions) is not None
        has_cache = "past_key_values" in given or "cache" in given
        text = inner.config.get_text_config()
        hides_documents = is_2d or has_cache or given.get("use_cache", getattr(text, "use_cache", True))
        real, changes = given.get("routing_mask"), dict[str, Any]()
        if text.model_type in RECURRENT_LAYERS and real is not None and positions.shape == real.shape:
            changes = {"position_ids": _with_padding_as_one(positions, real)}
        if apart and has_text_axis and (own_mask or not hides_documents):
            return changes
        # Only now are the values read, as transformers itself does when it looks for documents.
        if not _is_packed(positions, mask if is_2d else real, own_mask):
            return changes
        if not apart:
            raise ValueError(
                f"{_PACKED}, but {inner.config.model_type} with {attention_of(text)} attention lets a document "
                "see those before it, or is not known to keep them apart: give each document a row of its own"
            )
        if not has_text_axis:
            raise ValueError(
                f"{_PACKED}, but they lack the text's axis: pass [4, B, S], with the text's positions first"
            )
        if has_cache or given.get("use_cache"):
            raise ValueError(f"{_PACKED}, but with a cache a document sees those before it: pass use_cache=False")
        if isinstance(mask, Tensor) and not mask.all():
            raise ValueError(
                f"{_PACKED}, but with an attention_mask a document sees those before it: put the padding at the end of "
                "the rows, and pass the mask as routing_mask"
            )
        return changes | {"attention_mask": None, "use_cache": False}

    @torch.compiler.disable
    def check(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        given = dict(zip(names, args, strict=False)) | kwargs
        changes, refusal = {}, None
        try:
            changes = changes_for({name: value for name, value in given.items() if value is not None})
        except ValueError as error:
            refusal = str(error)
        if not in_backward():
            cpus.check_same({}, refusal)
        return ((), given | changes) if changes else None

    inner.register_forward_pre_hook(check, with_kwargs=True, prepend=True)


def _is_packed(positions: Tensor, real: Tensor | None, own_mask: bool) -> bool:
    """The mask `real` may cover a KV cache too."""
    of_text = text_positions(positions)
    positions = positions.amax(0) if of_text is None else of_text
    if real is None and own_mask:  # that does not show the padding, as in `generate` with a static cache
        real = (positions.roll(-1, 1) == positions + 1).cumsum(1) > 0  # padding ends where positions start to rise
    real = torch.ones_like(positions) if real is None else real[:, -positions.shape[1] :].to(positions.device)
    if real.shape[1] != positions.shape[1]:  # the model has a better message for that
        return False
    real = real != 0
    again = (positions == 0) & real & (real.cumsum(1) > 1)
    if of_text is not None and not own_mask:  # they may start again at another number
        again[:, 1:] |= (positions.diff() < 0) & real[:, 1:] & real[:, :-1]
    return bool(again.any())


def _refuse_other_marks(model: Any, given: dict[str, Any]) -> None:
    """A collator can mark documents by other arguments, which only flash attention reads."""
    bounds, documents = given.get("cu_seq_lens_q"), given.get("seq_idx")
    if bounds is not None and has_only_attention(model) and "flash" in attention_of(model.config.get_text_config()):
        return
    if (bounds is not None and len(bounds) > 2) or (documents is not None and documents.diff().any()):
        raise ValueError("cu_seq_lens_q or seq_idx marks packed documents, but they need position_ids that start again")


def _with_padding_as_one(positions: Tensor, real: Tensor) -> Tensor:
    """At position 0, each token of a row's last padding would be a document, with a recurrent state of its own."""
    is_padding = ((positions == 0) & (real.to(positions.device) == 0)).flip(1).cummin(1).values.flip(1)
    return positions.where(~is_padding, is_padding.cumsum(1) - 1)


def text_positions(positions: Tensor) -> Tensor | None:
    """[B, S]. Multimodal RoPE's are [axes, B, S], and the text's are among them only as the first of four."""
    return positions if positions.ndim == 2 else positions[0] if len(positions) == 4 else None
