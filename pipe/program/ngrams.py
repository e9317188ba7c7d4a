"""This module hashes each token's n-grams to the rows of an embedding table."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipe.program.batch import Chunk


@dataclass(frozen=True)
class NgramHash:
    """This hash gives a token one row for each head: first the heads of its bigram, then its trigram's, ...

    An n-gram does not reach back past an `eos` or the start of the text: `eos` stands for all before them.
    """

    multipliers: tuple[int, ...]  # for the token, the one before it, and so on
    sizes: tuple[int, ...]  # the rows of each head,
    offsets: tuple[int, ...]  # and the first of them
    eos: int

    def rows(self, chunks: Sequence[Chunk]) -> NDArray[np.int64]:
        """Returns the numbers of the rows, by token and head."""
        reach = len(self.multipliers) - 1
        ngrams = np.concatenate([self._ngrams(chunk, reach) for chunk in chunks])
        ngrams[:, 1:][np.logical_or.accumulate(ngrams[:, 1:] == self.eos, axis=1)] = self.eos
        hashes = np.bitwise_xor.accumulate(ngrams * np.array(self.multipliers, np.uint64), axis=1)
        by_head = hashes[:, 1:].repeat(len(self.sizes) // reach, axis=1)
        return (by_head % np.array(self.sizes, np.uint64)).astype(np.int64) + self.offsets

    def _ngrams(self, chunk: Chunk, reach: int) -> NDArray[np.uint64]:
        """Returns each token, followed by those before it from the latest on."""
        if len(chunk.before) < min(chunk.start, reach):
            raise ValueError("a chunk lacks the tokens before it, which its n-grams need")
        tokens = np.array([*([self.eos] * reach + list(chunk.before))[-reach:], *chunk.tokens], np.uint64)
        return tokens[np.arange(reach, len(tokens))[:, None] - np.arange(reach + 1)]
