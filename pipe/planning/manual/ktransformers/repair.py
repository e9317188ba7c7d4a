"""This undoes what a web page or a chat does to a pasted rule file. Every line keeps its number."""

import re
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from pipe.planning.manual.layers import describe_numbers

_LOOKALIKES = str.maketrans("\u00a0\u2007\u202f\u3000\u201c\u201d\u2018\u2019", "    \"\"''", "\u200b\ufeff")
_BULLET = re.compile(
    r"( *)([-*+\u2022\u00b7\u25cf\u25e6\u25aa\u2013\u2014]|\d{1,4}[.)])\s+(?=\w+ *:( |$)|[&{*]\S|$)"
)
_KEY = re.compile(r" *[\"']?(\w+)[\"']? *:(\s|$)")
_OPENING = re.compile(r"match *:\s*(#.*)?")
_QUOTED_NAME = re.compile(r'( *name *: *)"([^"]*)"(\s*(#.*)?)')
_YAML_ESCAPES = set('0abtnvfre "/\\N_LPxuU')
_DEPTHS = {"match": 0, "replace": 0, "recursive": 0, "kwargs": 1, "transfer_map": 2}


class Repaired(NamedTuple):
    """This is a rule file's text after repair, with a description of each repair."""

    text: str
    repairs: list[str]
    from_markdown: bool  # then pairs of asterisks may be missing too


def repair(text: str) -> Repaired:
    return _Paste(text).repaired()


class _Paste:
    def __init__(self, text: str) -> None:
        self._lines = re.split(r"\r\n?|\n", text)
        self._changed: dict[str, list[int]] = defaultdict(list)
        self._from_markdown = False

    def repaired(self) -> Repaired:
        for index, line in enumerate(self._lines):
            if not _is_blank(line):
                self._tidy(index)
        if starts := self._rule_starts():
            end = self._drop_prose(starts[0])
            for first, stop in pairwise([*starts, end]):
                self._restore_rule(first, stop)
        repairs = [f"{what} ({describe_numbers('line', lines)})" for what, lines in self._changed.items()]
        return Repaired("\n".join(self._lines), repairs, self._from_markdown)

    def _set(self, index: int, line: str, what: str) -> None:
        if line != self._lines[index]:
            self._lines[index] = line
            self._changed[what].append(index + 1)

    def _tidy(self, index: int) -> None:
        lines = self._lines
        code, mark, comment = lines[index].partition(" #")
        self._set(
            index, code.translate(_LOOKALIKES) + mark + comment, "replaced typographic quotes and spaces"
        )
        self._set(index, lines[index].expandtabs(4), "replaced tabs by spaces")
        if lines[index].lstrip().startswith("```"):
            self._set(index, "", "dropped text around the rules")
        if (name := _QUOTED_NAME.fullmatch(lines[index])) and set(
            re.findall(r"\\(.)", name[2])
        ) - _YAML_ESCAPES:
            pattern = name[2].replace("\\\\", "\\").replace("\\", "\\\\")
            self._set(index, f'{name[1]}"{pattern}"{name[3]}', "doubled the backslashes in patterns")

    def _rule_starts(self) -> list[int]:
        """Returns the first line of each rule. Lists further right than the first rule lie inside a rule."""
        bullets = {
            index: len(found[1])
            for index, line in enumerate(self._lines)
            if (found := _BULLET.match(line + " "))
        }
        margin = next(iter(bullets.values()), 0)
        starts = [index for index, indent in bullets.items() if indent <= margin]
        return starts or [index for index, line in enumerate(self._lines) if _OPENING.fullmatch(line)]

    def _drop_prose(self, first: int) -> int:
        """Blanks the text around the rules, and returns where they end."""
        lines, end = self._lines, len(self._lines)
        while end > first + 1 and (_is_blank(lines[end - 1]) or _is_prose(lines[end - 1])):
            end -= 1
        # Keys before the first bullet are a rule that lost it, and not text to drop.
        before = [] if any(_key(line) in _DEPTHS for line in lines[:first]) else range(first)
        for index in (*before, *range(end, len(lines))):
            if not _is_blank(lines[index]):
                self._set(index, "", "dropped text around the rules")
        return end

    def _restore_rule(self, first: int, stop: int) -> None:
        lines = self._lines
        rest = [index for index in range(first + 1, stop) if not _is_blank(lines[index])]
        bullet = _BULLET.match(lines[first] + " ")
        margin, opening = (bullet[1], lines[first][bullet.end() :]) if bullet else ("", lines[first])
        dashed = bullet and bullet[2] == "-"
        flat = _OPENING.fullmatch(opening) and _is_flat(
            [lines[index] for index in rest], strictly=bool(dashed)
        )
        if not dashed:
            self._from_markdown = True
            self._set(first, f"{margin}- {opening}", "restored the dashes that start rules")
            shift = len(margin) + 2 - min((_indent(lines[index]) for index in rest), default=0)
            for index in rest:
                lines[index] = " " * (_indent(lines[index]) + shift) + lines[index].lstrip()
        if flat:
            self._from_markdown = True
            lines[first] = f"{margin}- {opening}"
            self._nest(rest, len(margin) + 2)

    def _nest(self, indices: list[int], margin: int) -> None:
        """Indents the lines of a flattened rule. A key belongs to the latest section that was opened."""
        inside = 1
        for index in indices:
            key = _key(self._lines[index])
            if inside == _DEPTHS["transfer_map"] + 1 and not key.isdigit():
                inside -= 1
            depth = _DEPTHS.get(key, inside)
            if key in _DEPTHS and key != "recursive":
                inside = depth + 1
            self._set(
                index, " " * (margin + 2 * depth) + self._lines[index].lstrip(), "restored the indentation"
            )


def _is_flat(lines: list[str], *, strictly: bool) -> bool:
    """Says whether a rule has lost its indentation.

    In a rule that shows no other damage, one key that is level with `replace` is a slip to report.
    """
    level = next((_indent(line) for line in lines if _key(line) == "replace"), None)
    return level is not None and all(_indent(line) == level for line in (lines if strictly else lines[:1]))


def _key(line: str) -> str:
    return found[1] if (found := _KEY.match(line)) else ""


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_blank(line: str) -> bool:
    return line.strip() in ("", "---", "...") or line.lstrip().startswith("#")


def _is_prose(line: str) -> bool:
    return line[0].isupper() and not _key(line)
