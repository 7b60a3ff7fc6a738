"""Options that several commands share."""

from enum import StrEnum
from typing import Annotated

import typer


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


DEFAULT_TIMEOUT = 600.0

TimeoutOption = Annotated[float, typer.Option(min=1, max=10**7, help="Seconds after which a collective fails.")]
DeviceOption = Annotated[Device | None, typer.Option(help="Where to run. Default: a GPU if there is one.")]
