"""Virtual files lie on no disk: their bytes are made from other files when they are read.

Tensors name their file by its path, so the process keeps a table of these, which opening a model fills.
"""

from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pipe.formats.checkpoint import Checkpoint


class VirtualFile(Protocol):
    """A virtual file makes any range of its bytes on request."""

    def fill(self, offset: int, out: NDArray[np.uint8], tight: bool = False) -> None:
        """Fills `out` with the bytes from `offset` on.

        It raises OSError once a file behind it has changed. `tight` leaves no page cache filled.
        """

    def experts_file(self) -> Path:
        """Returns a real file with the routed experts at the same offsets, for the native readers.

        It may write it.
        """


_MOUNTED: dict[Path, VirtualFile] = {}


def mount(path: Path, file: VirtualFile) -> None:
    _MOUNTED[path] = file


def virtual_file(path: Path) -> VirtualFile | None:
    return _MOUNTED.get(path)


def prepare_experts(checkpoint: Checkpoint) -> None:
    """Does now what the expert cache would do when it starts, perhaps in a process that nobody watches."""
    for path in {tensor.path for tensor in checkpoint.tensors.values()}:
        if file := virtual_file(path):
            file.experts_file()
