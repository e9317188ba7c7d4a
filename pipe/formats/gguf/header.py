"""This module reads the header of one GGUF file.

Every count is checked against the file and a limit before it is used.
"""

import math
import os
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, overload

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.files import SNIFF_BYTES, failed_download
from pipe.formats.quants import BY_ID, QuantType
from pipe.units import round_up

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32

MAX_HEADER_BYTES = 256 << 20
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_ARRAY_ITEMS = 1 << 23  # of all arrays together
MAX_ARRAYS = 1 << 16
MAX_NESTING = 4
MAX_NAME_BYTES = 1024
MAX_STRING_BYTES = 64 << 20  # some files carry a whole tokenizer.json
MAX_DIMENSIONS = 4
MAX_DIMENSION = 1 << 40
MAX_ALIGNMENT = 1 << 24

_READ_AHEAD = 1 << 20
_LAZY_FROM_ITEMS = 1024
_STRING, _ARRAY = 8, 9
_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_length_at = struct.Struct("<Q").unpack_from


class StringArray(Sequence[str]):
    """This keeps strings as the file has them, so that only a tokenizer ever decodes a vocabulary."""

    def __init__(self, encoded: bytes, count: int) -> None:
        self._encoded, self._count = encoded, count

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<{self._count} strings>"

    def __iter__(self) -> Iterator[str]:
        encoded, end = self._encoded, 0
        for _ in range(self._count):
            start = end + 8
            end = start + _length_at(encoded, end)[0]
            yield encoded[start:end].decode("utf-8", "replace")

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[each] for each in range(self._count)[index]]
        index = range(self._count)[index]
        return self._encoded[self._bounds[index] + 8 : self._bounds[index + 1]].decode("utf-8", "replace")

    @cached_property
    def _bounds(self) -> Sequence[int]:
        bounds, end = array("I", [0]), 0
        for _ in range(self._count):
            end += 8 + _length_at(self._encoded, end)[0]
            bounds.append(end)
        return bounds


@dataclass(frozen=True)
class GgufHeader:
    """This is one GGUF file's metadata and index of tensors."""

    metadata: dict[str, Any]
    tensors: list[Tensor]
    alignment: int
    end: int


def read_header(path: Path, descriptor: int) -> GgufHeader:
    # Pages that the system is still reading ahead cannot be dropped, and would set off more of it.
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    return parse_header(path, os.fstat(descriptor).st_size, lambda at: os.pread(descriptor, _READ_AHEAD, at))


def parse_header(path: Path, file_size: int, read_from: Callable[[int], bytes]) -> GgufHeader:
    """Returns the header of a file anywhere. `read_from` gives a few KiB or more from a position on."""
    start = read_from(0)
    _check_signature(path, start[:SNIFF_BYTES])
    cursor = _Cursor(path, file_size, read_from, start)
    cursor.take(8)
    tensor_count = cursor.limited(cursor.number("Q"), MAX_TENSORS, "tensors")
    key_count = cursor.limited(cursor.number("Q"), MAX_KEYS, "metadata keys")

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.name()
        if key in metadata:
            raise cursor.error(f"the key {key!r} appears twice")
        metadata[key] = cursor.value(key)
    entries: dict[str, tuple[tuple[int, ...], QuantType, int]] = {}
    for _ in range(tensor_count):
        if (name := cursor.name()) in entries:  # at once: with a damaged count, zeros read as endless entries
            raise cursor.error(f"duplicate tensor {name!r}")
        entries[name] = cursor.tensor_entry(name)

    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or not 0 < alignment <= MAX_ALIGNMENT or alignment.bit_count() != 1:
        raise cursor.error(f"general.alignment must be a power of two, at most {MAX_ALIGNMENT:,}")
    data_start = round_up(cursor.position, alignment)
    tensors = []
    for name, (shape, stored_as, offset) in entries.items():
        if offset % alignment:
            raise cursor.error(f"tensor {name!r} is not aligned to {alignment} bytes")
        tensors.append(Tensor(name, shape, stored_as, path, data_start + offset))
    return GgufHeader(metadata, tensors, alignment, cursor.position)


def _check_signature(path: Path, head: bytes) -> None:
    if not head or not MAGIC.startswith(head[:4]):
        raise InputError(f"{path}: not a GGUF file: {failed_download(head) or _other_format(head)}")
    if len(head) < 8:
        return  # the cursor reports the truncation
    version = int.from_bytes(head[4:8], "little")
    if version == 1:
        raise InputError(f"{path}: GGUF version 1 is obsolete; get or convert a newer file")
    if int.from_bytes(head[4:8], "big") in (1, 2, 3):
        raise InputError(f"{path}: this GGUF file is big-endian; get the little-endian one")
    if version not in (2, 3):
        raise InputError(f"{path}: GGUF version {version} is not supported, only 2 and 3")


def _other_format(head: bytes) -> str:
    if head[8:10] == b'{"':
        return "it is a safetensors file; name it *.safetensors, in a folder with its config.json"
    if head.startswith(b"PK\x03\x04"):
        return "it is a zip archive or PyTorch checkpoint, which is never loaded; use GGUF or safetensors"
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return "it is a Python pickle, which is never loaded; use GGUF or safetensors"
    if head[:4] in (b"lmgg", b"fmgg", b"tjgg", b"algg"):
        return "it is in the old GGML format; get a GGUF file of the model"
    return f"it starts with {head[:24]!r}"


class _Cursor:
    """A cursor reads ahead into a buffer. A memory map would die of SIGBUS if the file shrank."""

    def __init__(self, path: Path, file_size: int, read_from: Callable[[int], bytes], start: bytes) -> None:
        self.position = 0
        self._path, self._file_size, self._read_from = path, file_size, read_from
        self._buffer = bytearray(start)
        self._arrays = self._array_items = 0

    def error(self, cause: str) -> InputError:
        return InputError(f"{self._path}: {cause}")

    def limited(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise self.error(f"corrupt or too large: {count:,} {what}, and the limit is {limit:,}")
        return count

    def take(self, size: int) -> bytearray:
        start, end = self.position, self.position + size
        self._load(end)
        self.position = end
        return self._buffer[start:end]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def name(self) -> str:
        size = self.limited(self.number("Q"), MAX_NAME_BYTES, "bytes in a name")
        return self.take(size).decode("utf-8", "replace")

    def value(self, key: str) -> Any:
        kind = self._value_kind(key)
        if kind == _STRING:
            size = self.limited(self.number("Q"), MAX_STRING_BYTES, f"bytes in {key!r}")
            return self.take(size).decode("utf-8", "replace")
        return self._array(key, depth=1) if kind == _ARRAY else self.number(_SCALAR_CODES[kind])

    def tensor_entry(self, name: str) -> tuple[tuple[int, ...], QuantType, int]:
        rank = self.limited(self.number("I"), MAX_DIMENSIONS, f"dimensions in tensor {name!r}")
        *sizes, type_id, offset = struct.unpack(f"<{rank}QIQ", self.take(8 * rank + 12))
        self.limited(max(sizes, default=1), MAX_DIMENSION, f"values along one side of tensor {name!r}")
        if type_id not in BY_ID:
            raise self.error(f"tensor {name!r} has the unknown type id {type_id}")
        stored_as, row_length = BY_ID[type_id], math.prod(sizes[:1])
        if row_length % stored_as.block_size:
            raise self.error(
                f"tensor {name!r} has rows of {row_length} values, "
                f"not a multiple of the {stored_as.name} block of {stored_as.block_size}"
            )
        return tuple(reversed(sizes)), stored_as, offset

    def _value_kind(self, key: str) -> int:
        kind: int = self.number("I")
        if kind not in _SCALAR_CODES and kind not in (_STRING, _ARRAY):
            raise self.error(f"corrupt header: the key {key!r} has the unknown value type {kind}")
        return kind

    def _array(self, key: str, depth: int) -> Sequence[Any]:
        self.limited(depth, MAX_NESTING, f"levels of arrays in {key!r}")
        kind, count = self._value_kind(key), self.number("Q")
        self._arrays = self.limited(self._arrays + 1, MAX_ARRAYS, "arrays")
        self._array_items = self.limited(self._array_items + count, MAX_ARRAY_ITEMS, "array items")
        if kind == _ARRAY:
            return [self._array(key, depth + 1) for _ in range(count)]
        if kind == _STRING:
            strings = StringArray(bytes(self.take(self._strings_size(count))), count)
            return strings if count >= _LAZY_FROM_ITEMS else list(strings)
        layout = struct.Struct(f"<{count}{_SCALAR_CODES[kind]}")
        return list(layout.unpack(self.take(layout.size)))

    def _strings_size(self, count: int) -> int:
        """Returns the bytes of the next `count` strings.

        This is the hot loop of opening a file: its only bounds check is the one that unpacking makes anyway.
        """
        buffer, end, length_at = self._buffer, self.position, _length_at
        for _ in range(count):
            try:
                end += 8 + length_at(buffer, end)[0]
            except (struct.error, OverflowError):
                self._load(end + 8)
                end += 8 + length_at(buffer, end)[0]
        return end - self.position

    def _load(self, end: int) -> None:
        self.limited(end, MAX_HEADER_BYTES, "bytes of header")
        while (loaded := len(self._buffer)) < end:
            more = self._read_from(loaded) if end <= self._file_size else b""
            if not more:
                missing = end - (self._file_size if end > self._file_size else loaded)
                raise self.error(f"truncated inside its header: at least {missing:,} bytes are missing")
            self._buffer += more
