"""This module splits an answer into reasoning, content and tool calls, while it is being written."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import regex

from pipe.text.parsing.answer_formats import ReasoningFormat, ToolFormat
from pipe.text.parsing.answer_patterns import any_of, breaks, heads, tails
from pipe.text.parsing.arguments import is_json_object, read_arguments
from pipe.text.parsing.reader import Reader, Reading, Sink
from pipe.text.parsing.tools import Tool
from pipe.text.tokenizer.detokenizer import StopStrings

_NOTHING = any_of()
_SPACE = regex.compile(r"\s*+(?=\S)")


class Part(NamedTuple):
    """A part is a piece of a parsed answer.

    A "call" holds a tool's name, and the "arguments" after it add up to that call's JSON object.
    """

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class AnswerParser:
    """This parses one answer as it arrives.

    How the text is cut into pushes changes only how the parts are cut. What is no call stays content.
    """

    def __init__(
        self,
        reasoning: ReasoningFormat | None = None,
        calls: ToolFormat | None = None,
        tools: Iterable[Tool] = (),
        *,
        begun: str = "",
        stop: Sequence[str] = (),
        one_call: bool = False,
        is_json: bool = False,
        splits_reasoning: bool = True,
    ) -> None:
        """Starts an answer in these formats.

        `begun` is the start of the answer that the prompt holds. `stop` applies to the content alone.

        `one_call` ends at the first call. With `is_json`, content holds no markers and no calls. Unless it
        `splits_reasoning`, that stays in the content with its markers, where no stop string applies to it.
        """
        self._reasoning, self._calls, self._one_call, self._is_json = reasoning, calls, one_call, is_json
        self._splits_reasoning = splits_reasoning
        self._tools = {tool.name: tool for tool in tools}
        self._stops = StopStrings(stop)
        self._reader = Reader()
        self._parts: list[Part] = []
        self._arguments: list[list[str]] = []  # of each call
        self._has_its_call = False
        self._begun, self._arrived = len(begun), 0
        self._reading = self._answer()
        self._read(begun, last=False)

    @property
    def stop_string(self) -> str:
        return self._stops.found

    @property
    def finished(self) -> bool:
        """Says whether the answer is over, so that all further text is dropped."""
        return self._has_its_call or bool(self._stops.found)

    @property
    def made_calls(self) -> bool:
        """Says whether there are calls, and the arguments of each are a whole JSON object."""
        return bool(self._arguments) and all(is_json_object("".join(each)) for each in self._arguments)

    def push(self, text: str, *, last: bool = False) -> list[Part]:
        if not self.finished:
            self._read(text, last)
        if last:
            self._add("content", self._stops.flush())
        parts, self._parts = self._parts, []
        return parts

    def _read(self, text: str, last: bool) -> None:
        self._reader.text += text
        self._reader.ended = last
        self._arrived += len(text)
        next(self._reading, None)

    def _answer(self) -> Reading[None]:
        reader, reasoning, closing = self._reader, self._reasoning, ""
        if reasoning and not self._splits_reasoning:
            yield from self._unsplit_thought(reasoning)
            reasoning = None
        elif reasoning and (yield from reader.take(any_of(reasoning.opening))):
            yield from self._thought(reasoning)
            if reasoning.answer_closing and (yield from reader.take(any_of(reasoning.answer_opening))):
                closing = reasoning.answer_closing
        if self._is_json:
            yield from self._json_answer(reasoning)
        pattern = breaks(reasoning, self._calls, closing)
        while not self.finished and (match := (yield from reader.until(pattern, sink=self._add_content))):
            if match["call"] is not None:
                yield from self._run_of_calls(match, self._add_content)
            elif reasoning and match["thought"] is not None:
                yield from self._thought(reasoning)

    def _thought(self, reasoning: ReasoningFormat) -> Reading[None]:
        reader, pattern = self._reader, breaks(reasoning, self._calls, reasoning.closing)
        yield from reader.skip_space()
        while end := (yield from reader.until(pattern, sink=self._add_reasoning)):
            if end["thought"]:
                yield from reader.skip_space()
            elif not end["call"] or (yield from self._run_of_calls(end, self._add_reasoning)):
                break
        yield from reader.skip_space()

    def _unsplit_thought(self, reasoning: ReasoningFormat) -> Reading[None]:
        def keep(text: str) -> None:
            self._add("content", self._new(text))

        def keep_read(match: regex.Match[str]) -> None:
            reader.text = match[0] + reader.text
            reader.pass_on(len(match[0]), keep)

        reader = self._reader
        if not (opening := (yield from reader.take(any_of(reasoning.opening)))):
            return
        keep_read(opening)
        while end := (yield from reader.until(breaks(None, self._calls, reasoning.closing), sink=keep)):
            if not end["call"]:
                keep_read(end)
                if gap := (yield from reader.take(_SPACE)):
                    keep_read(gap)
                return
            if (yield from self._run_of_calls(end, keep)):
                return

    def _json_answer(self, reasoning: ReasoningFormat | None) -> Reading[None]:
        reader = self._reader
        if self._calls and (head := (yield from reader.take(heads(self._calls, self._calls.openings)))):
            yield from self._run_of_calls(head, self._add_content)
        elif reasoning and reasoning.framing:
            yield from reader.take(any_of(reasoning.answer_opening))
        yield from reader.until(_NOTHING, sink=self._add_content)

    def _run_of_calls(self, head: regex.Match[str] | None, otherwise: Sink) -> Reading[bool]:
        """Reads calls that follow each other. It returns False if the text turns out to be no call."""
        calls, reader, before = self._calls, self._reader, len(self._arguments)
        assert calls
        while head:
            if not (yield from self._call(head, calls, otherwise)):
                return len(self._arguments) > before
            if self._one_call and not reader.exhausted:
                self._has_its_call = True
                return True
            head = yield from reader.take(heads(calls, (calls.separator or "", ";")))
        yield from reader.skip(any_of(calls.closing))
        if self._reasoning:  # that the calls have ended
            yield from reader.skip(any_of(self._reasoning.closing))
        yield from reader.skip_space()
        return True

    def _call(self, head: regex.Match[str], calls: ToolFormat, otherwise: Sink) -> Reading[bool]:
        reader, name = self._reader, head["name"]
        if name is None:  # it follows the arguments
            held: list[str] = []
            yield from read_arguments(reader, calls, True, held.append)
            if not (tail := (yield from reader.take(tails(calls, named=True)))):
                otherwise(head[0] + "".join(held))
                return False
            self._begin_call(tail["name"])
            written = Reader()
            written.text, written.ended = "".join(held), True
            yield from read_arguments(written, calls, self._parameters(tail["name"]), self._add_arguments)
        elif calls.unmarked and name not in self._tools:
            otherwise(head[0])
            return False
        elif head["whole"] is not None:
            self._begin_call(name)
            self._add_arguments("{}")
        else:
            self._begin_call(name)
            yield from read_arguments(reader, calls, self._parameters(name), self._add_arguments)
            yield from reader.skip(tails(calls))
        return True

    def _parameters(self, name: str) -> Any:
        return self._tools[name].parameters if name in self._tools else True

    def _begin_call(self, name: str) -> None:
        self._add("content", self._stops.flush())
        if not self.finished:
            self._add("call", name)
            self._arguments.append([])

    def _add_arguments(self, text: str) -> None:
        if not self.finished:
            self._add("arguments", text)
            self._arguments[-1].append(text)

    def _add_reasoning(self, text: str) -> None:
        if not self.finished:
            self._add("reasoning", self._new(text))

    def _add_content(self, text: str) -> None:
        if not self._has_its_call:
            self._add("content", self._stops.push(self._new(text)))

    def _new(self, text: str) -> str:
        """Returns what the prompt did not hold of the text that the reader is about to pass."""
        return text[max(self._begun - (self._arrived - len(self._reader.text)), 0) :]

    def _add(self, kind: Literal["reasoning", "content", "call", "arguments"], text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))
