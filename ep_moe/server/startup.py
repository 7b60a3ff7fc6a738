"""Opens the sockets, forks the front end from rank 0, and connects the ranks to it."""

import multiprocessing
import os
import secrets
import socket
from typing import NamedTuple

from ep_moe.server import messages
from ep_moe.server.access import is_loopback
from ep_moe.server.settings import Settings
from ep_moe.server.worker import Link

_BACKLOG = 2048
_PATIENCE = 30  # seconds


class Address(NamedTuple):
    """Where the other ranks find the front end."""

    host: str
    port: int
    secrets: list[bytes]


class Frontend:
    """Make it before the process group and CUDA, which do not survive a fork. It raises ValueError and OSError."""

    def __init__(self, settings: Settings) -> None:
        try:
            from ep_moe.server.frontend import Sockets, run_frontend
        except ModuleNotFoundError as error:
            raise ValueError(f"{error.name} is missing: pip install 'ep-moe[serve]'") from error
        family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if not (is_loopback(str(address[0])) or settings.api_key or settings.key_is_waived):
            raise ValueError(
                "other machines could reach it: set EP_MOE_API_KEY, give --api-key-file, or waive the key with "
                "--no-api-key"
            )
        http = socket.create_server(address, family=family, backlog=_BACKLOG)
        http.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
        world = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
        host, listener = _listen_for_ranks(world) if world > 1 else ("", None)
        port = listener.getsockname()[1] if listener else 0
        self.address = Address(host, port, [secrets.token_bytes(32) for _ in range(world)])
        ours, theirs = socket.socketpair()

        def run() -> None:
            ours.close()  # or the front end would not see this process end
            run_frontend(settings, Sockets(http, theirs, listener, self.address.secrets))

        self._process = multiprocessing.get_context("fork").Process(target=run)
        self._process.start()
        for given in filter(None, (http, theirs, listener)):
            given.close()
        self.link = Link(ours, rank=0)

    def wait(self) -> bool:
        """After the link's last message. Returns whether the server ended well."""
        self._process.join(_PATIENCE)
        self._process.kill()
        return self._process.exitcode == 0


def connect(address: Address, rank: int) -> Link:
    connection = socket.create_connection(address[:2], _PATIENCE)
    connection.settimeout(None)
    messages.tune(connection)
    connection.sendall(address.secrets[rank])
    return Link(connection, rank)


def _listen_for_ranks(world: int) -> tuple[str, socket.socket]:
    """The name by which they reach this machine, and a socket, which is on loopback if they all run here."""
    master = os.environ.get("MASTER_ADDR", "localhost")
    if is_loopback(master) or os.environ.get("LOCAL_WORLD_SIZE") == str(world):
        return "127.0.0.1", socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
    has_both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_both else socket.AF_INET
    return master, socket.create_server(("", 0), family=family, backlog=_BACKLOG, dualstack_ipv6=has_both)
