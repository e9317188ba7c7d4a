"""Float32 logits against transformers: small random models, then SmolLM2. bench/accuracy.py adds granite."""

import numpy as np
import pytest
import torch
import transformers

from bench.support.logits import Evaluator, exact_backend, kl_divergence
from pipe.backends.cpu.backend import CpuBackend
from pipe.formats.conversion.convert import convert
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.locate import open_model
from pipe.models.registry import load_model
from pipe.settings.rope import RopeOverrides
from pipe.text.tokenizer.tokenizer import load_tokenizer

SMALL_REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The lighthouse keeper climbed the 114 steps every evening, trimmed the wick, and wrote down the "
    "weather. In forty years he had missed one night.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)
TOKENS = np.random.default_rng(0).integers(0, 97, 90).tolist()
SIZES = {
    "vocab_size": 97,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
TRAINED = {"original_max_position_embeddings": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "rope_theta": 5e3,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
CASES = {
    "dense": ("Llama", {}),
    "tied, with biases": ("Llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "wide heads": ("Llama", {"head_dim": 20}),
    "linear rope": ("Llama", {"rope_parameters": LINEAR}),
    "yarn": ("Llama", {"rope_parameters": YARN | TRAINED}),
    "llama3 rope": ("Llama", {"rope_parameters": LLAMA3 | TRAINED}),
    "mixtral": ("Mixtral", EXPERTS),
    "granitemoe": ("GraniteMoe", EXPERTS | GRANITE | {"tie_word_embeddings": True}),
}


def random_model(family, settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    return model


def converted(model, folder):
    model.save_pretrained(folder / "model")
    convert(folder / "model", folder / "model.gguf", "f32")
    return open_gguf(folder / "model.gguf")


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0].numpy()


@pytest.mark.parametrize("case", CASES)
def test_random_models(tmp_path, case):
    theirs = random_model(*CASES[case])
    model, expected = load_model(converted(theirs, tmp_path)), logits_of(theirs, TOKENS)
    for stages, chunk in ((1, 90), (3, 7)):
        got = Evaluator(model, exact_backend, 90, stages).logits(TOKENS, chunk)
        np.testing.assert_allclose(got, expected, atol=2e-4)
    errors = np.abs(Evaluator(model, CpuBackend, 90, 2).logits(TOKENS, 1) - expected).max(1)
    assert np.median(errors) < 0.01  # the KV cache is float16


@pytest.mark.parametrize(
    ("in_file", "overrides", "meant"),
    [
        ({}, RopeOverrides(freq_base=500.0, freq_scale=0.25), LINEAR),
        (
            {},
            RopeOverrides(freq_base=500.0, freq_scale=0.25, scaling="yarn"),
            YARN | {"original_max_position_embeddings": 256},
        ),
        (
            {},
            RopeOverrides(freq_base=500.0, freq_scale=0.25, scaling="yarn", original_context=64),
            YARN | TRAINED,
        ),
        (
            {"rope_parameters": YARN | TRAINED},
            RopeOverrides(freq_scale=0.125, original_context=32),
            YARN | {"factor": 8.0, "original_max_position_embeddings": 32},
        ),
        (
            {"rope_parameters": LINEAR},
            RopeOverrides(scaling="none"),
            {"rope_type": "default", "rope_theta": 500.0},
        ),
    ],
)
def test_rope_flags_override_the_file(tmp_path, in_file, overrides, meant):
    model = load_model(converted(random_model("Llama", in_file), tmp_path), overrides)
    expected = logits_of(random_model("Llama", {"rope_parameters": meant}), TOKENS)
    np.testing.assert_allclose(Evaluator(model, exact_backend, 90).logits(TOKENS, 90), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        ({"yarn_attn_factor": 1.5}, {"attention_factor": 1.5}),
        ({"yarn_attn_factor": 1.0}, {"attention_factor": 1.0}),
        ({"yarn_attn_factor": 0.87824887}, {}),  # a config's attn_factor, which transformers ignores
        ({"yarn_log_multiplier": 0.7}, {"mscale": 1.0, "mscale_all_dim": 0.7}),
    ],
)
def test_yarn_keys_of_llama_cpps_converter(tmp_path, keys, meant):
    checkpoint = converted(random_model("Llama", {"rope_parameters": YARN | TRAINED}), tmp_path)
    model = load_model(checkpoint.overridden([(f"llama.rope.scaling.{key}", keys[key]) for key in keys]))
    expected = logits_of(random_model("Llama", {"rope_parameters": YARN | TRAINED | meant}), TOKENS)
    np.testing.assert_allclose(Evaluator(model, exact_backend, 90).logits(TOKENS, 90), expected, atol=2e-4)


def test_smollm2_in_float32(tmp_path):
    convert(SMALL_REAL_MODEL, tmp_path / "model.gguf", "f32")
    checkpoint = open_gguf(tmp_path / "model.gguf")
    tokens = load_tokenizer(checkpoint).encode(TEXT)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMALL_REAL_MODEL, dtype=torch.float32)
    got = Evaluator(load_model(checkpoint), exact_backend, len(tokens)).logits(tokens, 32)
    checkpoint.path.unlink()
    np.testing.assert_allclose(got, logits_of(theirs, tokens), atol=1e-3)


def test_smollm2_in_q8_0_stays_near_its_float32_evaluation():
    checkpoint = open_model(SMALL_REAL_MODEL)
    model, tokens = load_model(checkpoint), load_tokenizer(checkpoint).encode(TEXT)
    exact = Evaluator(model, exact_backend, len(tokens)).logits(tokens, len(tokens))
    for chunk in (1, len(tokens)):
        assert (
            kl_divergence(exact, Evaluator(model, CpuBackend, len(tokens)).logits(tokens, chunk)).mean()
            < 6e-3
        )
