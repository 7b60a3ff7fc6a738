"""Errors that the user can fix. A command shows their messages without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class CommandError(Exception):
    pass


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """For library calls on the user's files, where a damaged file may raise any kind of error."""
    try:
        yield
    except Exception as error:
        raise CommandError(f"{what}: {describe(error)}") from error


def describe(error: Exception) -> str:
    first_line, _, rest = str(error).strip().partition("\n")
    if first_line.endswith(":") and rest:  # it only announces the cause
        first_line += " " + rest.strip().partition("\n")[0]
    is_plain = isinstance(error, (OSError, ValueError, TypeError))  # the message of these stands alone
    return first_line if is_plain else f"{type(error).__name__}: {first_line}"
