"""The expert pool computes one layer's routed experts at a time, on the expert cache's pages."""

from collections.abc import Sequence

import numpy as np

from pipe.backends.backend import Storage
from pipe.backends.cpu import sizes
from pipe.backends.cpu.arena import Arena
from pipe.backends.cpu.lowering import Lowering
from pipe.backends.cpu.weights import load_weights
from pipe.experts.arena import prepare_to_compute
from pipe.experts.mailbox import PoolConnection, open_mailboxes
from pipe.native.loader import load_kernels
from pipe.program.batch import Capacity
from pipe.program.ops import Experts
from pipe.program.program import Program
from pipe.protocol.sizes import MailboxSize
from pipe.transport.link import Receiver


class PooledExperts:
    """This runs a `pool_program` in a native loop, and takes the memory of its footprint."""

    def __init__(self, program: Program, capacity: Capacity, threads: int, storage: Storage) -> None:
        kernels, steps, layout = load_kernels(), program.body.ops, program.body.layout
        assert storage.cache
        prepare_to_compute(storage.cache.arena)
        arena = Arena(sizes.footprint(program, capacity).total)
        vectors = load_weights(program.tensors, arena, storage.reads, lambda _: None)
        self._lowering = lowering = Lowering(kernels, vectors, {}, storage.cache)
        frame = arena.take_zeros(sizes.frame_bytes(program, capacity)[0]).view(np.float32)
        workspace = arena.take_zeros(sizes.workspace_bytes(program, capacity))
        self._runner = kernels.Runner(kernels.ThreadPool(threads), frame, workspace)
        self._segments = {
            op: lowering.lower(steps[step - 1 : step + 1], layout)
            for step, op in enumerate(steps)
            if isinstance(op, Experts)
        }
        layers = {
            op.layer: kernels.PooledLayer(segment, lowering.place(op.out, layout))
            for op, segment in self._segments.items()
        }
        inputs = (lowering.place(value, layout) for value in program.body.inputs)
        self._server = kernels.PoolServer(self._runner, *inputs, layers)

    @property
    def turns(self) -> int:
        """Returns how many requests it has begun."""
        return self._server.turns

    @property
    def computing(self) -> bool:
        return self._server.computing

    def serve(self, stages: Sequence[Receiver], size: MailboxSize) -> None:
        """Answers the requests in each stage's mailboxes, without the GIL, until all stages have gone."""
        mailboxes = [open_mailboxes(stage.memory, size, PoolConnection(stage.fileno())) for stage in stages]
        self._server.serve([[mailbox.native for mailbox in own] for own in mailboxes])
