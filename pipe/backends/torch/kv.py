"""Keys and values are stored by slot: the number of the block times its rows, plus the place in it.

A slot is read only after it was written, so none is cleared, and on a CPU unused ones take no RAM.
"""

import torch
from torch import Tensor

from pipe.program.batch import Capacity
from pipe.program.kv_types import GROUP_DIMS, stored_types
from pipe.program.ops import KvCache
from pipe.units import ceil_div

_LARGEST_HALF = torch.finfo(torch.float16).max


class FloatRows:
    """This stores keys or values as floats."""

    def __init__(self, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> None:
        self._rows = torch.empty(shape, dtype=dtype, device=device)
        self.arrays = [self._rows]

    def write(self, slots: Tensor, rows: Tensor) -> None:
        largest = torch.finfo(self._rows.dtype).max
        self._rows[slots] = rows.clamp(-largest, largest).to(self._rows.dtype)

    def read(self, slots: Tensor, head: int) -> Tensor:
        return self._rows[slots, head].float()


class QuantizedRows:
    """This stores keys or values as q8_0: byte codes, and a float16 scale for each group of dimensions."""

    def __init__(self, shape: tuple[int, int, int], device: torch.device) -> None:
        slots, heads, self._dims = shape
        self._codes = torch.empty(shape, dtype=torch.int8, device=device)
        groups = ceil_div(self._dims, GROUP_DIMS)
        self._scales = torch.empty(slots, heads, groups, dtype=torch.float16, device=device)
        self.arrays = [self._codes, self._scales]

    def write(self, slots: Tensor, rows: Tensor) -> None:
        rows = rows.clamp(-_LARGEST_HALF, _LARGEST_HALF)
        scales = torch.stack([group.abs().amax(-1) for group in rows.split(GROUP_DIMS, -1)], -1) / 127
        inverses = torch.where(scales > 1e-30, 1 / scales, 0)
        self._codes[slots] = (rows * self._spread(inverses)).round().to(torch.int8)
        self._scales[slots] = scales.half()

    def read(self, slots: Tensor, head: int) -> Tensor:
        return self._codes[slots, head] * self._spread(self._scales[slots, head].float())

    def _spread(self, per_group: Tensor) -> Tensor:
        return per_group.repeat_interleave(GROUP_DIMS, -1)[..., : self._dims]


class KvMemory:
    """This holds one layer's KV cache."""

    def __init__(
        self, cache: KvCache, capacity: Capacity, float_type: torch.dtype, device: torch.device
    ) -> None:
        self._block_rows = cache.block_rows
        shape = (capacity.blocks(cache.group) * cache.block_rows, cache.heads, cache.head_dim)

        def make(kind: str) -> FloatRows | QuantizedRows:
            return QuantizedRows(shape, device) if kind == "q8_0" else FloatRows(shape, float_type, device)

        key_type, value_type = stored_types(cache, capacity)
        self.keys = make(key_type)
        self.values = self.keys if cache.latent_dim else make(value_type)

    @property
    def blocks(self) -> list[Tensor]:
        """Returns all that it holds, as arrays whose first axis is the block."""
        arrays = self.keys.arrays + ([] if self.values is self.keys else self.values.arrays)
        return [array.unflatten(0, (-1, self._block_rows)) for array in arrays]
