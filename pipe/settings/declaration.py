"""`setting()` declares a dataclass's field. Its flags, keyword, variables and range check follow from it."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field, is_dataclass
from functools import cache
from typing import Any, NamedTuple

from pipe.errors import InputError


class Allowed(NamedTuple):
    """This is the range of a setting."""

    description: str  # completes "X must be ..."
    holds: Callable[[Any], bool]
    choices: tuple[str, ...] = ()


def whole_numbers(least: int, most: int) -> Allowed:
    return Allowed(f"a whole number from {least} to {most}", lambda n: type(n) is int and least <= n <= most)


def numbers(least: float, most: float) -> Allowed:
    return Allowed(
        f"a number from {least} to {most}", lambda x: type(x) in (float, int) and least <= x <= most
    )


def one_of(choices: tuple[str, ...]) -> Allowed:
    return Allowed(f"one of {', '.join(choices)}", choices.__contains__, choices)


class Flag(NamedTuple):
    """A flag gives a setting on the command line. `setting()` explains the fields."""

    usage: str
    help: str
    parse: Callable[[str], Any] | None = None
    env: str = ""
    const: Any = None  # what a flag without a value adds to a setting that repeats

    @property
    def spellings(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def metavar(self) -> str | None:
        last = self.usage.split()[-1]
        return None if last.startswith("-") else last


class Declaration(NamedTuple):
    """A declaration holds all that `setting()` was told about one field."""

    section: str
    flags: tuple[Flag, ...]
    default: Any
    allowed: Allowed | None
    convert: Callable[[Any, str], Any] | None
    repeats: bool
    saved: bool
    keyword: str
    label: str


def setting(
    section: str,
    usage: str,
    help: str,
    *,
    default: Any = None,
    parse: Callable[[str], Any] | None = None,
    convert: Callable[[Any, str], Any] | None = None,
    allowed: Allowed | None = None,
    env: str = "",
    saved: bool = False,
    keyword: str = "",
    label: str = "",
    repeats: bool = False,
    const: Any = None,
    more_flags: tuple[Flag, ...] = (),
) -> Any:
    """Returns a dataclass field that users can set.

    section: the heading in `--help`, which lists a section's settings in the order of their fields.
    usage: the flag's spellings, then the name of its value. A switch has none, and choices name themselves.
    default: a bool makes the flag a switch. One that is on by default gets a `--no-` form.
    parse: turns the flag's text into what the keyword takes.
    convert: turns the keyword's value, and the label, into the field's value. None stands for not given.
    allowed: the range, which is checked whenever the dataclass is made.
    env: the names of its variables after `LLAMA_ARG_`. Of several that are set, the last one counts.
    saved: a saved plan holds the value, which must be a count, a bool or a string.
    keyword: its name in `launch.start` and in the parsed arguments, if not the field's.
    label: its name in errors, if not the first spelling.
    repeats: the flags may be given many times, and their values make a list.
    more_flags: further flags for the same field, each with a line of help.
    """
    flag = Flag(usage, help, parse, env, const)
    declaration = Declaration(
        section=section,
        flags=(flag, *more_flags),
        default=default,
        allowed=allowed,
        convert=convert,
        repeats=repeats,
        saved=saved,
        keyword=keyword,
        label=label or flag.spellings[0],
    )
    return field(default=default, metadata={Declaration: declaration})


@cache
def declarations(kind: Any) -> dict[str, Declaration]:
    """Returns the declarations of a dataclass's own fields, by the fields' names."""
    return {
        name: declared._replace(keyword=declared.keyword or name)
        for name, each in kind.__dataclass_fields__.items()  # fields() would leave out an InitVar
        if (declared := each.metadata.get(Declaration))
    }


def all_declarations(kind: Any) -> Iterator[Declaration]:
    """Yields the declarations of a dataclass and of the dataclasses in its fields, in the fields' order."""
    own = declarations(kind)
    for name, each in kind.__dataclass_fields__.items():
        if name in own:
            yield own[name]
        elif is_dataclass(each.type):
            yield from all_declarations(each.type)


def field_values(kind: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that `keywords` give to a dataclass's own fields, and ignores other keywords."""
    values = {}
    for name, declared in declarations(kind).items():
        value = keywords.get(declared.keyword)
        if value is not None and declared.convert:
            value = declared.convert(value, declared.label)
        if value is not None:
            values[name] = value
    return values


def check_ranges(instance: Any, *, from_request: bool = False) -> None:
    """Refuses the first field that is out of its range. A field whose default is None may be None.

    For values that may come `from_request`, the error names the keyword, and shortens the value.
    """
    for name, declared in declarations(instance.__class__).items():
        value = getattr(instance, name)
        if declared.allowed and not (value is None and declared.default is None):
            label, show = (declared.keyword, reprlib.repr) if from_request else (declared.label, repr)
            require(declared.allowed, label, value, show)


def require(allowed: Allowed, label: str, value: object, show: Callable[[Any], str] = repr) -> None:
    if not allowed.holds(value):
        raise InputError(f"{label} must be {allowed.description}, not {show(value)}")
