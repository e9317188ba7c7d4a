"""A checkpoint is a model's metadata and an index of tensors, without the weights."""

import math
import reprlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, overload

from pipe.errors import InputError
from pipe.formats.quants import QuantType
from pipe.settings.overrides import Overrides

Default = TypeVar("Default")
REQUIRED: Any = object()


@dataclass(frozen=True)
class Matrices:
    """This says where the matrices of a stack are, if they do not follow each other in one file."""

    nbytes: int  # of each
    paths: tuple[Path, ...]  # of each, or one for all
    offsets: Sequence[int]
    names: tuple[str, ...]  # of the stored tensors that hold them

    def place(self, number: int) -> tuple[Path, int]:
        return self.paths[number % len(self.paths)], self.offsets[number]


@dataclass(frozen=True)
class Tensor:
    """This says where a tensor's bytes are.

    `shape` is in NumPy order; `offset` counts from the start of `path`.

    With `apart`, only the first matrix is there: read through `extents` or `TensorFiles`.
    """

    name: str
    shape: tuple[int, ...]
    type: QuantType
    path: Path
    offset: int
    apart: Matrices | None = field(default=None, repr=False)

    def __hash__(self) -> int:
        return hash(self.name)  # planning looks tensors up thousands of times

    @cached_property
    def nbytes(self) -> int:
        return self.type.nbytes(math.prod(self.shape))

    @property
    def paths(self) -> set[Path]:
        return set(self.apart.paths) if self.apart else {self.path}

    @property
    def stored_names(self) -> tuple[str, ...]:
        return self.apart.names if self.apart else (self.name,)

    def extents(self, start: int, size: int) -> Iterator[tuple[Path, int, int]]:
        """Returns the file, offset and size of each unbroken part of a range of its bytes, in order."""
        if not self.apart:
            yield self.path, self.offset + start, size
            return
        end = start + size
        while start < end:
            number, within = divmod(start, self.apart.nbytes)
            path, offset = self.apart.place(number)
            yield path, offset + within, (length := min(self.apart.nbytes - within, end - start))
            start += length


class CheckedKeys:
    """These getters check the type of a file's value. Only a missing key gives `default`."""

    path: Path
    metadata: Mapping[str, Any]

    @overload
    def integer(self, key: str) -> int: ...
    @overload
    def integer(self, key: str, default: Default) -> int | Default: ...
    def integer(self, key: str, default: Any = REQUIRED) -> Any:
        return self._checked(key, default, (int,), "an integer")

    @overload
    def real(self, key: str) -> float: ...
    @overload
    def real(self, key: str, default: Default) -> float | Default: ...
    def real(self, key: str, default: Any = REQUIRED) -> Any:
        value = self._checked(key, default, (float, int), "a number")
        if key not in self.metadata:
            return value
        if not abs(value) <= sys.float_info.max:  # also NaN, and JSON integers that no float holds
            raise InputError(f"{self.path}: {key} should be a finite number, but is {reprlib.repr(value)}")
        return float(value)

    @overload
    def text(self, key: str) -> str: ...
    @overload
    def text(self, key: str, default: Default) -> str | Default: ...
    def text(self, key: str, default: Any = REQUIRED) -> Any:
        return self._checked(key, default, (str,), "a string")

    @overload
    def flag(self, key: str) -> bool: ...
    @overload
    def flag(self, key: str, default: Default) -> bool | Default: ...
    def flag(self, key: str, default: Any = REQUIRED) -> Any:
        return self._checked(key, default, (bool,), "true or false")

    def _checked(self, key: str, default: Any, types: tuple[type, ...], expected: str) -> Any:
        if key not in self.metadata:
            if default is REQUIRED:
                raise InputError(f"{self.path}: the key {key} is missing")
            return default
        value = self.metadata[key]
        if type(value) not in types:  # not isinstance: a bool is no integer here
            raise InputError(f"{self.path}: {key} should be {expected}, but is {reprlib.repr(value)}")
        return value


@dataclass(frozen=True, eq=False)
class Checkpoint(CheckedKeys):
    """A checkpoint describes a model's files, of which `path` is the first.

    `tensors` are as the models expect them.
    """

    path: Path
    shards: tuple[Path, ...]
    metadata: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)
    as_stored: Mapping[str, Tensor] | None = field(default=None, repr=False)  # if that differs
    remarks: tuple[str, ...] = ()  # slower paths that this file forces, and doubts, for the plan's warnings

    @property
    def stored(self) -> Mapping[str, Tensor]:
        """Returns the files' own tensors, each in one piece."""
        return self.tensors if self.as_stored is None else self.as_stored

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    def overridden(self, overrides: Overrides) -> "Checkpoint":
        return replace(self, metadata={**self.metadata, **dict(overrides)}) if overrides else self


@dataclass(frozen=True, eq=False, kw_only=True)
class Preview(Checkpoint):
    """A preview is the checkpoint of a model that is yet to be fetched or converted, and cannot be read."""

    name: str  # as MODEL, it opens that very model
    folder: Path  # where its files will be

    @classmethod
    def of(cls, header: Checkpoint, name: str, folder: Path) -> "Preview":
        header.architecture  # noqa: B018  (it raises for an SDNQ checkpoint that cannot run)
        known = {each.name: getattr(header, each.name) for each in fields(Checkpoint)}
        return cls(**known, name=name, folder=folder)
