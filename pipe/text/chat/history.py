"""This module puts conversations in a form that a given template can render.

A template drops without a word what it does not know, so what it knows is found by trying it out.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import takewhile
from typing import Any

from pipe.errors import InputError
from pipe.text.parsing.answer_formats import ReasoningFormat, ToolFormat
from pipe.text.parsing.tools import Json, fill, write_calls

# From messages and tools to a prompt, which is empty if the template refuses them.
Trial = Callable[[Sequence[Json], Sequence[Json]], str]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

PROBE = "70413659820571"  # digits, since no filter alters them
QUESTION = {"role": "user", "content": f"{PROBE}0"}


@dataclass(frozen=True)
class ToolSupport:
    """This is a template's format of tool calls, and what it renders itself.

    The rest is written into the messages.
    """

    format: ToolFormat
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    numbers_each_turn: bool = False  # it counts calls from 0 in each turn, whatever their ids

    def adapt(self, messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
        adapted: list[Json] = []
        count = 0
        for message, results in _rounds(messages):
            given = message.get("tool_calls") or []
            first = 0 if self.numbers_each_turn else count
            calls = [call | {"id": self._id(call, first + index)} for index, call in enumerate(given)]
            count += len(calls)
            answers = self._matched(results, given, calls)
            if self.format.separator is None and self.writes_calls and len(answers) == len(calls) > 1:
                for call, answer in zip(calls, answers, strict=True):
                    adapted += [self._turn(message, [call]), *self._results([answer])]
                    message = {"role": message["role"]}
            else:
                adapted += [self._turn(message, calls)] if calls else [message] if message else []
                adapted += self._results(answers)
        if tools and not self.lists_tools:
            opening, instructions = adapted[0], self._instructions(tools)
            own = opening.get("content") or ""
            parts = (own, instructions) if opening["role"] == "system" else (instructions, own)
            adapted[0] = opening | {"content": "\n\n".join(parts)}
        return adapted

    def _turn(self, message: Json, calls: Sequence[Json]) -> Json:
        content = message.get("content") or ""
        if not self.writes_calls:
            written = write_calls(self.format, calls)
            return message | {"content": f"{content}\n{written}" if content else written, "tool_calls": None}
        if content and not self.format.beside_content:
            reasoning = reasoning_of(message)
            joined = f"{reasoning}\n\n{content}" if reasoning else content
            message, content = message | dict.fromkeys(REASONING_FIELDS, joined), ""
        return message | {"content": content, "tool_calls": calls}

    def _matched(self, results: Sequence[Json], given: Sequence[Json], calls: Sequence[Json]) -> list[Json]:
        """Returns the results with their calls' ids and names, in the calls' order.

        Most templates show neither.
        """
        places = {call.get("id"): index for index, call in enumerate(given)}
        by_id = len(places) == len(given)
        placed = []
        for index, result in enumerate(results):
            place = places.get(result.get("tool_call_id"), index) if by_id else index
            if place < len(calls):
                name = result.get("name") or calls[place]["function"]["name"]
                placed.append((place, result | {"tool_call_id": calls[place]["id"], "name": name}))
            else:
                placed.append((place, result | {"tool_call_id": self._accepted(result.get("tool_call_id"))}))
        return [result for _, result in sorted(placed, key=lambda entry: entry[0])]

    def _results(self, results: list[Json]) -> list[Json]:
        if self.writes_results or not results:
            return results
        texts = (f"<tool_response>\n{result.get('content') or ''}\n</tool_response>" for result in results)
        return [{"role": "user", "content": "\n".join(texts)}]  # in one turn: roles may have to alternate

    def _id(self, call: Json, number: int) -> str:
        if self.format.numbered_id:
            return fill(self.format.numbered_id, NAME=call["function"]["name"], INDEX=str(number))
        return self._accepted(call.get("id"))

    def _accepted(self, given: str | None) -> str:
        given = given or ""
        if self.format.short_ids and not re.fullmatch("[A-Za-z0-9]{9}", given):
            return hashlib.sha256(given.encode()).hexdigest()[:9]
        return given

    def _instructions(self, tools: Sequence[Json]) -> str:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = {"id": "a1b2c3d4e", "function": {"name": "tool_name", "arguments": {"parameter": "value"}}}
        written = write_calls(self.format, [example])
        return f"You can use these tools:\n{listed}\n\nTo use one, answer in exactly this form:\n{written}"


def find_tool_support(form: ToolFormat, trial: Trial) -> ToolSupport:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}}
    function = {"name": "probe_name", "description": "?", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    called = {"name": "probe_name", "arguments": {"key": "probe_value"}}
    call = {"id": "a1b2c3d4e", "type": "function", "function": called}
    exchange: list[Json] = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "probe_result"},
    ]

    def shown(support: ToolSupport, rounds: int = 1) -> str:
        return trial(support.adapt([QUESTION, *exchange * rounds], ()), tools)

    support = ToolSupport(form, "probe_name" in trial([QUESTION], tools), True, True)
    support = replace(support, writes_calls=not form.garbled_by_templates and "probe_value" in shown(support))
    support = replace(support, writes_results="probe_result" in shown(support))
    if form.numbered_id:
        first_id = fill(form.numbered_id, NAME="probe_name", INDEX="0")
        restarts = shown(support, 2).count(first_id) > shown(support).count(first_id)
        support = replace(support, numbers_each_turn=restarts)
    return support


def keeps_every_system_message(trial: Trial) -> bool:
    first, second = ({"role": "system", "content": f"probe_{number}"} for number in (1, 2))
    text = trial([first, QUESTION, {"role": "assistant", "content": "!"}, second, QUESTION], ())
    return "probe_1" in text and "probe_2" in text


def with_one_system_message(messages: Sequence[Json]) -> list[Json]:
    """Returns the messages with at most one system message.

    Those at the start are joined. A later one becomes the user's, or joins a tool's result before it: after a
    new turn of the user's, templates drop the reasoning of the tool loop.
    """
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    adapted = [reduce(_joined, leading)] if leading else []
    for turn in messages[len(leading) :]:
        if turn["role"] == "system" and adapted[-1]["role"] == "tool":
            adapted[-1] = _joined(adapted[-1], turn)
        else:
            adapted.append(turn | {"role": "user"} if turn["role"] == "system" else turn)
    return adapted


def reasoning_of(message: Json) -> Any:
    """Returns a message's reasoning, from the first of its fields that is not empty."""
    return next((message[name] for name in REASONING_FIELDS if message.get(name)), "")


def with_reasoning_in_content(message: Json, reasoning: ReasoningFormat) -> Json:
    """Returns a message with any reasoning at the start of its content, as the model wrote it."""
    thought = reasoning_of(message)
    content = message.get("content") or ""
    if message["role"] != "assistant" or not thought or not isinstance(content, str):
        return message
    if not content.lstrip().startswith(reasoning.opening):
        content = f"{reasoning.opening}{thought}{reasoning.closing}{content}"
    return message | dict.fromkeys(REASONING_FIELDS) | {"content": content}


def insists_on_alternation(trial: Trial) -> bool:
    return bool(trial([QUESTION], ())) and not trial([QUESTION, QUESTION], ())


def with_alternating_roles(messages: Sequence[Json]) -> list[Json]:
    """Returns the messages with each of the user's joined to one of the user's or a tool's before it."""
    adapted: list[Json] = []
    for turn in messages:
        if turn["role"] == "user" and adapted and adapted[-1]["role"] in ("user", "tool"):
            adapted[-1] = _joined(adapted[-1], turn)
        else:
            adapted.append(turn)
    return adapted


def _joined(first: Json, second: Json) -> Json:
    contents = [each.get("content") or "" for each in (first, second)]
    if not all(isinstance(each, str) for each in contents):
        raise InputError("this template needs two messages joined, so their content must be text")
    return first | {"content": "\n\n".join(contents)}


def _rounds(messages: Sequence[Json]) -> Iterator[tuple[Json, list[Json]]]:
    """Yields each message with the results that follow it. The first is empty."""
    message: Json = {}
    results: list[Json] = []
    for following in messages:
        if following["role"] == "tool":
            results.append(following)
        else:
            yield message, results
            message, results = following, []
    yield message, results
