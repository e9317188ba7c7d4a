"""Fault isolation finds out, break by break, whether one request is what crashes the pipeline.

A request that was in flight at several breaks in a row becomes a suspect, and suspects run one at a time.
"""

from dataclasses import dataclass

from pipe.engine.request_state import RequestState

BREAKS_TO_ISOLATE = 2  # one more, with the request alone in the pipeline, fails it


@dataclass(slots=True)
class _Breaks:
    count: int = 0  # in a row, with the request in flight and no further than before
    furthest: tuple[int, int] = (0, 0)  # its tokens and computed rows at such a break


class FaultIsolator:
    """This counts each request's breaks, and says which requests may run."""

    def __init__(self) -> None:
        self.suspects: list[RequestState] = []  # while there are any, only the first of them runs
        self._breaks: dict[RequestState, _Breaks] = {}

    def may_run(self, state: RequestState) -> bool:
        return not self.suspects or state is self.suspects[0]

    def blame(self, state: RequestState, cause: str, *, alone: bool) -> str | None:
        """Counts a break against a request that was in flight. Returns its error, if it must now fail."""
        count = self._count_break(state)
        if count > BREAKS_TO_ISOLATE and alone:
            return f"this request broke the pipeline {count} times in a row: {cause}"
        if count >= BREAKS_TO_ISOLATE and state not in self.suspects:
            self.suspects.append(state)
        return None

    def clear(self, state: RequestState) -> bool:
        """Takes a request off the suspects, and returns whether it was one."""
        if was_suspect := state in self.suspects:
            self.suspects.remove(state)
        return was_suspect

    def forget(self, state: RequestState) -> bool:
        """Drops a request that ends, and returns whether it was a suspect."""
        self._breaks.pop(state, None)
        return self.clear(state)

    def _count_break(self, state: RequestState) -> int:
        breaks = self._breaks.setdefault(state, _Breaks())
        tokens, rows = len(state.tokens), state.sequence.done if state.sequence else 0
        most_tokens, most_rows = breaks.furthest
        # One more token is no progress: a replay gives it, even if every decode breaks the pipeline.
        further = rows > most_rows if tokens == most_tokens else tokens > most_tokens + 1
        breaks.count = 1 if further else breaks.count + 1
        breaks.furthest = max(breaks.furthest, (tokens, rows))
        return breaks.count
