"""Small Llama 4s with random weights, against transformers and against themselves."""

from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest
import torch
import transformers

from bench.support.logits import Evaluator, exact_backend, kl_divergence, log_softmax
from pipe.backends.cpu import sizes as cpu_sizes
from pipe.backends.cpu.backend import CpuBackend
from pipe.backends.torch import sizes as torch_sizes
from pipe.errors import InputError
from pipe.models.registry import load_model
from pipe.program.batch import Capacity, Window
from pipe.program.ops import PositionScale
from pipe.settings.sampling import SamplingParams
from tests.support.models.llama4 import CHUNK, TEMPERATURE_STEP, random_llama4
from tests.support.pipelines import answer, start

TOKENS = np.random.default_rng(0).integers(0, 101, 100).tolist()  # past two chunks and four steps
KINDS = {
    "scout": {"experts": 16, "used": 1, "step": 1},
    "maverick": {"experts": 128, "used": 1, "step": 2},
    "two experts a token": {"experts": 4, "used": 2, "step": 1},
}


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    """The model, and transformers' logits for the same weights."""
    checkpoint = random_llama4(tmp_path_factory.mktemp("llama4") / "model.gguf", **KINDS[request.param])
    with torch.no_grad():
        theirs = in_transformers(checkpoint.path, **KINDS[request.param])
        return load_model(checkpoint), theirs(torch.tensor([TOKENS])).logits[0].numpy()


def in_transformers(path, experts, used, step):
    config = transformers.Llama4TextConfig(
        vocab_size=101,
        hidden_size=64,
        intermediate_size=32,
        intermediate_size_mlp=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        num_local_experts=experts,
        num_experts_per_tok=used,
        interleave_moe_layer_step=step,
        use_qk_norm=experts != 128,
        attention_chunk_size=CHUNK,
        floor_scale=TEMPERATURE_STEP,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
    )
    model = transformers.Llama4ForCausalLM(config).eval()
    stored = {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(path).tensors
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA4, config.num_hidden_layers)

    def weight(name):
        if name.endswith("gate_up_proj"):
            return torch.cat([weight(name.replace("gate_up", part)) for part in ("gate", "up")], dim=2)
        if ".experts." in name:
            return stored[f"{names.get_name(name)}.weight"].transpose(1, 2)
        return stored[names.get_name(name, try_suffixes=[".weight"])]

    model.load_state_dict({name: weight(name) for name in model.state_dict()})
    return model


def test_float32_logits_equal_transformers(pair):
    model, expected = pair
    for stages, chunk in ((1, 100), (3, 7), (2, 1)):
        got = Evaluator(model, exact_backend, 100, stages).logits(TOKENS, chunk)
        np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_the_cpu_back_end_stays_near_transformers(pair, isa, kv_type):
    model, expected = pair

    def backend(program, capacity):
        return CpuBackend(program, replace(capacity, key_type=kv_type, value_type=kv_type))

    for chunk in (1, 37):
        divergence = kl_divergence(expected, Evaluator(model, backend, 100).logits(TOKENS, chunk))
        for first in range(0, 100, CHUNK):  # medians, since rounding now and then tips a route
            assert np.median(divergence[first : first + CHUNK]) < 2e-3


@pytest.mark.parametrize("chunk", [1, 37])
def test_logits_are_bit_identical_for_any_stages_and_threads(pair, chunk):
    model, _ = pair
    whole = Evaluator(model, CpuBackend, 100).logits(TOKENS[:74], 74)
    split = Evaluator(model, partial(CpuBackend, threads=3), 100, 3).logits(TOKENS[:74], chunk)
    assert split.tobytes() == whole.tobytes()


@pytest.mark.parametrize("settings", [{"experts": "pool"}, {"experts": "ssd", "expert_cache": 200 << 10}])
def test_the_pool_and_the_cache_change_no_bit(pair, settings):
    model, expected = pair
    request = {
        "prompt": TOKENS[:75],
        "max_tokens": 10,
        "sampling": SamplingParams(temperature=0),
        "logprobs": 5,
    }
    with start(model.checkpoint, 1, micro_batch=16) as alone:
        tokens = answer(alone, **request)
    with start(model.checkpoint, 2, micro_batch=16, **settings) as spread:
        assert answer(spread, **request) == tokens
    first, logprob, *_ = tokens[0]
    assert logprob == pytest.approx(log_softmax(expected[74])[first], abs=0.3)


def test_a_published_file_names_neither_chunk_nor_step(tmp_path):
    absent = {"attention.sliding_window": None, "attention.temperature_length": None}
    program = load_model(random_llama4(tmp_path / "model.gguf", layers=8, metadata=absent)).record(range(8))
    assert [cache.window for cache in program.caches] == ([Window(8192, chunked=True)] * 3 + [None]) * 2
    scales = [(op.gain, op.step, op.offset) for op in program.body.ops if isinstance(op, PositionScale)]
    assert scales == [(0.1, 8192, 1)] * 2


@pytest.mark.parametrize(
    ("key", "value"), [("attention.sliding_window", 0), ("attention.sliding_window_pattern", 2)]
)
def test_other_arrangements_of_chunks_are_refused(tmp_path, key, value):
    with pytest.raises(InputError, match=key):
        load_model(random_llama4(tmp_path / "model.gguf", metadata={key: value}))


def test_the_chunked_layers_own_rope_base_is_used(tmp_path):
    bases = {"rope.freq_base": 1e4, "rope.freq_base_swa": 256.0}
    model = load_model(random_llama4(tmp_path / "model.gguf", metadata=bases))
    assert model.attention.rotation.frequencies[8] == 1 / 16


@pytest.mark.parametrize("sizes", [cpu_sizes, torch_sizes])
@pytest.mark.parametrize(
    ("types", "per_head"), [(("f16", "f16"), 128), (("q8_0", "f16"), 98), (("q8_0", "q8_0"), 68)]
)
def test_the_bytes_of_windowed_and_full_layers(tmp_path, sizes, types, per_head):
    program = load_model(random_llama4(tmp_path / "model.gguf")).record(range(4))
    capacity = Capacity(8, 1, kv_blocks=10, window_blocks=3, key_type=types[0], value_type=types[1])
    assert sizes.footprint(program, capacity).kv == (10 + 3 * 3) * 32 * 2 * per_head
