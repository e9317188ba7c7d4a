"""The bytes and operations of one launch, from its arguments alone. The planner counts them another way."""

import re
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from pipe.backends.cuda.sizes import ROW_INTS
from pipe.formats.quants import quant_type

CELL_BYTES = 12  # for each thread of a kernel that works cell by cell: two floats in, one out


class Work(NamedTuple):
    bytes: float
    operations: float = 0
    unit: str = "floats"  # or "dots" or "matmul"


def kernel_work(kernel, grid, block, arguments, uploaded):
    """`uploaded(buffer)` gives the integers that were last uploaded there."""
    name, weight_bytes = _parse(kernel)
    match name:
        case "project":
            width, tokens = arguments[3:5]
            weights = width * sum(arguments[10::4]) * grid[2]
            return Work(weights * weight_bytes, 2 * weights * (1 if tokens == 1 else 8 * grid[0]), "dots")
        case "gate_and_up":
            weights = 2 * arguments[3] * arguments[7] * grid[0] * _share_present(arguments[16], uploaded)
            return Work(weights * weight_bytes, 2 * weights, "dots")
        case "mix_experts":
            visits = grid[0] * arguments[10] * _share_present(arguments[11], uploaded)
            weights = arguments[3] * arguments[8] * visits
            return Work(weights * weight_bytes, 2 * weights, "dots")
        case "expand":
            return Work(arguments[4] * grid[1] * (weight_bytes + 2))
        case "narrow":
            return Work(grid[0] * arguments[3] * (4 + 2))
        case "finish":
            return Work(prod(grid) * prod(block) * 4 * (arguments[11] + 1))
        case "attend":
            return _attention(kernel, grid, arguments, uploaded)
        case "delta_rule":
            state = grid[1] * arguments[1] ** 2
            return Work(2 * 4 * state, 8 * state * grid[0])
        case "read_memory":
            return Work(arguments[1].size)
    return Work(prod(grid) * prod(block) * CELL_BYTES)


def matmul_work(shape):
    m, n, k = shape
    return Work(2 * k * (m + n) + 4 * m * n, 2 * m * n * k, "matmul")


@cache
def _parse(kernel):
    """Its name, and the bytes of one weight if it reads matrices."""
    name, _, rest = kernel.partition("<")
    if name not in ("project", "gate_and_up", "mix_experts", "expand"):
        return name, 0
    if integers := re.match(r"Integers<(\d+)", rest):
        return name, int(integers[1]) / 8
    kind = quant_type(re.match(r"\w+", rest)[0])
    return name, kind.block_bytes / kind.block_size


def _share_present(table, uploaded):
    return np.count_nonzero(words := uploaded(table)[: table.size // 8]) / len(words) if table else 1


def _attention(kernel, grid, arguments, uploaded):
    group, _, head_dim = arguments[4:7]
    values, value_dim, batch, rows, view = arguments[12:17]
    fields = uploaded(batch)[: rows * ROW_INTS].reshape(rows, ROW_INTS)
    position, left, first_visible = fields[:, 0], fields[:, 2], fields[:, 4 + 2 * view]
    seen = (position + 1 - first_visible) * (left > 0)
    stored = (head_dim + (value_dim if values else 0)) * (34 / 32 if "<Q8Tiles" in kernel else 2)
    # A chunk's rows find each other's keys in the GPU's cache, so only its last row reads VRAM.
    return Work(
        int(seen[left == 1].sum()) * grid[1] * stored,
        2 * int(seen.sum()) * grid[1] * group * (head_dim + value_dim),
    )
