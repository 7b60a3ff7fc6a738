"""A batch's requests on the host, checked, so that no kernel is ever given a slot outside the cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

Integers = Sequence[int] | np.ndarray | Tensor
Tables = Sequence[Sequence[int]] | np.ndarray | Tensor


class Requests(NamedTuple):
    query_lens: np.ndarray
    seq_lens: np.ndarray
    tables: np.ndarray  # [B, blocks of the longest], 0 where a request has no more
    block_size: int

    def cut(self, part: slice) -> "Requests":
        return Requests(self.query_lens[part], self.seq_lens[part], self.tables[part], self.block_size)

    def locate(self, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions and slots of `counts[b]` tokens from `starts[b]` on, packed request after request."""
        request = np.repeat(np.arange(len(counts)), counts)
        positions = np.arange(len(request)) + (starts - prefix_sums(counts)[:-1])[request]
        block, offset = np.divmod(positions, self.block_size)
        return positions, self.tables[request, block] * self.block_size + offset


def prefix_sums(counts: np.ndarray) -> np.ndarray:
    """Along the last axis, from 0."""
    sums = np.zeros((*counts.shape[:-1], counts.shape[-1] + 1), np.int64)
    counts.cumsum(-1, out=sums[..., 1:])
    return sums


def checked_requests(
    query_lens: Integers, seq_lens: Integers, block_tables: Tables, num_blocks: int, block_size: int, longest: int
) -> Requests:
    queries, lengths = _integers("query_lens", query_lens, 1), _integers("seq_lens", seq_lens, 1)
    if not len(queries) == len(lengths) == len(block_tables):
        counts = f"{len(queries)}, {len(lengths)} and {len(block_tables)}"
        raise ValueError(f"query_lens, seq_lens and block_tables have {counts} entries, expected one for each request")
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
    return Requests(queries, lengths, tables * used, block_size)


def _integers(name: str, values: Any, axes: int) -> np.ndarray:
    if isinstance(values, Tensor) and values.device.type != "cpu":
        raise ValueError(f"{name} is on {values.device}, expected it on the host: reading it would wait for the device")
    array = np.asarray(values)
    if array.ndim != axes or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} has shape {list(array.shape)} and dtype {array.dtype}, expected {axes}-D integers")
    return array.astype(np.int64) if axes == 1 else array


def _first(wrong: np.ndarray) -> int | None:
    return int(wrong.argmax()) if wrong.any() else None
