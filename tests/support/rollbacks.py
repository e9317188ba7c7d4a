"""Each op with recurrent state, and chunks that go back on wrong rows at random."""

import gguf
import numpy as np

from pipe.program.batch import RECURRENT, Chunk
from tests.support.models.random_weights import random_tensor
from tests.support.op_inputs import normal

ROLLBACK_ROWS, _TOKENS = 5, 60


def recurrent_ops(rng, by_channel, heads=4, dim=20):
    """The tensors, the inputs' widths, and the body of a program."""
    width, decays = heads * dim, heads * dim if by_channel else heads
    shapes = {"c.weight": (width, 3), "s_dt.bias": (decays,), "p_ape.weight": (4, width)}
    tensors = {name: random_tensor(rng, "F32", shape) for name, shape in shapes.items()}
    tensors["s_a"] = -rng.uniform(0.01, 0.3, heads).astype("f4"), gguf.GGMLQuantizationType.F32

    def body(record, queries, keys, values, *rates):
        values = record.convolve(values, "c", 3, dilation=2)
        mixed = record.delta_rule([queries, keys, values, *rates], "s", -0.5 if by_channel else None, 1e-6)
        return record.join(mixed, record.compress(mixed, "p", width // 2, 4, values))

    return tensors, [width // 2, width // 2, width, decays, heads], body


def with_and_without_rollbacks(run, rng, widths):
    """The outputs for the same right rows. `run` takes chunks and their inputs."""
    right = [normal(rng, _TOKENS + ROLLBACK_ROWS, width) for width in widths]
    straight = run([Chunk([0] * _TOKENS, 0, {RECURRENT: [0]})], [each[:_TOKENS] for each in right]).copy()
    run([Chunk([0], 3, {RECURRENT: [0]})], [each[:1] for each in right])  # as after a failed micro-batch
    outputs, settled, fed = np.empty((_TOKENS + ROLLBACK_ROWS, straight.shape[1]), "f4"), 0, 0
    while settled < _TOKENS:
        count = int(rng.integers(1, ROLLBACK_ROWS - (fed - settled) + 1))
        kept = int(rng.integers(not fed, count + 1))  # the others are wrong
        inputs = [
            np.vstack([each[fed : fed + kept], normal(rng, count - kept, each.shape[1])]) for each in right
        ]
        tentative = 0 if kept == count and (not fed or rng.random() < 0.3) else fed + count - settled
        if not fed and tentative:
            continue  # a sequence's first chunk holds no drafts
        outputs[fed : fed + kept] = run([Chunk([0] * count, fed, {RECURRENT: [2]}, (), tentative)], inputs)[
            :kept
        ]
        fed += kept
        if not tentative or kept < count or fed - settled == ROLLBACK_ROWS:  # or the next goes on unverified
            settled = fed
    return outputs[:_TOKENS], straight
