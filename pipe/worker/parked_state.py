"""A stage parks its layers' KV and recurrent state in RAM and on disk, and restores it when it is told to."""

from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from pipe.backends.backend import StateStore
from pipe.formats.io.direct import Bytes
from pipe.protocol.parking import BlockTransfer, TransferReport, Transfers, group_of
from pipe.worker.state_files import StateFiles

WAIT_SECONDS = 0.005  # for the disk, while no stream runs
_BYTES_PER_ENTRY = 1024  # besides the state, here and in the coordinator's index


class ParkedState:
    """This holds one stage's parked state. It never waits for the disk while a stream could run."""

    def __init__(
        self,
        store: StateStore,
        block_bytes: Mapping[str, int],
        ram_bytes: int,
        files: StateFiles | None,
        *,
        lists: bool,
    ) -> None:
        """Takes the most RAM to use. One stage `lists` its files for the coordinator."""
        self._store, self._block_bytes, self._files = store, block_bytes, files
        self._room, self._lists = ram_bytes, lists
        self._ram: OrderedDict[bytes, Bytes] = OrderedDict()  # the next to go first
        # This piece of a restore and the next. A later stage may be slower, and then it is asked for again.
        self._fetched: dict[bytes, Future[Bytes | None]] = {}

    def transfer(self, transfers: Transfers, before: TransferReport | None) -> TransferReport:
        """Makes the moves, and returns the report of the stages up to this one."""
        before = before or TransferReport(len(transfers.saves), len(transfers.restores))
        files, wanted = self._files, [key for key, _ in transfers.restores]
        if wanted or transfers.waits:
            self._fetched = {
                key: self._fetched[key] for key in (*wanted, *transfers.upcoming) if key in self._fetched
            }
        for key in wanted:  # first, so that what is parked takes their place and not that of the next ones
            self._fetch(key)
        for each in transfers.parks:
            self._park(each)
        for key in (*wanted, *(key for key in transfers.upcoming if key not in self._ram)):
            self._fetch(key)
        saved = next((n for n, each in enumerate(transfers.saves) if not self._save(each)), before.saved)
        if files and transfers.waits:
            reads: list[Future[Any]] = [self._fetched[key] for key in wanted if key in self._fetched]
            wait(reads if wanted else files.writes, WAIT_SECONDS)
        missing = [key for key in wanted if key in before.missing or self._is_missing(key)]
        restored = next(
            (n for n, each in enumerate(transfers.restores[: before.restored]) if not self._restore(each)),
            before.restored,
        )
        for key in missing:
            self._fetched.pop(key, None)
        return TransferReport(
            min(saved, before.saved),
            restored,
            missing,
            before.writing or bool(files and files.writes),
            files.more_keys() if files and transfers.lists and self._lists else (),
            before.warning or (files.take_warning() if files else ""),
        )

    def close(self) -> None:
        if self._files:
            self._files.close()
        self._ram, self._fetched = OrderedDict(), {}

    def _park(self, transfer: BlockTransfer) -> None:
        key, files = transfer.key, self._files
        size = self._block_bytes[group_of(key)] + _BYTES_PER_ENTRY
        if key not in self._ram:
            self._make_room(size)
            if size <= self._room:
                self._ram[key] = self._read(transfer)
                self._room -= size
        if key in self._ram:
            self._ram.move_to_end(key)
        if files and files.has_room(urgent=True):
            files.save(key, lambda: self._ram[key] if key in self._ram else self._read(transfer))

    def _make_room(self, size: int) -> None:
        while self._room < size and self._ram:
            self._room += self._ram.popitem(last=False)[1].size + _BYTES_PER_ENTRY

    def _save(self, transfer: BlockTransfer) -> bool:
        if not (self._files and self._files.has_room(urgent=False)):
            return False
        self._files.save(transfer.key, lambda: self._read(transfer))
        return True

    def _read(self, transfer: BlockTransfer) -> Bytes:
        group = group_of(transfer.key)
        content = np.empty(self._block_bytes[group], np.uint8)
        self._store.read_state(group, transfer.block, content)
        return content

    def _fetch(self, key: bytes) -> None:
        if key in self._ram:
            self._ram.move_to_end(key, last=False)  # the KV cache is about to have it
            self._fetched[key] = Future()
            self._fetched[key].set_result(self._ram[key])
        elif key not in self._fetched and self._files and (reading := self._files.load(key)):
            self._fetched[key] = reading

    def _is_missing(self, key: bytes) -> bool:
        return not (fetched := self._fetched.get(key)) or (fetched.done() and fetched.result() is None)

    def _restore(self, transfer: BlockTransfer) -> bool:
        fetched = self._fetched.get(transfer.key)
        if not (fetched and fetched.done()) or (content := fetched.result()) is None:
            return False
        self._store.write_state(group_of(transfer.key), transfer.block, content)
        return True
