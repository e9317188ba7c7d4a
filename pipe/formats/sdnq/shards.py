"""Writing a safetensors file whose tensors arrive in bands, some of them to be transposed."""

import json
import math
import os
from collections.abc import Sequence

import numpy as np

from pipe.formats.safetensors import DTYPES
from pipe.formats.sdnq.quantize import Band, Output


class Shard:
    def __init__(self, outputs: Sequence[Output]) -> None:
        self.outputs = {output.name: output for output in outputs}
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._starts: dict[str, int] = {}
        self._written = dict.fromkeys(self.outputs, 0)  # bytes, or of a transposed tensor its columns
        self.data_bytes = 0
        # The format allows no gaps, so only this order keeps every tensor aligned.
        for name, kind, shape, _ in sorted(outputs, key=lambda output: -DTYPES[output.type].block_bytes):
            start = self._starts[name] = self.data_bytes
            self.data_bytes += DTYPES[kind].nbytes(math.prod(shape))
            entries[name] = {"dtype": kind, "shape": shape, "data_offsets": (start, self.data_bytes)}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.file_bytes = len(self._header) + self.data_bytes

    def write_header(self, descriptor: int) -> None:
        _write(descriptor, np.frombuffer(self._header, np.uint8), 0)

    def write(self, descriptor: int, band: Band) -> None:
        output, done = self.outputs[band.name], self._written[band.name]
        origin, size = len(self._header) + self._starts[band.name], band.values.itemsize
        if not output.transposed:
            _write(descriptor, band.values, origin + done)
            self._written[band.name] += band.values.nbytes
        elif len(band.values) == output.shape[1]:
            _write(descriptor, band.values.T, origin)
        else:
            for row, values in enumerate(np.ascontiguousarray(band.values.T)):
                _write(descriptor, values, origin + (row * output.shape[1] + done) * size)
            self._written[band.name] += len(band.values)


def _write(descriptor: int, values: np.ndarray, offset: int) -> None:
    left = np.ascontiguousarray(values).data.cast("B")
    while left:
        count = os.pwrite(descriptor, left, offset)
        left, offset = left[count:], offset + count
