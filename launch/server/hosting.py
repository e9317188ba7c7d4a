"""This opens the listening socket, and runs uvicorn on a thread, which leaves signals to the main one."""

import asyncio
import ipaddress
import logging
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from pipe.errors import InputError

SHUTDOWN_SECONDS = 1.0
MAX_STALL_SECONDS = 120


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 to 65535, not {port}")
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host[:80]!r} is not an address: {error}") from None
    # asyncio turns Nagle's delay off only for sockets that name their protocol.
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Connections inherit this: the kernel drops a client that has vanished, or takes no more bytes.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(MAX_STALL_SECONDS * 1000))
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        raise InputError(
            f"cannot listen on {host} port {port}: {error.strerror}. Choose another --port or --host"
        ) from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _is_news(record: logging.LogRecord) -> bool:
    """Returns whether to log a record.

    Java's client offers an upgrade with every request, and uvicorn warns twice as it rightly declines.
    """
    return not str(record.msg).startswith(("Unsupported upgrade request", "No supported WebSocket library"))


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                lifespan="off",
                http="h11",  # httptools, taken wherever it is installed, loses the body after `Upgrade: h2c`
                ws="none",
                proxy_headers=False,
                server_header=False,
            )
        )
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        self.stopping: Future[None] = Future()

    async def main_loop(self) -> None:
        """Sleeps until the stop. uvicorn's own loop wakes ten times a second, to look at a flag and to renew
        the Date header.
        """
        await asyncio.wrap_future(self.stopping)


@contextmanager
def serving(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    server = _Server(app)
    thread = threading.Thread(target=server.run, args=([listener],), name="pipe-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.stopping.set_result(None)
        thread.join(SHUTDOWN_SECONDS)  # a client that has stalled is not waited for
