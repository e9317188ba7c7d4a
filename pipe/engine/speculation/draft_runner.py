"""A draft model at work on one sequence. Going back on drafts only means writing over their KV."""

from pathlib import Path

import numpy as np

from pipe.backends.backend import Rows, Storage, forward
from pipe.backends.registry import open_backend
from pipe.formats.io.direct import ReadPolicy
from pipe.formats.locate import open_model
from pipe.models.registry import load_model
from pipe.planning.plan import DraftPlan, Plan
from pipe.program.batch import Chunk, blocks_for
from pipe.progress import progress
from pipe.worker.loading import named_failures
from pipe.worker.sampler import Logits


class DraftModel:
    def __init__(self, plan: DraftPlan, vocab_size: int, reads: ReadPolicy) -> None:
        """`vocab_size` is that of the model that it drafts for."""
        model = load_model(open_model(Path(plan.model)))
        program = model.record(range(model.layer_count))
        self._groups, self._own_size, self._chunk = (
            program.state_groups,
            model.vocab_size,
            plan.capacity.tokens,
        )
        self._computed: list[int] = []
        self._scope = ""  # of those tokens
        self._logits = np.full(vocab_size, -np.inf, np.float32)
        with (
            named_failures("the draft model"),
            progress("loading the draft model", sum(each.nbytes for each in program.tensors)) as advance,
        ):
            self._backend = open_backend(
                "cpu", program, plan.capacity, "cpu", plan.threads, advance, Storage(reads)
            )

    def step(self, tokens: list[int], scope: str = "") -> Logits | None:
        """Computes one chunk. Gives the logits that follow `tokens` once it has got through them."""
        # How soon drafts come would tell how much of another scope's prompt is the same.
        start = _common_length(self._computed, tokens[:-1]) if scope == self._scope else 0
        self._scope = scope
        new = tokens[start : start + self._chunk]
        self._computed[start:] = new
        tables = {group: list(range(blocks_for(len(self._computed)))) for group in self._groups}
        known = [token if token < self._own_size else 0 for token in new]
        streams: list[Rows] = forward(self._backend, [Chunk(known, start, tables)], ())
        if len(self._computed) < len(tokens):
            return None
        own = self._backend.logits([stream[-1:] for stream in streams])[0, : len(self._logits)]
        self._logits[: len(own)] = own
        return self._logits


def load_draft(plan: Plan) -> DraftModel | None:
    reads = ReadPolicy(direct=False, tight=plan.home.reads.tight)
    return DraftModel(plan.draft, plan.vocab_size, reads) if plan.draft else None


def _common_length(one: list[int], other: list[int]) -> int:
    """By halving, so that Python compares whole slices."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low
