"""Weights stay on a torch device as the bytes of the file, and are expanded a slab at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from pipe.backends.backend import OnLoaded, Storage
from pipe.backends.torch.dequantize import dequantize
from pipe.backends.torch.sizes import SLAB_VALUES
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import aligned_bytes, block_bytes
from pipe.formats.io.tensor_files import TensorFiles
from pipe.program.batch import Chunk
from pipe.program.ops import Embed, Experts, Projection
from pipe.program.program import Program


class Weights:
    """This holds a stage's tensors, and multiplies by them."""

    def __init__(self, program: Program, device: torch.device, on_loaded: OnLoaded, storage: Storage) -> None:
        self._device, self._cache = device, storage.cache
        self.resident = {layer: op.resident for layer, op in program.shared_layers.items()}
        self._paged: dict[str, torch.Tensor] = {}  # the one expert that is in hand, by the name of its stack
        self._bytes: dict[str, torch.Tensor] = {}
        self._tables = TensorFiles([op.table for op in program.lookups_on_demand], storage.reads)
        for tensor in program.tensors:
            blocks = aligned_bytes(block_bytes(tensor.offset, tensor.nbytes))
            data = TensorFiles([tensor], storage.reads).load(tensor, 0, tensor.nbytes, blocks)
            self._bytes[tensor.name] = torch.from_numpy(data).reshape(*tensor.shape[:-1], -1).to(device)
            on_loaded(tensor.nbytes)

    def vector(self, tensor: Tensor) -> torch.Tensor:
        return dequantize(self._bytes[tensor.name].reshape(1, -1), tensor.type).reshape(-1, *tensor.shape[1:])

    def look_up(self, op: Embed, chunks: Sequence[Chunk]) -> torch.Tensor:
        numbers, table = op.rows(chunks), op.table
        if op.on_demand:
            data = np.empty((len(numbers), table.nbytes // table.shape[0]), np.uint8)
            self._tables.read_rows(table, numbers, data)
            rows = torch.from_numpy(data).to(self._device)
        else:
            rows = self._bytes[table.name][torch.from_numpy(numbers).to(self._device)]
        return dequantize(rows, table.type).reshape(-1, op.out.width)

    def experts(self, op: Experts, uses: list[int], tokens: int) -> Iterator[tuple[int, int]]:
        """Yields each used expert that the op computes, in any order, with its slot for `project`.

        A paged one can be used only during its turn.
        """
        if op.resident or not op.paged:
            held = list(op.resident or range(op.count))
            if self._cache and self._device.type == "cuda":
                in_vram = np.zeros((1, op.count), np.int32)
                in_vram[0, held] = np.take(uses, held)
                self._cache.count_in_vram(np.array([op.layer], np.int32), in_vram, tokens)
            yield from ((expert, slot) for slot, expert in enumerate(held) if uses[expert])
            return
        assert self._cache
        for expert, parts in self._cache.copies(op.layer, uses, tokens):
            self._paged = {
                stack.name: torch.from_numpy(part).reshape(stack.shape[1], -1).to(self._device)
                for stack, part in zip(op.mlp.weights, parts, strict=True)
            }
            yield expert, expert

    def project(self, x: torch.Tensor, projection: Projection, slot: int | None = None) -> torch.Tensor:
        weight, which = projection.weight, () if slot is None else slot
        rows = self._bytes[weight.name][which] if weight.name in self._bytes else self._paged[weight.name]
        slabs = rows.split(max(SLAB_VALUES // weight.shape[-1], 1))
        y = torch.cat([x @ dequantize(slab, weight.type).T for slab in slabs], dim=1)
        if projection.scale:
            y *= self.vector(projection.scale)[which]
        return y + self.vector(projection.bias)[which] if projection.bias else y
