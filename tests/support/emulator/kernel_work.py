"""The bytes and operations of one launch, from its arguments. The planner counts them another way."""

import re
from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from pipe.formats.quants import quant_type
from tests.support.emulator.dry import batch_rows, split_route, view

CELL_BYTES = 12  # for each thread of a kernel that works cell by cell: two floats in, one out
TABLE_ARGUMENTS = {"gate_and_up": 18, "mix_experts": 12, "matmul": 29, "mix_pairs": 7}


class Work(NamedTuple):
    bytes: float
    operations: float = 0
    unit: str = "floats"  # or "dots", "matmul", "flash" or "cublas"
    mapped_bytes: float = 0  # of host memory, over PCIe


def varies(kernel, arguments):
    """Whether its work depends on the batch, or on which experts are in VRAM."""
    name = _parse(kernel)[0]
    is_routed = name in TABLE_ARGUMENTS and arguments[TABLE_ARGUMENTS[name]] is not None
    return is_routed or name in ("attend", "flash_attend")


def kernel_work(kernel, grid, block, arguments):
    name, weight_bytes = _parse(kernel)
    match name:
        case "project":
            width, tokens = arguments[3:5]
            weights = width * sum(arguments[11::5]) * grid[2]
            return Work(weights * weight_bytes, 2 * weights * (1 if tokens == 1 else 8 * grid[0]), "dots")
        case "gate_and_up":
            weights = 2 * arguments[3] * arguments[7] * _hits(grid[0], *arguments[16:19])
            return Work(weights * weight_bytes, 2 * weights, "dots")
        case "mix_experts":
            visits = _hits(grid[0] * arguments[11], *arguments[10:13])
            weights = arguments[3] * arguments[9] * visits
            return Work(weights * weight_bytes, 2 * weights, "dots")
        case "matmul":
            return _grouped_matmul(weight_bytes, arguments)
        case "round_rows":
            return Work(grid[0] * arguments[3] * (4 + 1))
        case "mix_pairs":
            return Work(4 * arguments[1] * (grid[0] + _hits(grid[0] * arguments[6], *arguments[5:8])))
        case "expand":
            return Work(arguments[3] * (weight_bytes + 2))
        case "narrow":
            return Work(grid[0] * arguments[3] * (4 + 2))
        case "attend":
            return _attention(kernel, grid[1], arguments, "floats")
        case "flash_attend":
            return _attention(kernel, arguments[17], arguments, "flash")
        case "ask_pool":
            return Work(0, mapped_bytes=4 * arguments[5] * arguments[11])
        case "fetch_words":
            return Work(0, mapped_bytes=4 * arguments[2])
        case "take_reply":
            return Work(0, mapped_bytes=4 * arguments[1] * grid[0])
        case "delta_rule":
            state = grid[1] * arguments[1] ** 2
            return Work(2 * 4 * state, 8 * state * grid[0])
        case "read_memory":
            return Work(arguments[1].size)
    return Work(prod(grid) * prod(block) * CELL_BYTES)


def cublas_work(shape):
    m, n, k = shape
    return Work(2 * k * (m + n) + 4 * m * n, 2 * m * n * k, "cublas")


@cache
def _parse(kernel):
    """Its name, and the bytes of one weight if it reads matrices."""
    name, _, rest = kernel.partition("<")
    if name not in ("project", "gate_and_up", "mix_experts", "matmul", "expand"):
        return name, 0
    if integers := re.match(r"Integers<(\d+)", rest):
        return name, int(integers[1]) / 8
    kind = quant_type(re.match(r"\w+", rest)[0])
    return name, kind.block_bytes / kind.block_size


def _hits(pairs, route, used, table):
    """How many of the pairs of a token and an expert the GPU computes."""
    return np.count_nonzero(split_route(route, pairs // used, used, table)[0]) if table else pairs


def _grouped_matmul(weight_bytes, arguments):
    """An expert's tiles find its weights in the GPU's cache. Tensor cores take 16 tokens at a time."""
    (width, tokens, heads), tiles = arguments[2:5], arguments[26]
    weights = width * sum(arguments[15:26:5]) * heads
    counts = view(tiles, np.int32) if tiles else np.array([tokens])
    computed = 16 * int(((counts + 15) // 16).sum())
    return Work(weights * weight_bytes * np.count_nonzero(counts), 2 * weights * computed, "matmul")


def _attention(kernel, heads, arguments, unit):
    group, _, head_dim = arguments[4:7]
    values, value_dim, batch, rows, cache_view = arguments[12:17]
    read, seen = _keys(batch_rows(batch, rows).tobytes(), rows, cache_view)
    stored = (head_dim + (value_dim if values else 0)) * (34 / 32 if "<Q8Tiles" in kernel else 2)
    return Work(read * heads * stored, 2 * seen * heads * group * (head_dim + value_dim), unit)


@lru_cache(8)
def _keys(batch, rows, cache_view):
    """How many keys are read from VRAM, and how many the rows see in all. Every layer asks the same."""
    fields = np.frombuffer(batch, np.int32).reshape(rows, -1)
    position, left, first_visible = fields[:, 0], fields[:, 2], fields[:, 4 + 2 * cache_view]
    seen = (position + 1 - first_visible) * (left > 0)
    # A chunk's rows find each other's keys in the GPU's cache, so only its last row reads VRAM.
    return int(seen[left == 1].sum()), int(seen.sum())
