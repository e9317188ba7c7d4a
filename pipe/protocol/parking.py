"""Parked state is KV or recurrent state in RAM or on disk. These are its keys, and its messages.

A key is a hash of the scope and of all tokens that led to the state. So it means the same in every stage and
after a restart, and no token is stored.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

from pipe.program.batch import FULL, RECURRENT, WINDOWED

# The most in one message.
MAX_PARKS, MAX_SAVES, MAX_RESTORES, MAX_LISTED = 512, 128, 64, 512
RESTORE_BYTES = 8 << 20  # in all stages together, or else one block: a few milliseconds for other streams

_OWNER_BYTES, _HASH_BYTES = 8, 16
_BLOCK_KEY_BYTES = 1 + _OWNER_BYTES + _HASH_BYTES
MAX_KEY_BYTES = _BLOCK_KEY_BYTES + 1 + _HASH_BYTES
_LETTERS = {FULL: b"f", WINDOWED: b"w", RECURRENT: b"r"}
_GROUPS = {letter: group for group, letter in _LETTERS.items()}


class BlockTransfer(NamedTuple):
    """This pairs a key with a block of the key's state group."""

    key: bytes
    block: int


class Transfers(NamedTuple):
    """These are the moves of state that each stage makes before a micro-batch, for its own layers."""

    parks: Sequence[BlockTransfer] = ()  # to RAM and disk, now, since these blocks are about to change
    saves: Sequence[BlockTransfer] = ()  # to disk, as far as its queue has room
    restores: Sequence[BlockTransfer] = ()  # back into blocks, as far as the disk has delivered
    upcoming: Sequence[bytes] = ()  # the next to be restored, for reading ahead
    lists: bool = False  # the last stage names more of the keys that it found on disk at load
    waits: bool = False  # no stream runs, so a stage may wait a moment for its disk


class TransferReport(NamedTuple):
    """This says what all stages so far have done of some `Transfers`. The rest is asked for again."""

    saved: int = 0
    restored: int = 0
    missing: Sequence[bytes] = ()  # of the restores, those that a stage does not have
    writing: bool = False  # a disk has yet to take what is queued
    listed: Sequence[bytes] = ()
    warning: str = ""


def root_digest(scope: str) -> bytes:
    """Returns the digest of no tokens. What a scope has before any colon names its owner on disk."""
    owner, whole = (text.encode(errors="surrogatepass") for text in (scope.partition(":")[0], scope))
    return _hash(owner)[:_OWNER_BYTES] + _hash(whole)


def digest_after(digest: bytes, tokens: Sequence[int]) -> bytes:
    return digest[:_OWNER_BYTES] + _hash(digest + struct.pack(f"<{len(tokens)}I", *tokens))


def state_key(group: str, digest: bytes, tail: Sequence[int] = ()) -> bytes:
    """Returns the key of the state after the whole blocks of a digest, and a `tail` of less than a block."""
    key = _LETTERS[group] + digest
    return key + bytes([len(tail)]) + digest_after(digest, tail)[_OWNER_BYTES:] if tail else key


def split_key(key: bytes) -> tuple[bytes, int]:
    """Returns a key without its tail, and the number of tokens in that."""
    return key[:_BLOCK_KEY_BYTES], key[_BLOCK_KEY_BYTES] if len(key) > _BLOCK_KEY_BYTES else 0


def group_of(key: bytes) -> str:
    return _GROUPS[key[:1]]


def owner_of(key: bytes) -> bytes:
    return key[1 : 1 + _OWNER_BYTES]


def is_key(name: bytes) -> bool:
    return len(name) in (_BLOCK_KEY_BYTES, MAX_KEY_BYTES) and name[:1] in _GROUPS


def _hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_HASH_BYTES).digest()
