"""What the attention layers need to know of one step's batch. All its tensors are int32.

B requests with T tokens, packed in order, decodes first. A `seq_len` includes the step's new tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")


@dataclass(frozen=True)
class DecodeMetadata:
    input_positions: Tensor
    block_table: Tensor
    seq_lens: Tensor
    max_seq_lens: int
    # The kernel takes equally many query rows from each request. If the counts may differ, rows are padded on the left.
    _token_of_row: Tensor | None  # [decodes, most queries]
    _row_of_token: Tensor | None  # [decode tokens]


@dataclass(frozen=True)
class ChunkedContext:
    """The cached tokens of the prefills, in chunks that fit the workspace. Each field is indexed by chunk first."""

    starts: Tensor  # [chunks, prefills]
    chunk_seq_lens: Tensor  # [chunks, prefills]
    cu_seq_lens: Tensor  # [chunks, prefills + 1]
    seq_tot: list[int]
    max_seq_lens: list[int]
    _slots: Tensor  # of all chunks, one after another


@dataclass(frozen=True)
class PrefillMetadata:
    input_positions: Tensor
    block_table: Tensor
    seq_lens: Tensor
    max_seq_lens: int
    query_lens: Tensor
    query_start_loc: Tensor  # restarts at 0
    max_query_len: int
    context_lens: Tensor  # the tokens cached before this step
    chunked_context: ChunkedContext | None


@dataclass(frozen=True)
class BatchMetadata:
    num_actual_tokens: int
    num_input_tokens: int  # with padding
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int
    input_positions: Tensor  # [num_input_tokens]
    slot_mapping: Tensor  # [num_input_tokens], -1 for padding
    query_start_loc: Tensor  # [B + 1]
    query_lens: Tensor
    seq_lens: Tensor
    block_tables: Tensor
    decode: DecodeMetadata | None
    prefill: PrefillMetadata | None
    _cache_shape: tuple[int, int]  # the blocks and block size that the slots were checked against
    _window: "BatchMetadata | None" = None  # for the Engine's window pool: each request, less the blocks it has passed
    # For the Engine's graphs of steps with prefills, which only GQA reads. No size tells where the decodes end: those
    # past the last have no keys, and the prefills' `query_start_loc` counts from the step's first token.
    _is_padded: bool = False


def upload(metadata: _T, buffer_of: Callable[[int], Tensor]) -> _T:
    """Move the tensors of `metadata` into `buffer_of(their size)` by one copy that does not wait for the GPU."""
    tensors: list[Tensor] = []
    _map_tensors(metadata, tensors.append)
    # Each starts on 16 bytes, or Triton would compile the kernels again for the other alignment.
    sizes = [tensor.numel() + -tensor.numel() % 4 for tensor in tensors]
    buffer = buffer_of(sum(sizes))
    staged = torch.zeros(len(buffer), dtype=torch.int32, device="cpu", pin_memory=buffer.is_cuda)
    for tensor, part in zip(tensors, staged.split(sizes), strict=True):
        part.numpy()[: tensor.numel()] = tensor.numpy().reshape(-1)
    parts = iter(buffer.copy_(staged, non_blocking=True).split(sizes))
    return _map_tensors(metadata, lambda tensor: next(parts)[: tensor.numel()].view(tensor.shape))


def _map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return type(value)(**{name: _map_tensors(field, function) for name, field in vars(value).items()})
    if type(value) is tuple:
        return tuple(_map_tensors(item, function) for item in value)
    return function(value) if isinstance(value, Tensor) else value
