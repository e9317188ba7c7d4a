"""A link's memory is a ring of slots. Each holds one message: its matrices, their shapes, and its header."""

import mmap
import struct
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipe.errors import PipelineError
from pipe.transport.link import LinkSize, MalformedMessage, Matrix
from pipe.units import round_up

_SHAPES_BYTES = 256  # the matrices' shapes travel with the header
_SHAPE = struct.Struct("<II")  # these follow one byte that counts them


def slot_bytes(size: LinkSize) -> int:
    return round_up(size.payload_bytes + size.header_bytes + _SHAPES_BYTES, mmap.PAGESIZE)


def ring_bytes(size: LinkSize) -> int:
    # One slot more than messages under way, so that a report of failure always finds room.
    return (size.slots + 1) * slot_bytes(size)


class Place(NamedTuple):
    """A place says where a message lies in a link's memory."""

    start: int
    payload_bytes: int
    header_bytes: int

    @property
    def end(self) -> int:
        return self.start + self.payload_bytes + self.header_bytes


class Slots:
    """This hands out the slots of `memory` in turn."""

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

    def write(self, header: bytes, matrices: Sequence[Matrix]) -> Place:
        shapes = [matrix.shape for matrix in matrices]
        packed = b"".join([bytes([len(shapes)]), *(_SHAPE.pack(*shape) for shape in shapes), header])
        payload_bytes = sum(matrix.nbytes for matrix in matrices)
        if (needed := payload_bytes + len(packed)) > self.slot_bytes:
            raise PipelineError(f"a message of {needed} bytes does not fit a slot of {self.slot_bytes}")
        place = Place(self._reserved.popleft() if self._reserved else self.take(), payload_bytes, len(packed))
        for room, matrix in zip(_matrices(self.memory, place.start, shapes), matrices, strict=True):
            room[...] = matrix  # NumPy skips this for a matrix that was reserved there
        self.memory[place.start + payload_bytes : place.end] = packed
        return place


def read_message(memory: mmap.mmap, place: Place) -> tuple[bytes, list[Matrix]]:
    """Returns a copy of a message's header, and views of its matrices."""
    packed = memory[place.start + place.payload_bytes : place.end]
    if not packed or (header_start := 1 + packed[0] * _SHAPE.size) > len(packed):
        raise MalformedMessage("the shapes of its matrices are cut short")
    shapes = list(_SHAPE.iter_unpack(packed[1:header_start]))
    if sum(4 * rows * width for rows, width in shapes) != place.payload_bytes:
        raise MalformedMessage(f"its {place.payload_bytes} bytes of payload are not matrices of {shapes}")
    return packed[header_start:], _matrices(memory, place.start, shapes)


def _matrices(memory: mmap.mmap, offset: int, shapes: Sequence[Sequence[int]]) -> list[Matrix]:
    matrices: list[Matrix] = []
    for shape in shapes:
        matrices.append(np.ndarray(shape, np.float32, memory, offset))
        offset += matrices[-1].nbytes
    return matrices
