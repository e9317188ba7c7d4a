"""This finds NVIDIA's libraries where a CUDA build of torch puts them, without importing torch."""

import ctypes
import runpy
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple


class TorchBuild(NamedTuple):
    """This is the installed torch's version, and the CUDA version that it was built for."""

    version: str
    cuda: str | None  # as in "13.0"

    @property
    def cuda_major(self) -> int:
        return int(self.cuda.partition(".")[0]) if self.cuda else 0


@cache
def torch_build() -> TorchBuild:
    package = find_spec("torch")
    assert package and package.origin
    facts = runpy.run_path(str(Path(package.origin).with_name("version.py")))
    return TorchBuild(facts["__version__"], facts["cuda"])


def load_library(name: str) -> ctypes.CDLL:
    """Loads a library from one of NVIDIA's wheels, or else from the system, or raises OSError.

    `name` may end in a wildcard.
    """
    in_wheels = (path for folder in sys.path for path in sorted(Path(folder).glob(f"nvidia/*/lib/{name}")))
    return ctypes.CDLL(str(next(in_wheels, name)))
