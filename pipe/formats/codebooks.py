"""This module holds the codebooks of GGUF's IQ1, IQ2 and IQ3 types.

They come from the gguf package, which takes 0.1 s to import, so that waits until one is needed.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

CODEBOOK_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


@cache
def codebook(name: str) -> NDArray[np.int8]:
    """Returns a type's codebook, of shape (entries, weights in an entry).

    IQ1's are -1, 0 and 1; the others are magnitudes, of at most 62.
    """
    import gguf.quants

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape).astype(np.int8)


@cache
def sign_table() -> NDArray[np.uint8]:
    """Returns all eight sign bits for each seven stored ones: bit i negates weight i.

    The eighth makes their count even.
    """
    import gguf.quants

    return np.frombuffer(gguf.quants.IQ2_XXS.ksigns, np.uint8).copy()
