"""Hands out the cache's blocks, and remembers what full ones hold so that a later prompt can reuse them."""

import hashlib
from array import array
from collections import OrderedDict

from ep_moe._utils.tensors import cdiv
from ep_moe.engine.requests import Request
from ep_moe.engine.state_snapshots import Snapshots


class BlockPool:
    """A block that nobody uses is free. If its content is known it stays findable, and is the last to be reused."""

    def __init__(
        self, num_blocks: int, block_size: int, reuse_prefixes: bool, snapshots: Snapshots | None = None
    ) -> None:
        self.snapshots = snapshots
        self.num_blocks, self.block_size, self._reuse_prefixes = num_blocks, block_size, reuse_prefixes
        self.clear()

    def clear(self) -> None:
        self._users = [0] * self.num_blocks
        self._free = OrderedDict.fromkeys(range(self.num_blocks))  # the next to be taken comes first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        if self.snapshots is not None:
            self.snapshots.clear()

    @property
    def free(self) -> int:
        return len(self._free)

    def lacking(self, request: Request) -> int:
        return cdiv(request.length, self.block_size) - len(request.blocks)

    def admit(self, request: Request, spare: int) -> bool:
        """Give blocks to all its tokens, starting with the longest known prefix, if `spare` then stay free."""
        known = []
        # The last token must run again in any case, for its logits.
        for digest in (digests := self._digests_of(request, len(request.tokens) - 1)):
            if digest not in self._by_digest:
                break
            known.append(self._by_digest[digest])
        if self.snapshots is not None:
            # Where it parts from an earlier prompt, and its own last block: later prompts may do the same.
            request.landmarks = len(known) * self.block_size, len(digests) * self.block_size
            while known and digests[len(known) - 1] not in self.snapshots:
                known.pop()
            if known and digests[len(known) - 1] in self.snapshots.unwritten:
                return False
        if self.lacking(request) - sum(self._users[block] > 0 for block in known) + spare > self.free:
            return False
        for block in known:
            self._users[block] += 1
            self._free.pop(block, None)
        request.blocks, request.shared, request.cached = known, len(known), len(known) * self.block_size
        self.grow(request)
        return True

    def grow(self, request: Request) -> None:
        for _ in range(self.lacking(request)):
            block, _ = self._free.popitem(last=False)
            if block in self._digests:
                del self._by_digest[self._digests.pop(block)]
            self._users[block] = 1
            request.blocks.append(block)

    def share(self, request: Request) -> None:
        """Make its full blocks findable. Those of the coming step count: a layer stores all keys before it attends."""
        digests = self._digests_of(request, min(request.cached, len(request.tokens)), request.shared)
        for digest, block in zip(digests, request.blocks[request.shared :], strict=False):
            if self._by_digest.setdefault(digest, block) == block:
                self._digests[block] = digest
        request.shared += len(digests)

    def release(self, request: Request) -> None:
        for block in reversed(request.blocks):  # so that a prefix is forgotten from its end
            self._users[block] -= 1
            if not self._users[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._digests)
        request.blocks, request.cached = [], 0

    def _digests_of(self, request: Request, tokens: int, first_block: int = 0) -> list[bytes]:
        full = tokens // self.block_size if self._reuse_prefixes else 0
        digests = request.digests
        for block in range(len(digests), full):
            own = array("i", request.tokens[block * self.block_size : (block + 1) * self.block_size])
            digests.append(hashlib.sha256(b"".join(digests[-1:]) + own.tobytes()).digest())
        return digests[first_block:full]
