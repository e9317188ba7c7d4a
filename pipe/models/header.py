"""An architecture's own metadata, with range checks."""

import math
from collections.abc import Sequence

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint

MAX_COUNT = 1 << 24  # of any width or count; also the largest integer that a float32 holds exactly


class Header:
    """Keys are given without their architecture prefix. A key without a default is required."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._prefix = f"{checkpoint.architecture}."

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT) -> int:
        name = self._prefix + key
        value = self._checkpoint.integer(name) if default is None else self._checkpoint.integer(name, default)
        if not least <= value <= most:
            raise self.error(f"{name} is {value}, outside {least} to {most}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        """As in llama.cpp, an optional value of zero means that it is not set."""
        name = self._prefix + key
        value = (
            self._checkpoint.real(name) if default is None else self._checkpoint.real(name, 0.0) or default
        )
        if not 0 < value < math.inf:
            raise self.error(f"{name} is {value}, but must be a positive number")
        return value

    def real(self, key: str, default: float) -> float:
        return self._checkpoint.real(self._prefix + key, default)

    def flag(self, key: str, default: bool) -> bool:
        return self._checkpoint.flag(self._prefix + key, default)

    def has(self, key: str) -> bool:
        return self._prefix + key in self._checkpoint.metadata

    def per_layer(self, key: str, layers: int, default: float | None = None) -> list[float]:
        """One number stands for all layers."""
        name = self._prefix + key
        value = self._checkpoint.metadata.get(name, default)
        values = value if isinstance(value, Sequence) else [value] * layers
        if len(values) < layers or not all(
            type(each) in (int, float) and each >= 0 for each in values[:layers]
        ):
            raise self.error(f"{name} must hold a number, from 0 up, for each of {layers} layers")
        return list(values[:layers])

    def text(self, key: str, default: str) -> str:
        return self._checkpoint.text(self._prefix + key, default)

    def rows(self, tensor: str) -> int:
        found = self._checkpoint.tensors.get(tensor)
        if found is None:
            raise self.error(f"there is no tensor {tensor}; a file without weights cannot be run")
        return found.shape[0]

    def error(self, cause: str) -> InputError:
        return InputError(f"{self._checkpoint.path}: {cause}")
