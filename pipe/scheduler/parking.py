"""This tracks the state that stages have parked in RAM or on disk, and tells them what to move.

An evicted block is parked only just before something overwrites it, so the copies are spread over the work
that displaces them. Stages drop parked state by themselves, which shows as a miss when it is asked for.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from pipe.protocol.parking import (
    MAX_PARKS,
    MAX_SAVES,
    BlockTransfer,
    TransferReport,
    Transfers,
    group_of,
    split_key,
)

Place = tuple[str, int]  # a state group, and a block of it


class ParkingLimits(NamedTuple):
    """These are the bounds that a plan sets for parked state."""

    block_bytes: Mapping[str, int]  # per state group, in all stages together
    keys: int  # the most that are remembered
    saved_blocks: int = 0  # of one sequence, that fit the disk; 0 without one


class Parking:
    """This is the index of parked state, with the blocks that have yet to be copied out."""

    def __init__(self, limits: ParkingLimits) -> None:
        self.limits = limits
        self.is_listing = bool(limits.saved_blocks)  # what the disk has is not all known yet
        self._keys: OrderedDict[bytes, None] = OrderedDict()  # oldest first
        self._with_tails: dict[bytes, set[bytes]] = {}  # such keys, by those without the tail
        self._blocks: dict[bytes, int] = {}  # that still hold the state of an evicted or unsaved key
        self._keys_at: dict[Place, list[bytes]] = {}
        self._evicted: set[bytes] = set()
        self._unsaved: OrderedDict[bytes, None] = OrderedDict()
        self._is_writing = False

    def __contains__(self, key: bytes) -> bool:
        return key in self._keys

    @property
    def is_saving(self) -> bool:
        return bool(self._unsaved) or self._is_writing

    def tails_after(self, key: bytes) -> set[int]:
        """Returns by how many tokens, all fewer than a block, other keys go beyond this one."""
        return {split_key(longer)[1] for longer in self._with_tails.get(key, ())}

    def park(self, key: bytes, block: int) -> None:
        """Notes that the prefix cache has given a block up."""
        self._hold(key, block)
        self._evicted.add(key)

    def save(self, key: bytes, block: int) -> None:
        """Queues a block for the disk. If that has it, it only counts as used again."""
        if self.limits.saved_blocks:
            self._hold(key, block)
            self._unsaved[key] = None
            self._unsaved.move_to_end(key)

    def before_writing(self, places: Iterable[Place], wanted: Iterable[bytes] = ()) -> list[BlockTransfer]:
        """Returns what must be parked before these blocks change, and before these keys are restored."""
        if not self._blocks:
            return []
        keys = [key for place in places for key in self._keys_at.get(place, ())]
        keys += [key for key in wanted if key in self._blocks]
        return [BlockTransfer(key, self._release(key)) for key in dict.fromkeys(keys)][:MAX_PARKS]

    def next_saves(self) -> list[BlockTransfer]:
        return [BlockTransfer(key, self._blocks[key]) for key in islice(self._unsaved, MAX_SAVES)]

    def absorb(self, asked: Transfers, report: TransferReport) -> None:
        for key, _ in asked.saves[: report.saved]:
            self._unsaved.pop(key, None)
            if key in self._blocks and key not in self._evicted:
                self._release(key)
        self._forget(report.missing)
        for key in report.listed:
            self._remember(key)
        self.is_listing &= not asked.lists or bool(report.listed)
        self._is_writing = report.writing

    def _hold(self, key: bytes, block: int) -> None:
        if self._blocks.get(key) != block:
            if key in self._blocks:
                self._release(key)
            self._blocks[key] = block
            self._keys_at.setdefault((group_of(key), block), []).append(key)
        self._remember(key)

    def _release(self, key: bytes) -> int:
        place = group_of(key), self._blocks.pop(key)
        self._keys_at[place].remove(key)
        if not self._keys_at[place]:
            del self._keys_at[place]
        self._evicted.discard(key)
        self._unsaved.pop(key, None)
        return place[1]

    def _remember(self, key: bytes) -> None:
        self._keys[key] = None
        self._keys.move_to_end(key)
        head, tail = split_key(key)
        if tail:
            self._with_tails.setdefault(head, set()).add(key)
        if len(self._keys) > self.limits.keys:
            self._forget([next(iter(self._keys))])

    def _forget(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._keys.pop(key, None)
            if siblings := self._with_tails.get(head := split_key(key)[0]):
                siblings.discard(key)
                if not siblings:
                    del self._with_tails[head]
