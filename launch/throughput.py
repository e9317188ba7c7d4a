"""Measures a running pipeline's speed, in tokens per second, sampling and links included."""

import random
import threading
import time
from contextlib import ExitStack
from functools import partial

from pipe.engine.coordinator import Coordinator, Event
from pipe.engine.requests import Request, Sampling
from pipe.errors import InputError, PipelineError
from pipe.planning.plan import Plan

# The shortest prompt that is scheduled as one, behind its micro-batch's decodes. So no decode that shares
# a micro-batch with the last prompt is stamped later than it, and counted without its time.
_DECODE_PROMPT = 2


def prefill_speed(coordinator: Coordinator, tokens: int, *, seed: int = 0) -> float:
    """From submitting a prompt of random ids to its first new token."""
    check_room(coordinator.plan, prompt=tokens)
    request = _request(coordinator.plan, tokens, 1, random.Random(seed))
    started = time.perf_counter()
    (token,) = coordinator.generate(request)
    return tokens / (token.time - started)


def decode_speed(coordinator: Coordinator, tokens: int, sequences: int = 1, *, seed: int = 0) -> float:
    """Of all sequences together, each taking `tokens` steps, from when the last prompt is done."""
    check_room(coordinator.plan, new=tokens, sequences=sequences)
    generator = random.Random(seed)
    requests = [_request(coordinator.plan, _DECODE_PROMPT, tokens + 1, generator) for _ in range(sequences)]
    inboxes: list[list[Event]] = [[] for _ in requests]
    done = threading.Semaphore(0)

    def listen(inbox: list[Event], event: Event) -> None:
        inbox.append(event)
        if isinstance(event, PipelineError) or event.finish:
            done.release()

    # This thread sleeps until the end: waking it for each token would take time from the stages.
    with ExitStack() as running:
        for request, inbox in zip(requests, inboxes, strict=True):
            running.callback(coordinator.submit(request, partial(listen, inbox)))
        for _ in requests:
            done.acquire()
    times = [[_time(event) for event in inbox] for inbox in inboxes]
    started = max(own[0] for own in times)
    timed = [moment for own in times for moment in own if moment > started]
    return len(timed) / (max(timed) - started)


def context_needed(prompt: int = 0, new: int = 0, sequences: int = 1) -> int:
    return max(prompt + 1, sequences * (_DECODE_PROMPT + new + 1) if new else 0)


def check_room(plan: Plan, prompt: int = 0, new: int = 0, sequences: int = 1) -> None:
    """Sequences that had to wait for each other would not measure what was asked."""
    if not 1 <= sequences <= plan.parallel:
        raise InputError(f"the plan runs from 1 to {plan.parallel} sequences at once, not {sequences}")
    if (needed := context_needed(prompt, new, sequences)) > plan.context:
        raise InputError(f"this test needs a context of {needed} tokens, but -c is {plan.context}")


def _request(plan: Plan, prompt: int, new: int, generator: random.Random) -> Request:
    # Nearly even odds among the best tokens: greedy text loops, and so keeps the same experts cached.
    sampling = Sampling(temperature=100, top_p=1, min_p=0, seed=generator.getrandbits(32))
    return Request(
        prompt=generator.choices(range(plan.vocab_size), k=prompt), max_tokens=new, sampling=sampling
    )


def _time(event: Event) -> float:
    if isinstance(event, PipelineError):
        raise event
    return event.time
