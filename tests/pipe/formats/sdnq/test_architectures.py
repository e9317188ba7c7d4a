"""Each architecture, quantized by pipe, loads in the sdnq package, and both give the same logits."""

import numpy as np
import pytest

from bench.support.sdnq_package import logits
from pipe.formats.locate import open_model
from pipe.formats.quants import IntegerType
from tests.support.models.checkpoints import any_model
from tests.support.models.sdnq_models import TOKENS, convert, named_release, pipe_logits, write_random

GROUPED = {"weights_dtype": "uint4"}
ROTATED = {"use_svd": True, "svd_rank": 8, "svd_steps": 1, "use_hadamard": True, "use_quantized_matmul": True}
# Each with the tensors that have to be expanded to floats.
CASES = [
    ("qwen2", ROTATED, []),
    ("qwen3", ROTATED, []),
    ("qwen3moe", GROUPED, []),
    ("qwen35", GROUPED, []),  # the columns of ssm_out are reordered
    ("qwen35moe", ROTATED, ["blk.0.ssm_out.weight"]),
    ("gpt-oss", ROTATED, []),
    ("deepseek-v3", GROUPED, ["blk.0.attn_k_b.weight"]),
    ("deepseek-v2-lite", ROTATED, ["blk.0.attn_k_b.weight", "blk.0.attn_v_b.weight"]),
    ("glm4moe", ROTATED, []),
    ("gemma4-e2b", ROTATED, []),
    ("gemma4-moe", GROUPED, []),
    ("granite", GROUPED, []),
    ("granitemoe", ROTATED, []),
    ("llama4", ROTATED, []),
]


@pytest.mark.parametrize(("case", "settings", "expanded"), CASES, ids=[case[0] for case in CASES])
def test_logits_match_the_packages(tmp_path, case, settings, expanded):
    if case == "granitemoe":
        write_random(tmp_path / "source", case, num_local_experts=4, num_hidden_layers=3)
    else:
        any_model(case).save_pretrained(tmp_path / "source")
    folder = convert(tmp_path / "source", tmp_path / "sdnq", **settings)
    expected = logits(named_release("newest").load(folder, attn_implementation="eager"), TOKENS)
    np.testing.assert_allclose(pipe_logits(folder), expected, atol=5e-4)
    checkpoint = open_model(folder)
    assert sum(isinstance(tensor.type, IntegerType) for tensor in checkpoint.tensors.values()) >= 9
    assert sorted(remark.split()[0] for remark in checkpoint.remarks) == expanded


def test_layers_that_transformers_renames_and_odd_widths(tmp_path):
    any_model("bailingmoe3").save_pretrained(tmp_path / "source")
    folder = convert(tmp_path / "source", tmp_path / "sdnq", **GROUPED)
    theirs = named_release("newest").load(folder, experts_implementation="eager")
    np.testing.assert_allclose(pipe_logits(folder), logits(theirs, TOKENS), atol=5e-4)
    assert any("a size that the kernels lack" in remark for remark in open_model(folder).remarks)
