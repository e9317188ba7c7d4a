"""After an answer fails, this finds out whether the pipeline can still give any."""

import threading
import time
from dataclasses import replace

from launch.frontend.generation import Generation
from pipe.engine.coordinator import Coordinator
from pipe.errors import PipelineError
from pipe.protocol.request import Request, UnreadableWeights

PATIENCE_SECONDS = 10.0
_PAUSE_SECONDS = 1.0
_PROBE_TOKENS = 64  # enough to use most experts


class HealthCheck:
    """This tries a request of its own, and fails the pipeline if that goes on failing."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.trouble: str | None = None  # why requests fail, until one has passed
        self._coordinator, self._checking = coordinator, threading.Lock()

    def after(self, failed: Generation) -> None:
        if not self._coordinator.failure and self._checking.acquire(blocking=False):
            if isinstance(failed.error, UnreadableWeights):
                self.trouble = str(failed.error)
            threading.Thread(target=self._check, args=(self._probe(failed),), daemon=True).start()

    def _probe(self, failed: Generation) -> Request:
        """Returns the same tokens after a failed read. Otherwise those may be to blame, and others run."""
        plan = self._coordinator.plan
        if isinstance(failed.error, UnreadableWeights):
            tokens = [*failed.prompt, *(token.id for token in failed.tokens)]
            probe = Request(prompt=tokens[: plan.context - 1], max_tokens=1)
            return replace(
                probe, cache_prompt=failed.request.cache_prompt, cache_scope=failed.request.cache_scope
            )
        count = min(_PROBE_TOKENS, plan.context - 1)
        tokens = [plan.vocab_size * number // (2 * count) for number in range(count)]
        return Request(prompt=tokens or [0], max_tokens=1, cache_prompt=False)

    def _check(self, probe: Request) -> None:
        coordinator, deadline = self._coordinator, time.monotonic() + PATIENCE_SECONDS
        while not coordinator.failure:
            try:
                list(coordinator.generate(probe))
            except PipelineError as error:
                self.trouble = str(error)
                if time.monotonic() > deadline:
                    coordinator.fail(f"requests keep failing: {error}")
                time.sleep(_PAUSE_SECONDS)
            else:
                self.trouble = None
                self._checking.release()
                return
