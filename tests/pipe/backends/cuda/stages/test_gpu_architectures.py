"""Each architecture on two GPUs, against transformers. The models are small, and their weights random."""

from functools import partial

import pytest
import torch

from pipe.backends.cuda.jit.variants import STANDARD
from pipe.backends.cuda.selfcheck.compare import disagreements
from pipe.engine.local import run_locally
from pipe.formats.locate import open_model
from pipe.program import ops
from pipe.program.batch import Capacity
from tests.support.gpu.stages import distance, paged, plan_on, whole_program
from tests.support.models import sdnq_models
from tests.support.models.architectures import CASES, random_model
from tests.support.pipelines import PROMPT

TOLERANCE = 0.005  # the weights are float32, but prompts and the cache are rounded to float16
SAME_OPS_AS_OTHERS = ("deepseek-v2-lite", "kimi-k2", "glm4moe-air", "qwen3vl", "qwen3vlmoe")


@torch.no_grad()
def transformers_logprobs(case, checkpoint, tokens):
    return random_model(case)(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(1).numpy()


def run(models, gpus, case, **options):
    with run_locally(plan_on(models[case], gpus, **options)) as coordinator:
        return distance(
            coordinator, models[case], [PROMPT[:39]], 3, oracle=partial(transformers_logprobs, case)
        )


@pytest.mark.parametrize("case", [case for case in CASES if case not in SAME_OPS_AS_OTHERS])
def test_two_gpus_hold_a_whole_model(models, gpus, case):
    assert run(models, gpus, case) < TOLERANCE


# With biases, with a dense MLP beside them, and chosen by token id.
@pytest.mark.parametrize("case", ["gpt-oss", "gemma4-moe", "deepseek4"])
def test_experts_are_kept_streamed_and_pooled(models, gpus, case):
    assert run(models, gpus, case, resident=(3, 1), stream_from=3, **paged(models[case])) < TOLERANCE


def test_the_larger_of_two_embedding_tables_can_stay_in_the_file(models, gpus):
    assert run(models, gpus, "gemma4-e2b", rows_on_demand=True) < TOLERANCE


def test_an_sdnq_folder_with_rotations_and_low_rank_parts(gpus, tmp_path):
    settings = {"use_svd": True, "svd_rank": 8, "use_hadamard": True, "group_size": 64}
    source = sdnq_models.write_random(tmp_path / "floats", intermediate_size=128)
    checkpoint = open_model(sdnq_models.convert(source, tmp_path / "sdnq", weights_dtype="uint4", **settings))
    program = whole_program(checkpoint)
    assert any(isinstance(op, ops.Rotate) for op in program.body.ops)
    assert "UINT4_G64" in {tensor.type.name for tensor in program.tensors}
    with run_locally(plan_on(checkpoint, gpus), checkpoint) as coordinator:
        assert distance(coordinator, checkpoint, [PROMPT[:39]], 3) < 10 * TOLERANCE  # against torch; in int8


@pytest.mark.parametrize("case", ["qwen35moe", "qwen4exp", "glm5-next", "deepseek4", "gpt-oss", "gemma4-moe"])
def test_the_check_at_load_passes(models, driver, case):
    assert disagreements(driver, whole_program(models[case]), Capacity(1, 1, 1), STANDARD) == []
