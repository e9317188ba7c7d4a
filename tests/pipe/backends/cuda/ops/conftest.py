from contextlib import ExitStack, closing
from itertools import count

import numpy as np
import pytest

from pipe.backends.cuda.jit.variants import STANDARD
from pipe.backends.cuda.launches.shapes import TILE_VALUES
from pipe.backends.cuda.selfcheck.compare import Comparison
from pipe.program.batch import Capacity
from pipe.program.program import Program
from pipe.program.recorder import Recorder
from tests.support.models.random_weights import write_gguf

CAPACITY = Capacity(micro_batch_tokens=70, head_rows=1, kv_blocks=12, sequences=3, window_blocks=8)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def record(tmp_path):
    """Gives the program that `body` records. It returns one value or a list."""
    numbers = count()

    def record(tensors, widths, body):
        recorder = Recorder(write_gguf(tmp_path / f"{next(numbers)}.gguf", tensors), widths)
        outputs = body(recorder, *recorder.inputs)
        return Program(recorder.finish(outputs if isinstance(outputs, list) else [outputs]), None)

    return record


@pytest.fixture
def build(record, driver):
    """Gives that program on the GPU and on the torch back end. Keywords change the capacity."""
    with ExitStack() as stack:

        def build(tensors, widths, body, variant=STANDARD, tile_values=TILE_VALUES, **changes):
            capacity = Capacity(**vars(CAPACITY) | changes)
            pair = Comparison(
                driver, record(tensors, widths, body), capacity, variant, tile_values=tile_values
            )
            return stack.enter_context(closing(pair))

        yield build
