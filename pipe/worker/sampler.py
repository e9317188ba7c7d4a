"""The sampler turns the last layer's rows into tokens, for all back ends.

It applies biases, penalties, the mask, top-k, top-p, min-p, and then temperature.
"""

import hashlib
import math
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from pipe.backends.backend import Backend, Rows
from pipe.native.loader import load_kernels
from pipe.protocol.messages import NO_TOKEN, BatchResult, MicroBatch, Sample, SampleRequest, unpack_sampling
from pipe.protocol.request import PromptToken, is_allowed
from pipe.settings.sampling import SamplingParams

Logits = NDArray[np.float32]
_GROUP_TOKENS = 64
_LEAST_LOGPROB = -1000  # far below any that counts, and within float16
_kernels = cache(load_kernels)  # finding them takes longer than a draw


def sample_token(logits: Logits, request: SampleRequest) -> Sample | None:
    """Returns the token that follows one row, or None if its logits are not numbers."""
    best = int(logits.argmax())  # or a NaN's place
    if not math.isfinite(logits[best]):
        return None
    sampling = unpack_sampling(request.sampling)
    adjusted = request.biases or request.recent or request.mask is not None or best in request.banned
    token = _choose(logits, request, sampling) if sampling.temperature or adjusted else best
    if request.logprobs is None or not (scored := token_logprobs(logits, token, request.logprobs)):
        return Sample(token, None, [])
    return Sample(token, scored.logprob, scored.top_logprobs)


def sample_draft(
    logits: Logits, earlier: SampleRequest, token: int
) -> tuple[SampleRequest, int, float] | None:
    """Draws from the logits of the first tokens what follows the `token` that an `earlier` request led to.

    Returns the request, the draft, and the probability of the likeliest token. The random number is the
    answer's own, so the two agree far more often than by chance.
    """
    window = unpack_sampling(earlier.sampling).repeat_last_n
    recent = [*earlier.recent, token][-window:] if earlier.recent else []
    request = earlier._replace(position=earlier.position + 1, recent=recent, logprobs=None, mask=None)
    size = len(logits)
    within = request._replace(
        recent=[each for each in recent if each < size],
        banned=[each for each in request.banned if each < size],
        biases=[each for each in request.biases if each[0] < size],
    )
    if not (sample := sample_token(logits, within)) or sample.token == NO_TOKEN:
        return None
    return request, sample.token, float(1 / np.exp(logits - logits.max()).sum())


def token_logprobs(logits: Logits, token: int, best: int, distribution: bool = False) -> PromptToken | None:
    """Returns the log-probabilities of a token and of the best ones, unless the logits are not numbers."""
    peak = logits.max()
    if not np.isfinite(peak):
        return None
    log_total = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    top = _best(logits, best).tolist() if best else []
    return PromptToken(
        float(logits[token]) - log_total,
        [(each, float(logits[each]) - log_total) for each in top],
        np.maximum(logits - log_total, _LEAST_LOGPROB).astype(np.float16).tobytes() if distribution else b"",
    )


def _choose(logits: Logits, request: SampleRequest, sampling: SamplingParams) -> int:
    if request.biases or request.recent or request.banned:
        logits = _adjusted(logits, request, sampling)
    elif request.mask is None:
        return _sample(logits, request, sampling)
    if request.mask is None:
        logits[request.banned] = -np.inf
        return _sample(logits, request, sampling) if logits.max() > -np.inf else NO_TOKEN
    if sampling.top_k or not sampling.temperature:  # most masks ban none of the tokens that can be drawn
        best = _best(logits, sampling.top_k).tolist() if sampling.temperature else [int(logits.argmax())]
        if logits[best[-1]] > -np.inf and all(
            is_allowed(request.mask, token) and token not in request.banned for token in best
        ):
            return best[_sample(logits[best], request, sampling)]
    bits = np.unpackbits(
        np.frombuffer(request.mask.ljust(1, b"\0"), np.uint8), count=len(logits), bitorder="little"
    )
    allowed = bits.view(bool) & (logits > -np.inf)
    preferred = allowed.copy()
    preferred[request.banned] = False
    tokens = np.flatnonzero(preferred if preferred.any() else allowed)
    return int(tokens[_sample(logits[tokens], request, sampling)]) if len(tokens) else NO_TOKEN


def _sample(logits: Logits, request: SampleRequest, sampling: SamplingParams) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    assert sampling.seed is not None
    settings = sampling.top_p, sampling.min_p, sampling.temperature, _uniform(sampling.seed, request.position)
    if not sampling.top_k:
        return _kernels().draw_token(logits, *settings)
    tokens = _best(logits, sampling.top_k)
    return int(tokens[_kernels().draw_token(logits[tokens], *settings)])


def _adjusted(logits: Logits, request: SampleRequest, sampling: SamplingParams) -> Logits:
    logits = logits.copy()
    if request.biases:
        biased, biases = zip(*request.biases, strict=True)
        logits[list(biased)] += biases
    if request.recent:
        tokens, counts = np.unique(request.recent, return_counts=True)
        seen = logits[tokens]
        seen = np.where(seen > 0, seen / sampling.repeat_penalty, seen * sampling.repeat_penalty)
        logits[tokens] = seen - counts * sampling.frequency_penalty - sampling.presence_penalty
    return logits


def _best(logits: Logits, count: int) -> NDArray[np.intp]:
    """Returns the `count` most likely tokens, best first; of equals, the lower id."""
    count = min(count, len(logits))
    # The best of each group bound the best of all from below, and are far fewer to go through.
    groups = len(logits) // _GROUP_TOKENS
    peaks = (
        logits[: groups * _GROUP_TOKENS].reshape(-1, groups).max(axis=0) if groups >= 2 * count else logits
    )
    tokens = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]]


def _uniform(seed: int, position: int) -> float:
    """Returns a random number in [0, 1). It has no state, so neither batching nor a replay can change it."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def sample_batch(
    backend: Backend, frame: int, batch: MicroBatch, streams: list[Rows], head_rows: int
) -> BatchResult:
    """Runs the head on the rows that a micro-batch asks about, and returns the result for the coordinator."""
    scored = backend.scored(frame)

    def logits(rows: Sequence[int]) -> Iterator[Logits]:
        if scored is not None:
            yield from (scored[row] for row in rows)
            return
        for first in range(0, len(rows), head_rows):
            yield from backend.logits([stream.take(rows[first : first + head_rows], 0) for stream in streams])

    requests = batch.sample_requests
    samples = list(map(sample_token, logits([request.row for request in requests]), requests))
    prompt_logprobs = [
        [
            token_logprobs(row, token, each.logprobs, each.distributions)
            for row, token in zip(
                logits(range(each.first_row, each.first_row + len(each.tokens))), each.tokens, strict=True
            )
        ]
        for each in batch.prompt_logprob_requests
    ]
    return BatchResult(
        samples, prompt_logprobs, _chunks_not_finite(batch, streams), batch.times, batch.report
    )


def _chunks_not_finite(batch: MicroBatch, streams: list[Rows]) -> list[int]:
    """Returns the chunks whose state must not be cached, even if none of their rows reaches the head."""
    # Only each row's extremes are tested, since no plan has room for a flag for every value.
    extremes = [extreme for stream in streams for extreme in (stream.min(axis=1), stream.max(axis=1))]
    if (finite := np.isfinite(extremes).all(axis=0)).all():
        return []
    ends = list(accumulate(len(chunk.tokens) for chunk in batch.chunks))
    return sorted(set(np.searchsorted(ends, np.flatnonzero(~finite), "right").tolist()))
