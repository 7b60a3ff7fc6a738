"""How a command treats its terminal: it escapes control characters, and defers Ctrl-C and other signals to stop."""

import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # C0 and C1, but for tab and newline


def shown(text: str, stream: TextIO) -> str:
    """Escape control characters if `stream` is a terminal, so that text from files and models cannot steer it."""
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text) if stream.isatty() else text


def notify(message: str) -> None:
    print(shown(message, sys.stderr), file=sys.stderr, flush=True)


@dataclass
class Signals:
    received: int = 0  # the number of the first signal; the command exits with 128 plus this


@contextmanager
def deferred_signals() -> Iterator[Signals]:
    """In the block, SIGTERM, SIGHUP and Ctrl-C are only recorded, so that a command can finish its step and save.

    A second Ctrl-C ends the process. A second SIGTERM does not, as launchers repeat it.
    """
    signals = Signals()

    def note(number: int, _frame: object) -> None:
        signals.received = signals.received or number
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in numbers if in_main_thread}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
