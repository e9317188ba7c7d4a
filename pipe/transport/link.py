"""The two ends of a one-way link. A message is a small header and some float32 matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Header = dict[str, Any]
Matrix = NDArray[np.float32]


class LinkClosed(Exception):
    """The other end closed the link, or died."""


@dataclass(frozen=True)
class LinkSize:
    slots: int  # messages that may be under way at once
    header_bytes: int
    payload_bytes: int


class Sender(Protocol):
    def send(self, header: Header, matrices: Sequence[Matrix] = ()) -> None:
        """Never blocks. The caller sees to it that no more than `slots` messages are under way."""

    def close(self) -> None: ...


class Receiver(Protocol):
    def receive(self) -> tuple[Header, list[Matrix]]:
        """Sleeps until a message comes. The matrices are views, valid while it counts as under way."""

    def close(self) -> None:
        """Also wakes a thread that is waiting in `receive`."""
