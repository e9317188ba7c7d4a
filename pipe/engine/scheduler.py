"""Decides what goes into each micro-batch. Pure and deterministic: it handles only integers."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pipe.program.batch import Chunk, blocks_for


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt and all that has been generated
    fed: int = 0  # how many of them have been sent down the pipeline
    in_flight: int = 0  # micro-batches that hold some of them
    last_turn: int = 0
    tables: dict[str, list[int]] = field(default_factory=dict)  # per state group

    @property
    def unfed(self) -> int:
        return len(self.tokens) - self.fed


class Piece(NamedTuple):
    """A sequence's share of a micro-batch."""

    sequence: Sequence
    chunk: Chunk
    scored: bool  # whether its last row gives the next token


class Scheduler:
    """The caller appends each new token to its sequence, or removes the sequence, before `retire`."""

    def __init__(
        self, stages: int, slots: int, parallel: int, chunk_tokens: int, blocks: Mapping[str, int]
    ) -> None:
        self._stages, self._slots, self._parallel, self._chunk_tokens = stages, slots, parallel, chunk_tokens
        self.free_blocks = {group: list(reversed(range(count))) for group, count in blocks.items()}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first
        self._leaving: set[Sequence] = set()  # no longer running, but stages may still write to their blocks
        self._in_flight = 0
        self._turn = 0

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._evict(sequence)
        else:
            self._waiting.remove(sequence)

    def next_batch(self) -> list[Piece]:
        """Empty when nothing can be sent until a micro-batch returns or a sequence is added."""
        if self._grow_running():
            self._admit()
        decoding = [sequence for sequence in self._running if sequence.unfed <= 1]
        # A queued micro-batch would delay decodes, and split them into more and smaller batches.
        if self._in_flight >= (self._stages if decoding else self._slots):
            return []
        ready = [sequence for sequence in decoding if sequence.unfed and not self._blocks_lacking(sequence)]
        ready.sort(key=lambda sequence: sequence.last_turn)
        del ready[-(-len(decoding) // self._stages) :]  # an equal share for each stage to work on
        prompts = [sequence for sequence in self._running if sequence.unfed > 1]

        self._turn += 1
        pieces: list[Piece] = []
        room = self._chunk_tokens
        for sequence in ready + prompts:
            if room:
                pieces.append(self._take(sequence, min(sequence.unfed, room)))
                room -= len(pieces[-1].chunk.tokens)
        self._in_flight += bool(pieces)
        return pieces

    def retire(self, pieces: list[Piece]) -> None:
        self._in_flight -= 1
        for sequence, _, _ in pieces:
            sequence.in_flight -= 1
            if sequence in self._leaving and not sequence.in_flight:
                self._leaving.remove(sequence)
                self._release(sequence)

    def _take(self, sequence: Sequence, count: int) -> Piece:
        start, stop = sequence.fed, sequence.fed + count
        tables = {group: table[: blocks_for(stop, group)] for group, table in sequence.tables.items()}
        sequence.fed, sequence.last_turn = stop, self._turn
        sequence.in_flight += 1
        return Piece(sequence, Chunk(sequence.tokens[start:stop], start, tables), scored=not sequence.unfed)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._parallel:
            if self._waiting[0] in self._leaving or not self._reserve(self._waiting[0]):
                return
            self._running.append(self._waiting.popleft())

    def _grow_running(self) -> bool:
        """Whether all have their blocks. The youngest give theirs up to older ones, and start again later."""
        for sequence in self._running:
            while not self._reserve(sequence):
                if self._leaving or sequence is self._running[-1]:
                    return False
                self._waiting.appendleft(self._running[-1])
                self._evict(self._running[-1])
        return True

    def _blocks_lacking(self, sequence: Sequence) -> dict[str, int]:
        length = len(sequence.tokens)
        lacking = {
            group: blocks_for(length, group) - len(sequence.tables.get(group, ()))
            for group in self.free_blocks
        }
        return {group: count for group, count in lacking.items() if count}

    def _reserve(self, sequence: Sequence) -> bool:
        lacking = self._blocks_lacking(sequence)
        if any(count > len(self.free_blocks[group]) for group, count in lacking.items()):
            return False
        for group, count in lacking.items():
            sequence.tables.setdefault(group, []).extend(self.free_blocks[group].pop() for _ in range(count))
        return True

    def _evict(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        if sequence.in_flight:
            self._leaving.add(sequence)
        else:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        for group, table in sequence.tables.items():
            self.free_blocks[group].extend(reversed(table))
        sequence.tables, sequence.fed = {}, 0
