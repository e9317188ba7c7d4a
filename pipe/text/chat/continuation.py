"""This module writes the start of an answer into the prompt: opened reasoning, or a message that goes on.

A continued message does not pass through the template, which would trim it. With no earlier message, an empty
user message comes first.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from pipe.text.chat.history import PROBE, QUESTION
from pipe.text.parsing.answer_formats import ReasoningFormat
from pipe.text.parsing.tools import Json

# From messages, and whether to open the assistant's turn, to a prompt. It is empty if they are refused.
Rendering = Callable[[list[Json], bool], str]

_THOUGHT, _CONTENT = f"{PROBE}1", f"{PROBE}2"
_TAIL_CHARACTERS = 256


class OpenTurn(NamedTuple):
    """This is a prompt that ends within the assistant's turn, cut where the model's own text begins."""

    before: str
    begun: str = ""

    @classmethod
    def of(cls, prompt: str, reasoning: ReasoningFormat | None) -> "OpenTurn":
        """Returns the open turn that a prompt ends in.

        A template may open the reasoning, or write an empty one.
        """
        if reasoning is None:
            return cls(prompt)
        opening, closing = re.escape(reasoning.opening), re.escape(reasoning.closing)
        alone = "" if reasoning.framing else f"|{closing}"  # a channel ends as any message does
        found = re.search(rf"(?:{opening}(?:\s*{closing})?{alone})\s*\Z", prompt[-_TAIL_CHARACTERS:])
        return cls(prompt.removesuffix(found[0]), found[0]) if found else cls(prompt)

    def answer(self, reasoning: ReasoningFormat | None) -> str:
        """Returns what is begun, with the opening that some templates leave out of an empty reasoning."""
        if reasoning and self.begun.lstrip().startswith(reasoning.closing):
            return reasoning.opening + self.begun.lstrip()
        return self.begun


def continue_turn(
    turn: OpenTurn, thought: str, content: str | None, reasoning: ReasoningFormat | None, render: Rendering
) -> OpenTurn:
    """Adds a message's text to an open turn. Without `content`, the reasoning stays open.

    The text does not pass through the template, which would trim it, and may drop its reasoning.
    """
    if reasoning and content and not thought:
        if content.lstrip().startswith(reasoning.opening):  # as the model wrote it
            return turn._replace(begun=content)
        if reasoning.closing in content and turn.begun.strip() == reasoning.opening:
            return turn._replace(begun=turn.begun + content)
    layout = _templates_layout(bool(thought), content is not None, reasoning, render)
    left_open = reasoning and turn.begun and content is not None and reasoning.closing not in (layout or "")
    if reasoning and (layout is None or left_open or (turn.begun and not layout.strip())):
        layout = _formats_layout(turn.begun, bool(thought), content is not None, reasoning)
    start, _, between = (layout or "").partition(_THOUGHT)
    if reasoning and thought:
        return turn._replace(begun=start + thought + between + (content or ""))
    return turn._replace(begun=start + (content or ""))


def without_reasoning(turn: OpenTurn, reasoning: ReasoningFormat, render: Rendering) -> OpenTurn:
    """Writes an empty reasoning, also where the template leaves it to the model to open one."""
    closed = continue_turn(turn, "", "", reasoning, render)
    if closed.begun.strip():
        return closed
    return turn._replace(begun=_formats_layout(reasoning.opening, False, True, reasoning))


def _templates_layout(
    has_thought: bool, has_content: bool, reasoning: ReasoningFormat | None, render: Rendering
) -> str | None:
    """Returns what the template writes up to the text that goes on, or None if it has no place for that."""
    has_thought = bool(reasoning) and (has_thought or not has_content)
    message = {"role": "assistant", "content": _CONTENT} | ({"reasoning": _THOUGHT} if has_thought else {})
    question = QUESTION["content"]
    header = OpenTurn.of(render([QUESTION], True), reasoning).before.partition(question)[2]
    written = render([QUESTION, message], False).partition(question)[2]
    layout, found, _ = written.removeprefix(header).partition(_CONTENT)
    if not found or not written.startswith(header) or (has_thought and _THOUGHT not in layout):
        return None
    return layout if has_content else layout.partition(_THOUGHT)[0]


def _formats_layout(begun: str, has_thought: bool, has_content: bool, reasoning: ReasoningFormat) -> str:
    """Returns a layout made from the reasoning's tags, in the spacing that the template has `begun` with."""
    if has_content and not has_thought and (not begun or reasoning.closing in begun):
        return begun
    opening = begun.partition(reasoning.closing)[0]
    opening = opening or reasoning.opening + ("" if reasoning.opening[-1] in ">]" else "\n")
    if not has_content:
        return opening
    gap = opening[len(reasoning.opening) :]
    closing = gap + reasoning.closing + ("" if reasoning.framing else 2 * gap) + reasoning.answer_opening
    return opening + (_THOUGHT if has_thought else "") + closing
