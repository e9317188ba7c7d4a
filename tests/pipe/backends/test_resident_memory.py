"""On a CPU, the KV cache takes RAM only as far as sequences have used it."""

import psutil
import pytest

from pipe.backends.backend import RESIDENT, forward
from pipe.backends.registry import footprint, open_backend
from pipe.models.registry import load_model
from pipe.program.batch import FULL, Capacity, Chunk

MIB = 1 << 20


@pytest.mark.parametrize(("backend", "kind"), [("cpu", "f16"), ("torch", "f16"), ("torch", "q8_0")])
def test_unused_kv_is_not_resident(moe, backend, kind):
    """On the cpu back end, a huge page for each of the 8 heads would take 16 MiB."""
    program = load_model(moe).record(range(4))

    def answered(blocks):
        capacity = Capacity(4, 1, blocks, key_type=kind, value_type=kind)
        opened = open_backend(backend, program, capacity, "cpu", 1, lambda _: None, RESIDENT)
        return opened, footprint(backend, program, capacity).kv, forward(opened, [chunk], ())[0].copy()

    chunk = Chunk([1, 2, 3, 4], 0, {FULL: [0]})
    *_, expected = answered(1)
    before = psutil.Process().memory_info().rss
    _opened, planned, rows = answered(16384)
    assert psutil.Process().memory_info().rss - before < (8 if backend == "cpu" else 128) * MIB
    assert planned > 500 * MIB
    assert (rows == expected).all()
