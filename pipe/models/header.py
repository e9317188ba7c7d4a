"""This module reads an architecture's own metadata, with range checks."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint

MAX_COUNT = 1 << 24  # of any width or count; also the largest integer that a float32 holds exactly
_SMALLEST_REAL, _LARGEST_REAL = 1e-38, 1e38  # about what a float32 holds


class ModelHeader:
    """This is an architecture's part of the metadata.

    Keys are given without their architecture prefix. A key without a default is required.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._prefix = f"{checkpoint.architecture}."

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT) -> int:
        name = self._prefix + key
        if self.is_list(key):  # some writers repeat a value for each layer
            value, *others = self.integers(key, max(len(self._checkpoint.metadata[name]), 1))
            if set(others) - {value}:
                raise self.error(f"{name} differs by layer, which this architecture does not support")
        elif default is None:
            value = self._checkpoint.integer(name)
        else:
            value = self._checkpoint.integer(name, default)
        if not least <= value <= most:
            raise self.error(f"{name} is {value}, outside {least} to {most}")
        return value

    def counts(self, key: str, layers: int) -> list[int]:
        """Returns a count for each layer. One number stands for all layers."""
        values = self.integers(key, layers)
        if not 1 <= min(values) <= max(values) <= MAX_COUNT:
            raise self.error(f"{self._prefix}{key} must be from 1 to {MAX_COUNT} for each layer")
        return values

    def integers(self, key: str, layers: int, most: float = math.inf) -> list[int]:
        """Returns a whole number for each layer, or for each of anything else. One number stands for all."""
        values = self._each_layer(key, layers, None, (int,), "a whole number, from 0 up,")
        if max(values) > most:
            raise self.error(f"{self._prefix}{key} holds {max(values)}, but the most is {most}")
        return values

    def flags(self, key: str, layers: int) -> list[bool]:
        return [bool(each) for each in self._each_layer(key, layers, None, (bool, int), "true or false")]

    def positive(self, key: str, default: float | None = None) -> float:
        """Returns a number above zero.

        As in llama.cpp, an optional value of zero means that it is not set.
        """
        name = self._prefix + key
        value = (
            self._checkpoint.real(name) if default is None else self._checkpoint.real(name, 0.0) or default
        )
        if not _SMALLEST_REAL < value < _LARGEST_REAL:
            raise self.error(f"{name} is {value}, but must be a positive number that fits float32")
        return value

    def positive_or_zero(self, key: str) -> float:
        """Returns a number above zero, or zero where the key is not set."""
        return self.positive(key) if self.real(key, 0.0) else 0.0

    def real(self, key: str, default: float) -> float:
        value = self._checkpoint.real(self._prefix + key, default)
        if self.has(key) and abs(value) > _LARGEST_REAL:
            raise self.error(f"{self._prefix}{key} is {value}, which does not fit float32")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return self._checkpoint.flag(self._prefix + key, default)

    def has(self, key: str) -> bool:
        return self._prefix + key in self._checkpoint.metadata

    def has_tensor(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    def is_list(self, key: str) -> bool:
        value = self._checkpoint.metadata.get(self._prefix + key)
        return isinstance(value, Sequence) and not isinstance(value, str)

    def per_layer(self, key: str, layers: int, default: float | None = None) -> list[float]:
        """Returns a number for each layer. One number stands for all layers."""
        return self._each_layer(key, layers, default, (int, float), "a number, from 0 up,")

    def text(self, key: str, default: str) -> str:
        return self._checkpoint.text(self._prefix + key, default)

    def rows(self, tensor: str) -> int:
        found = self._checkpoint.tensors.get(tensor)
        if found is None:
            raise self.error(f"there is no tensor {tensor}; a file without weights cannot be run")
        if not found.shape:
            raise self.error(f"{tensor} is a single number, and should be a matrix")
        return found.shape[0]

    def columns(self, tensor: str) -> int | None:
        """Returns a tensor's number of columns, or None without that tensor."""
        found = self._checkpoint.tensors.get(tensor)
        return found.shape[-1] if found and found.shape else None

    def values(self, tensor: str) -> int:
        """Returns how many numbers a tensor holds, or 0 without it."""
        found = self._checkpoint.tensors.get(tensor)
        return math.prod(found.shape) if found else 0

    def error(self, cause: str) -> InputError:
        return InputError(f"{self._checkpoint.path}: {cause}")

    def _each_layer(
        self, key: str, layers: int, default: Any, types: tuple[type, ...], kind: str
    ) -> list[Any]:
        value = self._checkpoint.metadata.get(self._prefix + key, default)
        values = list(islice(value, layers)) if self.is_list(key) else [value] * layers
        if len(values) < layers or not all(type(each) in types and each >= 0 for each in values):
            raise self.error(f"{self._prefix}{key} must hold {kind} for each of {layers} layers")
        return values
