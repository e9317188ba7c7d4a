"""The one sampler, for all back ends: penalties, top-k, top-p, min-p, then temperature."""

import hashlib
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipe.engine.requests import Sampling

Logits = NDArray[np.float32]


class Score(NamedTuple):
    """Asks the last stage for the token that follows one row of a micro-batch."""

    row: int
    position: int  # of the new token
    sampling: dict[str, Any]  # the fields of a Sampling, with its seed set
    recent: list[int]  # the tokens that penalties apply to
    banned: list[int]
    logprobs: int | None


class Pick(NamedTuple):
    token: int
    logprob: float | None
    top_logprobs: list[tuple[int, float]]


def pick(logits: Logits, score: Score) -> Pick | None:
    """None if the logits are not numbers."""
    peak = logits.max()
    if not np.isfinite(peak):
        return None
    token = _sample(logits, score, Sampling(**score.sampling))
    if score.logprobs is None:
        return Pick(token, None, [])
    log_total = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    top = _best(logits, score.logprobs).tolist() if score.logprobs else []
    return Pick(
        token, float(logits[token]) - log_total, [(best, float(logits[best]) - log_total) for best in top]
    )


def _sample(logits: Logits, score: Score, sampling: Sampling) -> int:
    if score.recent or score.banned:
        logits = _penalized(logits, score.recent, sampling)
        logits[score.banned] = -np.inf
    if sampling.temperature == 0:
        return int(logits.argmax())
    if sampling.top_k or sampling.top_p < 1:
        tokens = _best(logits, sampling.top_k or len(logits))
    else:
        tokens = np.arange(len(logits))  # no filter needs them in order
    gaps = logits[tokens].astype(np.float64) - logits.max()
    odds = np.exp(gaps)
    kept = odds >= sampling.min_p
    if sampling.top_p < 1:
        mass = odds.cumsum()
        kept[1:] &= mass[:-1] < sampling.top_p * mass[-1]
    with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf
        bounds = np.exp(gaps[kept] / sampling.temperature).cumsum()
    assert sampling.seed is not None
    return int(
        tokens[kept][bounds.searchsorted(_uniform(sampling.seed, score.position) * bounds[-1], "right")]
    )


def _penalized(logits: Logits, recent: list[int], sampling: Sampling) -> Logits:
    logits = logits.copy()
    if recent:
        tokens, counts = np.unique(recent, return_counts=True)
        seen = logits[tokens]
        seen = np.where(seen > 0, seen / sampling.repeat_penalty, seen * sampling.repeat_penalty)
        logits[tokens] = seen - counts * sampling.frequency_penalty - sampling.presence_penalty
    return logits


def _best(logits: Logits, count: int) -> NDArray[np.intp]:
    """The `count` most likely tokens, best first; of equals, the lower id."""
    count = min(count, len(logits))
    tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]]


def _uniform(seed: int, position: int) -> float:
    """In [0, 1). Has no state, so neither batching nor a replay of the sequence can change it."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53
