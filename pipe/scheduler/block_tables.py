"""A sequence's block tables say where its state lies in the paged KV cache and the other state groups.

State is offered for reuse only after the micro-batch that wrote it has come back sound.
"""

from collections.abc import Mapping

from pipe.program.batch import BLOCK_TOKENS, DROPPED, FULL, RECURRENT, WINDOWED, StateCopy, Window, blocks_for
from pipe.scheduler.block_pool import BlockPool
from pipe.scheduler.parking import Parking
from pipe.scheduler.prefix_cache import PrefixCache, PrefixMatch
from pipe.scheduler.restoring import Restorer
from pipe.scheduler.sequence import Batch, Sequence, Snapshot


class StateTables:
    """This changes the tables: what a sequence shares, takes, drops and leaves for prefix caching."""

    def __init__(self, blocks: Mapping[str, int], window: Window | None, parking: Parking | None) -> None:
        self.pools = {group: BlockPool(count) for group, count in blocks.items()}
        self._window = window
        self._cache = PrefixCache(self.pools, window, parking)
        self.restorer = Restorer(parking, self._cache, self.pools, window) if parking else None
        self._paged_groups = [group for group in blocks if group != RECURRENT]

    def match(self, sequence: Sequence) -> PrefixMatch:
        if not sequence.caches:
            return PrefixMatch()
        return self._cache.match(sequence.tokens, sequence.most_reused, sequence.scope)

    def open(self, sequence: Sequence, match: PrefixMatch, stop: int, batch: Batch) -> bool:
        """Gives a sequence the matched state, and room for a first chunk of `batch` up to `stop`.

        Returns False, changing nothing, if blocks are short. The windowed group is taken chunk by chunk.
        """
        whole = match.length // BLOCK_TOKENS
        shared = {group: self._shared_table(group, match) for group in self.pools}
        ends = {FULL: len(sequence.tokens), WINDOWED: stop, RECURRENT: stop}
        lacking = {group: blocks_for(ends[group], group) - len(table) for group, table in shared.items()}
        for group, pool in self.pools.items():
            if not pool.has_room(lacking[group], shared[group]):
                return False

        # Copies run before the batch's layers, so a source may be evicted here, even to be its own target.
        sources = dict(match.path[whole].blocks) if match.length % BLOCK_TOKENS else {}
        if match.snapshot is not None:
            sources[RECURRENT] = match.snapshot
        for group, pool in self.pools.items():
            for block in shared[group]:
                if block != DROPPED:
                    pool.share(block)
            if group in sources:
                pool.touch(sources[group])
        own = {group: [self._cache.take(group) for _ in range(count)] for group, count in lacking.items()}
        batch.copies += [
            StateCopy(group, source, own[group][0])
            for group, source in sources.items()
            if source != own[group][0]
        ]
        sequence.tables = {group: shared[group] + own[group] for group in self.pools}
        sequence.path = list(match.path[:whole])
        sequence.fed = sequence.done = sequence.settle_at = match.length
        return True

    def short_group(self, sequence: Sequence, stop: int) -> str | None:
        """Returns a group that has too few blocks for a sequence to grow to `stop` tokens."""
        for group in self._paged_groups:
            if blocks_for(stop) - len(sequence.tables[group]) > self.pools[group].available:
                return group
        return None

    def grow(self, sequence: Sequence, stop: int) -> None:
        for group in self._paged_groups:
            table = sequence.tables[group]
            if added := [self._cache.take(group) for _ in range(len(table), blocks_for(stop))]:
                sequence.tables = sequence.tables | {group: table + added}

    def shrink(self, sequence: Sequence, length: int) -> list[tuple[str, int]]:
        """Goes back to `length` tokens. Returns the blocks to release."""
        kept = blocks_for(length)
        tables = {group: sequence.tables[group][:kept] for group in self._paged_groups}
        loose = [(group, block) for group in tables for block in sequence.tables[group][kept:]]
        sequence.tables = sequence.tables | tables
        return loose

    def take_snapshot(self, sequence: Sequence, batch: Batch) -> None:
        if RECURRENT not in self.pools:
            return
        if self.pools[RECURRENT].available:
            block = self._cache.take(RECURRENT)
            batch.copies.append(StateCopy(RECURRENT, sequence.tables[RECURRENT][0], block))
            batch.snapshots.append(Snapshot(sequence, sequence.fed, block))
        elif sequence.caches and sequence.done == sequence.fed:
            self._store(sequence)
            self._cache.park_state(
                sequence.path, sequence.tokens, sequence.done, sequence.tables[RECURRENT][0]
            )

    def keep_snapshot(self, snapshot: Snapshot) -> None:
        sequence, length, block = snapshot
        if sequence.caches and length >= BLOCK_TOKENS:
            self._store(sequence)
            self._cache.store_snapshot(sequence.path, sequence.tokens, length, block)
        self.pools[RECURRENT].release(block)

    def settle(self, sequence: Sequence) -> None:
        """Offers what has come back for reuse, and drops the windowed blocks that no later row can see."""
        self._store(sequence)
        self._pass_points(sequence)
        if self._window:
            table = sequence.tables[WINDOWED]
            unseen = self._window.first_visible(sequence.done) // BLOCK_TOKENS
            if unseen and table[unseen - 1] != DROPPED:
                self.pools[WINDOWED].release_table(table[:unseen])
                sequence.tables = sequence.tables | {WINDOWED: [DROPPED] * unseen + table[unseen:]}

    def close(self, sequence: Sequence) -> None:
        """Releases a sequence with nothing in flight. Its recurrent block becomes a snapshot of its end."""
        self._store(sequence)
        if RECURRENT in self.pools:
            self.keep_snapshot(Snapshot(sequence, sequence.done, sequence.tables[RECURRENT][0]))
        self._pass_points(sequence)
        if sequence.caches:
            self._cache.make_resumable(sequence.path, sequence.tokens, sequence.done)
        self._cache.renew(sequence.path)
        for group in self._paged_groups:
            self.pools[group].release_table(
                sequence.tables[group][::-1]
            )  # so that it is evicted from its end
        sequence.tables, sequence.path, sequence.fed, sequence.done = {}, [], 0, 0

    def _shared_table(self, group: str, match: PrefixMatch) -> list[int]:
        if group == RECURRENT:
            return []
        whole, first = match.length // BLOCK_TOKENS, 0
        if group == WINDOWED and self._window:
            first = self._window.first_visible(match.length) // BLOCK_TOKENS
        return [DROPPED] * first + [node.blocks[group] for node in match.path[first:whole]]

    def _store(self, sequence: Sequence) -> None:
        if sequence.caches and sequence.done >= BLOCK_TOKENS:
            self._cache.store(sequence.path, sequence.tokens, sequence.done, sequence.tables, sequence.scope)

    def _pass_points(self, sequence: Sequence) -> None:
        while sequence.caches and sequence.points and sequence.points[0] <= sequence.done:
            self._cache.make_resumable(sequence.path, sequence.tokens, sequence.points[0])
            sequence.points = sequence.points[1:]
