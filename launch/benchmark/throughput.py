"""This times a running pipeline, sampling and links included."""

import random
import threading
import time
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from pipe.engine.coordinator import Coordinator, Event
from pipe.errors import InputError, PipelineError
from pipe.planning.plan import Plan
from pipe.protocol.request import Request
from pipe.settings.sampling import SamplingParams

# The shortest prompt that is scheduled as one, behind its micro-batch's decodes. So no decode that shares
# a micro-batch with the last prompt is stamped later than it, and counted without its time.
DECODE_PROMPT = 2


class Run(NamedTuple):
    """A run is a set of requests that were submitted together, with the time of each of their tokens."""

    submitted: float
    prompt_tokens: int  # of each
    token_times: list[list[float]]

    @property
    def prompts_done(self) -> float:
        return max(own[0] for own in self.token_times)

    @property
    def ended(self) -> float:
        return max(own[-1] for own in self.token_times)

    @property
    def prefill_speed(self) -> float:
        return self.prompt_tokens * len(self.token_times) / (self.prompts_done - self.submitted)

    @property
    def decode_speed(self) -> float:
        """Returns the tokens per second of all sequences together, from when the last prompt is done."""
        started = self.prompts_done
        return sum(moment > started for own in self.token_times for moment in own) / (self.ended - started)

    @property
    def gaps(self) -> list[float]:
        started, pairs = self.prompts_done, (pair for own in self.token_times for pair in pairwise(own))
        return [later - earlier for earlier, later in pairs if later > started]


def prefill_speed(coordinator: Coordinator, tokens: int, *, seed: int = 0) -> float:
    return timed_run(coordinator, tokens, seed=seed).prefill_speed


def decode_speed(coordinator: Coordinator, steps: int, sequences: int = 1, *, seed: int = 0) -> float:
    return timed_run(coordinator, DECODE_PROMPT, steps, sequences, seed=seed).decode_speed


def timed_run(
    coordinator: Coordinator, prompt: int, steps: int = 0, sequences: int = 1, *, seed: int = 0
) -> Run:
    """Times prompts of random ids, each with its first token and `steps` more."""
    check_room(coordinator.plan, prompt, steps, sequences)
    generator = random.Random(seed)
    requests = [_request(coordinator.plan, prompt, steps + 1, generator) for _ in range(sequences)]
    inboxes: list[list[Event]] = [[] for _ in requests]
    done = threading.Semaphore(0)

    def listen(inbox: list[Event], event: Event) -> None:
        inbox.append(event)
        if isinstance(event, PipelineError) or event.finish:
            done.release()

    # This thread sleeps until the end: waking it for each token would take time from the stages.
    submitted = time.perf_counter()
    with ExitStack() as running:
        for request, inbox in zip(requests, inboxes, strict=True):
            running.callback(coordinator.submit(request, partial(listen, inbox)))
        for _ in requests:
            done.acquire()
    return Run(submitted, prompt, [[_time(event) for event in inbox] for inbox in inboxes])


def context_needed(prompt: int, steps: int, sequences: int) -> int:
    return sequences * (prompt + steps + 1)


def check_room(plan: Plan, prompt: int, steps: int, sequences: int) -> None:
    """Refuses a test whose sequences would wait for each other, and so not measure what was asked."""
    if not 1 <= sequences <= plan.parallel:
        raise InputError(f"the plan runs from 1 to {plan.parallel} sequences at once, not {sequences}")
    if (needed := context_needed(prompt, steps, sequences)) > plan.context:
        raise InputError(f"this test needs a context of {needed} tokens, but -c is {plan.context}")


def _request(plan: Plan, prompt: int, new: int, generator: random.Random) -> Request:
    # Nearly even odds among the best tokens: greedy text loops, and so keeps the same experts cached.
    sampling = SamplingParams(temperature=100, top_p=1, min_p=0, seed=generator.getrandbits(32))
    tokens = generator.choices(range(plan.vocab_size), k=prompt)
    return Request(prompt=tokens, max_tokens=new, sampling=sampling, cache_prompt=False, speculate=False)


def _time(event: Event) -> float:
    if isinstance(event, PipelineError):
        raise event
    return event.time
