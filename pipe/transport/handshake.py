"""The two ends of a TCP link show each other that they know the key, without sending it.

    listener -> sender     a random challenge
    sender -> listener     its own challenge, and an HMAC of both
    listener -> sender     another HMAC of both

All three have fixed lengths, so nothing from a stranger is ever parsed.
"""

import hmac
import secrets
import select
import socket
from contextlib import suppress
from dataclasses import dataclass, field

MAX_STRANGERS = 64  # connections that have yet to prove themselves; one more closes the oldest
STRANGER_SECONDS = 10.0  # of quiet on the port, after which all of them are closed
_BYTES = 32


def greet(connection: socket.socket, key: bytes) -> None:
    """Plays the sender's part."""
    challenges = _read(connection, _BYTES) + secrets.token_bytes(_BYTES)
    connection.sendall(challenges[_BYTES:] + _proof(key, b"sender", challenges), socket.MSG_NOSIGNAL)
    if not hmac.compare_digest(_read(connection, _BYTES), _proof(key, b"listener", challenges)):
        raise ConnectionError("the other end does not know the link's secret")


def open_port(host: str) -> socket.socket:
    """Returns a listener for `admit`, on any free port."""
    port = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port.setblocking(False)
    return port


def admit(port: socket.socket, key: bytes) -> socket.socket:
    """Returns the first connection to a listener that knows the key. Raises OSError once the port is shut."""
    strangers: dict[int, _Stranger] = {}
    try:
        while True:
            ends = select.poll()
            for descriptor in (port.fileno(), *strangers):
                ends.register(descriptor, select.POLLIN)
            readable = [
                descriptor for descriptor, _ in ends.poll(1000 * STRANGER_SECONDS if strangers else None)
            ]
            for descriptor in [each for each in strangers if each in readable or not readable]:
                try:
                    if strangers[descriptor].is_proven(key):
                        return strangers.pop(descriptor).connection
                except OSError:  # also from one that has sent nothing
                    strangers.pop(descriptor).connection.close()
            if port.fileno() in readable:
                with suppress(BlockingIOError, ConnectionError):
                    stranger = _Stranger(port.accept()[0])
                    strangers[stranger.connection.fileno()] = stranger
                    stranger.connection.setblocking(False)
                    stranger.connection.send(stranger.challenge, socket.MSG_NOSIGNAL)
            if len(strangers) > MAX_STRANGERS:
                strangers.pop(next(iter(strangers))).connection.close()
    finally:
        for stranger in strangers.values():
            stranger.connection.close()


@dataclass
class _Stranger:
    connection: socket.socket
    challenge: bytes = field(default_factory=lambda: secrets.token_bytes(_BYTES))
    answer: bytes = b""

    def is_proven(self, key: bytes) -> bool:
        """Reads on, and returns whether its answer is complete. Raises if it never will be right."""
        if not (more := self.connection.recv(2 * _BYTES - len(self.answer))):
            raise ConnectionError
        self.answer += more
        if len(self.answer) < 2 * _BYTES:
            return False
        challenges = self.challenge + self.answer[:_BYTES]
        if not hmac.compare_digest(self.answer[_BYTES:], _proof(key, b"sender", challenges)):
            raise ConnectionError
        self.connection.sendall(_proof(key, b"listener", challenges), socket.MSG_NOSIGNAL)
        return True


def _proof(key: bytes, role: bytes, challenges: bytes) -> bytes:
    return hmac.digest(key, role + challenges, "sha256")


def _read(connection: socket.socket, size: int) -> bytes:
    read = b""
    while len(read) < size:
        if not (more := connection.recv(size - len(read))):
            raise ConnectionError("the other end hung up")
        read += more
    return read
