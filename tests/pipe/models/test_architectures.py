"""Small random models of each architecture against transformers, through both converters."""

import copy
import math
import re
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest
import torch

from bench.support.logits import Evaluator, exact_backend, kl_divergence, log_softmax
from pipe.backends.cpu.backend import CpuBackend
from pipe.errors import InputError
from pipe.formats.io.direct import ReadPolicy
from pipe.formats.io.reads import read_values
from pipe.models.registry import ARCHITECTURES, load_model
from pipe.program.rewrites import with_paging
from pipe.settings.overrides import parse_overrides
from pipe.settings.sampling import SamplingParams
from pipe.worker.selftest import check_experts
from tests.support.models.architectures import CASES, CONVERTIBLE, TOKENS, expected_logits, random_model
from tests.support.models.converted import FUSED, from_llama_cpp
from tests.support.models.random_weights import write_gguf
from tests.support.pipelines import answer, start

ROUTED = ("qwen4exp", "glm5-next", "deepseek4")
ROUTED += ("qwen3moe", "qwen35moe", "gpt-oss", "deepseek-v2", "glm4moe", "gemma4-moe")
ROUTED += ("qwen3vlmoe", "qwen3next", "minimax-m2")
# The other cases add no op to these.
DISTINCT = (*ROUTED, "qwen2", "deepseek-v3", "gemma4-e2b", "granite", "mistral3", "gemma3")


def assert_equals_transformers(checkpoint, case, cut=True):
    """Three chunks and then one token. The largest difference seen is 2e-5."""
    model = load_model(checkpoint)
    got = Evaluator(model, exact_backend, len(TOKENS), model.layer_count if cut else 1).logits(TOKENS, 23)
    np.testing.assert_allclose(got, expected_logits(case), rtol=0, atol=1e-4)


def cpu_logits(model, chunk, stages=1, threads=1):
    return Evaluator(model, partial(CpuBackend, threads=threads), len(TOKENS), stages).logits(TOKENS, chunk)


def rewritten(checkpoint, path, tensors):
    """With other F32 tensors, where None removes one."""
    kept = {tensor.name: tensor.data for tensor in gguf.GGUFReader(checkpoint.path).tensors} | tensors
    f32 = gguf.GGMLQuantizationType.F32
    written = write_gguf(path, {name: (data, f32) for name, data in kept.items() if data is not None})
    return replace(written, metadata=checkpoint.metadata)


def with_keys(checkpoint, keys):
    """None removes one."""
    changed = {**checkpoint.metadata, **{f"{checkpoint.architecture}.{key}": keys[key] for key in keys}}
    return replace(checkpoint, metadata={key: value for key, value in changed.items() if value is not None})


def weight(case, name):
    return random_model(case).state_dict()[f"model.{name}"].numpy()


def test_no_architecture_lacks_a_case():
    tested_elsewhere = {"llama", "llama4", "granitemoe", "bailingmoe3"}
    assert {case.architecture for case in CASES.values()} | tested_elsewhere == set(ARCHITECTURES)


@pytest.mark.parametrize("case", CASES)
def test_files_from_llama_cpps_converter(case):
    assert from_llama_cpp(case).architecture == CASES[case].architecture
    assert_equals_transformers(from_llama_cpp(case), case)


@pytest.mark.parametrize("case", FUSED)
def test_files_with_fused_matrices(case):
    checkpoint = from_llama_cpp(case, "fused")
    assert "blk.1.attn_qkv.weight" in checkpoint.tensors
    assert_equals_transformers(checkpoint, case)


@pytest.mark.parametrize("case", ["qwen35moe", "qwen3next", "glm4moe"])
def test_prediction_layers_are_in_the_file_but_not_in_the_model(case):
    assert "blk.3.nextn.eh_proj.weight" in from_llama_cpp(case).tensors
    assert load_model(from_llama_cpp(case)).layer_count == 3


@pytest.mark.parametrize("case", CONVERTIBLE)
def test_files_from_pipes_converter(converted, case):
    assert_equals_transformers(converted(case), case, cut=False)


@pytest.mark.parametrize("case", DISTINCT)
def test_the_cpu_back_end_matches_and_no_cut_changes_a_bit(converted, isa, case):
    model = load_model(converted(case))
    whole = cpu_logits(model, len(TOKENS))
    # The KV cache is float16, and now and then that tips a route.
    assert np.quantile(np.abs(whole - expected_logits(case)).max(1), 0.8) < 0.02
    for chunk in (1, 37):
        assert cpu_logits(model, chunk, model.layer_count, threads=2).tobytes() == whole.tobytes()


@pytest.mark.parametrize("case", [*ROUTED, "gemma4-e2b"])
def test_quantized_pipelines_with_the_pool_and_the_cache(converted, case):
    checkpoint = converted(case, "Q8_0")
    model = load_model(checkpoint)
    exact = Evaluator(model, exact_backend, len(TOKENS)).logits(TOKENS, len(TOKENS))
    assert np.median(kl_divergence(exact, cpu_logits(model, 16))) < 5e-3

    request = {
        "prompt": TOKENS[:50],
        "max_tokens": 20,
        "sampling": SamplingParams(temperature=0),
        "logprobs": 5,
    }
    with start(checkpoint, 1) as alone:
        tokens = answer(alone, **request)
    first, logprob, *_ = tokens[0]
    assert logprob == pytest.approx(log_softmax(exact[49])[first], abs=0.2)
    homes = [{"experts": "pool"}, {"experts": "ssd", "expert_cache": 128 << 10}] if case in ROUTED else [{}]
    for settings in homes:
        with start(checkpoint, model.layer_count, micro_batch=16, **settings) as spread:
            assert answer(spread, **request) == tokens


@pytest.mark.parametrize("both_forms", [False, True])
def test_older_deepseek_files_with_one_matrix_for_keys_and_values(converted, tmp_path, both_forms):
    case, tensors = "deepseek-v2", {}
    for layer in range(3):
        tensors[f"blk.{layer}.attn_kv_b.weight"] = weight(case, f"layers.{layer}.self_attn.kv_b_proj.weight")
        if not both_forms:
            tensors |= {f"blk.{layer}.attn_k_b.weight": None, f"blk.{layer}.attn_v_b.weight": None}
    keys = {"attention.key_length": 48, "attention.value_length": 32, "attention.head_count_kv": 4}
    keys |= {"attention.key_length_mla": None, "attention.value_length_mla": None, "expert_gating_func": None}
    checkpoint = with_keys(rewritten(converted(case), tmp_path / "old.gguf", tensors), keys)
    assert_equals_transformers(checkpoint, case)
    assert np.median(np.abs(cpu_logits(load_model(checkpoint), 1) - expected_logits(case)).max(1)) < 0.02


def test_qwen35_with_value_heads_in_transformers_order(converted, tmp_path):
    names = {
        "attn_qkv.weight": "in_proj_qkv.weight",
        "attn_gate.weight": "in_proj_z.weight",
        "ssm_beta.weight": "in_proj_b.weight",
        "ssm_alpha.weight": "in_proj_a.weight",
        "ssm_conv1d.weight": "conv1d.weight",
        "ssm_out.weight": "out_proj.weight",
        "ssm_dt.bias": "dt_bias",
        "ssm_a": "A_log",
    }
    tensors = {
        f"blk.{layer}.{ours}": weight("qwen35", f"layers.{layer}.linear_attn.{theirs}")
        for layer in (0, 2)
        for ours, theirs in names.items()
    }
    tensors |= {name: -np.exp(tensors[name]) for name in ("blk.0.ssm_a", "blk.2.ssm_a")}
    checkpoint = rewritten(converted("qwen35"), tmp_path / "grouped.gguf", tensors)
    assert_equals_transformers(with_keys(checkpoint, {"ssm.grouped_value_heads": True}), "qwen35")


def test_older_qwen3next_files_with_one_matrix_for_a_delta_nets_inputs(converted, tmp_path):
    case, tensors = "qwen3next", {}
    for layer in (0, 2):
        tensors[f"blk.{layer}.ssm_in.weight"] = weight(
            case, f"layers.{layer}.linear_attn.in_proj_qkvz.weight"
        )
        tensors |= {f"blk.{layer}.attn_qkv.weight": None, f"blk.{layer}.attn_gate.weight": None}
    assert_equals_transformers(rewritten(converted(case), tmp_path / "old.gguf", tensors), case)


def assert_equals_changed_model(checkpoint, case, theirs):
    with torch.no_grad():
        expected = theirs(torch.tensor([TOKENS])).logits[0].numpy()
    assert np.abs(expected - expected_logits(case)).max() > 0.01
    got = Evaluator(load_model(checkpoint), exact_backend, len(TOKENS)).logits(TOKENS, len(TOKENS))
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)


def test_qwen3moe_with_weights_that_do_not_add_up_to_one(converted):
    theirs = copy.deepcopy(random_model("qwen3moe"))
    for layer in theirs.model.layers:
        layer.mlp.gate.norm_topk_prob = False
    checkpoint = with_keys(converted("qwen3moe"), {"expert_weights_norm": False})
    assert_equals_changed_model(checkpoint, "qwen3moe", theirs)


def test_granite_without_rope(converted):
    theirs = copy.deepcopy(random_model("granite"))
    theirs.model.rotary_emb.inv_freq.zero_()
    checkpoint = with_keys(converted("granite"), {"rope.scaling.finetuned": False})
    assert_equals_changed_model(checkpoint, "granite", theirs)


def test_mistral3_without_a_temperature(converted):
    theirs = copy.deepcopy(random_model("mistral3"))
    theirs.config.rope_parameters["llama_4_scaling_beta"] = 0.0
    for gain in (0.0, None):
        checkpoint = with_keys(converted("mistral3"), {"attention.temperature_scale": gain})
        assert_equals_changed_model(checkpoint, "mistral3", theirs)


def changed_gemma3(**settings):
    """Its six layers are repeated as often as the settings ask."""
    usual = random_model("gemma3")
    theirs = type(usual)(usual.config_class(**usual.config.to_dict() | {"layer_types": None} | settings))
    weights = usual.state_dict()
    theirs.load_state_dict({name: weights[among_six(name)] for name in theirs.state_dict()})
    return theirs.eval()


def among_six(name):
    return re.sub(r"\d+", lambda layer: str(int(layer[0]) % 6), name)


def test_gemma3_without_windows(converted):
    checkpoint = with_keys(converted("gemma3"), {"attention.sliding_window": None})
    assert_equals_changed_model(checkpoint, "gemma3", changed_gemma3(sliding_window_pattern=1))


def test_gemma3_of_62_layers_scales_its_scores_by_its_width(converted):
    six = converted("gemma3")
    names = {re.sub(r"\d+", str(layer), name) for name in six.tensors for layer in range(62)}
    tensors = {name: replace(six.tensors[among_six(name)], name=name) for name in names}
    checkpoint = with_keys(replace(six, tensors=tensors), {"block_count": 62})
    theirs = changed_gemma3(num_hidden_layers=62, query_pre_attn_scalar=64 // 4)
    assert_equals_changed_model(checkpoint, "gemma3", theirs)


def test_gemma_ignores_the_keys_that_a_sharing_layer_kept(converted, tmp_path):
    spare = {
        "attn_k": np.ones((64, 64), "f4"),
        "attn_v": np.ones((64, 64), "f4"),
        "attn_k_norm": np.ones(32, "f4"),
    }
    tensors = {f"blk.4.{name}.weight": data for name, data in spare.items()}
    assert_equals_transformers(rewritten(converted("gemma4-e2b"), tmp_path / "x.gguf", tensors), "gemma4-e2b")


def test_shared_keys_cross_only_the_cuts_that_need_them_and_are_cached_once_a_stage(converted):
    model = load_model(converted("gemma4-e2b"))
    windowed, full = (64, 64), (128, 128)
    carried = [model.widths_before(layer)[2:] for layer in range(1, 7)]
    assert carried == [(), windowed, windowed + full, windowed + full, full, ()]
    assert model.stream_widths == (64, 6 * 32, *windowed, *full)
    assert [cache.layer for cache in model.record(range(6)).caches] == [0, 1, 2]
    assert [cache.layer for cache in model.record(range(3, 6)).caches] == [1, 2]


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("gpt-oss", {"rope.scaling.yarn_truncate": None, "attention.sliding_window_pattern": None}),
        ("gpt-oss", {"attention.sliding_window_pattern": [True, False, True]}),
        ("qwen35", {"attention.recurrent_layers": None, "full_attention_interval": 2}),
        ("qwen3next", {"expert_feed_forward_length": None, "expert_shared_feed_forward_length": None}),
        ("qwen3vl", {"n_deepstack_layers": None, "rope.dimension_sections": None}),
        ("minimax-m2", {"expert_gating_func": 2}),
        ("mistral3", {"rope.scaling.original_context_length": None, "context_length": 16}),
        ("gemma3", {"attention.sliding_window_pattern": [True] * 5 + [False]}),
        ("deepseek-v3", {"expert_gating_func": None}),
        ("deepseek-v2-lite", {"attention.q_lora_rank": 1536}),
        ("qwen3moe", {"feed_forward_length": 0, "expert_shared_feed_forward_length": 64}),
        ("qwen3", {"rope.scaling.original_context_length": 0, "context_length": 64}),
        (
            "granite",
            {"attention.head_count_kv": [2, 2, 2], "expert_count": 0, "rope.scaling.finetuned": True},
        ),
    ],
)
def test_keys_as_other_writers_leave_them(converted, case, keys):
    assert_equals_transformers(with_keys(converted(case), keys), case, cut=False)


@pytest.mark.parametrize(
    ("case", "keys", "cause"),
    [
        ("qwen3", {"attention.causal": False}, "not causal"),
        ("qwen3", {"attention.head_count_kv": [2, 1, 2]}, "head_count_kv differs by layer"),
        ("qwen3", {"attention.head_count_kv": []}, "head_count_kv must hold a whole number"),
        ("qwen3", {"nextn_predict_layers": 3}, "nextn_predict_layers is 3, outside 0 to 2"),
        ("qwen35", {"ssm.group_count": 4}, "6 value heads do not divide among 4 key heads"),
        ("qwen35", {"ssm.inner_size": 96}, "value heads of another size"),
        ("qwen35", {"attention.recurrent_layers": [True]}, "true or false for each of 3 layers"),
        ("gpt-oss", {"attention.sliding_window": 0}, "sliding_window is 0"),
        ("deepseek-v3", {"expert_gating_func": 3}, "expert_gating_func is 3. Supported"),
        ("deepseek-v3", {"expert_gating_func": 1}, "no use for, such as 'blk.1.exp_probs_b.bias'"),
        ("deepseek-v3", {"expert_group_count": 5}, "12 experts do not form 5 groups"),
        ("deepseek-v3", {"attention.temperature_scale": 0.1}, "Mistral's variant"),
        ("deepseek-v3", {"rope.scaling.yarn_log_multiplier": -1.0}, "yarn_log_multiplier is -1.0"),
        ("mistral3", {"attention.temperature_scale": -0.1}, "temperature_scale is -0.1"),
        ("gemma4", {"attention.shared_kv_layers": 1}, "layer 2 shares keys, but no layer of its kind"),
        ("gemma4", {"attention.head_count_kv": [2, 0, 1]}, "head_count_kv must be from 1"),
        ("gemma4", {"attention.head_count_kv": [2, 3, 1]}, "do not divide among 3"),
        ("gemma4", {"final_logit_softcapping": -1.0}, "final_logit_softcapping is -1.0"),
    ],
)
def test_a_header_that_cannot_run_names_its_fault(converted, case, keys, cause):
    with pytest.raises(InputError, match=cause):
        load_model(with_keys(converted(case), keys))


@pytest.mark.parametrize("case", DISTINCT)
def test_any_one_key_may_be_wrong_without_a_crash(converted, case):
    checkpoint, refused = converted(case), 0
    prefix = f"{checkpoint.architecture}."
    for key in (key.removeprefix(prefix) for key in checkpoint.metadata if key.startswith(prefix)):
        for value in (None, 0, 1, 1 << 24, 5e-324, 1e30, 1e308, "x", [[1]]):
            try:
                load_model(with_keys(checkpoint, {key: value}))
            except InputError:
                refused += 1
    assert refused > 40


def test_weights_that_were_rotated_for_another_runtime_are_refused(converted):
    checkpoint = converted("qwen3")
    with pytest.raises(InputError, match="Prism's rotated weights"):
        load_model(replace(checkpoint, metadata={**checkpoint.metadata, "prism.hadamard.version": 1}))


def test_one_embedding_table_may_stay_in_the_file_beside_another(converted):
    model = load_model(converted("gemma4-e2b"))

    def on_demand(program, capacity):
        program = with_paging(program, (), rows_on_demand=True)
        assert len(program.lookups_on_demand) == 1
        return CpuBackend(program, capacity)

    assert (
        Evaluator(model, on_demand, len(TOKENS)).logits(TOKENS, 9).tobytes() == cpu_logits(model, 9).tobytes()
    )


@pytest.mark.parametrize("case", ["qwen4exp", "glm5-next", "deepseek4"])
def test_the_indexers_of_the_cases_really_drop_positions(converted, case):
    model = load_model(with_keys(converted(case), {"attention.indexer.top_k": 72}))
    logits = Evaluator(model, exact_backend, len(TOKENS)).logits(TOKENS, len(TOKENS))
    errors = np.abs(logits - expected_logits(case)).max(1)
    assert errors[:14].max() < 1e-4 and np.median(errors[20:]) > 0.01


def test_sparse_attention_that_a_converter_left_out_is_refused_with_its_remedy(converted):
    dense = with_keys(converted("qwen4exp"), {"attention.compress_ratios": [0] * 4})
    with pytest.raises(InputError, match=r"left out the sparse attention.*0 for layer 1") as refusal:
        load_model(dense)
    remedy = parse_overrides([str(refusal.value).rpartition("--override-kv ")[2]])
    assert_equals_transformers(dense.overridden(remedy), "qwen4exp", cut=False)


@pytest.mark.parametrize(
    ("case", "keys", "cause"),
    [
        (
            "qwen4exp",
            {"ple.head_offsets": [0, 0, 0, 1 << 40]},
            "rows that per_layer_token_embd.weight does not",
        ),
        ("qwen4exp", {"ple.layers": None}, "no use for, such as '.*(ple|per_layer)"),
        ("qwen4exp", {"attention.indexer.top_k": 13}, "top_k is 13, which is not whole groups of 4"),
        ("glm5-next", {"attention.indexer.types": [True, False, True]}, "selection that no layer has made"),
        ("glm5-next", {"attention.indexer.kpool_select_tail": False}, "kpool_select_tail is false"),
        ("deepseek4", {"attention.compress_ratios": [0, 0, 0]}, "no use for, such as 'blk.1.*compressor"),
        ("deepseek4", {"hash_layer_count": 3}, "lacks the tensor blk.2.ffn_gate_tid2eid"),
    ],
)
def test_keys_that_contradict_a_sparse_model_are_named(converted, case, keys, cause):
    with pytest.raises(InputError, match=cause):
        load_model(with_keys(converted(case), keys))


def test_deepseek4_may_declare_a_prediction_layer_that_it_lacks(converted):
    assert load_model(with_keys(converted("deepseek4"), {"nextn_predict_layers": 1})).layer_count == 3


def test_a_selection_crosses_only_the_cuts_that_need_it(converted):
    model = load_model(converted("glm5-next"))
    assert [model.widths_before(layer) for layer in (1, 2, 3)] == [(256,), (256, 4), (256,)]


@pytest.mark.parametrize("case", ["gpt-oss", "gemma4-moe", "glm5-next"])
def test_the_self_test_checks_experts_with_their_own_activation(converted, case):
    assert all(
        verdict.passed for verdict in check_experts(load_model(converted(case)), ReadPolicy(), None, None)
    )


def test_a_matrix_for_each_head_takes_its_scale(converted, tmp_path):
    name, checkpoint = "blk.1.attn_v_b", converted("glm5-next")
    halved = read_values(stack := checkpoint.tensors[f"{name}.weight"], 0, math.prod(stack.shape)) / 2
    tensors = {f"{name}.weight": halved.reshape(stack.shape), f"{name}.scale": np.full(1, 2, "f4")}
    assert_equals_transformers(rewritten(checkpoint, tmp_path / "x.gguf", tensors), "glm5-next", cut=False)
