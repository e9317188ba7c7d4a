"""Files with one tensor for each expert, or with fused gate and up, against the same weights in stacks."""

import json
import random

import gguf
import numpy as np
import pytest

from launch.cli.main import main
from pipe.errors import InputError
from pipe.formats.io import tensor_files
from pipe.formats.io.direct import ReadPolicy, aligned_bytes, block_bytes
from pipe.formats.io.reads import read_into
from pipe.models.registry import load_model
from pipe.planning.hardware.devices import Device
from pipe.planning.manual.resolve import resolve_manual
from pipe.settings.manual import Manual
from pipe.settings.sampling import SamplingParams
from pipe.worker.loading import page_map
from pipe.worker.selftest import check_experts
from tests.support.models.expert_layouts import LAYOUTS, write_layouts
from tests.support.models.random_weights import write_gguf
from tests.support.pipelines import PROMPT, answer, start

REQUEST = {"prompt": PROMPT[:20], "max_tokens": 4, "sampling": SamplingParams(temperature=0), "logprobs": 101}


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    return write_layouts(tmp_path_factory.mktemp("layouts"))


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("experts", "paged"), [("stage", False), ("pool", False), ("ssd", True), ("pool", True)]
)
def test_every_layout_gives_the_same_bits(layouts, backend, experts, paged):
    answers = []
    for checkpoint in layouts.values():
        cache = 2 * page_map(load_model(checkpoint)).smallest_bytes if paged else None
        with start(checkpoint, 2, backend=backend, experts=experts, expert_cache=cache) as coordinator:
            answers.append(answer(coordinator, **REQUEST))
    assert answers == answers[:1] * 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_range_of_a_stack_reads_as_from_the_stacked_file(layouts, layout, monkeypatch):
    monkeypatch.setattr(tensor_files, "_GATHER_BYTES", 5000)
    dice, tensors = random.Random(0), layouts[layout].tensors
    files = tensor_files.TensorFiles(tensors.values(), ReadPolicy())
    stacked = gguf.GGUFReader(layouts["stacked"].path).tensors
    assert set(tensors) == {each.name for each in stacked}
    for expected in stacked * 5:
        tensor, content = tensors[expected.name], expected.data.tobytes()
        first, end = sorted(dice.sample(range(len(content) + 1), 2))
        blocks, plain = (
            aligned_bytes(block_bytes(tensor.offset + first, end - first)),
            np.empty(end - first, "u1"),
        )
        read_into(tensor, plain, first)
        assert (
            files.read(tensor, first, end - first, blocks).tobytes() == plain.tobytes() == content[first:end]
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_selftest_passes_and_inspect_shows_the_files_own_tensors(layouts, layout, capsys):
    checkpoint = layouts[layout]
    assert [each.passed for each in check_experts(load_model(checkpoint), ReadPolicy(), 1, 4)] == [True]
    assert main(["inspect", "--json", str(checkpoint.path)]) == 0
    own = [tensor.name for shard in checkpoint.shards for tensor in gguf.GGUFReader(shard).tensors]
    assert [tensor["name"] for tensor in json.loads(capsys.readouterr().out)["tensors"]] == own


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        ("one_by_one", r"blk\.1\..*exps"),
        ("one_by_one", r"blk\.1\.ffn_(gate|up|down)\.\d+\."),
        ("fused", r"blk\.1\.ffn_(gate|up|down)_exps"),
        ("fused", r"blk\.1\.ffn_(gate_up|down)_exps"),
    ],
)
def test_overrides_match_either_name(layouts, layout, pattern):
    manual = Manual(overrides=(f"{pattern}=CPU",))
    assert resolve_manual(load_model(layouts[layout]), manual, [Device("cuda:0")], [10]).host_experts == {1}


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"gate.0": (2, 32), "gate.2": (2, 32)}, "none for expert 1"),
        ({"up.0": (2, 32), "up.1": (4, 32)}, r"ffn_up\.1\.weight is F32 \(4, 32\), but .* stored alike"),
        ({"gate_up_exps": (2, 3, 32)}, "no two halves"),
        ({"gate_up_exps": (2, 0, 32)}, "no two halves"),
        ({"gate_up_exps": (2, 4, 32), "up_exps": (2, 2, 32)}, "repeats the experts of blk.0.ffn_up_exps"),
    ],
)
def test_irregular_experts_are_refused_by_name(tmp_path, shapes, cause):
    tensors = {f"blk.0.ffn_{name}.weight": (np.zeros(shape, "f4"), None) for name, shape in shapes.items()}
    with pytest.raises(InputError, match=cause):
        write_gguf(tmp_path / "model.gguf", tensors)
