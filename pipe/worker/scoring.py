"""The last stage's second job: from the last layer's rows to the tokens that follow them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from pipe.backends.backend import Backend, Rows
from pipe.transport.link import Header
from pipe.worker.sampler import Logits, Score, pick, rate


class Echo(NamedTuple):
    """Asks the last stage how likely some tokens of a prompt were."""

    first_row: int
    tokens: list[int]  # the one that follows each row
    logprobs: int


def score_rows(backend: Backend, header: Header, streams: list[Rows], head_rows: int) -> Header:
    """The micro-batch's result, for the coordinator."""

    def logits(rows: Sequence[int]) -> Iterator[Logits]:
        for first in range(0, len(rows), head_rows):
            yield from backend.logits([stream.take(rows[first : first + head_rows], 0) for stream in streams])

    scores = [Score(*score) for score in header["scores"]]
    picks = list(map(pick, logits([score.row for score in scores]), scores))
    echoes = [
        [
            rate(row, token, best)
            for row, token in zip(logits(range(first, first + len(tokens))), tokens, strict=True)
        ]
        for first, tokens, best in header.get("echoes", ())
    ]
    return {"picks": picks, "echoes": echoes, "not_finite": _chunks_not_finite(header, streams)}


def _chunks_not_finite(header: Header, streams: list[Rows]) -> list[int]:
    """Most rows of a prompt never reach the head, but their state must not be cached either."""
    if all(np.isfinite(stream).all() for stream in streams):
        return []
    finite = np.logical_and.reduce([np.isfinite(stream).all(axis=1) for stream in streams])
    ends = list(accumulate(len(tokens) for tokens, _, _ in header["chunks"]))
    return sorted(set(np.searchsorted(ends, np.flatnonzero(~finite), "right").tolist()))
