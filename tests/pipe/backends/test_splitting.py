"""A split changes nothing, and a stage holds only what is its own."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from bench.support.logits import Evaluator, exact_backend, kl_divergence
from pipe.backends.backend import forward
from pipe.backends.cpu.backend import CpuBackend
from pipe.errors import InputError
from pipe.models.registry import load_model
from pipe.native.loader import OVERRIDE, instruction_set
from pipe.program.batch import Capacity, Chunk

TOKENS = np.random.default_rng(0).integers(0, 101, 300).tolist()


def test_logits_are_bit_identical_for_any_stages_threads_and_chunks(moe, isa):
    model = load_model(moe)
    whole = Evaluator(model, CpuBackend, 300).logits(TOKENS, 300)
    for stages, threads, chunk in ((1, 2, 1), (2, 1, 3), (3, 5, 37), (4, 16, 300), (1, 16, 8)):
        split = Evaluator(model, partial(CpuBackend, threads=threads), 300, stages).logits(TOKENS, chunk)
        assert split.tobytes() == whole.tobytes()


@pytest.mark.parametrize("chunk", [1, 64])
def test_a_whole_model_stays_near_its_float32_evaluation(moe, isa, chunk):
    model = load_model(moe)
    exact = Evaluator(model, exact_backend, 300).logits(TOKENS, 300)
    divergence = kl_divergence(exact, Evaluator(model, CpuBackend, 300).logits(TOKENS, chunk))
    assert np.median(divergence) < 1e-3  # the median, since rounding now and then tips a route


@pytest.mark.parametrize("position", [0, 600])
def test_a_decoded_token_takes_five_barriers_in_each_layer(moe, position):
    """They follow queries, keys and values; attention; its output; gate and up; and down."""
    backend = CpuBackend(load_model(moe).record(range(4)), Capacity(8, 1, 20), threads=16)
    forward(backend, [Chunk([1], position, {"full": list(range(20))})], ())
    assert backend.thread_pool.barriers == 4 * 5


def test_a_stage_reads_only_its_own_layers(moe):
    read = []
    CpuBackend(load_model(moe).record(range(1, 3)), Capacity(8, 1, 1), on_loaded=read.append)
    own = [tensor for name, tensor in moe.tensors.items() if name.startswith(("blk.1.", "blk.2."))]
    assert sum(read) == sum(tensor.nbytes for tensor in own)


def test_the_cpu_back_end_needs_no_torch():
    check = "import sys, pipe.engine.local, pipe.backends.cpu.backend; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_an_instruction_set_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setenv(OVERRIDE, "amx")
    with pytest.raises(InputError, match=r"'amx'.*only portable"):
        instruction_set()
