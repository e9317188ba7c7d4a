"""A generation turns the coordinator's tokens into one answer's reasoning, content and tool calls."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, Self

from launch.frontend.options import PreparedRequest
from pipe.engine.coordinator import Coordinator, Event
from pipe.errors import PipelineError
from pipe.protocol.request import Prefill, PromptProgress, Token
from pipe.text.parsing.answers import Part

# "tool_calls" is a stop after whole calls.
FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


class Generation:
    """A generation is one answer under way. Making one submits its request.

    `changed` is called on any thread when there is news, and must not block. The lists only grow.
    Once `ended`, nothing changes any more, and either `finish_reason` or `error` is set.
    """

    def __init__(
        self, coordinator: Coordinator, prepared: PreparedRequest, changed: Callable[["Generation"], None]
    ) -> None:
        self.request = prepared.request
        self.prompt = prepared.request.prompt
        self.prefill: Prefill | None = None
        self.progress: PromptProgress | None = None
        self.tokens: list[Token] = []
        self.reasoning_tokens = 0  # up to the last that gave any reasoning
        self.parts: list[Part] = []
        self.finish_reason: FinishReason | None = None
        self.error: PipelineError | None = None
        self.submitted = time.perf_counter()
        self._stream, self._known_tokens = prepared.new_stream(), prepared.known_tokens
        self._changed = changed
        self._parser = prepared.new_parser() if prepared.new_parser else None
        self._lock = threading.Lock()
        # Events may come before submit returns, even on this thread.
        self._withdraw: Callable[[], None] | None = None
        request = prepared.request
        if prepared.constraint:
            request = replace(request, constraint=prepared.constraint.copy())
        self._withdraw = coordinator.submit(request, self._listen, self._listen, self._listen)
        self._let_go()

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "content")

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")

    @property
    def ended(self) -> bool:
        return bool(self.finish_reason or self.error)

    @property
    def stop_string(self) -> str:
        """Returns the stop string that ended the answer, if any did."""
        return self._stream.stopped or (self._parser.stop_string if self._parser else "")

    @property
    def cached_tokens(self) -> int:
        return self.prefill.cached_tokens if self.prefill else self.progress.cached if self.progress else 0

    @property
    def draft_counts(self) -> dict[str, int]:
        """Returns the drafts sent and accepted, under llama-server's names."""
        drafted, accepted = (self.tokens[-1].drafted, self.tokens[-1].accepted) if self.tokens else (0, 0)
        return {"draft_n": drafted, "draft_n_accepted": accepted}

    @property
    def prompt_seconds(self) -> float:
        """Returns the time of the prefill, without the wait in the queue."""
        return self.prefill.ended - self.prefill.began if self.prefill else 0.0

    @property
    def predicted_seconds(self) -> float:
        return self.tokens[-1].time - self.tokens[0].time if self.tokens else 0.0

    @property
    def prompt_per_second(self) -> float | None:
        """Returns the speed of the prefill, in tokens that were computed and not cached."""
        seconds = self.prompt_seconds
        return (len(self.prompt) - self.cached_tokens) / seconds if seconds else None

    @property
    def predicted_per_second(self) -> float | None:
        """Returns the speed of decoding. It takes two tokens, since the first is the prefill's work."""
        seconds = self.predicted_seconds
        return (len(self.tokens) - 1) / seconds if seconds else None

    def fills(self, context: int) -> bool:
        return len(self.prompt) + len(self.tokens) >= context

    def cancel(self) -> None:
        self._listen(None)

    def _listen(self, event: Event | Prefill | PromptProgress | None) -> None:
        with self._lock:
            if self.ended:
                return
            if isinstance(event, Token):
                self._take(event)
            elif isinstance(event, PromptProgress):
                self.progress = event
            elif isinstance(event, Prefill):
                self.prefill = event
                self.finish_reason = "length" if self.request.max_tokens == 0 else None
            elif event is None:
                self._split("", last=True)
                self.finish_reason = "cancelled"
            else:
                self.error = event
        # Outside the lock, since withdrawing may deliver other events on this thread.
        self._let_go()
        self._changed(self)

    def _let_go(self) -> None:
        if self.ended and (withdraw := self._withdraw):
            self._withdraw = None  # it refers back to this, and the cycle would keep a grammar's megabytes
            withdraw()

    def _take(self, token: Token) -> None:
        spelled = token.finish != "stop" and token.id < self._known_tokens
        piece = self._stream.push(token.id) if spelled else ""
        if token.finish:
            piece += self._stream.flush()
        before = len(self.parts)
        self._split(piece, last=bool(token.finish or self._stream.stopped))
        self.tokens.append(token)
        if any(part.kind == "reasoning" for part in self.parts[before:]):
            self.reasoning_tokens = len(self.tokens)
        parser = self._parser
        if self._stream.stopped or (parser and parser.finished) or token.finish in ("stop", "complete"):
            self.finish_reason = "tool_calls" if parser and parser.made_calls else "stop"
        elif token.finish:
            self.finish_reason = "length"

    def _split(self, piece: str, *, last: bool) -> None:
        if self._parser:
            self.parts += self._parser.push(piece, last=last)
        elif piece:
            self.parts.append(Part("content", piece))


class BlockingGeneration(Generation):
    """This generation can be read by a caller that waits on a thread of its own."""

    def __init__(self, coordinator: Coordinator, prepared: PreparedRequest) -> None:
        self._news = threading.Condition()
        super().__init__(coordinator, prepared, self._wake)

    def __iter__(self) -> Iterator[Part]:
        """Yields all parts from the first, as they come. Raises if the pipeline fails."""
        for index in itertools.count():
            with self._news:
                while index == len(self.parts) and not self.ended:
                    self._news.wait()
            if index == len(self.parts):
                break
            yield self.parts[index]
        if self.error:
            raise self.error

    def prefilled_tokens(self) -> Iterator[int]:
        """Yields how many tokens of the prompt have been read, each time that grows, until all have."""
        seen = None
        while True:
            with self._news:
                while self.progress is seen and not (self.prefill or self.ended):
                    self._news.wait()
            if not (progress := self.progress) or progress is seen:
                return
            seen = progress
            yield progress.processed

    def wait(self) -> Self:
        for _ in self:
            pass
        return self

    def _wake(self, _: Generation) -> None:
        with self._news:
            self._news.notify_all()
