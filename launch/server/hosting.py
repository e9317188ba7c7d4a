"""The listening socket, and uvicorn on a thread of its own, which leaves signals to the main thread."""

import asyncio
import ipaddress
import logging
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from pipe.errors import InputError

SHUTDOWN_SECONDS = 2.0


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
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        raise InputError(
            f"cannot listen on {host} port {port}: {error.strerror}. Choose another --port or --host"
        ) from None
    warn_if_exposed(listener.getsockname()[0])
    return listener


def warn_if_exposed(address: str) -> None:
    if not ipaddress.ip_address(address).is_loopback:
        logging.getLogger("pipe").warning(
            "%s is not a loopback address, and there is no API key: whoever reaches it can use the model",
            address,
        )


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))
        self.stopping: Future[None] = Future()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, to look at a flag and to renew the Date header."""
        await asyncio.wrap_future(self.stopping)


@contextmanager
def serving(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    server = _Server(app)
    thread = threading.Thread(target=server.run, args=([listener],), name="pipe-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.stopping.set_result(None)
        thread.join(SHUTDOWN_SECONDS)  # a client that has stalled is not waited for
