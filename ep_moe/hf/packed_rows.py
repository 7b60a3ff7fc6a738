"""Makes a transformers model keep the documents of a packed row apart, or raise on all ranks."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils.torch_compat import in_backward
from ep_moe.hf.compat import attention_of
from ep_moe.hf.documents import has_only_attention, keeps_documents_apart, transformers_model
from ep_moe.parallel.cpu_group import CpuGroup

_PACKED = "position_ids start again within a row, which marks packed documents"


def guard_packed_rows(model: nn.Module, host: CpuGroup) -> None:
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
        if not isinstance(positions, Tensor) or positions.ndim < 2 or positions.shape[-1] < 2:
            return {}
        tokens = next((given[name] for name in ("input_ids", "inputs_embeds") if name in given), positions)
        pads = isinstance(mask, Tensor) and mask.ndim == 2
        own_mask = mask is not None and not pads  # the caller says who sees whom
        apart = has_only_attention(inner) if own_mask else keeps_apart(len(tokens))
        has_cache = "past_key_values" in given or "cache" in given
        text = inner.config.get_text_config()
        if apart and (own_mask or not (pads or has_cache or given.get("use_cache", getattr(text, "use_cache", True)))):
            return {}
        # Only now are the values read, as transformers itself does when it looks for documents.
        if not _is_packed(positions, mask if pads else given.get("routing_mask"), own_mask):
            return {}
        if not apart:
            raise ValueError(
                f"{_PACKED}, but {inner.config.model_type} with {attention_of(text)} attention lets a document "
                "see those before it, or is not known to keep them apart: give each document a row of its own"
            )
        if has_cache or given.get("use_cache"):
            raise ValueError(f"{_PACKED}, but with a cache a document sees those before it: pass use_cache=False")
        if isinstance(mask, Tensor) and not mask.all():
            raise ValueError(
                f"{_PACKED}, but with an attention_mask a document sees those before it: put the padding at the end of "
                "the rows, and pass the mask as routing_mask"
            )
        return {"attention_mask": None, "use_cache": False}

    @torch.compiler.disable
    def check(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        given = dict(zip(names, args, strict=False)) | kwargs
        changes, complaint = {}, None
        try:
            changes = changes_for({name: value for name, value in given.items() if value is not None})
        except ValueError as error:
            complaint = str(error)
        if not in_backward():
            host.check_same({}, complaint)
        return ((), given | changes) if changes else None

    inner.register_forward_pre_hook(check, with_kwargs=True, prepend=True)


def _is_packed(positions: Tensor, real: Tensor | None, own_mask: bool) -> bool:
    """For positions [B, S], or with an image's axes in front, which start together. `real` may cover a cache too."""
    positions = positions[0] if positions.ndim == 3 and len(positions) == 4 else positions  # the text's come first
    positions = positions.amax(0) if positions.ndim == 3 else positions
    if real is None and own_mask:  # it hides which tokens are padding, as in `generate` with a static cache
        real = (positions.roll(-1, 1) == positions + 1).cumsum(1) > 0  # those before the positions begin to count
    real = torch.ones_like(positions) if real is None else real[:, -positions.shape[1] :].to(positions.device)
    if real.shape[1] != positions.shape[1]:  # the model has a better message for that
        return False
    real = real != 0
    again = (positions == 0) & real & (real.cumsum(1) > 1)
    return bool(again.any())
