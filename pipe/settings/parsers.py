"""These functions read the kinds of value that several settings share: a `parse` or a `convert` each."""

import os
import re
from argparse import ArgumentTypeError
from pathlib import Path

from pipe.errors import InputError
from pipe.units import parse_rate, parse_size

SWITCH_WORDS = {
    **dict.fromkeys(("on", "enabled", "true", "1"), True),
    **dict.fromkeys(("off", "disabled", "false", "0"), False),
    **dict.fromkeys(("auto", "-1")),
}


def switch(text: str) -> bool | None:
    """Reads llama.cpp's words for on and off. None is auto."""
    if (word := text.strip().lower()) not in SWITCH_WORDS:
        raise ArgumentTypeError(f"{text[:40]!r} is not on, off or auto")
    return SWITCH_WORDS[word]


def token_count(text: str) -> int:
    """Reads a whole number, where k is 1024 and M is 1024 k."""
    try:
        if match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?([km])", text.strip().lower()):
            return round(float(match[1]) * (1 << 10 if match[2] == "k" else 1 << 20))
        return int(text)
    except ValueError:
        raise ArgumentTypeError(f"invalid int value: {text[:40]!r}. Write, say, 4096 or 4k") from None


def count_or_auto(count: int, flag: str) -> int | None:
    """Returns None for -1, with which llama.cpp's users leave the choice open."""
    return None if count == -1 else count


def byte_size(size: str | int, flag: str) -> int:
    """Reads a text such as 1GiB, or a number of bytes."""
    return parse_size(f"{size}B" if type(size) is int else str(size), flag)


def byte_rate(rate: str | float, flag: str) -> float:
    """Reads a text such as 50GB/s, or a number of bytes per second."""
    return parse_rate(rate, flag) if isinstance(rate, str) else rate


def size_or_auto(size: str | int, flag: str) -> int | None:
    """Reads a size. As in llama.cpp, a text without a unit counts MiB, and -1 leaves the choice open."""
    if (text := str(size).strip().lower()) in ("-1", "auto"):
        return None
    return byte_size(f"{text}MiB" if isinstance(size, str) and text.isdigit() else size, flag)


def file_path(name: str | os.PathLike[str], flag: str) -> Path:
    """Returns the path with ~ expanded, and refuses an empty name."""
    if not os.fspath(name):
        raise InputError(f"{flag} needs the name of a file")
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path's own raises for an unknown ~user)


def mtp_of_spec_types(text: str) -> str:
    """Returns the value of --mtp for llama.cpp's kinds of drafts. pipe chooses the others by itself."""
    kinds = {kind.strip().lower() for kind in text.split(",")}
    return "on" if kinds & {"draft-mtp", "mtp"} else "off" if kinds == {"none"} else "auto"
