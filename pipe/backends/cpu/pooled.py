"""The expert pool computes one layer's routed experts at a time, on the expert cache's pages."""

import numpy as np

from pipe.backends.backend import Rows, Storage
from pipe.backends.cpu import sizes
from pipe.backends.cpu.arena import Arena
from pipe.backends.cpu.lowering import Lowering
from pipe.backends.cpu.weights import load_weights
from pipe.experts.arena import prepare_to_compute
from pipe.native.loader import load_kernels
from pipe.program.batch import Capacity
from pipe.program.ops import Experts
from pipe.program.program import Program


class PooledExperts:
    """This runs a `pool_program`, and takes the memory of its footprint."""

    def __init__(self, program: Program, capacity: Capacity, threads: int, storage: Storage) -> None:
        self._kernels, self._body = load_kernels(), program.body
        assert storage.cache
        prepare_to_compute(storage.cache.arena)
        self._threads = self._kernels.ThreadPool(threads)
        arena = Arena(sizes.footprint(program, capacity).total)
        biases = load_weights(program.tensors, arena, storage.reads, lambda _: None)
        self._lowering = Lowering(self._kernels, biases, {}, storage.cache)
        self._frame = arena.take_zeros(sizes.frame_bytes(program, capacity)[0]).view(np.float32)
        self._workspace = arena.take_zeros(sizes.workspace_bytes(program, capacity))
        steps = self._body.ops
        self._layers = {
            op.layer: (self._lowering.lower(steps[step - 1 : step + 1], self._body.layout), op.out)
            for step, op in enumerate(steps)
            if isinstance(op, Experts)
        }

    def compute(self, layer: int, x: Rows, route: Rows) -> Rows:
        """Returns the weighted sum of the experts that the route names. It holds until the next call."""
        (native, out), rows, layout = self._layers[layer], len(x), self._body.layout
        own_x, own_route = (layout.view(self._frame, value, rows) for value in self._body.inputs)
        own_x[...], own_route[...] = x, route
        native.run(self._threads, self._kernels.Batch(rows), self._frame, self._workspace)
        return layout.view(self._frame, out, rows)
