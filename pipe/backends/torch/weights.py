"""Weights on a torch device, kept as the bytes of the file and expanded a slab at a time."""

from collections.abc import Iterable

import torch

from pipe.backends.backend import OnLoaded
from pipe.backends.torch.dequantize import dequantize
from pipe.backends.torch.sizes import SLAB_VALUES
from pipe.formats.checkpoint import Tensor
from pipe.formats.reads import read_into
from pipe.program.ops import Projection


class Weights:
    def __init__(self, tensors: Iterable[Tensor], device: torch.device, on_loaded: OnLoaded) -> None:
        self._bytes: dict[str, torch.Tensor] = {}
        for tensor in tensors:
            data = torch.empty(tensor.nbytes, dtype=torch.uint8)
            read_into(tensor, data.numpy())
            self._bytes[tensor.name] = data.reshape(*tensor.shape[:-1], -1).to(device)
            on_loaded(tensor.nbytes)

    def vector(self, tensor: Tensor) -> torch.Tensor:
        return dequantize(self._bytes[tensor.name].reshape(1, -1), tensor.type).reshape(tensor.shape)

    def rows(self, tensor: Tensor, numbers: torch.Tensor) -> torch.Tensor:
        return dequantize(self._bytes[tensor.name][numbers], tensor.type)

    def project(self, x: torch.Tensor, projection: Projection, expert: int | None = None) -> torch.Tensor:
        weight, which = projection.weight, () if expert is None else expert
        slabs = self._bytes[weight.name][which].split(max(SLAB_VALUES // weight.shape[-1], 1))
        y = torch.cat([x @ dequantize(slab, weight.type).T for slab in slabs], dim=1)
        return y + self.vector(projection.bias)[which] if projection.bias else y
