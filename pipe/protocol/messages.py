"""Where a micro-batch's time went. Instants are time.monotonic() on the host that took them."""

from typing import NamedTuple


class StageTimes(NamedTuple):
    arrived: float
    started: float
    ended: float
    busy: float  # seconds in the back end and the sampler
    pool_busy: float  # seconds that the pool computed for it
    stalled: float  # seconds that the host's workers waited for the disk meanwhile


class Trip(NamedTuple):
    """One micro-batch, from the coordinator and back."""

    sent: float
    returned: float
    prompt_tokens: int
    decode_tokens: int  # drafts included
    stages: list[StageTimes]
