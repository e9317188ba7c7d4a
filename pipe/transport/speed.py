"""This measures the latency and the bandwidth between two hosts, for the planner."""

import socket
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from pipe.transport.handshake import admit, greet, open_port

_PINGS = 5
_FIRST_BYTES, _MOST_BYTES = 64 << 10, 16 << 20
_ENOUGH_SECONDS = 0.05
_TIMEOUT_SECONDS = 5.0
_LENGTH_BYTES = 8


class LinkSpeed(NamedTuple):
    """This is what a message between two hosts costs, one way."""

    latency_seconds: float
    bytes_per_second: float

    def seconds(self, size: int) -> float:
        return self.latency_seconds + size / self.bytes_per_second


def answer_measurements(host: str, secret: bytes) -> tuple[str, int]:
    """Returns an address for `measure`. It is served until this process ends, to peers with the secret."""
    port = open_port(host)
    threading.Thread(target=_acknowledge, args=(port, secret), name="pipe-link", daemon=True).start()
    return host, port.getsockname()[1]


def measure(address: tuple[str, int], secret: bytes) -> LinkSpeed:
    """Times empty messages, and then ever longer ones, which also takes TCP through its slow start."""
    with socket.create_connection(address, _TIMEOUT_SECONDS) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        greet(connection, secret)
        round_trip, best, size = min(_exchange(connection, 0) for _ in range(_PINGS)), 0.0, _FIRST_BYTES
        while size <= _MOST_BYTES:
            # Jitter would otherwise make a short message look endlessly fast.
            seconds = max(_exchange(connection, size) - round_trip, round_trip)
            best, size = max(best, size / seconds), 2 * size
            if seconds > _ENOUGH_SECONDS + round_trip:
                break
    return LinkSpeed(round_trip / 2, best)


def _exchange(connection: socket.socket, size: int) -> float:
    piece, began = bytes(min(size, _FIRST_BYTES)), time.perf_counter()
    connection.sendall(size.to_bytes(_LENGTH_BYTES), socket.MSG_NOSIGNAL)
    for _ in range(size // _FIRST_BYTES):
        connection.sendall(piece, socket.MSG_NOSIGNAL)
    if not connection.recv(1):
        raise ConnectionError("the other end hung up")
    return time.perf_counter() - began


def _acknowledge(port: socket.socket, secret: bytes) -> None:
    while True:
        connection = admit(port, secret)
        connection.settimeout(_TIMEOUT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), connection, connection.makefile("rb") as arriving:
            while length := arriving.read(_LENGTH_BYTES):
                for _ in range(int.from_bytes(length) // _FIRST_BYTES):
                    arriving.read(_FIRST_BYTES)
                connection.sendall(b"\0", socket.MSG_NOSIGNAL)
