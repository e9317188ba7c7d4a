"""Each op is known to each back end, to the GPU self-check and to the cost model, or is listed as exempt.

Other tests check what the ops compute. These check that a new op is forgotten nowhere.
"""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest

from pipe.backends.backend import forward
from pipe.backends.cpu.backend import CpuBackend
from pipe.backends.cuda.selfcheck.cases import Builder, cases_for
from pipe.backends.cuda.selfcheck.compare import Comparison, every_op
from pipe.backends.torch.backend import TorchBackend
from pipe.formats.quants import quant_type
from pipe.planning.cost.work import FREE_OPS, Work
from pipe.program import ops
from pipe.program.batch import FULL, RECURRENT, WINDOWED, Capacity, Chunk
from tests.support.emulator.driver import TURING
from tests.support.emulator.dry import DryDriver

CAPACITY = Capacity(micro_batch_tokens=2, head_rows=1, kv_blocks=1, window_blocks=1)
CHUNKS = [Chunk([1, 2], 0, {FULL: [0], WINDOWED: [0], RECURRENT: [0]})]

# These compute nothing, and need an expert cache or a pool to run. The tests of paging and pooling run them.
EXCHANGES = {ops.Fetch, ops.Prefetch, ops.SendToPool, ops.ReceiveFromPool}
NO_KERNEL = {ops.Embed, *EXCHANGES}  # the host looks up embeddings
NOT_ON_CPU = {ops.MaskRoute}  # the cpu back end refuses to share a layer with the pool


def subclasses(kind):
    return [each for child in kind.__subclasses__() for each in (child, *subclasses(child))]


# A back end may add steps of its own, which no other sees.
OPS = [kind for kind in subclasses(ops.Op) if not kind.__module__.startswith("pipe.backends.")]


def inputs(program):
    return [np.ones((2, x.width), np.float32) for x in program.body.inputs]


def on_cuda(program):
    """A dry GPU takes the launches, so nothing is compiled."""
    with closing(Comparison(DryDriver(TURING), program, CAPACITY)) as comparison:
        comparison.on_gpu(CHUNKS, inputs(program))


USERS = {
    "torch": lambda program: forward(TorchBackend(program, CAPACITY), CHUNKS, inputs(program)),
    "cpu": lambda program: forward(CpuBackend(program, CAPACITY), CHUNKS, inputs(program)),
    "cuda": on_cuda,
    "cost model": lambda program: Work.of(program, CAPACITY),
}


def program_with(kind, build):
    """The self-check's own case, if it has one. Any other op is taken to turn one value into another."""
    if op := next((op for op, _ in every_op() if type(op) is kind), None):
        return build.finish(next(cases_for(op, CAPACITY)).record(build))
    argument = build.tensor(quant_type("F32"), 4, 64) if kind is ops.Embed else build.input(64)
    return build.finish([build.op(kind, 64, argument)])


def forgotten_by(kind, folder):
    checked = {type(op) for op, capacity in every_op() if any(cases_for(op, capacity))}
    forgotten = set() if kind in checked | NO_KERNEL else {"self-check"}
    if kind in EXCHANGES:
        return set() if kind in FREE_OPS else {"cost model"}
    program = program_with(kind, Builder(folder / "weights"))
    assert kind in map(type, program.body.ops)
    for name, use in USERS.items():
        if name == "cpu" and kind in NOT_ON_CPU:
            with pytest.raises(ValueError, match="experts or none"):
                use(program)
            continue
        try:
            use(program)
        except NotImplementedError:
            forgotten.add(name)
    return forgotten


@pytest.mark.parametrize("kind", OPS)
def test_an_op_is_forgotten_nowhere(kind, tmp_path):
    assert forgotten_by(kind, tmp_path) == set()


def test_a_new_op_is_missed_everywhere(tmp_path):
    @dataclass(frozen=True)
    class Negate(ops.Op):
        x: ops.Value

    assert Negate in subclasses(ops.Op)
    assert forgotten_by(Negate, tmp_path) == {"torch", "cpu", "cuda", "self-check", "cost model"}
