"""The scheduler decides what goes into each micro-batch. It is deterministic, and handles only integers."""

import sys
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

from pipe.program.batch import (
    BLOCK_TOKENS,
    FULL,
    RECURRENT,
    WINDOWED,
    Chunk,
    Window,
    blocks_for,
    window_blocks,
)
from pipe.protocol.sizes import TABLE_BYTES_PER_BLOCK
from pipe.scheduler.block_tables import StateTables
from pipe.scheduler.draft_chunks import DraftChunks, Drafts
from pipe.scheduler.prefix_cache import PrefixMatch
from pipe.scheduler.sequence import Batch, Sequence
from pipe.units import ceil_div

# Recurrent state cannot be rewound, so a snapshot is taken this far before a prompt's end. That spans what a
# template may render otherwise in the next turn.
TAIL_TOKENS = 8
_LEAST_BRANCH_GAIN = 2 * BLOCK_TOKENS  # the tokens that a snapshot where two prompts part must save
_MOST_LEADERS = 2  # one to compute a shared start, and one to take a snapshot at its end
_quick_chunk = partial(tuple.__new__, Chunk)  # a named tuple's own constructor is written in Python


class Limits(NamedTuple):
    """These are the bounds that a plan sets for the scheduler."""

    workers: int
    slots: int  # micro-batches in flight
    parallel: int
    micro_batch_tokens: int
    blocks: Mapping[str, int]  # per state group; the full one always counts, as it stands for the context
    window: Window | None = None
    header_bytes: int = sys.maxsize  # for the tables and sample requests of one micro-batch
    rows_with_drafts: int = 0  # the most in a micro-batch that holds any
    spare_states: int = 0  # recurrent blocks that draft chunks may hold
    rounds_alike: bool = True  # whether a row has the same bits in any micro-batch


class Pace(NamedTuple):
    """The pace is what the tuner sets from measured times."""

    micro_batches: int  # that the decoding sequences are shared out over
    prompt_tokens: int  # the most in one micro-batch while others decode


class Scheduler:
    """This does continuous batching: each micro-batch takes decodes first, and then chunks of prefill.

    Micro-batches are retired in order. A sequence whose last row is back is then extended or removed.
    """

    def __init__(self, limits: Limits) -> None:
        if limits.window:
            least = window_blocks(limits.window, limits.blocks[FULL], 1, limits.micro_batch_tokens)
            assert limits.blocks[WINDOWED] >= least, "a lone sequence would wait for ever"
        self.pace = Pace(limits.workers, limits.micro_batch_tokens)
        self.tables = StateTables(limits.blocks, limits.window)
        self.preemptions = 0
        self._limits = limits
        self._draft_chunks = DraftChunks(
            self.tables, limits.rows_with_drafts, limits.header_bytes, limits.spare_states
        )
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, None] = {}  # oldest first
        self._prefilling: dict[Sequence, None] = {}  # those of them that do not decode yet
        self._ready: deque[Sequence] = deque()  # those with a new token to feed
        self._leaving = 0  # no longer running, but stages may still write to their blocks
        self._in_flight = 0
        self._may_admit = False  # something has changed since the queue was last looked at
        self._prefill_is_due = False  # the last micro-batch's decodes left them little or no room

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def decoding(self) -> int:
        return len(self._running) - len(self._prefilling)

    @property
    def takes_drafts(self) -> bool:
        """Says whether drafts are welcome. Prefill would make better use of the stages."""
        return not self._prefilling and self._has_slot()

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)
        self._may_admit = True

    def extend(self, sequence: Sequence, token: int) -> None:
        """Appends a sampled token. This also confirms a chunk's right drafts, before that is retired."""
        if sequence.drafts and sequence.drafts[0] != token:
            self._draft_chunks.rewind(sequence)
        sequence.tokens.append(token)
        if sequence.drafts:
            del sequence.drafts[0]
        elif sequence.running:
            self._prefilling.pop(sequence, None)
            self._ready.append(sequence)
        else:
            sequence.lacks_token, self._may_admit = False, True

    def retract(self, sequence: Sequence) -> None:
        """Rejects a sequence's drafts, which came back as NaN, and feeds their known tokens again."""
        self._draft_chunks.rewind(sequence)
        self._ready.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.running:
            self._draft_chunks.rewind(sequence)
            self._stop(sequence)
        else:
            self._waiting.remove(sequence)
        self._may_admit = True

    def next_batch(self, drafts: Drafts | None = None) -> Batch | None:
        """Returns the next micro-batch, or None until the scheduler is told something new."""
        if not self._has_slot():
            return None
        share = min(ceil_div(self.decoding, self.pace.micro_batches), self._limits.micro_batch_tokens)
        batch = (self._fill(0) if self._prefill_is_due else None) or self._fill(share, drafts)
        self._in_flight += bool(batch)
        return batch

    def retire(self, batch: Batch, broken: Iterable[Sequence] = ()) -> None:
        """Takes a micro-batch back. The state of `broken` sequences is wrong, and the caller removes them."""
        self._in_flight -= 1
        for sequence in broken:
            sequence.caches = False
        for snapshot in batch.snapshots:
            self.tables.keep_snapshot(snapshot)
        for sequence, chunk in zip(batch.sequences, batch.chunks, strict=True):
            if sequence in batch.draft_chunks:
                self._draft_chunks.retire(sequence, chunk.start + len(chunk.tokens))
            else:
                sequence.done += len(chunk.tokens)
            if sequence.done >= sequence.settle_at:
                self._settle(sequence)
        self._may_admit |= bool(batch.prompt_tokens)

    def _has_slot(self) -> bool:
        limits = self._limits
        # A queued micro-batch keeps the first stage busy during prefill, but would only delay decodes.
        most = self.pace.micro_batches if len(self._running) > len(self._prefilling) else limits.slots
        if self._prefilling or (self._waiting and self._may_admit):
            most = max(most, limits.workers)
        return self._in_flight < min(most + self._draft_chunks.rejected, limits.slots)

    def _settle(self, sequence: Sequence) -> None:
        if sequence.running:
            self.tables.settle(sequence)
            if sequence not in self._prefilling:
                sequence.settle_at = blocks_for(sequence.done + 1) * BLOCK_TOKENS
        elif not sequence.in_flight:
            self._leaving -= 1
            self._close(sequence)

    def _fill(self, share: int, drafts: Drafts | None = None) -> Batch | None:
        """Returns a micro-batch of up to `share` decodes, and then prefill, or else drafts."""
        batch, micro_batch_tokens = Batch(), self._limits.micro_batch_tokens
        all_grew = self._add_decodes(batch, share)
        allowed = min(micro_batch_tokens, self.pace.prompt_tokens) if self.decoding else micro_batch_tokens
        room = min(allowed, micro_batch_tokens - batch.decode_rows)
        if self._add_prefills(batch, room) and all_grew and self._may_admit:
            self._admit(batch, room)
        crowded = all_grew and (2 * room < allowed or not batch.prompt_tokens)
        self._prefill_is_due = crowded and self._has_prompt_tokens()
        if drafts and all_grew and not batch.prompt_tokens:
            self._draft_chunks.add(batch, drafts)
        return batch if batch.chunks else None

    def _has_prompt_tokens(self) -> bool:
        admissible = bool(self._waiting) and self._may_admit
        return admissible or any(each.fed < len(each.tokens) for each in self._prefilling)

    def _add_decodes(self, batch: Batch, share: int) -> bool:
        """Adds decodes, and returns whether none had to wait for blocks. This is the hot loop."""
        ready, sequences, chunks = self._ready, batch.sequences, batch.chunks
        header_bytes, most_bytes = 0, self._limits.header_bytes
        rows, most_rows = 0, self._limits.micro_batch_tokens
        stuck = []
        while share and ready:
            sequence = ready.popleft()
            fed, last = sequence.fed, len(sequence.tokens) - 1  # the same, unless recurrent state went back
            size = sequence.sample_request_bytes + (last // BLOCK_TOKENS + 1) * TABLE_BYTES_PER_BLOCK
            if header_bytes + size > most_bytes or rows + last - fed >= most_rows:
                ready.appendleft(sequence)
                break
            if not last % BLOCK_TOKENS and not self._grow(sequence, last + 1, batch):
                stuck.append(sequence)
                continue
            sequences.append(sequence)
            chunks.append(_quick_chunk((sequence.tokens[fed:], fed, sequence.tables)))
            sequence.fed = last + 1
            rows += last + 1 - fed
            header_bytes += size
            share -= 1
        ready.extendleft(sequence for sequence in reversed(stuck) if sequence.running)
        batch.decodes, batch.decode_rows, batch.header_bytes = len(chunks), rows, header_bytes
        return not stuck

    def _add_prefills(self, batch: Batch, room: int) -> bool:
        """Adds chunks of prefill, oldest first, and returns whether each sequence has had its turn."""
        for sequence in [each for each in self._prefilling if each.fed < len(each.tokens)]:
            if not sequence.running:  # preempted by an older one just now
                return False
            stop = _chunk_end(sequence, sequence.fed, room - batch.prompt_tokens)
            if not self._has_room(batch, room, sequence) or not self._grow(sequence, stop, batch):
                return False
            self._add_chunk(batch, sequence, stop)
        return True

    def _admit(self, batch: Batch, room: int) -> None:
        for sequence in list(self._waiting) if self.running < self._limits.parallel else ():
            if not self._has_room(batch, room, sequence):
                return
            if self.running == self._limits.parallel or sequence.in_flight:
                break
            if sequence.lacks_token or _is_computing(sequence.leader):
                continue
            match = self.tables.match(sequence)
            sequence.leader = self._find_leader(sequence, match)
            if sequence.leader:
                sequence.leaders_followed += 1
                continue
            sequence.cuts, sequence.prefill_end = self._cuts(sequence, match), len(sequence.tokens)
            stop = _chunk_end(sequence, match.length, room - batch.prompt_tokens)
            if not self.tables.open(sequence, match, stop, batch):
                break
            self._waiting.remove(sequence)
            sequence.running, self._running[sequence], self._prefilling[sequence] = True, None, None
            self._add_chunk(batch, sequence, stop)
        self._may_admit = False

    def _find_leader(self, sequence: Sequence, match: PrefixMatch) -> Sequence | None:
        """Returns a sequence that will soon leave at least a block more of this one's state in the cache."""
        tokens, stop = sequence.tokens, match.length + BLOCK_TOKENS
        if not sequence.caches or sequence.leaders_followed == _MOST_LEADERS:
            return None
        if stop >= len(tokens) or stop > sequence.reusable:
            return None
        for other in filter(_is_computing, self._prefilling):
            # The first comparison is only a quick way out.
            if (
                other.tokens[stop - 1 : stop] == tokens[stop - 1 : stop]
                and other.scope == sequence.scope
                and other.tokens[:stop] == tokens[:stop]
            ):
                return other
        return None

    def _cuts(self, sequence: Sequence, match: PrefixMatch) -> tuple[int, ...]:
        """Returns where chunks must end, for snapshots of recurrent state.

        Where rounding depends on the micro-batch, the last token also runs alone, as a cached repeat runs it.
        """
        recurrent = RECURRENT in self._limits.blocks
        if not sequence.caches or (self._limits.rounds_alike and not recurrent):
            return ()
        tail = len(sequence.tokens) - (TAIL_TOKENS if recurrent else 1)
        if tail < BLOCK_TOKENS or tail <= match.length:
            return ()
        branches = match.length + _LEAST_BRANCH_GAIN <= match.known <= tail - TAIL_TOKENS
        return (match.known, tail) if branches and recurrent else (tail,)

    def _has_room(self, batch: Batch, room: int, sequence: Sequence) -> bool:
        fits = batch.header_bytes + _header_bytes(sequence) <= self._limits.header_bytes
        return fits and batch.prompt_tokens < room

    def _add_chunk(self, batch: Batch, sequence: Sequence, stop: int) -> None:
        start = sequence.fed
        if start in sequence.cuts:
            self.tables.take_snapshot(sequence, batch)
        tables = sequence.tables | {FULL: sequence.tables[FULL][: blocks_for(stop)]}
        batch.sequences.append(sequence)
        batch.chunks.append(Chunk(sequence.tokens[start:stop], start, tables))
        batch.prompt_tokens += stop - start
        batch.header_bytes += _header_bytes(sequence)
        sequence.fed = stop

    def _grow(self, sequence: Sequence, stop: int, batch: Batch) -> bool:
        """Takes blocks up to `stop`, preempting the youngest sequences. Returns False if it must wait."""
        while group := self.tables.short_group(sequence, stop):
            youngest = next(reversed(self._running))
            blocks_may_return = self._leaving or (group == WINDOWED and (self._in_flight or batch.chunks))
            if blocks_may_return or self._draft_chunks.rejected or youngest is sequence:
                return False
            self._draft_chunks.rewind(youngest)
            youngest.lacks_token = youngest.fed == len(youngest.tokens)
            self._stop(youngest)
            self._waiting.appendleft(youngest)
            self.preemptions += 1
        self.tables.grow(sequence, stop)
        return True

    def _stop(self, sequence: Sequence) -> None:
        sequence.running = False
        del self._running[sequence]
        self._prefilling.pop(sequence, None)
        if sequence.fed < len(sequence.tokens) and sequence in self._ready:
            self._ready.remove(sequence)
        if sequence.in_flight:
            self._leaving += 1
            sequence.settle_at = sequence.fed
        else:
            self._close(sequence)

    def _close(self, sequence: Sequence) -> None:
        self.tables.close(sequence)
        self._may_admit = True


def _chunk_end(sequence: Sequence, start: int, room: int) -> int:
    return min(start + room, len(sequence.tokens), *(cut for cut in sequence.cuts if cut > start))


def _header_bytes(sequence: Sequence) -> int:
    return sequence.sample_request_bytes + blocks_for(len(sequence.tokens)) * TABLE_BYTES_PER_BLOCK


def _is_computing(leader: Sequence | None) -> bool:
    """Says whether it has yet to get through the tokens that it was admitted with."""
    return bool(leader and leader.running and leader.caches and leader.done < leader.prefill_end)
