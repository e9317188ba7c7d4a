"""This brings a waiting sequence's parked prefix back into the prefix cache, a piece with each micro-batch.

The sequence is then admitted like any other. State counts as restored only once every stage has it.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import NamedTuple

from pipe.program.batch import BLOCK_TOKENS, DROPPED, FULL, RECURRENT, WINDOWED, Window, blocks_for
from pipe.protocol.parking import (
    MAX_RESTORES,
    RESTORE_BYTES,
    BlockTransfer,
    TransferReport,
    Transfers,
    digest_after,
    group_of,
    root_digest,
    state_key,
)
from pipe.scheduler.block_pool import BlockPool
from pipe.scheduler.parking import Parking, Place
from pipe.scheduler.prefix_cache import PrefixCache, PrefixNode
from pipe.scheduler.sequence import Batch, Sequence

_MOST_RESTORES = 32  # for one admission; each miss, and each eviction meanwhile, takes another
_MOST_PIECES_IN_A_ROW = 64  # after which long prompts get a micro-batch
MOST_FRUITLESS_PIECES = 2000  # in a row: at least 10 s of a disk that does not answer


class ParkedPrefix(NamedTuple):
    """This is a prefix whose state is all there, but some of it only parked."""

    length: int
    # Per state group, for each entry of the table: a block of the prefix cache, DROPPED, or a key.
    sources: Mapping[str, list[int | bytes]]


@dataclass(eq=False)
class _Restore:
    sequence: Sequence
    length: int
    tables: dict[str, list[int]]
    left: deque[BlockTransfer]
    parked_tokens: int  # of `length`, those beyond what the prefix cache had
    reserved: list[int] = field(default_factory=list)  # full blocks, for the rest of its prompt
    fruitless: int = 0


class Restorer:
    """This restores one prefix at a time, and puts all moves of state into the micro-batches."""

    def __init__(
        self, parking: Parking, cache: PrefixCache, pools: Mapping[str, BlockPool], window: Window | None
    ) -> None:
        self.restored_tokens = 0
        self._parking, self._cache, self._pools, self._window = parking, cache, pools, window
        self._restore: _Restore | None = None
        self._asking: tuple[Batch, _Restore | None] | None = None  # whose report is awaited
        self._pieces_in_a_row = 0

    @property
    def sequence(self) -> Sequence | None:
        return self._restore.sequence if self._restore else None

    @property
    def has_work(self) -> bool:
        parking = self._parking
        return not self._asking and bool(self._restore or parking.is_listing or parking.is_saving)

    @property
    def goes_first(self) -> bool:
        """Says whether long prompts should wait, since a piece behind each of their chunks would crawl."""
        return bool(self._restore) and self._pieces_in_a_row < _MOST_PIECES_IN_A_ROW

    def known_tokens(self, sequence: Sequence) -> int:
        """Returns how far its tokens were seen before, whether or not it could resume there."""
        return BLOCK_TOKENS * len(self._whole_blocks(sequence)[2]) if sequence.caches else 0

    def find(self, sequence: Sequence, cached: int) -> ParkedPrefix | None:
        """Returns the longest prefix that could be restored, if it has a block more than is `cached`."""
        least = cached + BLOCK_TOKENS
        if not sequence.caches or sequence.most_reused < least or sequence.restores == _MOST_RESTORES:
            return None
        path, digests, full = self._whole_blocks(sequence)
        for whole in range(len(full), max(least // BLOCK_TOKENS - 1, 0), -1):
            for tail in self._tails(sequence, whole, digests[whole]):
                length = whole * BLOCK_TOKENS + len(tail)
                others = self._other_sources(path, digests, length, tail) if length >= least else None
                if others is not None:
                    return ParkedPrefix(length, others | {FULL: full[:whole] + others[FULL]})
        return None

    def begin(self, sequence: Sequence, prefix: ParkedPrefix, cached: int) -> bool:
        """Takes the blocks for a prefix. Returns False, changing nothing, if the sequence would not fit."""
        shared = {
            group: [source for source in sources if isinstance(source, int) and source != DROPPED]
            for group, sources in prefix.sources.items()
        }
        for group, pool in self._pools.items():
            lacking = sum(isinstance(source, bytes) for source in prefix.sources[group])
            if group == FULL:
                lacking = blocks_for(len(sequence.tokens)) - len(shared[group])
            if not pool.has_room(lacking, shared[group]):
                return False
        for group, blocks in shared.items():
            for block in blocks:
                self._pools[group].share(block)
        restore = self._restore = _Restore(sequence, prefix.length, {}, deque(), prefix.length - cached)
        # KV of full attention comes last, since only that is of use without the rest.
        for group in sorted(self._pools, key=lambda group: group == FULL):
            table = restore.tables[group] = []
            for source in prefix.sources[group]:
                table.append(source if isinstance(source, int) else self._cache.take(group))
                if isinstance(source, bytes):
                    restore.left.append(BlockTransfer(source, table[-1]))
        rest = blocks_for(len(sequence.tokens)) - len(restore.tables[FULL])
        restore.reserved = [self._cache.take(FULL) for _ in range(rest)]
        sequence.restores += 1
        self._pieces_in_a_row = 0
        return True

    def end(self) -> None:
        """Hands the prefix cache what has been restored, which may not be all."""
        restore, self._restore = self._restore, None
        assert restore
        sequence, tables, length = restore.sequence, restore.tables, restore.length
        path: list[PrefixNode] = []
        if restore.left:
            empty = sum(group_of(key) == FULL for key, _ in restore.left)
            length = min(len(tables[FULL]) - empty, length // BLOCK_TOKENS) * BLOCK_TOKENS
            self._cache.store(path, sequence.tokens, length, {FULL: tables[FULL]}, sequence.scope)
        else:
            self._cache.store(path, sequence.tokens, length, tables, sequence.scope)
            self._cache.make_resumable(path, sequence.tokens, length)
            if RECURRENT in tables:
                self._cache.store_snapshot(path, sequence.tokens, length, tables[RECURRENT][0])
        if not restore.left or len(tables) == 1:
            self.restored_tokens += max(restore.parked_tokens - (restore.length - length), 0)
        for group, table in (*tables.items(), (FULL, restore.reserved)):
            self._pools[group].release_table(reversed(table))

    def add_transfers(self, batch: Batch, *, waits: bool) -> None:
        """Completes a micro-batch that is about to be sent. It may have no chunk."""
        self._pieces_in_a_row = self._pieces_in_a_row + self.has_work if self.goes_first else 0
        if not self.has_work:
            if parks := self._parking.before_writing(_written(batch)):
                batch.transfers = Transfers(parks)
            return
        self._asking = batch, self._restore
        # A copy's source may have been evicted since, and stages restore before they copy.
        sources = {(group, source) for group, source, _ in batch.copies}
        restores = list(
            takewhile(lambda each: (group_of(each.key), each.block) not in sources, self._piece(0))
        )
        upcoming = [key for key, _ in self._piece(len(restores))]
        places = [*_written(batch), *((group_of(key), block) for key, block in restores)]
        parks = self._parking.before_writing(places, (key for key, _ in restores))
        saves, lists = self._parking.next_saves(), self._parking.is_listing
        batch.transfers, batch.restoring = (
            Transfers(parks, saves, restores, upcoming, lists, waits),
            self.sequence,
        )

    def absorb(self, batch: Batch, report: TransferReport | None) -> bool:
        """Takes the report of a micro-batch, if it came through. Returns whether more may be admitted."""
        if not self._asking or self._asking[0] is not batch:
            return False
        (_, restore), self._asking = self._asking, None
        if not report:
            return False
        assert batch.transfers
        self._parking.absorb(batch.transfers, report)
        if restore and restore is self._restore:
            for _ in range(report.restored):
                restore.left.popleft()
            restore.fruitless = 0 if report.restored else restore.fruitless + 1
            if gives_up := restore.fruitless == MOST_FRUITLESS_PIECES:
                restore.sequence.restores = _MOST_RESTORES
            if report.missing or gives_up or not restore.left:
                self.end()
                return True
        return batch.transfers.lists

    def _whole_blocks(self, sequence: Sequence) -> tuple[list[PrefixNode], list[bytes], list[int | bytes]]:
        """Returns its cached nodes, the digest after so many blocks, and the sources of their full KV."""
        tokens = sequence.tokens
        path = self._cache.whole_blocks(tokens, sequence.most_reused, sequence.scope)
        digests = [root_digest(sequence.scope), *(node.digest for node in path)]
        full: list[int | bytes] = [node.blocks[FULL] for node in path]
        for start in range(len(path) * BLOCK_TOKENS, sequence.most_reused - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            digest = digest_after(digests[-1], tokens[start : start + BLOCK_TOKENS])
            if (key := state_key(FULL, digest)) not in self._parking:
                break
            digests.append(digest)
            full.append(key)
        return path, digests, full

    def _piece(self, start: int) -> list[BlockTransfer]:
        piece: list[BlockTransfer] = []
        size = 0
        for each in islice(self._restore.left if self._restore else (), start, start + MAX_RESTORES):
            size += self._parking.limits.block_bytes.get(group_of(each.key), 0)
            if piece and size > RESTORE_BYTES:
                break
            piece.append(each)
        return piece

    def _tails(self, sequence: Sequence, whole: int, digest: bytes) -> list[list[int]]:
        """Returns the tokens past `whole` blocks at which it might resume, most first."""
        start = whole * BLOCK_TOKENS
        counts = sorted({0, *self._parking.tails_after(state_key(FULL, digest))}, reverse=True)
        return [
            sequence.tokens[start : start + count]
            for count in counts
            if start + count <= sequence.most_reused
        ]

    def _other_sources(
        self, path: list[PrefixNode], digests: list[bytes], length: int, tail: list[int]
    ) -> dict[str, list[int | bytes]] | None:
        """Returns the sources of all but the whole blocks of full attention, or None if one is lacking."""
        whole = length // BLOCK_TOKENS
        sources: dict[str, list[int | bytes]] = {
            group: [state_key(group, digests[whole], tail)] if tail or group == RECURRENT else []
            for group in self._pools
        }
        if any(
            key not in self._parking for keys in sources.values() for key in keys if isinstance(key, bytes)
        ):
            return None
        if self._window:
            first, window = self._window.first_visible(length) // BLOCK_TOKENS, []
            for index in reversed(range(first, whole)):
                block = path[index].blocks.get(WINDOWED) if index < len(path) else None
                if block is None and (key := state_key(WINDOWED, digests[index + 1])) not in self._parking:
                    return None
                window.append(key if block is None else block)
            sources[WINDOWED][:0] = [DROPPED] * first + window[::-1]
        return sources


def _written(batch: Batch) -> Iterator[Place]:
    """Yields the blocks whose state a micro-batch may destroy. A decode within its block only appends."""
    for group, _, target in batch.copies:
        yield group, target
    decodes, prompts = batch.chunks[: batch.decodes], batch.chunks[batch.decodes :]
    entering = [each for each in decodes if len(each.tables[FULL]) > blocks_for(each.start)]
    for chunk in entering + prompts:
        for group, table in chunk.tables.items():  # to its end, as an MTP head writes past the chunk
            first = 0 if group == RECURRENT else chunk.start // BLOCK_TOKENS
            yield from ((group, block) for block in table[first:])
