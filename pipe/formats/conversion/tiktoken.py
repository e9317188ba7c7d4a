"""From tiktoken.model, a list of byte strings by rank, to a byte-level vocabulary and its merges."""

import base64
from itertools import pairwise
from pathlib import Path

from pipe.errors import InputError
from pipe.formats.io.files import read_small_file

MAX_FILE_BYTES = 16 << 20
MAX_TOKEN_BYTES = 1024

# Byte-level vocabularies spell a printable Latin-1 byte as itself, and the others from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_STAND_INS = {byte: 0x100 + number for number, byte in enumerate(_UNPRINTABLE)}


def read_tiktoken(path: Path) -> tuple[dict[str, int], list[list[str]]]:
    """The ids by token, and the merges in order."""
    lines = read_small_file(path, MAX_FILE_BYTES).removeprefix(b"\xef\xbb\xbf").splitlines()
    ranks = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            token = base64.b64decode(encoded, validate=True)
            if len(token) > MAX_TOKEN_BYTES or not rank.isdigit():
                raise ValueError
            ranks[token.decode("latin-1").translate(_STAND_INS)] = int(rank)
        except ValueError:
            raise InputError(
                f"{path}: line {number} should be a token of up to {MAX_TOKEN_BYTES:,} bytes in base64 "
                "and its rank; is the file cut short, or a Git LFS pointer?"
            ) from None
    parts = (_parts_before_last_merge(token, ranks) for token in sorted(ranks, key=ranks.__getitem__))
    merges = [pair for pair in parts if len(pair) == 2]
    if not merges:
        raise InputError(f"{path}: the tokenizer has no merges")
    return ranks, merges


def _parts_before_last_merge(token: str, ranks: dict[str, int]) -> list[str]:
    """What the tokens of lower rank make of this one."""
    parts, own = list(token), ranks[token]
    while len(parts) > 2:
        rank, at = min((ranks.get(left + right, own), at) for at, (left, right) in enumerate(pairwise(parts)))
        if rank >= own:
            break
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts
