"""These patterns follow from a format's examples, for the parser and for the grammars alike.

Those that grammars use too keep to the syntax that the `regex` package and Rust's crate share.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import regex

from pipe.text.parsing.answer_formats import ReasoningFormat, ToolFormat
from pipe.text.parsing.tools import split_slots

SPACING = r"[ \t\r\n]*"
BARE_KEY = r"""[^\s"'<{}\[\],:=](?:[^\n"<{}\[\],:=]{0,254}[^\s"<{}\[\],:=])?"""
TAGGED_KEY = r'[^\s<>"](?:[^\n<>"]{0,254}[^\s<>"])?'
SLOTS = {"NAME": "[A-Za-z0-9_.:/-]+", "ID": "[A-Za-z0-9_-]{1,64}", "INDEX": "[0-9]{1,9}", "HEADER": ""}

_READ_SLOTS = SLOTS | {
    "NAME": r"(?P<name>[A-Za-z0-9_.:/-]{1,128})(?![\w./-])",  # it may end before a colon, and only there
    "KEY": f"{SPACING}(?P<key>{TAGGED_KEY})",
    "IS_STRING": "(?P<is_string>true|false)",
    "HEADER": r"[^<]{0,160}+(?=<|\Z)",
}
_LEADING_SPACING = r"[ \t\r\n]{0,128}"  # bounded, since text that ends in it is held back
_BETWEEN_WORDS = regex.compile(
    r"(\s+|(?<=[{},:>\]])|(?=[{},:<\]]|ARGUMENTS)|(?<=[=.])(?=NAME)|(?<=ARGUMENTS))"
)
_TAG = regex.compile(r"<[^<>]+>|\[[^][]+\]")


@dataclass(frozen=True)
class Tags:
    """These are the pieces of a format in which each argument has tags of its own."""

    opening: str  # before a key
    middle: str  # between a key and its value
    padded_closing: str
    between: str  # after a closing tag
    end: str  # of the call

    @property
    def closing(self) -> str:
        return self.padded_closing.lstrip()

    @property
    def padding(self) -> str:
        return self.middle.removeprefix(self.middle.rstrip())

    @property
    def names_strings(self) -> bool:
        return "IS_STRING" in self.middle

    def after_key(self, *, is_string: bool) -> str:
        return self.middle.replace("IS_STRING", "true" if is_string else "false")

    @property
    def following(self) -> tuple[str, ...]:
        """Returns the tags that may come after a closing one."""
        return (self.opening, *self.end.split())

    @property
    def unclosed(self) -> tuple[str, ...]:
        """Returns what ends a value at the start of a line, even where its closing tag is missing."""
        return (self.opening, self.end) if "\n" in self.end else (self.opening,)

    @property
    def end_of_value(self) -> str:
        """Returns the pattern that ends a value.

        A closing tag is part of the value unless the format goes on after it.
        """
        following = "|".join(map(regex.escape, self.following))
        padding = regex.escape(self.padded_closing.removesuffix(self.closing))
        closed = f"(?:{padding})?{regex.escape(self.closing)}{SPACING}(?P<following>{following})"
        pattern = f"{closed}|\n(?P<unclosed>{'|'.join(map(regex.escape, self.unclosed))})"
        return pattern.replace("\\\n", r"\n").replace("\n", r"\n")


@cache
def tags_of(calls: ToolFormat) -> Tags | None:
    if calls.argument is None:
        return None
    opening, middle, after = regex.split("KEY|VALUE", calls.argument)
    closing = after.rstrip()
    return Tags(
        opening, middle, closing, after.removeprefix(closing), calls.calls[0].partition("ARGUMENTS")[2]
    )


def words_of(example: str) -> list[str]:
    """Returns an example's words. Each keeps the white space before it."""
    words, space = [], ""
    for bit in filter(None, _BETWEEN_WORDS.split(example)):
        if bit.isspace():
            space += bit
        else:
            words.append(space + bit)
            space = ""
    return words


def loosely(example: str, slots: Mapping[str, str] = SLOTS) -> str:
    """Returns a pattern for the example with any spacing between its words, and with what fills its slots."""
    return SPACING.join(
        "".join(
            slots[bit] if index % 2 else regex.escape(bit)
            for index, bit in enumerate(split_slots(word.strip()))
        )
        for word in words_of(example)
    )


def matches_whole(pattern: str, text: str) -> bool:
    return bool(regex.fullmatch(pattern, text))


def text_of(*forms: ReasoningFormat | ToolFormat | None) -> str:
    """Returns all that a model writes in these formats, for finding their special tokens."""
    texts: list[str] = []
    for form in forms:
        if isinstance(form, ReasoningFormat):
            texts += [form.opening, form.closing, *form.framing, form.answer_opening, form.answer_closing]
        elif form:
            texts += [*form.openings, *form.calls, form.closing, form.argument or "", form.quote or ""]
    return "\n".join(texts)


def starts_with_tag(text: str) -> bool:
    return bool(_TAG.match(text.lstrip()))


def tags_in(text: str) -> set[str]:
    return set(_TAG.findall(text))


@cache
def any_of(*examples: str) -> regex.Pattern[str]:
    return regex.compile(_either(examples))


@cache
def heads(calls: ToolFormat, leads: tuple[str, ...]) -> regex.Pattern[str]:
    """Returns the pattern of a call up to its arguments. The group `whole` marks one that has none."""
    starts = [call.partition("ARGUMENTS")[0] for call in calls.calls if "ARGUMENTS" in call]
    whole = [call for call in calls.calls if "ARGUMENTS" not in call]
    tags = tags_of(calls)
    ahead = f"(?={'|'.join(map(regex.escape, tags.following))})" if tags else '(?=[{"])'
    return regex.compile(f"{_either(leads)}(?:{_either(starts)}{SPACING}{ahead}|(?P<whole>{_either(whole)}))")


@cache
def tails(calls: ToolFormat, named: bool = False) -> regex.Pattern[str]:
    ends = [call.partition("ARGUMENTS")[2] for call in calls.calls if "ARGUMENTS" in call]
    return any_of(*(end for end in ends if ("NAME" in end) == named))


@cache
def breaks(reasoning: ReasoningFormat | None, calls: ToolFormat | None, closing: str) -> regex.Pattern[str]:
    """Returns the pattern of what interrupts text: a `call`, a new `thought`, `closing`, or other framing."""
    framing = reasoning.framing if reasoning else ()
    call = heads(calls, calls.openings).pattern if calls else "(?!)"
    thought = _either([reasoning.opening] if reasoning and framing else [])
    return regex.compile(
        f"(?P<call>{call})|(?P<thought>{thought})|{_either([*filter(None, [closing]), *framing])}"
    )


def _either(examples: Iterable[str]) -> str:
    """Returns a pattern for any of the examples. It may start with white space, and ends at none."""
    patterns = [
        _LEADING_SPACING * bool(example.strip()) + loosely(example, _READ_SLOTS)
        for example in dict.fromkeys(examples)
    ]
    return f"(?:{'|'.join(patterns or ['(?!)'])})"
