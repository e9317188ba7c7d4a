"""This is the text of the kernels, with the codebooks that are generated for them."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipe.formats.codebooks import CODEBOOK_TYPES, codebook

KERNELS = Path(__file__).parents[1] / "kernels"
TYPES_WITH_CODEBOOK = (*CODEBOOK_TYPES, "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4")
_CODEBOOKS_FILE = "codebook_tables.cuh"  # made here, and not on disk
_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


def source_files(file: str, codebooks: Sequence[str] = ()) -> dict[str, str]:
    """Returns the text, by name, of the file (which comes first) and of all that it includes at any depth."""
    files: dict[str, str] = {}
    wanted = [KERNELS / file]
    while wanted:
        path = wanted.pop()
        if path.name == _CODEBOOKS_FILE:
            files[path.name] = "".join(map(_codebook_text, codebooks))
        elif path.name not in files:
            files[path.name] = path.read_text(encoding="utf-8")
            wanted += [KERNELS / name for name in _INCLUDE.findall(files[path.name])]
    return files


def _levels(kind: str) -> NDArray[np.int8]:
    from gguf.quants import IQ4_NL, MXFP4  # slow to import

    return np.array(MXFP4.kvalues if kind.endswith("FP4") else IQ4_NL.kvalues, np.int8)


def _codebook_text(kind: str) -> str:
    """Defines `codebook` of kernels/codebooks.cuh for one type."""
    words = (codebook(kind) if kind in CODEBOOK_TYPES else _levels(kind)).view("<u4").ravel()
    entries = ", ".join(map(hex, words.tolist()))
    return (
        f"struct {kind};\n"
        f"alignas(8) __device__ const uint32_t kCodebook{kind}[] = {{{entries}}};\n"
        f"template <> DEVICE const uint32_t* codebook<{kind}>() {{ return kCodebook{kind}; }}\n"
    )
