"""A result that is on its way."""

from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")
_U = TypeVar("_U")


class Pending(Generic[_T]):
    """A transfer in flight. Work that is issued before `wait` overlaps with it, and must not change what is sent."""

    def __init__(self, finish: Callable[[], _T], join: Callable[[], None] | None = None) -> None:
        self._finish, self._join = finish, join

    def wait(self) -> _T:
        """On a GPU the current stream waits, and the host does not."""
        self._rejoin()
        result = self._finish()
        self._finish = lambda: result
        return result

    def then(self, change: Callable[[_T], _U]) -> "Pending[_U]":
        return Pending(lambda: change(self.wait()))

    def _rejoin(self) -> None:
        join, self._join = self._join, None
        if join is not None:
            join()

    def __del__(self) -> None:
        self._rejoin()  # or the memory of a dropped transfer could be reused while it is in flight
