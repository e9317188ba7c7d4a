"""An SDNQ checkpoint's tensors lie in a virtual file, which repacks them for the kernels on each read."""

import sys
import threading
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pipe.errors import InputError
from pipe.formats.cache import cached_file
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.checksums import require_same_start
from pipe.formats.io.direct import Bytes, FileStamp, ReadPolicy, block_bytes, forget
from pipe.formats.sdnq.forms import Form
from pipe.formats.sdnq.grids import STEP_VALUES
from pipe.progress import progress
from pipe.units import ceil_div

# Raise this whenever the same checkpoint would give other bytes.
LAYOUT_VERSION = 1

_WRITE_BYTES = 8 << 20
# Each maker holds a few times STEP_VALUES in floats, so their number bounds the memory.
_MAKERS = threading.BoundedSemaphore(2)


class Image:
    """This is the virtual file of one checkpoint.

    Routed experts come first, so that a copy of its start is all that the expert cache needs.
    """

    def __init__(self, folder: Path, path: Path, forms: Sequence[Form], stamps: Sequence[FileStamp]) -> None:
        self._folder, self._stamps = folder, {Path(stamp.path): stamp for stamp in stamps}
        self._forms = sorted(forms, key=lambda form: not _is_experts(form))
        self._tensors: list[Tensor] = []
        end = self._experts_end = 0
        for form in self._forms:
            self._tensors.append(Tensor(form.name, form.shape, form.type, path, end))
            end += block_bytes(0, self._tensors[-1].nbytes)
            if _is_experts(form):
                self._experts_end = end
        placed = {tensor.name: tensor for tensor in self._tensors}
        self.tensors = {form.name: placed[form.name] for form in forms}

    def fill(self, offset: int, out: Bytes, tight: bool = False) -> None:
        index, end = (
            bisect_right(self._tensors, offset, key=lambda tensor: tensor.offset) - 1,
            offset + len(out),
        )
        files: set[Path] = set()
        try:
            while index < len(self._tensors) and (tensor := self._tensors[index]).offset < end:
                start = max(offset - tensor.offset, 0)
                room = out[tensor.offset + start - offset :][: block_bytes(0, tensor.nbytes) - start]
                size = min(len(room), max(tensor.nbytes - start, 0))
                _make(self._forms[index], start, room[:size])
                room[size:] = 0
                files |= self._forms[index].files
                index += 1
            for path in files:
                stamp = self._stamps[path]
                self._stamps[path] = require_same_start(stamp, stamp.size, ReadPolicy(False, tight))
                if tight:
                    forget(path)
        except InputError as error:
            raise OSError(str(error)) from None

    def experts_file(self) -> Path:
        layout = [(each.name, each.type.name, each.shape) for each in self._tensors]
        identity = ascii((LAYOUT_VERSION, layout))
        return cached_file(self._folder, "experts", identity, self._experts_end, self._write_experts)

    def _write_experts(self, path: Path, file: BinaryIO) -> None:
        print(
            "The expert cache reads straight from disk, so the routed experts are laid out once, "
            f"with the same values, in {path} ({self._experts_end:,} bytes)",
            file=sys.stderr,
        )
        buffer = np.empty(_WRITE_BYTES, np.uint8)
        with progress("laying out experts", self._experts_end) as advance:
            for offset in range(0, self._experts_end, _WRITE_BYTES):
                piece = buffer[: self._experts_end - offset]
                try:
                    self.fill(offset, piece)
                except OSError as error:  # not to be taken for a failure to write
                    raise InputError(str(error)) from None
                advance(file.write(piece.data))


def _is_experts(form: Form) -> bool:
    return form.name.endswith("_exps.weight")


def _make(form: Form, start: int, out: Bytes) -> None:
    """Fills `out` with the tensor's bytes from `start` on, which need not be those of whole rows."""
    row_bytes, step = form.type.nbytes(form.shape[-1]), max(STEP_VALUES // form.shape[-1], 1)
    done, end = 0, ceil_div(start + len(out), row_bytes)
    while done < len(out):
        first, skipped = divmod(start + done, row_bytes)
        with _MAKERS:
            rows = np.ascontiguousarray(form.make(range(first, min(first + step, end))))
            made = rows.reshape(-1).view(np.uint8)[skipped:][: len(out) - done]
            out[done : done + len(made)] = made
        done += len(made)
