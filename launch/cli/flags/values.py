"""These read the values that flags share. Imports nothing slow."""

import re
from argparse import ArgumentTypeError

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
