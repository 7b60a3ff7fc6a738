"""The window pool: the KV cache of layers with a sliding window, whose blocks are freed as the window moves on.

Every request has a block table for all its tokens, which the other layers use. A window block belongs to one of those
blocks and holds the same tokens. So requests share it, and the prefix cache finds it, through that block.
"""

from collections import OrderedDict
from typing import NamedTuple

from ep_moe._utils.tensors import cdiv
from ep_moe.engine.requests import Request


class WindowPool(NamedTuple):
    window: int  # the longest of any layer
    block_size: int
    max_step_tokens: int
    num_blocks: int = 0

    @property
    def behind(self) -> int:
        """The blocks before its own that a token can see."""
        return cdiv(self.window - 1, self.block_size)

    @property
    def per_request(self) -> int:
        """The most blocks that a request holds, but for the whole blocks of its chunk, which may start in any slot."""
        return self.behind + 2

    def needed_by(self, requests: int) -> int:
        """The most blocks in use at once, while so many requests run."""
        return requests * self.per_request + (self.max_step_tokens - 1) // self.block_size


class WindowBlocks:
    """Each running request reserves the most that it may hold at its length, so a chunk always finds its blocks.

    A free block keeps its keys until it is taken. Those before a likely end of a shared prefix are taken last.
    """

    def __init__(self, pool: WindowPool) -> None:
        self.pool, self._behind, self._per_request = pool, pool.behind, pool.per_request
        self._ref_counts = [0] * pool.num_blocks
        self._by_block: dict[int, int] = {}  # the window block of each block that has one
        self._owners: dict[int, int] = {}  # the reverse
        self._empty = list(range(pool.num_blocks))
        self._passed: OrderedDict[int, None] = OrderedDict()  # the next to be taken comes first
        self._kept: OrderedDict[int, None] = OrderedDict()
        # For each running request: where its window table starts in its block table, and the likely ends, in blocks.
        self._first: dict[Request, int] = {}
        self._ends: dict[Request, tuple[int, ...]] = {}
        self._reserved = pool.needed_by(0)

    def __contains__(self, block: int) -> bool:
        return block in self._by_block

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._passed) + len(self._kept)

    def start_step(self) -> bool:
        """Free what the windows have passed. False if the running requests have outgrown the pool."""
        self._reserved = self.pool.needed_by(0)
        for request in self._first:
            self._slide(request)
            self._reserved += self._reservation(request.length)
        return self._reserved <= self.pool.num_blocks

    def can_resume(self, hits: list[int]) -> bool:
        """Whether the window at the end of these cached blocks is still there."""
        return all(block in self._by_block for block in hits[max(len(hits) - self._behind, 0) :])

    def has_room(self, request: Request) -> bool:
        # A spare block for each running request that will need one, or the new one would soon be preempted.
        growing = 0
        if self.pool.needed_by(len(self._first) + 1) > self.pool.num_blocks:
            growing = sum(self._reservation(other.length) < self._per_request for other in self._first)
        return self._reserved + self._reservation(request.length) + growing <= self.pool.num_blocks

    def admit(self, request: Request, likely_ends: tuple[int, ...]) -> None:
        """Its block table holds its cached prefix, which `can_resume`."""
        self._reserved += self._reservation(request.length)
        self._first[request], self._ends[request] = max(len(request.block_table) - self._behind, 0), likely_ends
        request.window_table = [self._by_block[block] for block in request.block_table[self._first[request] :]]
        for window_block in request.window_table:
            self._ref_counts[window_block] += 1
            self._passed.pop(window_block, None)
            self._kept.pop(window_block, None)

    def extend(self, request: Request) -> None:
        """Allocate blocks for the chunk that has just been scheduled."""
        start, end = self._first[request] + len(request.window_table), cdiv(request.num_computed, self.pool.block_size)
        for block in request.block_table[start:end]:
            if not self._empty:
                self.forget(self._owners[next(iter(self._passed or self._kept))])
            window_block = self._empty.pop()
            self._by_block[block], self._owners[window_block], self._ref_counts[window_block] = window_block, block, 1
            request.window_table.append(window_block)

    def release(self, request: Request) -> None:
        self._slide(request)
        for window_block in request.window_table:
            self._drop(window_block, keep=True)  # the next turn of a chat starts here
        request.window_table = []
        del self._first[request], self._ends[request]

    def forget(self, block: int) -> None:
        """Take any window block from `block`. No request may hold that window block."""
        if (window_block := self._by_block.pop(block, None)) is not None:
            del self._owners[window_block]
            del (self._passed if window_block in self._passed else self._kept)[window_block]
            self._empty.append(window_block)

    def _reservation(self, length: int) -> int:
        return min(cdiv(length, self.pool.block_size), self._per_request)

    def _slide(self, request: Request) -> None:
        """A launched step may still read these blocks, but ends before any step that uses them next."""
        old, new = self._first[request], request.num_computed // self.pool.block_size - self._behind
        if new > old:
            for index, window_block in enumerate(request.window_table[: new - old], old):
                self._drop(window_block, keep=any(0 < end - index <= self._behind for end in self._ends[request]))
            self._first[request], request.window_table = new, request.window_table[new - old :]

    def _drop(self, window_block: int, keep: bool) -> None:
        self._ref_counts[window_block] -= 1
        if not self._ref_counts[window_block]:
            (self._kept if keep else self._passed)[window_block] = None
