"""Experts that lie apart in their files, or have scales of their own, on a GPU. The weights are random."""

import pytest

from pipe.engine.local import run_locally
from pipe.settings.sampling import SamplingParams
from tests.support.gpu.stages import TOLERANCE, distance, plan_on
from tests.support.models.expert_layouts import write_layouts
from tests.support.models.scaled import write_multiplied_out, write_scaled
from tests.support.pipelines import PROMPT, answer


@pytest.mark.parametrize("placement", [{}, {"experts": "pool", "resident": (3, 0), "stream_from": 3}])
def test_every_layout_gives_the_same_bits(gpus, tmp_path, placement):
    answers, request = [], {"max_tokens": 1, "sampling": SamplingParams(temperature=0), "logprobs": 101}
    for checkpoint in write_layouts(tmp_path).values():
        with run_locally(plan_on(checkpoint, gpus[:1], **placement)) as coordinator:
            answers.append(answer(coordinator, prompt=PROMPT[:3], **request))
    assert answers == answers[:1] * 3


@pytest.mark.parametrize(
    "placement", [{"rows_on_demand": True}, {"experts": "pool", "resident": (3, 0), "stream_from": 9}]
)
def test_scales_apply_wherever_the_experts_are(gpus, tmp_path, placement):
    scaled, plain = write_scaled(tmp_path / "scaled.gguf"), write_multiplied_out(tmp_path / "plain.gguf")
    with run_locally(plan_on(scaled, gpus[:1], **placement)) as coordinator:
        assert distance(coordinator, plain, [PROMPT[:12]]) < TOLERANCE
