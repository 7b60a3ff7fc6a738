"""Copies of a recurrent model's state at the ends of a few prefixes. A prefix without one cannot be reused."""

from collections import OrderedDict


class Snapshots:
    """Their `places` in the layers' states follow the requests' own. The least recently used is overwritten first."""

    def __init__(self, places: range) -> None:
        self._places = places
        self._by_digest: OrderedDict[bytes, int] = OrderedDict()
        self.unwritten: set[bytes] = set()  # the step that is being planned takes them at its end

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._by_digest

    def clear(self) -> None:
        self._by_digest.clear()

    def use(self, digest: bytes) -> int:
        self._by_digest.move_to_end(digest)
        return self._by_digest[digest]

    def add(self, digest: bytes) -> int:
        full = len(self._by_digest) == len(self._places)
        place = self._by_digest.popitem(last=False)[1] if full else self._places[len(self._by_digest)]
        self._by_digest[digest] = place
        self.unwritten.add(digest)
        return place
