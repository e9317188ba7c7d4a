"""Anthropic's and OpenAI's newer APIs give an answer as a list of blocks: reasoning, text and tool calls."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from launch.server.api.choices import Choice, ChoiceDelta
from launch.server.api.replies import Reply, call_id
from launch.server.service import Service
from launch.server.wire import Json, event
from pipe.text.parsing.answers import Part


@dataclass
class Block:
    """A block is a run of reasoning or of content, or one call with its arguments."""

    index: int
    kind: Literal["reasoning", "content", "call"]
    name: str = ""  # of the tool
    id: str = field(default_factory=call_id)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """This cuts the only choice into blocks. A subclass says which events begin, extend and end one."""

    def __init__(self, service: Service, body: Any, choices: Sequence[Choice]) -> None:
        super().__init__(service, body, choices)
        self._generation, self._hides_reasoning = choices[0].generation, body.hides_reasoning
        self._blocks: list[Block] = []
        self._space = ""  # begins a block of content only if text follows, which a call's line end does not

    def whole(self, steps: Sequence[ChoiceDelta]) -> Json:
        for _ in self._changes(steps[0].parts):
            pass
        return self._result()

    def events(self, choice: Choice, step: ChoiceDelta) -> Iterator[str]:
        for block, piece in self._changes(step.parts):
            if piece is not None:
                yield from self._written(self._extended(block, piece))
                continue
            if block.index:
                yield from self._written(self._ended(self._blocks[block.index - 1]))
            yield from self._written(self._begun(block))
        if step.finish and self._blocks:
            yield from self._written(self._ended(self._blocks[-1]))

    def _changes(self, parts: Iterable[Part]) -> Iterator[tuple[Block, str | None]]:
        """Yields each new block with None, and then with each of its pieces."""
        for kind, text in parts:
            last = self._blocks[-1].kind if self._blocks else None
            if kind == "reasoning" and self._hides_reasoning:
                continue
            if kind == "content" and last != kind and text.isspace():
                self._space += text
                continue
            if kind == "call" or (kind != "arguments" and kind != last):
                self._blocks.append(Block(len(self._blocks), kind, text if kind == "call" else ""))
                text, self._space = self._space + text if kind == "content" else text, ""
                yield self._blocks[-1], None
            if kind != "call":
                self._blocks[-1].pieces.append(text)
                yield self._blocks[-1], text

    def _written(self, events: Iterable[Json]) -> Iterator[str]:
        return (event(each, each["type"]) for each in events)

    def _result(self) -> Json:
        raise NotImplementedError

    def _begun(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def _extended(self, block: Block, piece: str) -> Iterable[Json]:
        raise NotImplementedError

    def _ended(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError
