"""This writes one line for each request, and the progress of long prompts. No text of a request is logged."""

import itertools
import logging
import time
from collections import Counter
from http import HTTPStatus

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from launch.frontend.generation import Generation
from launch.output.logs import STAMPED
from pipe.protocol.request import PromptTooLong

PROGRESS_SECONDS = 5.0

_ENTRY = "pipe.log_entry"
_POLLED = ("/health", "/v1/health", "/status", "/metrics")  # logged only with -v, unless they are refused

log = logging.getLogger("pipe")


class LogEntry:
    """An entry collects what the log will say of one request."""

    def __init__(self, number: int, scope: Scope) -> None:
        path = scope["raw_path"][:80].decode("ascii", "backslashreplace")
        self.status: int | None = None
        self.refusal: Exception | None = None
        self.generations: list[Generation] = []
        self.prompts = 1  # that those answer
        self._name, self._is_polled = f"#{number} {scope['method'][:16]} {path}", scope["path"] in _POLLED
        self._arrived = self._last_progress = time.perf_counter()
        if not self._is_polled:
            log.debug("%s has arrived", self._name, extra=STAMPED)

    def note_progress(self, generation: Generation) -> None:
        progress, now = generation.progress, time.perf_counter()
        if not progress or progress.processed in (progress.cached, progress.total):
            return
        is_due = now >= self._last_progress + PROGRESS_SECONDS
        self._last_progress = now if is_due else self._last_progress
        total, cached, processed, seconds = progress
        left = (total - processed) * seconds / max(processed - cached, 1)
        line = f"prompt {processed} of {total} ({cached} cached), about {left:.0f} s left"
        log.log(logging.INFO if is_due else logging.DEBUG, "%s: %s", self._name, line, extra=STAMPED)

    def write(self) -> None:
        seconds, status = time.perf_counter() - self._arrived, self.status
        if status is None:
            outcome = "hung up"
        else:
            outcome = str(status) if status < 400 else f"{status} {HTTPStatus(status).phrase}"
        is_routine = self._is_polled and status in (200, 503)
        line = ", ".join([*self._answers(), f"{seconds:.2f} s in all"])
        log.log(
            logging.DEBUG if is_routine else logging.INFO,
            "%s %s: %s",
            self._name,
            outcome,
            line,
            extra=STAMPED,
        )

    def _answers(self) -> list[str]:
        if isinstance(error := self.refusal, PromptTooLong):  # other refusals may quote the request
            return [f"prompt {error.tokens} exceeds the context of {error.context}"]
        if not (answers := self.generations):
            return []
        firsts = answers[:: len(answers) // self.prompts]
        prompt, cached = sum(len(each.prompt) for each in firsts), sum(each.cached_tokens for each in firsts)
        endings = "/".join(dict.fromkeys(each.finish_reason or "error" for each in answers))
        parts = [
            f"prompt {prompt} ({cached} cached)",
            f"answer {sum(len(each.tokens) for each in answers)} ({endings})",
        ]
        if (first := answers[0]).tokens:
            parts.append(f"first token after {first.tokens[0].time - self._arrived:.2f} s")
        if speed := first.predicted_per_second:
            parts.append(f"{speed:.1f} tokens/s")
        if (drafts := first.draft_counts)["draft_n"]:
            parts.append("{draft_n_accepted} of {draft_n} drafts accepted".format(**drafts))
        return parts


def entry_of(scope: Scope) -> LogEntry:
    return scope[_ENTRY]


def logged(app: ASGIApp, statuses: Counter[int]) -> ASGIApp:
    """Wraps the app, so that every request gets its line, and its status is counted."""
    numbers = itertools.count(1)

    async def logging_app(scope: Scope, receive: Receive, send: Send) -> None:
        entry = scope[_ENTRY] = LogEntry(next(numbers), scope)

        async def note(message: Message) -> None:
            if "status" in message:
                entry.status = message["status"]
                statuses[message["status"]] += 1
            await send(message)

        try:
            await app(scope, receive, note)
        finally:
            entry.write()

    return logging_app
