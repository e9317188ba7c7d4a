"""One answer under way: the coordinator's tokens become pieces of text."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal, Self

from launch.model import Task
from pipe.engine.coordinator import Coordinator, Event
from pipe.engine.requests import Token
from pipe.errors import PipelineError

FinishReason = Literal["stop", "length", "cancelled"]
Deliver = Callable[[str | None], None]


class Generation:
    """Starts at once. `deliver` gets each piece of text and then None, on any thread, and must not block.

    After the None nothing changes any more, and either `finish_reason` or `error` is set.
    """

    def __init__(self, coordinator: Coordinator, task: Task, deliver: Deliver) -> None:
        self.prompt = task.request.prompt
        self.tokens: list[Token] = []
        self.pieces: list[str] = []
        self.finish_reason: FinishReason | None = None
        self.error: PipelineError | None = None
        self._stream, self._known_tokens, self._deliver = task.stream, task.known_tokens, deliver
        self._lock = threading.Lock()
        self._started = time.perf_counter()
        with self._lock:  # the first token may come before submit returns
            self._withdraw = coordinator.submit(task.request, self._listen)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def ended(self) -> bool:
        return bool(self.finish_reason or self.error)

    @property
    def prompt_per_second(self) -> float | None:
        return len(self.prompt) / (self.tokens[0].time - self._started) if self.tokens else None

    @property
    def predicted_per_second(self) -> float | None:
        """The first token is the prompt's work, so a speed takes two."""
        steps = len(self.tokens) - 1
        return steps / (self.tokens[-1].time - self.tokens[0].time) if steps > 0 else None

    def cancel(self) -> None:
        with self._lock:
            if not self.ended:
                self.finish_reason = "cancelled"
                self._end()

    def _listen(self, event: Event) -> None:
        with self._lock:
            if self.ended:
                return
            if isinstance(event, PipelineError):
                self.error = event
            else:
                self._take(event)
            if self.ended:
                self._end()

    def _take(self, token: Token) -> None:
        self.tokens.append(token)
        spelled = token.finish != "stop" and token.id < self._known_tokens
        piece = self._stream.push(token.id) if spelled else ""
        if token.finish:
            piece += self._stream.flush()
        if piece:
            self.pieces.append(piece)
            self._deliver(piece)
        self.finish_reason = "stop" if self._stream.stopped else token.finish

    def _end(self) -> None:
        self._withdraw()
        self._deliver(None)


class BlockingGeneration(Generation):
    """For callers that wait on a thread of their own."""

    def __init__(self, coordinator: Coordinator, task: Task) -> None:
        self._changed = threading.Condition()
        super().__init__(coordinator, task, self._wake)

    def __iter__(self) -> Iterator[str]:
        """All pieces from the first, as they come. Raises if the pipeline fails."""
        for index in itertools.count():
            with self._changed:
                while index == len(self.pieces) and not self.ended:
                    self._changed.wait()
            if index == len(self.pieces):
                break
            yield self.pieces[index]
        if self.error:
            raise self.error

    def wait(self) -> Self:
        for _ in self:
            pass
        return self

    def _wake(self, piece: str | None) -> None:
        with self._changed:
            self._changed.notify_all()
