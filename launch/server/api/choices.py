"""A choice is one of a request's answers, as the server reads it on its own thread."""

from typing import NamedTuple

from launch.frontend.generation import FinishReason, Generation
from launch.server.wire import Json
from pipe.protocol.request import PromptProgress, Token
from pipe.text.parsing.answers import Part


class ChoiceDelta(NamedTuple):
    """A delta holds all that is new in a choice since its last step."""

    first: bool
    parts: list[Part]
    tokens: list[Token]
    finish: FinishReason | None

    def text(self, kind: str = "content") -> str:
        return "".join([part.text for part in self.parts if part.kind == kind])


class Choice:
    """A choice remembers how much of its generation has been sent to the client."""

    def __init__(self, index: int, generation: Generation) -> None:
        self.index, self.generation = index, generation
        self.finished = False
        self._parts = self._tokens = 0
        self._begun = False
        self._progress: PromptProgress | None = None

    def new_progress(self) -> Json | None:
        """Returns how far the prompt has been read, as llama-server says it, if that has changed."""
        if (progress := self.generation.progress) is self._progress or not progress or self._begun:
            return None
        self._progress = total, cached, processed, seconds = progress
        counts = {"total": total, "cache": cached, "processed": processed}
        return {"prompt_progress": counts | {"time_ms": round(1000 * seconds)}}

    def step(self) -> ChoiceDelta | None:
        """Returns what is new, or None while there is nothing to tell. Raises the generation's error."""
        generation = self.generation
        ended = generation.ended  # read first, so that nothing can come after what is read below
        if self.finished:
            return None
        if generation.error:
            raise generation.error
        tokens, parts = generation.tokens[self._tokens :], generation.parts[self._parts :]
        if not (tokens or ended):
            return None
        self._tokens += len(tokens)
        self._parts += len(parts)
        finish = generation.finish_reason if ended else None
        if finish == "cancelled":  # OpenAI's API has no such reason
            finish = "length"
        first, self._begun, self.finished = not self._begun, True, finish is not None
        return ChoiceDelta(first, parts, tokens, finish)

    def timings(self) -> Json:
        """Returns the counts and speeds, as llama-server names them."""
        generation = self.generation
        timings: Json = {"cache_n": generation.cached_tokens}
        for name, count, seconds, speed in (
            (
                "prompt",
                len(generation.prompt) - generation.cached_tokens,
                generation.prompt_seconds,
                generation.prompt_per_second,
            ),
            (
                "predicted",
                len(generation.tokens),
                generation.predicted_seconds,
                generation.predicted_per_second,
            ),
        ):
            timings |= {
                f"{name}_n": count,
                f"{name}_ms": 1000 * seconds,
                f"{name}_per_token_ms": 1000 / speed if speed else 0.0,
                f"{name}_per_second": speed or 0.0,
            }
        drafts = generation.draft_counts
        return timings | drafts if drafts["draft_n"] else timings
