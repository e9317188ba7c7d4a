"""The network picks the kind of each link: shared memory within a host, TCP between hosts."""

import os
import secrets
from dataclasses import dataclass, field

from pipe.errors import InputError
from pipe.transport.link import LinkSize, Listener, Sender
from pipe.transport.ring import RingListener, RingSender
from pipe.transport.tcp import SCHEME, TcpListener, TcpSender

LINKS = "PIPE_LINKS"  # "tcp" uses TCP within a host too, to measure what it costs
_LOOPBACK = "127.0.0.1"


def _tcp_is_forced() -> bool:
    choice = os.environ.get(LINKS, "").strip().lower() or "auto"
    if choice not in ("auto", "tcp"):
        raise InputError(f"{LINKS} must be auto or tcp, not {choice!r}")
    return choice == "tcp"


@dataclass(frozen=True)
class Network:
    """This opens links. It is made once for each launch, and given to all of its workers."""

    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)
    always_tcp: bool = field(default_factory=_tcp_is_forced)

    def listen(self, size: LinkSize, address: str | None) -> Listener:
        """Returns a listener. `address` is this host's, or None if the sender is on this host too."""
        if address is None and not self.always_tcp:
            return RingListener()
        return TcpListener(address or _LOOPBACK, size, self.secret)

    def connect(self, address: str, size: LinkSize) -> Sender:
        if address.startswith(SCHEME):
            return TcpSender(address, size, self.secret)
        return RingSender(address, size)
