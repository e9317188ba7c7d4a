"""SDNQ folders on the CPU kernels: over stages, in the pool and through the cache."""

import os
import shutil

import numpy as np
import pytest
import transformers

from bench.support.logits import kl_divergence
from bench.support.sdnq_package import logits
from pipe.backends.backend import forward
from pipe.backends.cpu.backend import CpuBackend
from pipe.backends.torch.backend import TorchBackend
from pipe.engine.local import run_locally
from pipe.errors import InputError
from pipe.formats.fingerprint import sampled_digest
from pipe.formats.io.direct import OpenFile, ReadPolicy, aligned_bytes, block_bytes
from pipe.formats.io.reads import read_into
from pipe.formats.io.virtual import prepare_experts
from pipe.formats.locate import open_model
from pipe.formats.sdnq import grids, image, quantize
from pipe.models.registry import load_model
from pipe.planning.planner import make_plan
from pipe.program.batch import FULL, Capacity, Chunk
from pipe.program.rewrites import moe_layers, with_pool
from pipe.protocol.sizes import size_mailboxes
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from tests.support.hub import mock_hub
from tests.support.models.sdnq_models import (
    TOKENS,
    convert,
    named_release,
    pipe_logits,
    quantize_linears,
    write_random,
)
from tests.support.pipelines import PROMPT, answer
from tests.support.pools import finish_with_zeros, unserved_client

# One stack then holds two widths of code, and two sizes of group.
MIXED = {"modules_dtype_dict": {"int4": ["*experts.1.w1"], "uint5": ["w2"]}, "use_quantized_matmul": True}


def quantized_moe(tmp_path, **settings):
    """With a linear layer for each expert, and the router too, as transformers 4 had them."""
    source = write_random(tmp_path / "source", "mixtral", intermediate_size=128, num_local_experts=4)
    package, folder = named_release("newest").package, tmp_path / "sdnq"
    floats = quantize_linears(
        package, source, folder, lambda name: "layers" in name and "norm" not in name, **settings
    )
    return folder, transformers.AutoModelForCausalLM.from_pretrained(floats)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return quantized_moe(tmp_path_factory.mktemp("moe"), **MIXED)


def contents(tensor):
    read_into(tensor, data := np.empty(tensor.nbytes, np.uint8))
    return data


def test_experts_keep_their_codes(moe):
    folder, floats = moe
    tensors = open_model(folder).tensors
    kinds = [tensors[f"blk.0.ffn_{part}_exps.weight"].type.name for part in ("gate", "up", "down")]
    assert kinds == ["INT8_G64_T", "INT8_G64_T", "UINT5_G128_T"]
    np.testing.assert_allclose(pipe_logits(folder), logits(floats, TOKENS), atol=2e-4)
    rounded = pipe_logits(folder, CpuBackend, PROMPT)
    assert np.median(kl_divergence(logits(floats, PROMPT), rounded)) < 2e-3


def test_rotated_experts_are_expanded_and_named(tmp_path):
    folder, floats = quantized_moe(tmp_path, use_hadamard=True, use_svd=True, svd_rank=4, svd_steps=1)
    np.testing.assert_allclose(pipe_logits(folder), logits(floats, TOKENS), atol=2e-4)
    assert np.median(kl_divergence(logits(floats, TOKENS), pipe_logits(folder, CpuBackend))) < 2e-3
    warnings = make_plan(open_model(folder), Settings(devices="cpu")).warnings
    assert any("ffn_gate_exps.weight and 5 more" in each and "slower" in each for each in warnings)


def test_placement_changes_nothing_and_only_the_expert_cache_writes(moe, cache, capsys):
    def run(devices, **settings):
        settings = Settings(devices=devices, runtime="local", micro_batch=40, **settings)
        plan = make_plan(open_model(moe[0]), settings)
        with run_locally(plan) as coordinator:  # which opens the model again, by its path
            return answer(
                coordinator, prompt=PROMPT, max_tokens=6, logprobs=0, sampling=SamplingParams(temperature=0)
            )

    expected = run("cpu")
    assert run("cpu,cpu") == expected
    assert not (cache / "folders").exists()
    assert run("cpu,cpu", experts="pool") == expected
    assert run("cpu,cpu", experts="ssd", expert_cache=100_000) == expected
    (laid_out,) = cache.glob("folders/*/*")
    stacks = [each for each in open_model(moe[0]).tensors.values() if "_exps" in each.name]
    assert laid_out.stat().st_size == sum(block_bytes(0, stack.nbytes) for stack in stacks)
    assert capsys.readouterr().err.count("laid out once") == 1


def test_any_experts_can_be_resident(moe):
    whole = load_model(open_model(moe[0])).record(range(1))
    capacity, chunks = Capacity(len(PROMPT), 1, kv_blocks=4), [Chunk(PROMPT, 0, {FULL: [0, 1, 2, 3]})]

    def without_the_pool(backend):
        size = size_mailboxes(moe_layers(whole, [0])[0], capacity)
        with unserved_client(size) as (client, _):
            backend.connect(client)
            return finish_with_zeros(backend.steps(0, chunks, []))[0]

    some, others = (TorchBackend(with_pool(whole, {0: own}), capacity) for own in ((3, 1), (2, 0)))
    (expected,), both = forward(TorchBackend(whole, capacity), chunks, []), without_the_pool(some)
    both += without_the_pool(others) - without_the_pool(TorchBackend(with_pool(whole, {0: ()}), capacity))
    np.testing.assert_allclose(both, expected, atol=1e-5 * np.abs(expected).max())


def test_a_touched_folder_serves_on_and_a_changed_one_does_not(moe, tmp_path, cache):
    folder = shutil.copytree(moe[0], tmp_path / "copy")
    checkpoint, weights = open_model(folder), folder / "model.safetensors"
    plan = make_plan(checkpoint, Settings())
    expected = contents(tensor := checkpoint.tensors["blk.0.attn_q.weight"])
    with run_locally(plan):
        for moment in (1, 2):
            os.utime(weights, (moment, moment))
            np.testing.assert_array_equal(contents(tensor), expected)
    with run_locally(plan), weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"else")
    with pytest.raises(OSError, match="was changed while in use"):
        contents(tensor)


def test_laid_out_experts_follow_their_source(moe, tmp_path, cache, monkeypatch):
    folder = shutil.copytree(moe[0], tmp_path / "copy")
    prepare_experts(before := open_model(folder))
    (first,) = cache.glob("folders/*/*")
    os.utime(folder / "model.safetensors", (1, 1))
    with pytest.raises(OSError, match="touched before its checksums were recorded"):
        contents(before.tensors["blk.0.attn_q.weight"])
    with monkeypatch.context() as patch, pytest.raises(InputError, match="not enough disk space"):
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
        prepare_experts(open_model(folder))
    prepare_experts(after := open_model(folder))
    (second,) = cache.glob("folders/*/*")
    assert second != first
    assert sampled_digest(after) == sampled_digest(open_model(moe[0]))


def test_bytes_do_not_depend_on_how_they_are_cut(tmp_path, monkeypatch):
    """Tiny steps take the paths that only large matrices would."""
    source = write_random(tmp_path / "source", num_hidden_layers=1, intermediate_size=100)
    settings = {"use_quantized_matmul": True, "modules_dtype_dict": {"int3": ["k_proj", "down_proj"]}}
    whole = convert(source, tmp_path / "whole", **settings)
    expected = {name: contents(tensor) for name, tensor in open_model(whole).tensors.items()}
    for module, name in ((quantize, "BAND_VALUES"), (grids, "STEP_VALUES"), (image, "STEP_VALUES")):
        monkeypatch.setattr(module, name, 350)
    monkeypatch.setattr(grids, "_CALL_BYTES", 16)
    cut = convert(source, tmp_path / "cut", **settings)
    assert (cut / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    random = np.random.default_rng(0)
    for name, tensor in open_model(cut).tensors.items():
        np.testing.assert_array_equal(contents(tensor), expected[name])
        file = OpenFile(tensor.path, ReadPolicy(tight=True))
        for start, end in np.sort(random.integers(0, tensor.nbytes, (4, 2))).tolist():
            part = file.load(tensor.offset + start, end - start + 1, aligned_bytes(tensor.nbytes + 8192))
            np.testing.assert_array_equal(part, expected[name][start : end + 1])


def test_a_hub_name_runs_from_the_hubs_cache(folder, tmp_path, cache, monkeypatch):
    quantized = convert(folder, tmp_path / "sdnq")
    with mock_hub(tmp_path / "hf", monkeypatch) as hub:
        hub.files = {path.name: path.read_bytes() for path in quantized.iterdir()}
        checkpoint = open_model("org/tiny-sdnq")
        hub.status = 503
        assert open_model("org/tiny-sdnq").shards == checkpoint.shards
    assert checkpoint.path.is_relative_to(tmp_path / "hf") and not list(cache.rglob("*.gguf"))
    name = "blk.0.attn_q.weight"
    np.testing.assert_array_equal(
        contents(checkpoint.tensors[name]), contents(open_model(quantized).tensors[name])
    )
