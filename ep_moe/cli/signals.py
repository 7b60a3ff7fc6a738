"""Lets a command finish its step, and store its work, when it is asked to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Signals:
    received: int = 0  # the number of the first signal, for an exit status of 128 and that


@contextmanager
def deferred_signals() -> Iterator[Signals]:
    """In the block, SIGTERM, SIGHUP and Ctrl-C are only noted.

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
