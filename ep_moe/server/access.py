"""Who may ask: the holder of the API key, or without a key any program but a browser."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from ep_moe.server.errors import ApiError
from ep_moe.server.settings import Settings


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_access(headers: Mapping[str, str], settings: Settings) -> None:
    if settings.api_key is not None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Digests, so that the time does not show the key's length either.
        given, wanted = (hashlib.sha256(text.encode()).digest() for text in (key.strip(), settings.api_key))
        if not hmac.compare_digest(given, wanted) or scheme.lower() != "bearer":
            raise ApiError(401, 'the API key is wrong or missing: send "Authorization: Bearer KEY"', "invalid_api_key")
    elif "origin" in headers:  # any page that the user visits may post to loopback
        raise ApiError(403, "a web page may not use a server that has no API key")
    # A page can also point its own name at loopback, and then sends no Origin with a GET.
    elif not settings.key_is_waived and not _names_this_machine(headers.get("host", ""), settings):
        raise ApiError(403, "the Host header must name loopback, as the server has no API key")


def _names_this_machine(header: str, settings: Settings) -> bool:
    try:
        name = urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return False
    return is_loopback(name) or name == settings.host.lower()
