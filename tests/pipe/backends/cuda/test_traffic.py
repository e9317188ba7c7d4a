"""The emulator's counts of bank conflicts and sectors."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from pipe.backends.cuda.device.driver import Source
from pipe.backends.cuda.launches import shapes
from pipe.backends.cuda.selfcheck.cases import Builder
from pipe.backends.cuda.selfcheck.compare import Comparison
from pipe.formats.quants import quant_type
from pipe.program import ops
from pipe.program.batch import FULL, Capacity, Chunk
from tests.support.emulator.traffic import CountingDriver, Excess
from tests.support.gpu.arrays import on_gpu

PATTERNS = Path(__file__).parent / "kernels" / "patterns.cu"
LANE = np.arange(32)
# The kernel, each lane's index, the access, its cost and its least.
KNOWN = [
    ("load_shared<int>", LANE, "shared load", 1, 1),
    ("load_shared<int>", 2 * LANE, "shared load", 2, 1),
    ("load_shared<int>", 3 * LANE, "shared load", 1, 1),
    ("load_shared<int>", 32 * LANE, "shared load", 32, 1),
    ("load_shared<int>", 0 * LANE, "shared load", 1, 1),
    ("load_shared<int>", np.where(LANE < 5, 32 * LANE, -1), "shared load", 5, 1),
    ("load_shared<char>", LANE, "shared load", 1, 1),
    ("load_shared<uint2>", LANE, "shared load", 2, 2),
    ("load_shared<uint2>", LANE // 2, "shared load", 1, 1),
    ("load_shared<uint2>", LANE % 16 * 2 + LANE // 16, "shared load", 4, 2),
    ("load_shared<uint4>", LANE, "shared load", 4, 4),
    ("load_shared<uint4>", LANE // 2, "shared load", 2, 2),
    ("load_shared<uint4>", 4 * LANE, "shared load", 16, 4),
    ("store_shared<uint4>", 9 * LANE, "shared store", 4, 4),
    ("store_shared<uint4>", 2 * LANE, "shared store", 8, 4),
    ("load_matrix<uint4>", 8 * LANE, "ldmatrix", 32, 4),
    ("load_matrix<uint4>", 8 * LANE + LANE % 8, "ldmatrix", 4, 4),
    ("load_global<int>", LANE, "global load", 4, 4),
    ("load_global<int>", LANE + 1, "global load", 5, 4),
    ("load_global<int>", 8 * LANE, "global load", 32, 4),
    ("load_global<int>", 0 * LANE, "global load", 1, 1),
    ("load_in_steps<int>", 8 * LANE, "global load", 4 * 32, 4 * 4),
    ("copy_to_shared<uint4>", 2 * LANE, "global load", 3 * 32, 3 * 16),
    ("copy_to_shared<uint4>", 2 * LANE, "shared store", 3 * 8, 3 * 4),
]


def is_pattern(line):
    file, number = line.places[-1].split(":")
    return file == PATTERNS.name and "dynamic_shared" in PATTERNS.read_text().splitlines()[int(number) - 1]


def count_pattern(kernel, indices, kind):
    driver = CountingDriver()
    stream = driver.new_stream()
    kernels = driver.load(Source(str(PATTERNS), tuple(sorted({case[0] for case in KNOWN}))))
    arguments = driver.allocate(4096), on_gpu(driver, stream, indices.astype(np.int32))
    driver.launch(stream, kernels[kernel], (1, 1, 1), (32, 1, 1), arguments, 16 << 10)
    driver.await_stream(stream)
    return next(line for line in driver.traffic.lines() if line.kind == kind and is_pattern(line))


@pytest.mark.parametrize(("kernel", "indices", "kind", "cost", "least"), KNOWN)
def test_known_patterns_are_counted(kernel, indices, kind, cost, least):
    line = count_pattern(kernel, indices, kind)
    assert (line.cost, line.least) == (cost, least)


def test_a_step_fetches_each_sector_once():
    line = count_pattern("load_in_steps<int>", 8 * LANE, "global load")
    assert (line.fetched, line.needed) == (3 * 32 * 32, 4 * 32 * 4)


MOST = 1.25


def count_chunk(file, build, out, rows, start=0, **types):
    program, driver = build.finish([out]), CountingDriver(file)
    with closing(Comparison(driver, program, Capacity(rows, 1, 8, **types))) as pair:
        inputs = [np.ones((rows, x.width), np.float32) for x in program.body.inputs]
        pair.on_gpu([Chunk([0] * rows, start, {FULL: list(range(8))})], inputs)
    return driver.traffic


def loop_excess(shorter, longer):
    print(loop := longer.beyond(shorter))
    return Excess.of(loop.lines())


# Blocks that are not aligned take several loads, which meet the same sectors. The L1 cache merges those.
@pytest.mark.parametrize(
    ("kind", "is_aligned", "most_in_a_step"),
    [("Q4_K", True, MOST), ("F16", True, MOST), ("Q8_0", False, MOST), ("Q6_K", False, 1.35)],
)
def test_the_matmuls_loop(tmp_path, kind, is_aligned, most_in_a_step):
    def count(width):
        build = Builder(tmp_path / "weights")
        stack = build.tensor(quant_type(kind), 1, shapes.TILE_ROWS, width)
        out = build.op(ops.HeadLinear, shapes.TILE_ROWS, build.input(width), stack)
        return count_chunk("matmul.cu", build, out, shapes.TILE_TOKENS)

    excess = loop_excess(count(256), count(768))
    assert excess.wavefronts <= MOST and excess.step_sectors <= most_in_a_step
    assert excess.sectors <= MOST or not is_aligned


@pytest.mark.parametrize(
    ("dims", "kind"),
    [((128,), "f16"), ((128,), "q8_0"), ((576, 512), "f16")],
)
def test_attentions_loop(tmp_path, monkeypatch, dims, kind):
    monkeypatch.setattr(shapes, "_MOST_SPLITS", 1)

    def count(start):
        build, cache = Builder(tmp_path), ops.KvCache(0, 1, *dims)
        queries, keys, values = (build.input(cache.head_dim) for _ in range(3))
        out = build.op(
            ops.Attention,
            cache.value_dim,
            queries,
            keys,
            None if cache.latent_dim else values,
            cache,
            1.0,
            None,
        )
        return count_chunk("flash_attention.cu", build, out, 48, start, key_type=kind, value_type=kind)

    assert max(loop_excess(count(16), count(144))) <= MOST
