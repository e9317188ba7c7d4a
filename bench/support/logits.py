"""This takes all the logits of a text straight from the back ends.

A running pipeline never gives them out.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pipe.backends.backend import RESIDENT, Backend, Rows, forward
from pipe.backends.registry import open_backend
from pipe.models.model import Model
from pipe.planning.search.place_layers import LayerCosts, split_layers
from pipe.program.batch import FULL, RECURRENT, WINDOWED, Capacity, Chunk, blocks_for
from pipe.program.program import Program

MakeBackend = Callable[[Program, Capacity], Backend]


class Evaluator:
    """An evaluator runs a model's stages one after another on the calling thread, for one sequence."""

    def __init__(self, model: Model, make_backend: MakeBackend, context: int, stages: int = 1) -> None:
        capacity = Capacity(
            micro_batch_tokens=context,
            head_rows=context,
            kv_blocks=blocks_for(context),
            window_blocks=blocks_for(context),
        )
        ranges = split_layers([LayerCosts([1] * model.layer_count)] * stages)
        self._backends = [make_backend(model.record(layers), capacity) for layers in ranges]
        self._tables = {
            group: list(reversed(range(capacity.blocks(group)))) for group in (FULL, WINDOWED, RECURRENT)
        }

    def logits(self, tokens: Sequence[int], chunk: int, rows: slice = slice(None)) -> Rows:
        """Returns one row of logits per token, feeding `chunk` tokens at a time."""
        outputs = []
        for start in range(0, len(tokens), chunk):
            batch = [Chunk.of(tokens, start, start + chunk, self._tables)]
            streams: list[Rows] = []
            for backend in self._backends:
                streams = forward(backend, batch, streams)
            outputs.append([stream.copy() for stream in streams])
        wanted = [np.concatenate(parts)[rows] for parts in zip(*outputs, strict=True)]
        groups = (
            [stream[first : first + chunk] for stream in wanted] for first in range(0, len(wanted[0]), chunk)
        )
        return np.concatenate([self._backends[-1].logits(group).copy() for group in groups])


def exact_backend(program: Program, capacity: Capacity) -> Backend:
    """Returns a back end that evaluates the file's weights in float32 throughout."""
    import torch

    from pipe.backends.torch.backend import TorchBackend

    return TorchBackend(program, capacity, threads=torch.get_num_threads(), kv_type=torch.float32)


def gpu_backend(program: Program, capacity: Capacity) -> Backend:
    """Returns the cuda back end on cuda:0, loaded as a stage would be."""
    return open_backend("cuda", program, capacity, "cuda:0", 1, lambda _: None, RESIDENT)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def kl_divergence(reference_logits: Rows, logits: Rows) -> np.ndarray:
    """Returns the KL divergence of each row, in nats."""
    reference = log_softmax(reference_logits)
    return (np.exp(reference) * (reference - log_softmax(logits))).sum(-1)
