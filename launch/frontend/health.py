"""After an answer fails, this finds out whether the pipeline can still give any."""

import threading
import time
from contextlib import suppress

from launch.frontend.generation import Generation
from pipe.engine.coordinator import Coordinator
from pipe.errors import InputError, PipelineError
from pipe.protocol.request import Request, UnreadableWeights

MOST_FAILURES, _PAUSE_SECONDS = 5, 2.0
_PROBE_TOKENS = 64  # enough to use most experts


class HealthCheck:
    """This tries a request of its own, and fails the pipeline if that goes on failing."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.trouble: str | None = None  # why requests fail, until one has passed
        self._coordinator, self._checking = coordinator, threading.Lock()

    def after(self, answer: Generation) -> None:
        if answer.finish_reason in ("stop", "length", "tool_calls"):
            self.trouble = None
        elif answer.error and not self._coordinator.failure:
            if isinstance(answer.error, UnreadableWeights):
                self.trouble = str(answer.error)
            if self._checking.acquire(blocking=False):
                threading.Thread(target=self._check, args=(answer,), name="pipe-health", daemon=True).start()

    def _probe(self, failed: Generation) -> Request:
        """Returns the same tokens after a failed read. Otherwise those may be to blame, and others run."""
        plan = self._coordinator.plan
        if isinstance(failed.error, UnreadableWeights):
            tokens = [*failed.prompt, *(token.id for token in failed.tokens)][: plan.context - 1]
            caches, scope = failed.request.cache_prompt, failed.request.cache_scope
            return Request(prompt=tokens, max_tokens=1, cache_prompt=caches, cache_scope=scope)
        count = min(_PROBE_TOKENS, plan.context - 1)
        tokens = [plan.vocab_size * number // (2 * count) for number in range(count)]
        return Request(prompt=tokens or [0], max_tokens=1, cache_prompt=False)

    def _check(self, failed: Generation) -> None:
        coordinator, failures = self._coordinator, 0
        with suppress(InputError):  # a recovery has just shrunk the context
            while not coordinator.failure:
                try:
                    list(coordinator.generate(self._probe(failed)))
                    break
                except PipelineError as error:
                    self.trouble, failures = str(error), failures + 1
                    if failures == MOST_FAILURES:
                        coordinator.fail(f"requests keep failing: {error}")
                    time.sleep(_PAUSE_SECONDS)
        self.trouble = None
        self._checking.release()
