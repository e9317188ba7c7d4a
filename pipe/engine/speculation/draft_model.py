"""Runs a draft model ahead of one answer, on a thread of its own. Nobody ever waits for it."""

import logging
import threading
from collections.abc import Callable

from pipe.engine.request_state import Job
from pipe.engine.speculation.draft_runner import DraftModel
from pipe.engine.speculation.odds import Odds
from pipe.worker.sampler import NO_TOKEN, Score, pick

_PRIOR = 0.7


class Drafter:
    """`on_draft` is called on the drafter's thread, with no lock held, whenever there is one more."""

    def __init__(self, model: DraftModel, on_draft: Callable[[], None]) -> None:
        self._model, self._on_draft = model, on_draft
        self._odds = Odds(_PRIOR)
        self._news = threading.Condition()
        self._job: Job | None = None
        self._score: Score | None = None  # of the token after the known ones
        self._known: list[int] = []
        self._ahead: list[int] = []  # what the model expects after them
        self._stop = 0  # it rests when both together are so long
        self._stopped = False
        self.thread = threading.Thread(target=self._run, name="pipe-drafter", daemon=True)
        self.thread.start()

    @property
    def chance(self) -> float:
        return self._odds.chance

    def follow(self, job: Job, stop: int) -> None:
        """Has it draft up to that position."""
        with self._news:
            if job is not self._job:
                self._job, self._known, self._ahead = job, [], []
            elif len(self._known) == len(job.tokens):
                return
            new = job.tokens[len(self._known) :]
            for token in new[: len(self._ahead)]:
                self._odds.count(right := self._ahead.pop(0) == token)
                if not right:
                    self._ahead = []
                    break
            self._known += new
            self._score, self._stop = job.score(0)._replace(logprobs=None), stop
            self._news.notify()

    def drafts(self, count: int) -> list[int]:
        """As many as it has ready."""
        with self._news:
            return self._ahead[:count]

    def rest(self) -> None:
        if self._job:
            with self._news:
                self._job, self._ahead = None, []

    def stop(self) -> None:
        with self._news:
            self._stopped = True
            self._news.notify()

    def _run(self) -> None:
        try:
            while self._draft():
                pass
        except Exception:  # answers go on without it
            logging.getLogger("pipe").exception("the draft model failed, and is not used any more")

    def _draft(self) -> bool:
        with self._news:
            self._news.wait_for(
                lambda: self._stopped or (self._job and len(self._known) + len(self._ahead) < self._stop)
            )
            if self._stopped:
                return False
            assert self._job and self._score
            job, tokens = self._job, self._known + self._ahead
            # The same draw as the answer's own, so the two agree far more often than by chance.
            score = job.score_after(self._score, self._ahead)
        logits = self._model.step(tokens, job.request.cache_scope)
        if logits is None:
            return True
        picked = pick(logits, score)
        with self._news:
            if job is not self._job or tokens != self._known + self._ahead:
                return True
            if not picked or picked.token == NO_TOKEN or picked.token in job.request.stop_tokens:
                self._stop = 0
                return True
            self._ahead.append(picked.token)
        self._on_draft()
        return True
