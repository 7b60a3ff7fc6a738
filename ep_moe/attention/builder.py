"""Builds a step's metadata on the host, once for all layers, and copies it to the device without waiting.

The requests are checked first, so that no kernel is ever given a slot outside the KV cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ep_moe._utils.checks import check_range
from ep_moe._utils.tensors import cdiv
from ep_moe.attention.metadata import BatchMetadata, ChunkedContext, DecodeMetadata, PrefillMetadata, upload
from ep_moe.kernels.attention.limits import MAX_KEYS

Integers = Sequence[int] | np.ndarray | Tensor
Tables = Sequence[Sequence[int]] | np.ndarray | Tensor

_LARGEST_DEFAULT_WORKSPACE = 131072


class _Requests(NamedTuple):
    query_lens: np.ndarray
    seq_lens: np.ndarray
    tables: np.ndarray  # [B, blocks of the longest], 0 where a request has no more
    block_size: int

    def cut(self, part: slice) -> "_Requests":
        return _Requests(self.query_lens[part], self.seq_lens[part], self.tables[part], self.block_size)

    def locate(self, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions and slots of `counts[b]` tokens from `starts[b]` on, packed request after request."""
        request = np.repeat(np.arange(len(counts)), counts)
        positions = np.arange(len(request)) + (starts - _prefix_sums(counts)[:-1])[request]
        block, offset = np.divmod(positions, self.block_size)
        return positions, self.tables[request, block] * self.block_size + offset


class MetadataBuilder:
    """For KV caches of `num_blocks` blocks. At most `workspace_tokens` cached tokens are expanded at a time."""

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        *,
        max_num_seqs: int,
        max_model_len: int,
        num_speculative_tokens: int = 0,
        workspace_tokens: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        check_range("block_size", block_size, 1)
        check_range("num_blocks", num_blocks, 1, (2**31 - 1) // block_size, "slots are int32")
        check_range("max_num_seqs", max_num_seqs, 1)
        check_range("max_model_len", max_model_len, 1, MAX_KEYS)
        check_range("num_speculative_tokens", num_speculative_tokens, 0)
        if workspace_tokens is None:
            workspace_tokens = min(max(8 * max_model_len, 4 * max_num_seqs * block_size), _LARGEST_DEFAULT_WORKSPACE)
        check_range("workspace_tokens", workspace_tokens, block_size, high_is="one block")
        self.decode_threshold = 1 + num_speculative_tokens
        self.workspace_tokens = workspace_tokens
        self._cache_shape = num_blocks, block_size
        self._max_num_seqs, self._max_model_len = max_num_seqs, max_model_len
        self._like = torch.zeros(0, dtype=torch.int32, device=device)
        self._static_buffers: dict[tuple[int, tuple[int, ...]], Tensor] = {}

    def build(
        self, query_lens: Integers, seq_lens: Integers, block_tables: Tables, *, num_input_tokens: int | None = None
    ) -> BatchMetadata:
        """Describe a batch whose decodes come first. Padding may follow its tokens, up to `num_input_tokens`."""
        requests = self._checked(query_lens, seq_lens, block_tables)
        is_decode, tokens = requests.query_lens <= self.decode_threshold, int(requests.query_lens.sum())
        decodes = int(is_decode.sum())
        if not is_decode[:decodes].all():
            raise ValueError(f"request {is_decode.argmin()} is a prefill before a decode: call reorder_batch first")
        if num_input_tokens is None:
            num_input_tokens = tokens
        check_range("num_input_tokens", num_input_tokens, tokens, high_is="the sum of query_lens")
        return upload(self._describe(requests, decodes, num_input_tokens, static=False), self._like.new_empty)

    def build_static(
        self, query_lens: Integers, seq_lens: Integers, block_tables: Tables, *, batch_size: int
    ) -> BatchMetadata:
        """Describe decodes alone, padded to `batch_size` requests and `batch_size · decode_threshold` tokens.

        Every call with one `batch_size` fills the same memory, so a CUDA graph captured with one result replays with
        the latest.
        """
        requests = self._checked(query_lens, seq_lens, block_tables)
        batch, width = requests.tables.shape
        check_range("batch_size", batch_size, max(batch, 1), self._max_num_seqs, "the requests to max_num_seqs")
        if (most := requests.query_lens.max(initial=0)) > self.decode_threshold:
            raise ValueError(f"a request has {most} new tokens, expected decodes of at most {self.decode_threshold}")
        tables = np.pad(requests.tables, ((0, batch_size - batch), (0, 0)))
        query_lens, seq_lens = (_padded(lens, batch_size, 0) for lens in requests[:2])
        padded = _Requests(query_lens, seq_lens, tables, requests.block_size)

        described = self._describe(padded, batch_size, batch_size * self.decode_threshold, static=True)
        # The table must be wide enough for any request, so it stays on the device. Only used columns are copied.
        table = self._static_buffer(batch_size, batch_size, cdiv(self._max_model_len, requests.block_size))
        table[:, :width] = upload(described.block_tables, self._like.new_empty)
        rest = upload(_with_table(described, None), lambda size: self._static_buffer(batch_size, size))
        return _with_table(rest, table)

    def _build_padded(
        self, query_lens: Integers, seq_lens: Integers, block_tables: Tables, *, tokens: int, max_prefills: int
    ) -> BatchMetadata:
        """`build_static` for decodes of one token and then prefills, with at most `tokens` together."""
        requests = self._checked(query_lens, seq_lens, block_tables)
        decodes, starts = int((requests.query_lens == 1).sum()), _prefix_sums(requests.query_lens)
        positions, slots = requests.locate(requests.seq_lens - requests.query_lens, requests.query_lens)
        rows, prefills = min(tokens, self._max_num_seqs), min(max_prefills, self._max_num_seqs)
        arrays = (
            _padded(positions, tokens, 0),
            _padded(slots, tokens, -1),
            _padded(requests.seq_lens[:decodes], rows, 0),
            _padded(requests.seq_lens[decodes:], prefills, 0),
            _padded(starts[decodes:], prefills + 1, starts[-1]),
        )
        places, slot_mapping, decode_lens, prefill_lens, prefill_starts = upload(
            tuple(map(torch.from_numpy, arrays)), lambda size: self._static_buffer(tokens, size)
        )
        # All sizes share one table: the prefills' rows, then the decodes'.
        table = self._static_buffer(0, prefills + self._max_num_seqs, cdiv(self._max_model_len, requests.block_size))
        used = np.zeros((prefills + decodes, requests.tables.shape[1]), np.int32)
        used[: len(requests.tables) - decodes], used[prefills:] = requests.tables[decodes:], requests.tables[:decodes]
        table[: len(used), : used.shape[1]] = upload(torch.from_numpy(used), self._like.new_empty)
        unread, longest = self._like, self._max_model_len
        decode = DecodeMetadata(unread, table[prefills : prefills + rows], decode_lens, longest, None, None)
        prefill = PrefillMetadata(
            unread, table[:prefills], prefill_lens, longest, unread, prefill_starts, tokens, unread, None
        )
        return BatchMetadata(
            tokens, tokens, rows, rows, prefills, places, slot_mapping, unread, unread, unread, unread, decode, prefill,
            self._cache_shape, _is_padded=True,
        )  # fmt: skip

    def _static_buffer(self, batch_size: int, *shape: int) -> Tensor:
        if (batch_size, shape) not in self._static_buffers:
            with torch.inference_mode(False):  # an inference tensor could not be refilled outside that mode
                self._static_buffers[batch_size, shape] = self._like.new_zeros(shape)
        return self._static_buffers[batch_size, shape]

    def _checked(self, query_lens: Integers, seq_lens: Integers, block_tables: Tables) -> _Requests:
        (num_blocks, block_size), longest = self._cache_shape, self._max_model_len
        queries, lengths = _integers("query_lens", query_lens, 1), _integers("seq_lens", seq_lens, 1)
        if not len(queries) == len(lengths) == len(block_tables):
            counts = f"{len(queries)}, {len(lengths)} and {len(block_tables)}"
            raise ValueError(
                f"query_lens, seq_lens and block_tables have {counts} entries, expected one for each request"
            )
        if (b := _first(queries < 1)) is not None:
            raise ValueError(f"query_lens[{b}] is {queries[b]}, expected at least 1")
        if (b := _first((lengths < queries) | (lengths > longest))) is not None:
            raise ValueError(
                f"seq_lens[{b}] is {lengths[b]}, expected its {queries[b]} new tokens to max_model_len, {longest}"
            )

        needed = -(-lengths // block_size)
        used = np.arange(needed.max(initial=0)) < needed[:, None]
        tables = np.full(used.shape, -1)
        if isinstance(block_tables, np.ndarray | Tensor):
            given = _integers("block_tables", block_tables, 2)[:, : tables.shape[1]]
            tables[:, : given.shape[1]] = given
        else:
            for request, (row, count) in enumerate(zip(block_tables, needed.tolist(), strict=True)):
                tables[request, : min(count, len(row))] = _integers(f"block_tables[{request}]", row[:count], 1)
        if (b := _first((used & ((tables < 0) | (tables >= num_blocks))).any(1))) is not None:
            expected = f"{needed[b]} blocks, with ids 0 to {num_blocks - 1}, for {lengths[b]} tokens"
            raise ValueError(f"block_tables[{b}] is too short or holds an id out of range: expected {expected}")
        # A table that is padded with zeros and too short names block 0 twice, and a new token would land on an old one.
        last = tables[np.arange(len(tables)), needed - 1]
        if (b := _first((used & (tables == last[:, None])).sum(1) > 1)) is not None:
            raise ValueError(f"block_tables[{b}] holds block {last[b]} twice, which puts two tokens in one slot")
        check_range("the number of requests", len(lengths), 0, self._max_num_seqs, "max_num_seqs")
        return _Requests(queries, lengths, tables * used, block_size)

    def _describe(self, requests: _Requests, decodes: int, input_tokens: int, static: bool) -> BatchMetadata:
        query_lens, seq_lens, tables, _ = requests
        positions, slots = requests.locate(seq_lens - query_lens, query_lens)
        ordered = np.sort(slots)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise ValueError(
                f"block_tables puts two new tokens in one slot of block {repeated[0] // requests.block_size}"
            )
        starts, prefills = _prefix_sums(query_lens), len(query_lens) - decodes
        decode_tokens = input_tokens if static else int(starts[decodes])
        positions = _padded(positions, input_tokens, 0)
        decode = prefill = None
        if decodes:
            width = self.decode_threshold if static else int(query_lens[:decodes].max())
            ragged = width > 1 if static else decode_tokens < decodes * width
            decode = _describe_decodes(requests.cut(slice(decodes)), positions[:decode_tokens], width, ragged)
        if prefills:
            prefill_positions = positions[decode_tokens : len(slots)]
            prefill = _describe_prefills(requests.cut(slice(decodes, None)), prefill_positions, self.workspace_tokens)
        return BatchMetadata(
            num_actual_tokens=len(slots),
            num_input_tokens=input_tokens,
            num_decodes=decodes,
            num_decode_tokens=decode_tokens,
            num_prefills=prefills,
            input_positions=torch.from_numpy(positions),
            slot_mapping=torch.from_numpy(_padded(slots, input_tokens, -1)),
            query_start_loc=torch.from_numpy(starts),
            query_lens=torch.from_numpy(query_lens),
            seq_lens=torch.from_numpy(seq_lens),
            block_tables=torch.from_numpy(tables),
            decode=decode,
            prefill=prefill,
            _cache_shape=self._cache_shape,
        )


def _with_table(metadata: Any, table: Any) -> Any:
    return replace(metadata, block_tables=table, decode=replace(metadata.decode, block_table=table))


def _padded(values: np.ndarray, size: int, filler: int) -> np.ndarray:
    return np.concatenate([values, np.full(size - len(values), filler)])


def _describe_decodes(requests: _Requests, positions: np.ndarray, width: int, ragged: bool) -> DecodeMetadata:
    token_of_row = row_of_token = None
    if ragged:
        taken = np.arange(width) >= width - requests.query_lens[:, None]
        token_of_row = torch.from_numpy((taken.cumsum().reshape(taken.shape) - 1) * taken)
        row_of_token = torch.from_numpy(_padded(np.flatnonzero(taken), len(positions), 0))
    return DecodeMetadata(
        input_positions=torch.from_numpy(positions),
        block_table=torch.from_numpy(requests.tables),
        seq_lens=torch.from_numpy(requests.seq_lens),
        max_seq_lens=int(requests.seq_lens.max()),
        _token_of_row=token_of_row,
        _row_of_token=row_of_token,
    )


def _describe_prefills(requests: _Requests, positions: np.ndarray, workspace_tokens: int) -> PrefillMetadata:
    contexts = requests.seq_lens - requests.query_lens
    return PrefillMetadata(
        input_positions=torch.from_numpy(positions),
        block_table=torch.from_numpy(requests.tables),
        seq_lens=torch.from_numpy(requests.seq_lens),
        max_seq_lens=int(requests.seq_lens.max()),
        query_lens=torch.from_numpy(requests.query_lens),
        query_start_loc=torch.from_numpy(_prefix_sums(requests.query_lens)),
        max_query_len=int(requests.query_lens.max()),
        context_lens=torch.from_numpy(contexts),
        chunked_context=_chunk_contexts(requests, contexts, workspace_tokens) if contexts.any() else None,
    )


def _chunk_contexts(requests: _Requests, contexts: np.ndarray, workspace_tokens: int) -> ChunkedContext:
    prefills, block_size = np.count_nonzero(contexts), requests.block_size
    length = workspace_tokens // prefills // block_size * block_size
    if length == 0:
        expected = f"at least {prefills * block_size}: one block for each of the {prefills} prefills with context"
        raise ValueError(f"workspace_tokens is {workspace_tokens}, expected {expected}")
    starts = np.arange(0, contexts.max(), length)[:, None].repeat(len(contexts), 1)
    counts = (contexts - starts).clip(0, length)
    slots = [requests.locate(*chunk)[1] for chunk in zip(starts, counts, strict=True)]
    return ChunkedContext(
        starts=torch.from_numpy(starts),
        chunk_seq_lens=torch.from_numpy(counts),
        cu_seq_lens=torch.from_numpy(_prefix_sums(counts)),
        seq_tot=counts.sum(1).tolist(),
        max_seq_lens=counts.max(1).tolist(),
        _slots=torch.from_numpy(np.concatenate(slots)),
    )


def reorder_batch(
    scheduled_tokens: Sequence[int], swap_states: Callable[[int, int], object], decode_threshold: int = 1
) -> bool:
    """Call `swap_states(prefill_index, decode_index)` as few times as possible, and return whether it was called.

    A decode is a request with at most `decode_threshold` scheduled tokens. The order within each kind is not kept.
    """
    check_range("decode_threshold", decode_threshold, 1)
    is_decode = [bool(tokens <= decode_threshold) for tokens in scheduled_tokens]
    decodes = sum(is_decode)
    early_prefills = [index for index in range(decodes) if not is_decode[index]]
    late_decodes = [index for index in reversed(range(decodes, len(is_decode))) if is_decode[index]]
    for prefill, decode in zip(early_prefills, late_decodes, strict=True):
        swap_states(prefill, decode)
    return bool(early_prefills)


def _prefix_sums(counts: np.ndarray) -> np.ndarray:
    """Along the last axis, from 0."""
    sums = np.zeros((*counts.shape[:-1], counts.shape[-1] + 1), np.int64)
    counts.cumsum(-1, out=sums[..., 1:])
    return sums


def _integers(name: str, values: Any, axes: int) -> np.ndarray:
    if isinstance(values, Tensor) and values.device.type != "cpu":
        raise ValueError(f"{name} is on {values.device}, expected it on the host: reading it would wait for the device")
    array = np.asarray(values)
    if array.ndim != axes or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} has shape {list(array.shape)} and dtype {array.dtype}, expected {axes}-D integers")
    return array.astype(np.int64) if axes == 1 else array


def _first(wrong: np.ndarray) -> int | None:
    return int(wrong.argmax()) if wrong.any() else None
