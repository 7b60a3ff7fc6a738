"""The block manager: it allocates the KV cache's blocks, and finds full ones by their hash for prefix caching."""

import hashlib
from array import array
from collections import OrderedDict

from ep_moe._utils.tensors import cdiv
from ep_moe.engine.requests import Request
from ep_moe.engine.window_blocks import WindowBlocks, WindowPool


class BlockManager:
    """A block that no request uses is free. If it has a hash it stays in the prefix cache, and is allocated last."""

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        reuse_prefixes: bool,
        snapshot_slots: range | None = None,
        window_pool: WindowPool | None = None,
    ) -> None:
        self._snapshot_slots, self._window_pool = snapshot_slots, window_pool
        self.num_blocks, self.block_size, self._reuse_prefixes = num_blocks, block_size, reuse_prefixes
        self.clear()

    def clear(self) -> None:
        self._ref_counts = [0] * self.num_blocks
        self._free = OrderedDict.fromkeys(range(self.num_blocks))  # the next to be taken comes first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self.snapshots = None if self._snapshot_slots is None else StateSnapshots(self._snapshot_slots)
        self.windows = None if self._window_pool is None else WindowBlocks(self._window_pool)

    @property
    def num_free(self) -> int:
        return len(self._free)

    def blocks_needed(self, request: Request) -> int:
        return cdiv(request.length, self.block_size) - len(request.block_table)

    def start_step(self, requests: list[Request]) -> bool:
        """Whether all these running requests can grow to their lengths."""
        has_windows = self.windows is None or self.windows.start_step()
        return has_windows and sum(map(self.blocks_needed, requests)) <= self.num_free

    def admit(self, request: Request, spare: int) -> bool:
        """Allocate blocks for all its tokens, starting with the longest cached prefix, if `spare` then stay free."""
        hits, hashes = [], self._hashes_of(request, len(request.tokens) - 1)
        for block_hash in hashes[: request.num_reusable // self.block_size]:
            if block_hash not in self._by_hash:
                break
            hits.append(self._by_hash[block_hash])
        # Later prompts are likely to branch off where this one does, or after its last full block.
        likely_ends = len(hits), len(hashes)
        while hits and not self._can_resume(hits, hashes[len(hits) - 1]):
            hits.pop()
        if self.snapshots is not None:
            request.snapshot_positions = tuple(end * self.block_size for end in likely_ends)
            if hits and hashes[len(hits) - 1] in self.snapshots.unwritten:
                return False
        if self.blocks_needed(request) - sum(self._ref_counts[block] > 0 for block in hits) + spare > self.num_free:
            return False
        if self.windows is not None and not self.windows.has_room(request):
            return False
        for block in hits:
            self._ref_counts[block] += 1
            self._free.pop(block, None)
        request.block_table, request.num_cached_blocks = hits, len(hits)
        request.num_computed = len(hits) * self.block_size
        if self.windows is not None:
            self.windows.admit(request, likely_ends)
        self.grow(request)
        return True

    def grow(self, request: Request) -> None:
        for _ in range(self.blocks_needed(request)):
            block, _ = self._free.popitem(last=False)
            if block in self._hashes:
                del self._by_hash[self._hashes.pop(block)]
                if self.windows is not None:
                    self.windows.forget(block)
            self._ref_counts[block] = 1
            request.block_table.append(block)

    def add_chunk(self, request: Request) -> None:
        """Give the chunk that was just scheduled its window blocks, and put full blocks in the prefix cache.

        The coming step's blocks count too, since a layer stores all its new keys before it attends.
        """
        if self.windows is not None:
            self.windows.extend(request)
        hashes = self._hashes_of(request, min(request.num_computed, len(request.tokens)), request.num_cached_blocks)
        for block_hash, block in zip(hashes, request.block_table[request.num_cached_blocks :], strict=False):
            cached = self._by_hash.setdefault(block_hash, block)
            if cached != block and self.windows is not None and cached not in self.windows:
                del self._hashes[cached]  # this block takes its place, or its window could never be found again
                cached = self._by_hash[block_hash] = block
            if cached == block:
                self._hashes[block] = block_hash
        request.num_cached_blocks += len(hashes)

    def release(self, request: Request) -> None:
        if self.windows is not None:
            self.windows.release(request)
        for block in reversed(request.block_table):  # so that a prefix is evicted from its end
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hashes)
                if self.windows is not None and block not in self._hashes:
                    self.windows.forget(block)
        request.block_table, request.num_computed = [], 0

    def _can_resume(self, hits: list[int], last_hash: bytes) -> bool:
        """Beside its blocks, a prefix needs the recurrent state and the window at its end."""
        has_state = self.snapshots is None or last_hash in self.snapshots
        return has_state and (self.windows is None or self.windows.can_resume(hits))

    def _hashes_of(self, request: Request, tokens: int, first_block: int = 0) -> list[bytes]:
        full = tokens // self.block_size if self._reuse_prefixes else 0
        hashes = request.block_hashes
        for block in range(len(hashes), full):
            own = array("i", request.tokens[block * self.block_size : (block + 1) * self.block_size])
            hashes.append(hashlib.sha256(b"".join(hashes[-1:]) + own.tobytes()).digest())
        return hashes[first_block:full]


class StateSnapshots:
    """Copies of a recurrent model's state at the ends of a few prefixes. A prefix without one cannot be reused.

    Their `slots` in the layers' states come after the request slots. The least recently used is overwritten first.
    """

    def __init__(self, slots: range) -> None:
        self._slots = slots
        self._by_hash: OrderedDict[bytes, int] = OrderedDict()
        self.unwritten: set[bytes] = set()  # the step that is being scheduled saves them at its end

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._by_hash

    def use(self, block_hash: bytes) -> int:
        self._by_hash.move_to_end(block_hash)
        return self._by_hash[block_hash]

    def add(self, block_hash: bytes) -> int:
        full = len(self._by_hash) == len(self._slots)
        slot = self._by_hash.popitem(last=False)[1] if full else self._slots[len(self._by_hash)]
        self._by_hash[block_hash] = slot
        self.unwritten.add(block_hash)
        return slot
