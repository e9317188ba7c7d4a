"""The run-time arguments of a program."""

from dataclasses import dataclass
from typing import NamedTuple

BLOCK_TOKENS = 32  # positions in one block of the paged KV cache

# The state groups. A sequence has a block table in each that its model uses.
FULL, RECURRENT = "full", "recurrent"


def blocks_for(tokens: int, group: str = FULL) -> int:
    return 1 if group == RECURRENT else -(-tokens // BLOCK_TOKENS)


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. A micro-batch is a list of chunks, one row per token."""

    tokens: list[int]
    start: int  # the position of the first token
    tables: dict[str, list[int]]  # per state group, the blocks that hold the sequence up to its last token


@dataclass(frozen=True)
class Capacity:
    """The most that a back end is ever asked for. It takes the memory for this at load."""

    tokens: int  # in one micro-batch
    head_rows: int  # in one call of the head
    kv_blocks: int
    sequences: int = 1

    def blocks(self, group: str) -> int:
        return self.sequences if group == RECURRENT else self.kv_blocks
