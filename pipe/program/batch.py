"""These are the run-time arguments of a program."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipe.units import ceil_div

BLOCK_TOKENS = 32  # positions in one block of the paged KV cache
TOKENS_BEFORE = 7  # that a chunk brings along, for n-grams

# The state groups. A sequence has a block table in each that its model uses.
FULL, WINDOWED, RECURRENT = STATE_GROUPS = "full", "windowed", "recurrent"
DROPPED = -1  # in a windowed table, a block that no token can see any more


def blocks_for(tokens: int, group: str = FULL) -> int:
    return 1 if group == RECURRENT else ceil_div(tokens, BLOCK_TOKENS)


class Window(NamedTuple):
    """A window says how far back the layers of the windowed group look."""

    size: int
    chunked: bool  # fixed ranges of `size` positions, rather than the latest so many

    def first_visible(self, position: int) -> int:
        return position - position % self.size if self.chunked else max(position - self.size + 1, 0)


class StateCopy(NamedTuple):
    """This copies one block of a state group, in all of its layers: a snapshot, or the return to one."""

    group: str
    source: int
    target: int


class Chunk(NamedTuple):
    """A chunk is consecutive tokens of one sequence. A micro-batch is a list of chunks, one row per token."""

    tokens: list[int]
    start: int  # the position of the first token
    tables: dict[str, list[int]]  # per state group, the blocks that hold the sequence up to its last token
    before: Sequence[int] = ()  # the latest tokens before the first
    # The sequence's next chunk may start so many positions before this one's end, which may be before its
    # start. Recurrent state stays able to roll back that far.
    tentative: int = 0

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @classmethod
    def of(cls, sequence: Sequence[int], start: int, stop: int, tables: dict[str, list[int]]) -> "Chunk":
        return cls(list(sequence[start:stop]), start, tables, tokens_before(sequence, start))


def tokens_before(sequence: Sequence[int], start: int) -> Sequence[int]:
    return sequence[max(start - TOKENS_BEFORE, 0) : start]


@dataclass(frozen=True)
class Capacity:
    """The capacity is the most that a back end must handle. It takes the memory for this at load."""

    micro_batch_tokens: int
    head_rows: int  # in one call of the head
    kv_blocks: int
    sequences: int = 1
    window_blocks: int = 0
    snapshots: int = 0  # recurrent blocks beyond one for each sequence
    key_type: str = "f16"
    value_type: str = "f16"
    frames: int = 1  # micro-batches that may be inside the stage at once
    rollback_rows: int = 0  # the most that a chunk's `tentative` may be, where there is recurrent state

    def blocks(self, group: str) -> int:
        if group == RECURRENT:
            return self.sequences + self.snapshots
        return self.window_blocks if group == WINDOWED else self.kv_blocks


def window_blocks(window: Window, kv_blocks: int, sequences: int, tokens_in_flight: int) -> int:
    """Returns the blocks of the windowed group.

    They hold each sequence's window, and what the micro-batches in flight add before older blocks are
    dropped.
    """
    return min(kv_blocks, sequences * (blocks_for(window.size) + 1) + blocks_for(tokens_in_flight))
