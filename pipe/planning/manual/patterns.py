"""This runs users' regular expressions, with limits on their size and their time."""

import math
import re
import time
import warnings

import regex

from pipe.errors import InputError

MAX_PATTERN_CHARACTERS = 4096
MAX_REPEATS = 10_000  # the product of a pattern's least counts, as in (a{100}){100}, which compiling unrolls
MAX_SECONDS = 2.0  # of processor time, for all the patterns of a command together


class Patterns:
    """This compiles and searches within one budget of time. `source` names a pattern's origin in errors."""

    def __init__(self) -> None:
        self._seconds_left = MAX_SECONDS
        self._compiled: dict[str, regex.Pattern[str]] = {}

    def found(self, pattern: str, name: str, source: str) -> bool:
        started = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            if pattern not in self._compiled:
                self._compiled[pattern] = _compile(pattern, source)
            return bool(self._compiled[pattern].search(name, timeout=self._seconds_left))
        except (TimeoutError, MemoryError):
            raise InputError(
                f"{source}: matching took more than {MAX_SECONDS:g} s, and ran out at the pattern "
                f"{quoted(pattern)}. A repeat inside a repeat, as in (.*)*, can do that"
            ) from None
        finally:
            self._seconds_left -= time.thread_time() - started

    def check(self, pattern: str, source: str) -> None:
        self.found(pattern, "", source)


def quoted(text: str) -> str:
    """Quotes a text for a message: short, on one line, and with its backslashes as they were typed."""
    shown = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text[:120])
    return f"'{shown}{'...' if len(text) > 120 else ''}'"


def _compile(pattern: str, source: str) -> "regex.Pattern[str]":
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise InputError(
            f"{source}: a pattern has {len(pattern):,} characters; the limit is {MAX_PATTERN_CHARACTERS:,}"
        )
    counts = re.findall(r"\{(\d+)[,}]", re.sub(r"\s", "", pattern))
    if math.prod(max(int(count), 1) for count in counts) > MAX_REPEATS:
        raise InputError(f"{source}: the counts in {quoted(pattern)} multiply to more than {MAX_REPEATS:,}")
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)  # the narrower syntax keeps out recursive patterns
            return regex.compile(pattern)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{source}: {quoted(pattern)} is not a regular expression: {cause}") from None
