"""This module turns a conversation into a prompt."""

from __future__ import annotations

import logging
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from pipe.errors import InputError
from pipe.text.chat.builtin_templates import BUILTIN_TEMPLATES
from pipe.text.chat.continuation import OpenTurn, continue_turn, without_reasoning
from pipe.text.chat.efforts import known_effort
from pipe.text.chat.escaping import Escaper
from pipe.text.chat.history import (
    PROBE,
    QUESTION,
    ToolSupport,
    find_tool_support,
    insists_on_alternation,
    keeps_every_system_message,
    reasoning_of,
    with_alternating_roles,
    with_one_system_message,
    with_reasoning_in_content,
)
from pipe.text.parsing.answer_formats import (
    HERMES,
    ReasoningFormat,
    ToolFormat,
    find_reasoning_format,
    find_tool_format,
)
from pipe.text.parsing.answers import AnswerParser
from pipe.text.parsing.tools import Json
from pipe.text.tokenizer.special import SpecialTokens
from pipe.text.tokenizer.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]

THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates are told to think

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_TAG = re.compile(r"[<[].*[]>]|\uff5c.+\uff5c", re.DOTALL)  # DeepSeek's DSML token has only its wide bars
_MIN_DISTINCT_CHARACTERS = 24  # a shorter message may be part of a prompt by chance


class Prompt(NamedTuple):
    """A prompt is a rendered conversation.

    `escaped` is its text with placeholders for users' special tokens.
    """

    escaped: str
    escaper: Escaper
    answer: str = ""  # what it holds of the answer, escaped and as the model would write it: "<think>\n"
    continued: bool = False  # that is a message of the conversation

    @property
    def text(self) -> str:
        return self.escaper.unescape(self.escaped)


class ChatTemplate(ABC):
    """A chat template renders conversations for one model.

    `loading.load_chat_template` makes one. Threads may share one.
    """

    # Text that ends the assistant's turn although it is no stop token.
    stop_strings: tuple[str, ...] = ()

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self.source = source
        self.reasoning = find_reasoning_format(source)
        self.tool_format: ToolFormat = find_tool_format(source) or HERMES
        self._tokenizer = tokenizer
        self._for_tools: ChatTemplate | None = None

    def use_for_tools(self, other: ChatTemplate) -> None:
        """Leaves the conversations that come with tools to another template."""
        self._for_tools, self.tool_format = other, other.tool_format
        self.reasoning = self.reasoning or other.reasoning

    def render(self, messages: Messages, *, add_generation_prompt: bool = True, **variables: Any) -> str:
        """Returns the template's own text, with nothing adapted.

        `variables` are for a file's own template.
        """
        _check_roles(messages)
        return self._render(messages, add_generation_prompt, variables)

    def prompt(
        self,
        messages: Messages,
        tools: Sequence[Json] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        thinking: bool | None = None,
        effort: str | None = None,
        continue_last: bool = False,
        add_generation_prompt: bool = True,
    ) -> Prompt:
        """Returns a conversation's prompt.

        Tools and their calls have OpenAI's shape, with arguments as objects.

        `variables` count for more than `thinking` and `effort`, and a last message's `prefix` for more than
        `continue_last`. A `prefix` of "content" closes the reasoning even if there is no content yet.
        """
        _check_roles(messages)
        for name in _OWN_VARIABLES:
            if variables and name in variables:
                raise InputError(f"{name!r} cannot be given as a variable of the chat template")
        template = self._for_tools if tools and self._for_tools else self
        continued, escaper = is_continued(messages[-1], continue_last), Escaper()
        try:
            turns = [template._turn(message, escaper) for message in messages[: -1 if continued else None]]
            listed, given = escaper.escape([tools, variables or {}], template._markers)
            last = template._begun(messages[-1], escaper) if continued else None
        except RecursionError:
            raise InputError("the conversation is nested too deeply") from None
        thinking, extra = template._with_switches(given, thinking, escaper.escape(effort, template._markers))
        opens = add_generation_prompt or continued
        text = template._conversation(turns or [{"role": "user", "content": ""}], listed, extra, opens)
        reasoning = template.reasoning
        turn = OpenTurn.of(text, reasoning) if opens else OpenTurn(text)
        render = partial(template._try_with, extra)
        if last:
            turn = continue_turn(turn, *last, reasoning, render)
        elif opens and thinking is False and reasoning and template._ignores_switch(turn):
            turn = without_reasoning(turn, reasoning, render)
        return Prompt(turn.before + turn.begun, escaper, turn.answer(reasoning), last is not None)

    def encode(self, conversation: Messages | Prompt, *, at_most: float = math.inf) -> list[int]:
        """Returns the prompt as ids. It starts with one BOS if the template or the tokenizer asks for any."""
        prompt = conversation if isinstance(conversation, Prompt) else self.prompt(conversation)
        tokens = self._tokenizer.encode(
            prompt.escaped, add_bos=True, parse_special=True, restore=prompt.escaper.unescape, at_most=at_most
        )
        first = 0
        while tokens[first : first + 2] == [self._tokenizer.bos] * 2:
            first += 1
        return tokens[first:]

    @cached_property
    def tool_support(self) -> ToolSupport:
        known = find_tool_format(self.source)
        support = find_tool_support(known, self._try) if known else ToolSupport(self.tool_format)
        if not support.lists_tools:
            logging.getLogger("pipe").warning(
                "the chat template has no place for tools that pipe knows, so they are described in the "
                "first message, in the %s format. The model may not have been trained to call them",
                self.tool_format.name,
            )
        return support

    @cached_property
    def _keeps_every_system_message(self) -> bool:
        return keeps_every_system_message(self._try)

    @cached_property
    def _insists_on_alternation(self) -> bool:
        return insists_on_alternation(self._try)

    def _try(self, messages: Messages, tools: Sequence[Json]) -> str:
        return self._try_with({"tools": tools} if tools else {}, messages, True)

    def _try_with(self, variables: Json, messages: Messages, add_generation_prompt: bool) -> str:
        try:
            return self._render(messages, add_generation_prompt, variables)
        except InputError:
            return ""

    def _conversation(self, turns: list[Json], tools: Sequence[Json], variables: Json, opens: bool) -> str:
        """Returns a conversation's text, which is sure to hold the user's last message."""
        text = self._adapted(turns, tools, variables, opens)
        last = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
        if last is None or not (content := turns[last].get("content")) or not isinstance(content, str):
            return text
        # A template may rewrite a message, so only a probe in its place shows that it is lost.
        if len(content.strip()) < _MIN_DISTINCT_CHARACTERS or content.strip() not in text:
            probed = [*turns[:last], turns[last] | {"content": PROBE}, *turns[last + 1 :]]
            if PROBE not in self._adapted(probed, tools, variables, opens):
                raise InputError(
                    "the chat template leaves out the user's message. Give another with "
                    f"--chat-template-file, or --chat-template and one of {', '.join(BUILTIN_TEMPLATES)}"
                )
        return text

    def _adapted(self, turns: list[Json], tools: Sequence[Json], variables: Json, opens: bool) -> str:
        if self.reasoning and self.reasoning.in_content:
            turns = [with_reasoning_in_content(turn, self.reasoning) for turn in turns]
        if any(turn["role"] == "system" for turn in turns[1:]) and not self._keeps_every_system_message:
            turns = with_one_system_message(turns)
        if tools or any(turn.get("tool_calls") or turn["role"] == "tool" for turn in turns):
            turns = self.tool_support.adapt(turns, tools)
            if tools and self.tool_support.lists_tools:
                variables = variables | {"tools": tools}
        if len(alternating := with_alternating_roles(turns)) < len(turns) and self._insists_on_alternation:
            turns = alternating
        return self._render(turns, opens, variables)

    def _with_switches(
        self, given: Json, thinking: bool | None, effort: str | None
    ) -> tuple[bool | None, Json]:
        """Returns whether to think, and the variables with that and the effort under the template's names."""
        if not isinstance(given.get("enable_thinking"), bool | None):  # "false" would count as true
            raise InputError("the template's variable enable_thinking must be true or false")
        variables = {
            name: value for name, value in given.items() if value is not None or name not in THINKING_SWITCHES
        }
        if effort == "none":
            thinking, effort = False, None
        thinking = next(
            (given[name] for name in THINKING_SWITCHES if type(given.get(name)) is bool), thinking
        )
        if thinking is None and self.reasoning:
            thinking = True
        if thinking is not None:
            variables.setdefault(self._switch or THINKING_SWITCHES[0], thinking)
        if thinking is False and not self._switch:
            effort = effort or "low"  # the least that gpt-oss knows
        if effort:
            variables.setdefault("reasoning_effort", known_effort(effort, self.source))
        return thinking, variables

    @cached_property
    def _switch(self) -> str | None:
        """Returns the one of THINKING_SWITCHES that the template reads.

        Many use the second name for a message's reasoning.
        """
        first, second = THINKING_SWITCHES
        if first in self.source:
            return first
        if not re.search(rf"\b{second}\b", self.source):
            return None
        on, off = (self._try_with({second: value}, [QUESTION], True) for value in (True, False))
        return second if on != off else None

    def _ignores_switch(self, turn: OpenTurn) -> bool:
        """Says whether the model would think although told not to, unless its reasoning is closed."""
        if not self.reasoning or self.reasoning.closing in turn.begun:
            return False
        has_tags = self.reasoning.opening in self.source or self.reasoning.closing in self.source
        return bool(turn.begun) or (has_tags and not (self._switch or self.reasoning.framing))

    def _begun(self, message: Mapping[str, Any], escaper: Escaper) -> tuple[str, str | None] | None:
        """Returns the reasoning of a continued message, and its content unless the reasoning goes on."""
        text = message.get("content") or ""
        if not isinstance(text, str):
            raise InputError("the content of the last message is not text")
        # The probe shows which channel is open, and keeps the white space before it.
        turn = self._turn({**message, "content": text + PROBE}, escaper)
        thought = str(reasoning_of(turn))
        thought, content = thought.removesuffix(PROBE), turn["content"].removesuffix(PROBE)
        if content or message.get("prefix") == "content" or (text and turn["content"]):
            return thought, content
        return (thought, None) if self.reasoning and (thought or text) else None

    def _turn(self, message: Mapping[str, Any], escaper: Escaper) -> Json:
        if message["role"] != "assistant":
            return escaper.escape(message, self._markers)
        if self.reasoning and self.reasoning.framing:
            message = _without_channels(message, self.reasoning)
        return escaper.escape(message, self._control)

    @cached_property
    def _markers(self) -> SpecialTokens:
        """Returns the special tokens to escape in a user's text.

        Other user-defined tokens, such as runs of spaces, are ordinary text.
        """
        tags = {
            token: text
            for token, text in self._tokenizer.user_defined.items()
            if _TAG.fullmatch(text) and (text in self.source or "|" in text)
        }
        return SpecialTokens(self._tokenizer.control | tags)

    @cached_property
    def _control(self) -> SpecialTokens:
        """Returns the special tokens to escape in a past answer.

        A past answer keeps the tags that the model wrote, and that templates look for.
        """
        kept = (self.reasoning.opening, self.reasoning.closing) if self.reasoning else ()
        return SpecialTokens(
            {token: text for token, text in self._tokenizer.control.items() if text not in kept}
        )

    def close(self) -> None:
        """Ends the process that renders a file's template now, not when this object goes."""
        if self._for_tools:
            self._for_tools.close()

    @abstractmethod
    def _render(self, messages: Messages, add_generation_prompt: bool, variables: dict[str, Any]) -> str: ...

    def _spelling(self, token: int | None) -> str:
        return "" if token is None else self._tokenizer.decode([token], special=True)


def is_continued(last: Mapping[str, Any], by_default: bool) -> bool:
    """Says whether a last message goes on. One with calls does not, since their arguments are complete."""
    possible = last["role"] == "assistant" and not last.get("tool_calls")
    if last.get("prefix") and not possible:
        raise InputError("only a last message of the assistant's, without tool calls, can be continued")
    return possible and bool(by_default if last.get("prefix") is None else last["prefix"])


def _without_channels(message: Mapping[str, Any], reasoning: ReasoningFormat) -> Mapping[str, Any]:
    """Returns a message without channel tags.

    An answer may come back as the model wrote it, which a template with channels would refuse.
    """
    content = message.get("content")
    if not isinstance(content, str) or not any(
        mark and mark in content for mark in (reasoning.opening, reasoning.answer_opening)
    ):
        return message
    parts = AnswerParser(reasoning).push(content, last=True)
    thought, answer = (
        "".join(text for kind, text in parts if kind == name) for name in ("reasoning", "content")
    )
    return {
        **message,
        "content": answer,
        "reasoning_content": message.get("reasoning_content") or thought or None,
    }


def _check_roles(messages: Messages) -> None:
    if not messages:
        raise InputError("the conversation has no messages")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"message {index} has no role")
