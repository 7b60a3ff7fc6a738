"""Kills a process, or fills its disk, at a chosen file operation. Also flips bits, and plants code in pickles."""

import errno
import itertools
import os
import resource
import signal
import sys
from pathlib import Path

from ep_moe.trainer.loop import Trainer

_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "shutil.rmtree")
_WRITES = os.O_WRONLY | os.O_RDWR


def at_each_file_operation(call):
    """Calls `call(needs_room)` before each operation that changes or flushes a file, for the rest of the process."""

    def hook(event, arguments):
        if event in _CHANGES or (event == "open" and arguments[2] & _WRITES and arguments[0] != os.devnull):
            call(event in ("open", "os.mkdir"))

    def fsync(descriptor, real=os.fsync):
        call(False)
        real(descriptor)

    sys.addaudithook(hook)
    os.fsync = fsync


def count_operations(file):
    """The file gets a byte for each."""
    log = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    at_each_file_operation(lambda needs_room: os.write(log, b"."))


def kill_at(operation):
    numbers = itertools.count()
    at_each_file_operation(lambda needs_room: next(numbers) == operation and os.kill(os.getpid(), signal.SIGKILL))


def fill_disk_at(operation, room=None):
    """From then on no file can be made, or with `room`, a write stops once its file has so many bytes."""
    numbers = itertools.count()

    def fill(needs_room):
        if next(numbers) >= operation:
            if room is not None:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            elif needs_room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    at_each_file_operation(fill)


def signal_in_step(number):
    """Sends this process SIGTERM while it takes that step of `ep-moe train`."""
    real = Trainer.step

    def step(trainer, step, data):
        if step == number:
            signal.raise_signal(signal.SIGTERM)
        return real(trainer, step, data)

    Trainer.step = step


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


class Touches:
    """Unpickling it makes the file `path`."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return Path.touch, (Path(self.path),)
