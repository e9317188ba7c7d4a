"""A draft model runs ahead of one answer, on a thread of its own, while timing shows that it pays."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pipe.backends.backend import Rows, Storage, forward
from pipe.backends.registry import open_backend
from pipe.engine.request_state import RequestState
from pipe.engine.speculation.policy import Odds
from pipe.formats.io.direct import ReadPolicy
from pipe.formats.locate import open_model
from pipe.models.registry import load_model
from pipe.planning.plan import DraftPlan, Plan
from pipe.program.batch import Chunk, blocks_for
from pipe.progress import progress
from pipe.protocol.messages import NO_TOKEN, SampleRequest
from pipe.worker.loading import named_failures
from pipe.worker.sampler import Logits, sample_token

_PRIOR = 0.7

TRIAL_TOKENS = {True: 48, False: 16}  # with it, and without
KEPT_TOKENS = 1024


class DraftModel:
    """This is a small model on the CPU back end, with the KV cache of one sequence."""

    def __init__(self, plan: DraftPlan, vocab_size: int, reads: ReadPolicy) -> None:
        """Loads it. `vocab_size` is that of the model that it drafts for."""
        model = load_model(open_model(Path(plan.model)))
        program = model.record(range(model.layer_count))
        self._groups, self._own_size = program.state_groups, model.vocab_size
        self._micro_batch_tokens = plan.capacity.micro_batch_tokens
        self._computed: list[int] = []
        self._scope = ""  # of those tokens
        self._logits = np.full(vocab_size, -np.inf, np.float32)
        with (
            named_failures("the draft model"),
            progress("loading the draft model", sum(each.nbytes for each in program.tensors)) as advance,
        ):
            self._backend = open_backend(
                "cpu", program, plan.capacity, "cpu", plan.threads, advance, Storage(reads)
            )

    def step(self, tokens: list[int], scope: str = "") -> Logits | None:
        """Computes one chunk. Gives the logits that follow `tokens` once it has got through them."""
        # How soon drafts come would tell how much of another scope's prompt is the same.
        start = _common_length(self._computed, tokens[:-1]) if scope == self._scope else 0
        self._scope = scope
        new = tokens[start : start + self._micro_batch_tokens]
        self._computed[start:] = new
        tables = {group: list(range(blocks_for(len(self._computed)))) for group in self._groups}
        known = [token if token < self._own_size else 0 for token in new]
        streams: list[Rows] = forward(self._backend, [Chunk(known, start, tables)], ())
        if len(self._computed) < len(tokens):
            return None
        own = self._backend.logits([stream[-1:] for stream in streams])[0, : len(self._logits)]
        self._logits[: len(own)] = own
        return self._logits


def load_draft(plan: Plan) -> DraftModel | None:
    reads = ReadPolicy(direct=False, tight=plan.home.reads.tight)
    return DraftModel(plan.draft, plan.vocab_size, reads) if plan.draft else None


def _common_length(one: list[int], other: list[int]) -> int:
    """Returns the length of their common prefix. It halves, so that Python compares whole slices."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


class Drafter:
    """The drafter is the thread that runs a draft model. It calls `on_draft`, unlocked, after each draft."""

    def __init__(self, model: DraftModel, on_draft: Callable[[], None]) -> None:
        self._on_draft = on_draft
        self._odds = Odds(_PRIOR)
        self._news = threading.Condition()
        self._state: RequestState | None = None
        self._request: SampleRequest | None = None  # of the token after the known ones
        self._known: list[int] = []
        self._ahead: list[int] = []  # what the model expects after them
        self._stop = 0  # it rests when both together are so long
        self._stopped = False
        # Only the thread holds the model, so its memory is freed when that ends.
        self.thread = threading.Thread(target=self._run, args=(model,), name="pipe-drafter", daemon=True)
        self.thread.start()

    @property
    def chance(self) -> float:
        return self._odds.chance

    def follow(self, state: RequestState, stop: int) -> None:
        """Has the model draft for a request, up to that position."""
        with self._news:
            if state is not self._state:
                self._state, self._known, self._ahead = state, [], []
            elif len(self._known) == len(state.tokens):
                return
            new = state.tokens[len(self._known) :]
            for token in new[: len(self._ahead)]:
                self._odds.count(right := self._ahead.pop(0) == token)
                if not right:
                    self._ahead = []
                    break
            self._known += new
            self._request, self._stop = state.sample_request(0)._replace(logprobs=None), stop
            self._news.notify()

    def drafts(self, count: int) -> list[int]:
        """Returns those of the next `count` drafts that are ready."""
        with self._news:
            return self._ahead[:count]

    def rest(self) -> None:
        if self._state:
            with self._news:
                self._state, self._ahead = None, []

    def stop(self) -> None:
        with self._news:
            self._stopped = True
            self._news.notify()

    def _run(self, model: DraftModel) -> None:
        try:
            while self._draft(model):
                pass
        except Exception:  # answers go on without it
            logging.getLogger("pipe").exception("the draft model failed, and is not used any more")

    def _draft(self, model: DraftModel) -> bool:
        with self._news:
            self._news.wait_for(
                lambda: self._stopped or (self._state and len(self._known) + len(self._ahead) < self._stop)
            )
            if self._stopped:
                return False
            assert self._state and self._request
            state, tokens = self._state, self._known + self._ahead
            # The same draw as the answer's own, so the two agree far more often than by chance.
            request = state.sample_request_after(self._request, self._ahead)
        logits = model.step(tokens, state.request.cache_scope)
        if logits is None:
            return True
        sample = sample_token(logits, request)
        with self._news:
            if state is not self._state or tokens != self._known + self._ahead:
                return True
            if not sample or sample.token == NO_TOKEN or sample.token in state.request.stop_tokens:
                self._stop = 0
                return True
            self._ahead.append(sample.token)
        self._on_draft()
        return True


class DraftModelTrial:
    """A trial times a lone stream with the draft model and without, and keeps the faster way for a while."""

    def __init__(self) -> None:
        self.on = True
        self._measured: dict[bool, float] = {}  # seconds for each token
        self._tokens, self._seconds = 0, 0.0

    def observe(self, tokens: int, seconds: float) -> None:
        self._tokens, self._seconds = self._tokens + tokens, self._seconds + seconds
        measured = self._measured
        if self._tokens < (KEPT_TOKENS if len(measured) == 2 else TRIAL_TOKENS[self.on]):
            return
        if len(measured) == 2:
            measured.clear()
            self.on = True
        else:
            measured[self.on] = self._seconds / self._tokens
            self.on = len(measured) == 2 and measured[True] < measured[False]
        self._tokens, self._seconds = 0, 0.0
