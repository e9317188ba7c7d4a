"""How messages lie in a link's memory: one to a slot, its matrices first and then its header."""

import mmap
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import msgpack
import numpy as np

from pipe.errors import PipelineError
from pipe.transport.link import Header, LinkSize, Matrix
from pipe.units import round_up

_SHAPES_BYTES = 256  # the matrices' shapes travel with the header


def slot_bytes(size: LinkSize) -> int:
    return round_up(size.payload_bytes + size.header_bytes + _SHAPES_BYTES, mmap.PAGESIZE)


def ring_bytes(size: LinkSize) -> int:
    # One slot more than messages under way, so that a report of failure always finds room.
    return (size.slots + 1) * slot_bytes(size)


class Place(NamedTuple):
    start: int
    payload_bytes: int
    header_bytes: int

    @property
    def end(self) -> int:
        return self.start + self.payload_bytes + self.header_bytes


class Slots:
    """Hands out the slots of `memory` in turn."""

    def __init__(self, memory: mmap.mmap, size: LinkSize) -> None:
        self.memory, self.slot_bytes = memory, slot_bytes(size)
        self._next = 0
        self._reserved: deque[int] = deque()

    def take(self) -> int:
        start = self._next
        self._next = (start + self.slot_bytes) % len(self.memory)
        return start

    def reserve(self, shapes: Sequence[tuple[int, int]]) -> list[Matrix]:
        self._reserved.append(start := self.take())
        return _matrices(self.memory, start, shapes)

    def write(self, header: Header, matrices: Sequence[Matrix]) -> Place:
        shapes = [matrix.shape for matrix in matrices]
        packed = msgpack.packb((header, shapes))
        payload_bytes = sum(matrix.nbytes for matrix in matrices)
        if (needed := payload_bytes + len(packed)) > self.slot_bytes:
            raise PipelineError(f"a message of {needed} bytes does not fit a slot of {self.slot_bytes}")
        place = Place(self._reserved.popleft() if self._reserved else self.take(), payload_bytes, len(packed))
        for room, matrix in zip(_matrices(self.memory, place.start, shapes), matrices, strict=True):
            room[...] = matrix  # NumPy skips this for a matrix that was reserved there
        self.memory[place.start + payload_bytes : place.end] = packed
        return place


def read_message(memory: mmap.mmap, place: Place) -> tuple[Header, list[Matrix]]:
    """Raises ValueError or TypeError for bytes that are no message."""
    header, shapes = msgpack.unpackb(memory[place.start + place.payload_bytes : place.end])
    matrices = _matrices(memory, place.start, shapes)
    if type(header) is not dict or sum(matrix.nbytes for matrix in matrices) != place.payload_bytes:
        raise ValueError("the header does not describe the payload")
    return header, matrices


def _matrices(memory: mmap.mmap, offset: int, shapes: Sequence[Sequence[int]]) -> list[Matrix]:
    matrices: list[Matrix] = []
    for shape in shapes:
        matrices.append(np.ndarray(shape, np.float32, memory, offset))
        offset += matrices[-1].nbytes
    return matrices
