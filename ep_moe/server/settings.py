"""What the command decides for the front end."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str
    port: int
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    key_is_waived: bool
    max_body_bytes: int
    max_queue: int
    client_timeout: float
    shutdown_timeout: float
    response_template: dict[str, Any] | None = None  # in place of the tokenizer's
