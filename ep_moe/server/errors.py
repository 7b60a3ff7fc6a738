"""A request's failure, as its client sees it."""

from typing import Any

from ep_moe.protocol.responses import error_body

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, _HEADERS.get(status, {})

    @property
    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return error_body(str(self).encode(errors="replace").decode(), kind, self.code)
