"""The two ends of a TCP link show each other that they know the key, without sending it.

    listener -> sender     a random challenge
    sender -> listener     its own challenge, and an HMAC of both
    listener -> sender     another HMAC of both

All three have fixed lengths, so nothing from an unauthenticated peer is ever parsed.
"""

import hmac
import secrets
import select
import socket
from contextlib import suppress
from dataclasses import dataclass, field

MAX_PENDING = 64  # connections that have yet to authenticate; one more closes the oldest
HANDSHAKE_SECONDS = 10.0  # of quiet on the port, after which all of them are closed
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
    pending: dict[int, _PendingPeer] = {}
    try:
        while True:
            ends = select.poll()
            for descriptor in (port.fileno(), *pending):
                ends.register(descriptor, select.POLLIN)
            readable = [
                descriptor for descriptor, _ in ends.poll(1000 * HANDSHAKE_SECONDS if pending else None)
            ]
            for descriptor in [each for each in pending if each in readable or not readable]:
                try:
                    if pending[descriptor].is_authenticated(key):
                        return pending.pop(descriptor).connection
                except OSError:  # also from one that has sent nothing
                    pending.pop(descriptor).connection.close()
            if port.fileno() in readable:
                with suppress(BlockingIOError, ConnectionError):
                    peer = _PendingPeer(port.accept()[0])
                    pending[peer.connection.fileno()] = peer
                    peer.connection.setblocking(False)
                    peer.connection.send(peer.challenge, socket.MSG_NOSIGNAL)
            if len(pending) > MAX_PENDING:
                pending.pop(next(iter(pending))).connection.close()
    finally:
        for peer in pending.values():
            peer.connection.close()


@dataclass
class _PendingPeer:
    connection: socket.socket
    challenge: bytes = field(default_factory=lambda: secrets.token_bytes(_BYTES))
    answer: bytes = b""

    def is_authenticated(self, key: bytes) -> bool:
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
