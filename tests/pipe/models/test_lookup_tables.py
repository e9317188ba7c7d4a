"""The tables that tokens index: of experts by token id, and of hashed n-grams. The weights are random."""

import os
from dataclasses import replace

import numpy as np
import pytest

from actors.caller.fetching import _shards_read
from bench.support.logits import Evaluator
from launch.cli.flags.settings import settings_from
from launch.cli.parser import parse_arguments
from pipe.backends.backend import forward
from pipe.backends.cpu.backend import CpuBackend
from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.quants import quant_type
from pipe.models.registry import load_model
from pipe.planning.cost.estimate import estimate
from pipe.planning.hardware.devices import Device
from pipe.planning.manual.resolve import resolve_manual
from pipe.planning.planner import make_plan
from pipe.program import ops
from pipe.program.batch import Capacity, Chunk
from pipe.program.ngrams import NgramHash
from pipe.program.program import Program, Segment
from pipe.settings import Settings
from tests.support.gpu.stages import paged
from tests.support.models.tiny_flash import tiny_flash
from tests.support.pipelines import PROMPT, answer, start


@pytest.fixture
def qwen(tmp_path):
    return tiny_flash("qwen4exp", tmp_path)


def overwritten(checkpoint, name, offset, data):
    with checkpoint.path.open("r+b") as file:
        file.seek(checkpoint.tensors[name].offset + offset)
        file.write(data.tobytes())
    return open_gguf(checkpoint.path)


@pytest.mark.parametrize("expert", [-1, 6])
def test_a_table_that_names_an_expert_which_does_not_exist_is_refused(tmp_path, expert):
    name = "blk.1.ffn_gate_tid2eid.weight"
    checkpoint = overwritten(tiny_flash("deepseek4", tmp_path), name, 4 * (3 * 50 + 2), np.int32(expert))
    with (
        pytest.raises(InputError, match=f"{name} gives token 50 the expert {expert}, but .* from 0 to 5"),
        start(checkpoint),
    ):
        pass


@pytest.mark.parametrize("experts", ["ssd", "pool"])
def test_experts_that_go_by_token_id_are_read_before_their_layer(tmp_path, experts):
    checkpoint = tiny_flash("deepseek4", tmp_path, experts=64, layers=2)
    settings = paged(checkpoint, slots=60) | {"experts": experts, "prefetch": "off", "speculation": "off"}
    with start(checkpoint, 1, **settings) as coordinator:
        answer(coordinator, prompt=PROMPT[:1], max_tokens=20)
        stats = coordinator.experts.stats()
    assert stats.predicted_misses > 0.9 * stats.misses > 20


def test_rows_of_ngrams_may_lie_beyond_32_bits_of_the_file(tmp_path):
    ngrams = NgramHash((3**39, 5**27, 7**22), (1000, 997), (0, 300_000_000), eos=9)
    table = Tensor("table", (300_001_000, 32), quant_type("F16"), tmp_path / "sparse", 4090)
    tokens, before = [5, 9, 7, 8, 8], [3, 4]
    histories = [(5, 4, 3), (9, 5, 4), (7, 9, 9), (8, 7, 9), (8, 8, 7)]  # nothing is seen before an EOS
    expected = []
    with table.path.open("wb") as file:
        for history in histories:
            first, second, third = (
                token * each % 2**64 for token, each in zip(history, ngrams.multipliers, strict=True)
            )
            for row in ((first ^ second) % 1000, 300_000_000 + (first ^ second ^ third) % 997):
                expected.append(np.full(32, row % 1999, "f2"))
                os.pwrite(file.fileno(), expected[-1].tobytes(), table.offset + 64 * row)
        file.truncate(table.offset + table.nbytes)
    lookup = ops.Embed(ops.Value(0, 64), table, True, ngrams)
    backend = CpuBackend(Program(Segment((), (lookup,), (lookup.out,)), None), Capacity(5, 1, 1))
    chunk = Chunk(tokens, 2, {}, before)
    np.testing.assert_array_equal(forward(backend, [chunk], [])[0], np.reshape(expected, (5, 64)))
    with pytest.raises(ValueError, match="lacks the tokens before it"):
        forward(backend, [chunk._replace(before=[4])], [])


def test_a_table_of_ngrams_takes_its_scale(tmp_path):
    checkpoint, name = tiny_flash("qwen4exp", tmp_path), "per_layer_token_embd"
    table = checkpoint.tensors[f"{name}.weight"]
    codes = np.random.default_rng(0).integers(0x20, 0x40, table.shape, np.uint8)
    logits = []
    for exponent in (0, 2):  # each step of 8 in a code doubles it
        scale = np.float32(2.0**-exponent)
        (path := tmp_path / str(exponent)).write_bytes(scale.tobytes() + (codes + 8 * exponent).tobytes())
        tensors = {
            table.name: replace(table, type=quant_type("F8_E4M3"), path=path, offset=4),
            f"{name}.scale": Tensor(f"{name}.scale", (1,), quant_type("F32"), path, 0),
        }
        model = load_model(replace(checkpoint, tensors={**checkpoint.tensors, **tensors}))
        logits.append(Evaluator(model, CpuBackend, 8).logits(PROMPT[:8], 8))
    np.testing.assert_array_equal(*logits)


def test_a_file_whose_ngrams_were_exported_apart_says_so(qwen):
    tensors = {name: tensor for name, tensor in qwen.tensors.items() if name != "per_layer_token_embd.weight"}
    with pytest.raises(InputError, match="--no-ple"):
        load_model(replace(qwen, tensors=tensors))


def test_a_host_fetches_the_shard_that_holds_only_ngrams(qwen):
    table = replace(qwen.tensors["per_layer_token_embd.weight"], path=qwen.path.with_name("second"))
    sharded = replace(qwen, shards=(qwen.path, table.path), tensors={**qwen.tensors, table.name: table})
    assert _shards_read(make_plan(qwen, Settings(devices="cpu")), load_model(sharded), 0) == [0, 1]


def test_the_plan_names_and_counts_the_reads_of_ngrams(qwen):
    slow, fast = (make_plan(qwen, Settings(devices="cpu", disk_speed=speed)) for speed in (1e7, 1e13))
    assert any("n-grams stay on disk, and each token reads 16 rows" in each for each in fast.warnings)
    assert estimate(slow).prefill_bottleneck == "the disk" != estimate(fast).prefill_bottleneck


def test_a_flag_that_keeps_the_tables_on_the_host_places_no_layer(qwen):
    manual = settings_from(parse_arguments(["plan", "model.gguf", "-ot", "token_embd=CPU"])).manual
    found = resolve_manual(load_model(qwen), manual, [Device("cuda:0")], [1 << 30])
    assert (found.stages, found.host_experts, found.warnings) == (None, None, ())


def test_rows_are_still_read_once_the_file_has_another_mode(qwen):
    evaluator = Evaluator(load_model(qwen), CpuBackend, 8)
    before = evaluator.logits(PROMPT[:8], 8)
    qwen.path.chmod(0o400)
    np.testing.assert_array_equal(evaluator.logits(PROMPT[:8], 8), before)


def test_rows_of_a_file_that_was_changed_are_refused(qwen):
    evaluator = Evaluator(load_model(qwen), CpuBackend, 8)
    os.truncate(qwen.path, qwen.path.stat().st_size - 1)
    with pytest.raises(OSError, match="was changed"):
        evaluator.logits(PROMPT[:8], 8)
