"""These are the types that cross a link. Instants are time.monotonic() on the host that took them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAX_CHARACTERS = 900


class StageTimes(NamedTuple):
    arrived: float
    started: float
    ended: float
    busy: float  # seconds in the back end and the sampler
    pool_busy: float  # seconds that the pool computed for it
    stalled: float  # seconds that the host's workers waited for the disk meanwhile


class BatchTiming(NamedTuple):
    """One micro-batch, from the coordinator and back."""

    sent: float
    returned: float
    prompt_tokens: int
    decode_tokens: int  # drafts included
    stages: list[StageTimes]


def report(text: str) -> str:
    """Fits any slot. A path may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()[:_MAX_CHARACTERS]


class SampleRequest(NamedTuple):
    """Asks the last stage for the token that follows one row of a micro-batch."""

    row: int
    position: int  # of the new token
    sampling: bytes  # from `pack_sampling`
    recent: list[int]  # the tokens that penalties apply to
    banned: list[int]  # unless the mask allows nothing else
    logprobs: int | None
    biases: Sequence[tuple[int, float]] = ()
    mask: bytes | None = None  # one bit for each token that is allowed


class Sample(NamedTuple):
    token: int
    logprob: float | None
    top_logprobs: list[tuple[int, float]]


class PromptLogprobRequest(NamedTuple):
    """Asks the last stage how likely some tokens of a prompt were."""

    first_row: int
    tokens: list[int]  # the one that follows each row
    logprobs: int


class ExpertRequest(NamedTuple):
    """For the expert pool. Both matrices are read before the back end goes on."""

    layer: int
    first: int  # the stage computes the experts before this one itself
    x: NDArray[np.float32]
    route: NDArray[np.float32]
