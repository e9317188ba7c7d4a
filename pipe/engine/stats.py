"""These are the numbers that the engine reports about itself."""

from typing import NamedTuple


class Stats(NamedTuple):
    """These are the engine's gauges and counters at one moment."""

    running: int  # requests that hold state
    waiting: int
    outstanding: int  # micro-batches that were sent and have not returned
    kv_blocks: int
    free_blocks: int
    cached_blocks: int  # kept for prefix caching, and given up on demand
    held_blocks: int  # by requests, in all state groups; 0 when idle
    # The rest only grow, across recoveries too.
    prompt_tokens: int  # computed, replays included
    cached_tokens: int
    restored_tokens: int  # that were parked in RAM or on disk
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int  # of those
    micro_batches: int
    preemptions: int
    breaks: int
    busy_seconds: list[float]  # per stage; starts anew if a recovery changes their number
    pool_busy_seconds: float
    working_seconds: float  # in which a micro-batch that has returned was in flight
    prefill_seconds: float  # the part of those that ended with one that held prompt tokens
    decode_seconds: float  # and that held decodes
