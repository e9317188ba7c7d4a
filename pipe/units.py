"""This module parses and formats sizes and rates, and rounds counts up."""

import re

from pipe.errors import InputError

_SIZE = re.compile(r"(\d{1,15}|\d{0,15}\.\d{1,15})\s*(?:([kmgt])i?b?|b)", re.IGNORECASE | re.ASCII)
_RATE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([mgt])(i?)(?:b|b/s)?", re.IGNORECASE | re.ASCII)


def ceil_div(count: int, size: int) -> int:
    """Returns how many groups of `size` it takes to hold `count`."""
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    """Returns the least multiple of `multiple` that is not below `count`."""
    return ceil_div(count, multiple) * multiple


def parse_size(text: str, flag: str) -> int:
    """Returns the bytes of a size as people type it. All units are binary: a "10 GB" GPU holds 10 GiB."""
    match = _SIZE.fullmatch(" ".join(text.split()))
    if not match:
        raise InputError(
            f"{flag}: {text[:40]!r} is not a size. Write a number and a unit, such as 10GiB or 512MiB"
        )
    return int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))


def parse_rate(text: str, flag: str) -> float:
    """Returns the bytes per second of a speed. As on data sheets, GB/s and MB/s are decimal."""
    match = _RATE.fullmatch(" ".join(text.split()))
    if not match or re.search("[MGT]b", text):  # that counts bits
        raise InputError(f"{flag}: {text[:40]!r} is not a speed. Write it as in 50GB/s or 550MB/s")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2].lower()))


def parse_margins(text: str, flag: str) -> tuple[int, ...]:
    """Returns the bytes of each size in a list. A bare number counts MiB, as in llama.cpp."""
    entries = re.split("[,/]", text.strip().removesuffix(","))
    return tuple(parse_size(f"{each}M" if each.strip()[-1:].isdigit() else each, flag) for each in entries)


def format_size(size: int) -> str:
    """Returns a size as people read it, in the largest binary unit that fits."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.{1 if power == 2 else 2}f} {unit}"
    return f"{size / 1024:.1f} KiB"


def format_rate(rate: float) -> str:
    return f"{float(f'{rate / 1e9:.3g}'):g} GB/s"


def two_digits(number: float) -> str:
    """Returns an estimate as people read it."""
    return f"{float(f'{number:.2g}'):,.10g}"


def flag_size(size: int) -> str:
    """Returns a size as it is typed after a flag, rounded up."""
    return f"{ceil_div(size, 1024**2)}MiB" if size > 1024**2 else f"{ceil_div(size, 1024)}KiB"
