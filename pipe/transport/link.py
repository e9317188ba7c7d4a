"""The two ends of a one-way link. A message is a small header and some float32 matrices."""

import select
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

CONNECT_SECONDS = 60.0

Matrix = NDArray[np.float32]


class LinkClosed(Exception):
    """The other end closed the link, or died."""


class MalformedMessage(LinkClosed):
    """The other end sent bytes that are no message, so the link is of no more use. The text says why."""


@dataclass(frozen=True)
class LinkSize:
    slots: int  # messages that may be under way at once
    header_bytes: int
    payload_bytes: int


class Sender(Protocol):
    @property
    def memory(self) -> memoryview:
        """All that reserved matrices can lie in."""

    def reserve(self, shapes: Sequence[tuple[int, int]]) -> list[Matrix]:
        """Room for a later message's matrices, which then need no copy. Reservations are sent in order."""

    def send(self, header: bytes, matrices: Sequence[Matrix] = ()) -> None:
        """Never blocks. The caller sees to it that no more than `slots` messages are under way."""

    def close(self) -> None: ...


class Receiver(Protocol):
    @property
    def memory(self) -> memoryview:
        """All that received matrices can lie in."""

    def fileno(self) -> int:
        """Readable once `receive` would not sleep."""

    def receive(self) -> tuple[bytes, list[Matrix]]:
        """Sleeps until a message comes. The matrices are views, valid while it counts as under way."""

    def close(self) -> None:
        """Also wakes a thread that is waiting in `receive`."""


class Listener(Protocol):
    """Waits for one sender, which may connect before `accept` is called: links are wired in any order."""

    address: str  # plain text, to be handed to the sender by any means

    def accept(self) -> Receiver: ...

    def close(self) -> None:
        """Also wakes a thread that is waiting in `accept`. An accepted link stays open."""


def wait_for(ends: Sequence[Receiver], block: bool = True) -> list[Receiver]:
    """Those that have a message, or have closed."""
    poll = select.poll()
    for end in ends:
        poll.register(end, select.POLLIN)
    readable = {descriptor for descriptor, _ in poll.poll(None if block else 0)}
    return [end for end in ends if end.fileno() in readable]
