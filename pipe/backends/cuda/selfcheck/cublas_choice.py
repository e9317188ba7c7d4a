"""This decides from timings on a stage's GPU how many rows make cuBLAS the faster way for dense matrices."""

from collections.abc import Iterator

from pipe.backends.cuda.costs import CALL_SECONDS
from pipe.backends.cuda.fusion import schedule
from pipe.backends.cuda.launches.shapes import multiplied, suits_cublas
from pipe.program import ops
from pipe.program.program import Program

ROWS = (128, 256, 512, 1024)  # that are timed
CUBLAS_MUST_TAKE = 0.9  # of the grouped matmul's time

# By a step's name, and then for each of ROWS: the seconds of the grouped matmul, and of cuBLAS.
Timings = dict[str, list[list[float]]]


def dense_steps(program: Program) -> Iterator[tuple[str, tuple[ops.Linear | ops.FeedForward, ...]]]:
    """Yields the ops of each step that cuBLAS can take, with a name that steps of equal speed share."""
    for step in schedule(program.body).steps:
        if isinstance(step.op, ops.Linear | ops.FeedForward) and suits_cublas(step.op, max(ROWS)):
            together = step.op, *step.siblings
            matrices = (matrix for op in together for group in multiplied(op) for matrix in group)
            shapes = ", ".join(f"{matrix.type.name} {matrix.shape}" for matrix in matrices)
            yield f"{type(step.op).__name__} {shapes}", together


def cublas_rows(timings: Timings, program: Program, most_rows: int) -> int:
    """Returns the least rows from which on cuBLAS is clearly faster for the whole stage, or 0 for never.

    A micro-batch that takes cuBLAS cannot be a graph, so it also pays for a launch of each other op.
    """
    steps, least = list(dense_steps(program)), 0
    launching = CALL_SECONDS * (len(program.body.ops) - sum(len(together) for _, together in steps))
    for index, rows in reversed([each for each in enumerate(ROWS) if each[1] <= most_rows]):
        own, cublas = (sum(timings[name][index][way] for name, _ in steps) for way in range(2))
        if cublas + launching >= CUBLAS_MUST_TAKE * own:
            break
        least = rows
    return least
