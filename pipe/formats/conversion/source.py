"""This module hands out a checkpoint's parameters by name, and collects the GGUF tensors made of them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipe.errors import InputError
from pipe.formats.conversion.layout import Piece, Weight

# Encoders of pictures and sound, prediction blocks, and RoPE's frequencies, which follow from the config.
_NOT_NEEDED = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector|mm_projector"
    r"|linear_proj|mtp)\.|.*\.inv_freq$"
)
# llama.cpp quantizes neither routers nor convolutions.
_KEPT_EXACT = re.compile("ffn_gate_inp|ssm_conv1d")


@dataclass(frozen=True)
class Scope:
    """A scope is one module of the model.

    `ours` goes before its GGUF names and `theirs` before those of transformers.

    `unused` maps the usual name of each parameter to its name in the checkpoint.
    """

    folder: Path
    unused: dict[str, str]
    weights: list[Weight]
    ours: str = ""
    theirs: str = ""

    @staticmethod
    def of_checkpoint(folder: Path, parameters: Iterable[str], renames: Mapping[str, str]) -> "Scope":
        unused: dict[str, str] = {}
        for name in parameters:
            usual = name.replace("language_model.", "")
            for spelling, replacement in renames.items():
                usual = usual.replace(spelling, replacement)
            if not _NOT_NEEDED.match(usual) and unused.setdefault(usual, name) != name:
                raise InputError(f"{folder}: the tensors {unused[usual]!r} and {name!r} are the same weight")
        return Scope(folder, unused, [])

    def within(self, ours: str, theirs: str) -> "Scope":
        return replace(self, ours=self.ours + ours, theirs=self.theirs + theirs)

    def has(self, name: str) -> bool:
        return self.theirs + name in self.unused

    def take(self, shape: tuple[int, ...], *spellings: str) -> Piece:
        name = next(filter(self.has, spellings), None)
        if name is None:
            raise InputError(f"{self.folder}: the tensor {self.theirs}{spellings[0]} is missing")
        return Piece.whole(self.unused.pop(self.theirs + name), shape)

    def skip(self, *starts: str) -> None:
        prefixes = tuple(self.theirs + start for start in starts)
        for name in [name for name in self.unused if name.startswith(prefixes)]:
            del self.unused[name]

    def add(
        self,
        name: str,
        shape: tuple[int, ...],
        pieces: Sequence[Piece],
        function: Callable[[np.ndarray], np.ndarray] | None = None,
        storage: str | None = None,
    ) -> None:
        if len(shape) == 1 or not name.endswith(".weight") or _KEPT_EXACT.match(name):
            storage = "F32"
        self.weights.append(Weight(self.ours + name, shape, tuple(pieces), function, storage=storage))

    def copy(
        self,
        name: str,
        shape: tuple[int, ...],
        *spellings: str,
        order: np.ndarray | None = None,
        function: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """Adds one parameter, with its first axis in `order`."""
        piece = self.take(shape, *spellings)
        if order is not None:
            piece = replace(piece, columns=order) if len(shape) == 1 else replace(piece, rows=order)
        self.add(name, shape, [piece], function)

    def linear(self, ours: str, theirs: str, shape: tuple[int, int], order: np.ndarray | None = None) -> None:
        """Adds a matrix and its bias, if any, with the outputs in `order`."""
        self.copy(f"{ours}.weight", shape, f"{theirs}.weight", order=order)
        if self.has(f"{theirs}.bias"):
            self.copy(f"{ours}.bias", shape[:1], f"{theirs}.bias", order=order)

    def refuse_unused(self) -> None:
        if self.unused:
            raise InputError(
                f"{self.folder}: the architecture in config.json has no place for the tensor "
                f"{min(self.unused.values())!r} ({len(self.unused)} such in all)"
            )
