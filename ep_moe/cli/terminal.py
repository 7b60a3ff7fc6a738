"""Keeps text from files, file names and models from steering the user's terminal."""

import re
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # C0 and C1, but for tab and newline


def shown(text: str, stream: TextIO) -> str:
    """`text` as `stream` should get it: a terminal sees control characters spelt out, a file or pipe gets them."""
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text) if stream.isatty() else text
