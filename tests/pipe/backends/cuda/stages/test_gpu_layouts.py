"""Experts that lie apart in their files, on a GPU. The weights are random."""

import pytest

from pipe.engine.local import run_locally
from pipe.settings.sampling import SamplingParams
from tests.support.gpu.stages import plan_on
from tests.support.models.expert_layouts import write_layouts
from tests.support.pipelines import PROMPT, answer


@pytest.mark.parametrize("placement", [{}, {"experts": "pool", "resident": (3, 0), "stream_from": 3}])
def test_every_layout_gives_the_same_bits(gpus, tmp_path, placement):
    answers, request = [], {"max_tokens": 1, "sampling": SamplingParams(temperature=0), "logprobs": 101}
    for checkpoint in write_layouts(tmp_path).values():
        with run_locally(plan_on(checkpoint, gpus[:1], **placement)) as coordinator:
            answers.append(answer(coordinator, prompt=PROMPT[:3], **request))
    assert answers == answers[:1] * 3
