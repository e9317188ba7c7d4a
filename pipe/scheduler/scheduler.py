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
    tokens_before,
    window_blocks,
)
from pipe.protocol.parking import TransferReport
from pipe.protocol.sizes import TABLE_BYTES_PER_BLOCK
from pipe.scheduler.block_tables import StateTables
from pipe.scheduler.draft_chunks import DraftChunks, Drafts
from pipe.scheduler.parking import Parking, ParkingLimits
from pipe.scheduler.prefix_cache import PrefixMatch, common_length
from pipe.scheduler.resume_points import chunk_cuts, resume_points
from pipe.scheduler.sequence import Batch, Sequence
from pipe.units import ceil_div

_MOST_LEADERS = 2  # one to compute a shared start, and one to take a snapshot at its end
_MOST_OVERTAKES = 16  # by younger requests, before one that waits holds them all back
_SHORTEST = 2 * BLOCK_TOKENS  # prompts of fewer tokens count as this long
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
    most_tentative: int = sys.maxsize  # the rows of a sequence that can be rolled back
    lookahead: int = 0  # positions past a decode that an MTP head may write
    rounds_alike: bool = True  # whether a row has the same bits in any micro-batch
    queues_prefill: bool = True  # whether one more micro-batch than there are workers is worth sending
    parking: ParkingLimits | None = None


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
        self.parking = Parking(limits.parking) if limits.parking else None
        self.tables = StateTables(limits.blocks, limits.window, self.parking)
        self._restorer = self.tables.restorer
        self.preemptions = 0
        self._limits = limits
        self._draft_chunks = DraftChunks(
            self.tables, limits.rows_with_drafts, limits.header_bytes, limits.most_tentative
        )
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, None] = {}  # oldest first
        self._prefilling: dict[Sequence, None] = {}  # those of them that do not decode yet
        self._ready: deque[Sequence] = deque()  # those with a new token to feed
        self._leaving = 0  # no longer running, but stages may still write to their blocks
        self._in_flight = 0
        self._may_admit = False  # something has changed since the queue was last looked at
        self._prefill_is_due = False  # the last micro-batch's decodes left them little or no room
        self._tokens_out_of_turn = 0  # of prompts that overtook, less those that have gone in turn since

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def decoding(self) -> int:
        return len(self._running) - len(self._prefilling)

    @property
    def restored_tokens(self) -> int:
        return self._restorer.restored_tokens if self._restorer else 0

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
            if self._restorer and self._restorer.sequence is sequence:
                self._restorer.end()
        self._may_admit = True

    def next_batch(self, drafts: Drafts | None = None) -> Batch | None:
        """Returns the next micro-batch, or None until the scheduler is told something new."""
        if not self._has_slot():
            return None
        share = min(ceil_div(self.decoding, self.pace.micro_batches), self._limits.micro_batch_tokens)
        batch = (self._fill(0) if self._prefill_is_due else None) or self._fill(share, drafts)
        if batch and self._limits.lookahead:
            self._look_ahead(batch)
        if restorer := self._restorer:
            if not batch and restorer.has_work and not self._in_flight:
                batch = Batch()
            if batch:
                restorer.add_transfers(batch, waits=not (batch.chunks or self.decoding))
        self._in_flight += bool(batch)
        return batch

    def retire(
        self, batch: Batch, broken: Iterable[Sequence] = (), report: TransferReport | None = None
    ) -> None:
        """Takes a micro-batch back. The state of `broken` sequences is wrong, and the caller removes them."""
        self._in_flight -= 1
        for sequence in broken:
            sequence.caches = False
        for snapshot in batch.snapshots:
            self.tables.keep_snapshot(snapshot)
        for sequence, chunk in zip(batch.sequences, batch.chunks, strict=True):
            if sequence in batch.draft_chunks:
                self._draft_chunks.retire(sequence, chunk.stop)
            else:
                sequence.done += len(chunk.tokens)
            if sequence.done >= sequence.settle_at:
                self._settle(sequence)
        self._may_admit |= bool(batch.prompt_tokens)
        if self._restorer and batch.transfers:
            self._may_admit |= self._restorer.absorb(batch, report)

    def _has_slot(self) -> bool:
        limits = self._limits
        # A queued micro-batch keeps the first stage busy during prefill, but would only delay decodes.
        most = limits.slots if limits.queues_prefill else limits.workers
        if len(self._running) > len(self._prefilling):
            most = self.pace.micro_batches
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
        if self._prefilling or self._may_admit:
            self._add_prompts(batch, room, admits=all_grew and self._may_admit)
        crowded = all_grew and (2 * room < allowed or not batch.prompt_tokens)
        self._prefill_is_due = crowded and self._has_prompt_tokens()
        if drafts and all_grew and not batch.prompt_tokens:
            self._draft_chunks.add(batch, drafts)
        return batch if batch.chunks else None

    def _look_ahead(self, batch: Batch) -> None:
        """Gives decodes their next block early, if one can be spared."""
        for index, sequence in enumerate(batch.sequences[: batch.decodes]):
            stop = sequence.fed + self._limits.lookahead
            is_short = sequence.running and blocks_for(stop) > len(sequence.tables[FULL])
            if is_short and not self._waiting and not self.tables.short_group(sequence, stop):
                self.tables.grow(sequence, stop)
                batch.chunks[index] = batch.chunks[index]._replace(tables=sequence.tables)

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
            fed, last = sequence.fed, len(sequence.tokens) - 1  # the same, unless drafts gave NaNs
            size = sequence.sample_request_bytes + (last // BLOCK_TOKENS + 1) * TABLE_BYTES_PER_BLOCK
            if header_bytes + size > most_bytes or rows + last - fed >= most_rows:
                ready.appendleft(sequence)
                break
            if not last % BLOCK_TOKENS and not self._grow(sequence, last + 1, batch):
                stuck.append(sequence)
                continue
            sequences.append(sequence)
            before = tokens_before(sequence.tokens, fed)
            chunks.append(_quick_chunk((sequence.tokens[fed:], fed, sequence.tables, before, 0)))
            sequence.fed = last + 1
            rows += last + 1 - fed
            header_bytes += size
            share -= 1
        ready.extendleft(sequence for sequence in reversed(stuck) if sequence.running)
        batch.decodes, batch.decode_rows, batch.header_bytes = len(chunks), rows, header_bytes
        return not stuck

    def _add_prompts(self, batch: Batch, room: int, *, admits: bool) -> None:
        """Adds chunks of prefill, of the running sequences and of those that can be admitted."""
        begun = dict.fromkeys(each for each in self._prefilling if each.fed < len(each.tokens))
        is_open = self.running < self._limits.parallel and not (self.parking and self.parking.is_listing)
        by_age = [*begun, *(self._waiting if admits and is_open else ())]
        is_in_turn = len(by_age) < 2 or self._tokens_out_of_turn >= self._limits.micro_batch_tokens
        longest = sys.maxsize  # that may still be admitted
        has_overtaken, has_seen_all = False, admits
        for sequence in by_age if is_in_turn else sorted(by_age, key=self._rank):
            before = batch.prompt_tokens
            if not self._has_room(batch, room, sequence):
                has_seen_all = False
                break
            if self._would_delay(sequence, before, room, has_overtaken):
                has_seen_all = False
            elif sequence in begun:
                stop = _chunk_end(sequence, sequence.fed, room - before)
                if sequence.running and self._grow(sequence, stop, batch):  # or it has just been preempted
                    self._add_chunk(batch, sequence, stop)
                else:
                    longest, has_seen_all = 0, False
            elif len(sequence.tokens) <= longest and not self._admit(batch, room, sequence):
                longest = 0 if sequence.overtaken >= _MOST_OVERTAKES else len(sequence.tokens) // 2
            if tokens := batch.prompt_tokens - before:
                passed = [each for each in by_age[: by_age.index(sequence)] if each not in batch.sequences]
                for each in passed:
                    each.overtaken += not each.running
                has_overtaken |= (overtakes := bool(passed) and not is_in_turn)
                self._tokens_out_of_turn = max(
                    self._tokens_out_of_turn + (tokens if overtakes else -tokens), 0
                )
        if has_seen_all:
            self._may_admit = False

    def _would_delay(self, sequence: Sequence, taken: int, room: int, has_overtaken: bool) -> bool:
        """Says whether a prompt is too long to go beside one that has overtaken, or beside a restore."""
        if has_overtaken:
            return self._left(sequence) > min(room - taken, max(taken, 2 * _SHORTEST))
        return bool(self._restorer and self._restorer.goes_first) and self._left(sequence) > room - taken

    def _rank(self, sequence: Sequence) -> int:
        """Puts short prompts first. Those within about a factor of two keep their order."""
        if not sequence.running and sequence.overtaken >= _MOST_OVERTAKES:
            return 0
        return max(self._left(sequence), _SHORTEST).bit_length()

    def _left(self, sequence: Sequence) -> int:
        """Returns how many tokens of its prompt have yet to be sent. For one that waits, that may change."""
        if sequence.running:
            return len(sequence.tokens) - sequence.fed
        if sequence.leader and not _follows(sequence):
            sequence.leader = sequence.uncached = None
        if sequence.uncached is None:
            cached = self.tables.match(sequence).length
            parked = self._restorer.find(sequence, cached) if self._restorer else None
            sequence.uncached = len(sequence.tokens) - (parked.length if parked else cached)
        return sequence.uncached

    def _admit(self, batch: Batch, room: int, sequence: Sequence) -> bool:
        """Starts a waiting sequence, or what it waits for. Returns False if there is no room for it."""
        restorer = self._restorer
        if self.running == self._limits.parallel or sequence.in_flight:
            return False
        if sequence.lacks_token or _follows(sequence) or (restorer and restorer.sequence is sequence):
            return True
        match = self.tables.match(sequence)
        if restorer:
            if parked := restorer.find(sequence, match.length):
                return bool(restorer.sequence) or restorer.begin(sequence, parked, match.length)
            if len(self._limits.blocks) > 1:  # where prompts part, recurrent or windowed state is kept
                match = match._replace(known=max(match.known, restorer.known_tokens(sequence)))
        if self._find_leader(sequence, match):
            sequence.leaders_followed += 1
            return True
        limits, parks = self._limits, restorer is not None
        if limits.lookahead and RECURRENT not in limits.blocks and match.length % BLOCK_TOKENS:
            match = match._replace(length=match.length - 1)  # the head needs that token's hidden state
        sequence.cuts = chunk_cuts(sequence, match, RECURRENT in limits.blocks, limits.rounds_alike, parks)
        sequence.points = resume_points(sequence, match, parks) if parks else ()
        sequence.prefill_end = len(sequence.tokens)
        stop = _chunk_end(sequence, match.length, room - batch.prompt_tokens)
        if not self.tables.open(sequence, match, stop, batch):
            return False
        self._waiting.remove(sequence)
        sequence.running, self._running[sequence], self._prefilling[sequence] = True, None, None
        sequence.uncached, sequence.restores = None, 0
        self._add_chunk(batch, sequence, stop)
        return True

    def _find_leader(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Has it follow one that will soon leave at least a block more of its state in the cache, if any."""
        tokens, stop = sequence.tokens, match.length + BLOCK_TOKENS
        if not sequence.caches or sequence.leaders_followed == _MOST_LEADERS:
            return False
        if stop >= len(tokens) or stop > sequence.reusable:
            return False
        for other in self._prefilling:
            # The first comparison is only a quick way out.
            if other.tokens[stop - 1 : stop] == tokens[stop - 1 : stop] and other.scope == sequence.scope:
                sequence.leader, sequence.shared_tokens = other, common_length(other.tokens, tokens)
                if sequence.shared_tokens >= stop and _follows(sequence):
                    return True
        sequence.leader = None
        return False

    def _has_room(self, batch: Batch, room: int, sequence: Sequence) -> bool:
        fits = batch.header_bytes + _header_bytes(sequence) <= self._limits.header_bytes
        return fits and batch.prompt_tokens < room

    def _add_chunk(self, batch: Batch, sequence: Sequence, stop: int) -> None:
        start = sequence.fed
        if start in sequence.cuts:
            self.tables.take_snapshot(sequence, batch)
        tables = sequence.tables | {FULL: sequence.tables[FULL][: blocks_for(stop)]}
        batch.sequences.append(sequence)
        batch.chunks.append(Chunk.of(sequence.tokens, start, stop, tables))
        batch.prompt_tokens += stop - start
        batch.header_bytes += _header_bytes(sequence)
        sequence.fed = stop

    def _grow(self, sequence: Sequence, stop: int, batch: Batch) -> bool:
        """Takes blocks up to `stop`, preempting the youngest sequences. Returns False if it must wait."""
        while group := self.tables.short_group(sequence, stop):
            if self._restorer and self._restorer.sequence:
                self._restorer.end()
                self._may_admit = True
                continue
            youngest = next(reversed(self._running))
            blocks_may_return = self._leaving or (group == WINDOWED and (self._in_flight or batch.chunks))
            if blocks_may_return or self._draft_chunks.rejected or youngest is sequence:
                return False
            self._draft_chunks.rewind(youngest)
            youngest.lacks_token = youngest.fed == len(youngest.tokens)
            self._stop(youngest)
            self._waiting.appendleft(youngest)
            youngest.overtaken = _MOST_OVERTAKES  # newcomers would only be preempted in their turn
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


def _follows(sequence: Sequence) -> bool:
    """Says whether its leader has yet to get past the tokens that they share, or through its prompt."""
    leader = sequence.leader
    if not (leader and leader.running and leader.caches):
        return False
    return leader.done < min(sequence.shared_tokens + 1, leader.prefill_end)
