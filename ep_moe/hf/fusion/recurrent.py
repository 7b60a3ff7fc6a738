"""Recurrent layers on packed rows: each document gets a row of its own, in a batch with others of about its length.

The padding follows a document's last token, so a causal layer never shows it to the document. The layer's own code
runs, with flash-linear-attention and causal-conv1d where transformers has found them. Its fallbacks for those cannot
take `cu_seqlens` and `seq_idx`, and some releases ignore them silently.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.hf.documents import RECURRENT_LAYERS
from ep_moe.hf.packed_rows import text_positions

_KEYWORD = "ep_moe_documents"  # transformers hands it down to the layers, and checkpointing keeps it for them
# A batch takes shorter documents while its padding stays below this part of its tokens, plus these few.
_PADDING, _FREE_PADDING = 0.25, 256


def fuse_recurrent_layers(model: Any) -> int:
    """For a family's text model. Returns how many layers now keep documents apart."""
    layers = getattr(model, "layers", ())
    found = [child for layer in layers for child in layer.children() if _is_recurrent(model, child)]
    if not found or len(found) != model.config.layer_types.count("linear_attention"):
        return 0
    for module in found:
        module.forward = functools.partial(_recurrent_forward, module.forward)
    names = list(inspect.signature(model.forward).parameters)
    model.register_forward_pre_hook(functools.partial(_add_documents, names), with_kwargs=True)
    model.register_forward_hook(functools.partial(_check_arrival, len(found)), with_kwargs=True)
    return len(found)


def _is_recurrent(model: Any, module: nn.Module) -> bool:
    return type(module).__name__ == RECURRENT_LAYERS.get(model.config.model_type)


class _Batches:
    """Where the tokens of packed rows go among the padded batches, and how they come back."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.calls, tokens = 0, sum(lengths)
        starts, self.shapes, sources = [0, *accumulate(lengths)], [], []
        for batch in _similar_lengths(lengths):
            self.shapes.append((len(batch), lengths[batch[0]]))
            first, length = torch.tensor([(starts[at], lengths[at]) for at in batch], device="cpu").T[:, :, None]
            within = torch.arange(lengths[batch[0]], device="cpu")
            sources.append((first + within).where(within < length, tokens).flatten())
        source = torch.cat(sources)  # `tokens` stands for padding
        self._source, self._back = source.to(device), source.argsort()[:tokens].to(device)

    def spread(self, x: Tensor) -> Iterator[Tensor]:
        """x is [B, S, H]."""
        rows = nn.functional.pad(x.flatten(0, 1), (0, 0, 0, 1)).index_select(0, self._source)
        parts = rows.split([count * length for count, length in self.shapes])
        return (part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True))

    def collect(self, outputs: list[Tensor]) -> Tensor:
        return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, self._back)


def _similar_lengths(lengths: Sequence[int]) -> list[list[int]]:
    """The documents' indices in batches, each with its longest first."""
    batches: list[list[int]] = []
    real = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        real += lengths[index]
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= (1 + _PADDING) * real + _FREE_PADDING:
            batches[-1].append(index)
        else:
            batches.append([index])
            real = lengths[index]
    return batches


@torch.compiler.disable
def _add_documents(names: list[str], model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
    """`guard_packed_rows` refuses packed rows that come with a mask or a cache, or without the text's positions."""
    given = dict(zip(names, args, strict=False)) | kwargs
    given = {name: value for name, value in given.items() if value is not None}
    has_cache = "past_key_values" in given or "cache" in given or given.get("use_cache", model.config.use_cache)
    tokens = given.get("input_ids", given.get("inputs_embeds"))
    if has_cache or "attention_mask" in given or "position_ids" not in given or tokens is None:
        return None
    if (positions := text_positions(given["position_ids"])) is None:
        return None
    is_start = torch.ones(tokens.shape[:2], dtype=torch.bool, device=positions.device)
    is_start[:, 1:] = positions.diff() != 1  # as transformers finds them for attention
    starts = is_start.flatten().nonzero().flatten().tolist()
    if len(starts) == len(tokens):
        return None
    lengths = [stop - start for start, stop in pairwise([*starts, is_start.numel()])]
    return args, kwargs | {_KEYWORD: _Batches(lengths, tokens.device)}


def _check_arrival(layers: int, model: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
    if _KEYWORD in kwargs and kwargs[_KEYWORD].calls < layers:
        raise RuntimeError("a recurrent layer was not told where the documents start: give each a row of its own")


def _recurrent_forward(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    return _by_document(forward, *args, **kwargs) if _KEYWORD in kwargs else forward(*args, **kwargs)


@torch.compiler.disable
def _by_document(forward: Callable, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    batches = kwargs.pop(_KEYWORD)
    batches.calls += 1
    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"):  # a collator's, for the row as it was
        kwargs.pop(name, None)
    outputs = [forward(batch, **kwargs) for batch in batches.spread(hidden_states)]
    return batches.collect(outputs).unflatten(0, hidden_states.shape[:2])
