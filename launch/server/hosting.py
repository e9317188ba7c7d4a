"""This opens the listening socket, and runs uvicorn on a thread, which leaves signals to the main one."""

import asyncio
import errno
import ipaddress
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from actors.cluster.address import in_ray_job
from pipe.errors import InputError

SHUTDOWN_SECONDS = 1.0
MAX_STALL_SECONDS = 120
MAX_IDLE_SECONDS = 30.0  # for a connection to bring a request's headers
MAX_HEADER_BYTES = 16 << 10

_READ_BYTES = 16 << 10  # at once. In a burst, every connection reads before any request can be refused
_BACKLOG = 2048
_CROWDED_IDLE_SECONDS = 1.0  # after which a connection gives way to one that waits
_CROWDED_POLL_SECONDS = 0.02
_KUBERAY_METRICS_PORT = 8080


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
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        by_ray = in_ray_job() and (error.errno, port) == (errno.EADDRINUSE, _KUBERAY_METRICS_PORT)
        hint = " (KubeRay serves Ray's metrics there)" if by_ray else ""
        raise InputError(
            f"cannot listen on {host} port {port}: {error.strerror}{hint}. Choose another --port or --host"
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


class _Connection(H11Protocol):
    """This is uvicorn's HTTP connection, which also closes if no request comes.

    httptools, its other parser, loses the body after `Upgrade: h2c`.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.max_size = _READ_BYTES
        transport.set_write_buffer_limits(_READ_BYTES)
        self._closing: asyncio.TimerHandle | None = None
        self._await_request()

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._closing:
            self._closing.cancel()

    @property
    def is_idle(self) -> bool:
        return (
            self.cycle is None or self.cycle.response_complete
        ) and not self.transport.get_write_buffer_size()

    def _await_request(self) -> None:
        if self._closing:
            self._closing.cancel()
        self.idle_since = self.loop.time()
        self._closing = self.loop.call_later(MAX_IDLE_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.is_idle:
            self.transport.close()


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: socket.socket, most_connections: Callable[[], int]) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                lifespan="off",
                loop="asyncio",
                h11_max_incomplete_event_size=MAX_HEADER_BYTES,
                ws="none",
                proxy_headers=False,
                server_header=False,
            )
        )
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        self._listener, self._most_connections = listener, most_connections
        self.stopping: Future[None] = Future()

    async def main_loop(self) -> None:
        """Accepts until the stop. uvicorn's own loop wakes ten times a second, to look at a flag and to renew
        the Date header.
        """
        accepting = asyncio.create_task(self._accept())
        await asyncio.wrap_future(self.stopping)
        accepting.cancel()

    async def _accept(self) -> None:
        """Takes one connection at a time. asyncio's server would take them until no descriptor is left."""
        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(self._listener)
                await self._make_room()
                await loop.connect_accepted_socket(
                    lambda: _Connection(self.config, self.server_state, {}), client
                )
            except OSError as error:
                logging.getLogger("pipe").warning("a connection could not be accepted: %s", error)
                await asyncio.sleep(_CROWDED_POLL_SECONDS)

    async def _make_room(self) -> None:
        connections: set[Any] = self.server_state.connections
        while len(connections) >= self._most_connections():
            idle = [each for each in connections if each.is_idle]
            oldest = min(idle, key=lambda each: each.idle_since, default=None)
            is_stale = oldest and oldest.loop.time() > oldest.idle_since + _CROWDED_IDLE_SECONDS
            if oldest and is_stale:
                oldest.transport.abort()
            await asyncio.sleep(0 if is_stale else _CROWDED_POLL_SECONDS)


@contextmanager
def serving(app: ASGIApp, listener: socket.socket, most_connections: Callable[[], int]) -> Iterator[None]:
    server = _Server(app, listener, most_connections)
    thread = threading.Thread(target=server.run, args=([],), name="pipe-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.stopping.set_result(None)
        thread.join(SHUTDOWN_SECONDS)  # a client that has stalled is not waited for
