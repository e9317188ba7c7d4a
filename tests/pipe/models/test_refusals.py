import gguf
import numpy as np
import pytest

from pipe.errors import InputError
from pipe.models.registry import load_model
from pipe.settings.rope import RopeOverrides
from tests.support.models.random_weights import random_moe

TYPES = gguf.GGMLQuantizationType
VECTOR = (np.ones(256, np.float32), TYPES.F32)
ROWS_THAT_ARE_NO_BLOCKS = {
    "metadata": {"feed_forward_length": 1},
    "tensors": {
        f"blk.0.ffn_{part}_exps.weight": (np.zeros((6, 272), "u1"), TYPES.Q8_0)
        for part in ("gate", "up", "down")
    },
}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba'. Supported: llama, .*granitemoe"),
        (
            {"tensors": {"output.weight": (np.zeros((101, 66), "u1"), TYPES.TQ2_0)}},
            "type TQ2_0. Supported: .*Q4_K",
        ),
        ({"tensors": {"blk.0.attn_v.weight": None}}, "lacks the tensor blk.0.attn_v.weight"),
        ({"tensors": {"token_embd.weight": None}}, "no tensor token_embd.weight"),
        ({"tensors": {"blk.0.attn_q_norm.weight": VECTOR}}, "no use for, such as 'blk.0.attn_q_norm.weight'"),
        ({"metadata": {"feed_forward_length": 64}}, "ffn_gate_exps.weight has the shape"),
        (ROWS_THAT_ARE_NO_BLOCKS, "ffn_down_exps.weight has the shape"),
        ({"metadata": {"block_count": 0}}, "block_count is 0"),
        ({"metadata": {"block_count": 4_000_000_000}}, "block_count is 4000000000"),
        ({"metadata": {"attention.head_count": 0}}, "head_count is 0"),
        ({"metadata": {"attention.head_count_kv": 3}}, "do not divide"),
        ({"metadata": {"expert_used_count": 7}}, "expert_used_count is 7, outside 1 to 6"),
        ({"metadata": {"rope.dimension_count": 66}}, "dimension_count is 66"),
        ({"metadata": {"rope.dimension_count": 31}}, "rotates pairs"),
        ({"metadata": {"rope.scaling.type": "longrope"}}, "'longrope'. Supported: none, linear, yarn"),
        ({"metadata": {"rope.freq_base": -1.0}}, "freq_base is -1.0"),
        ({"metadata": {"embedding_length": "wide"}}, "embedding_length should be an integer"),
    ],
)
def test_a_file_that_cannot_run_names_its_fault(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        load_model(random_moe(tmp_path / "bad.gguf", layers=1, **change))


@pytest.mark.parametrize("flags", [{"freq_base": -2.0}, {"freq_scale": float("nan")}, {"scaling": "cubic"}])
def test_bad_rope_flags(flags):
    with pytest.raises(InputError, match="--rope-"):
        RopeOverrides(**flags)
