"""Drafts on GPUs, where they may change the rounding and nothing else."""

import pytest

from pipe.engine.local import run_locally
from pipe.engine.speculation import speculator
from pipe.engine.speculation.policy import Stride
from pipe.settings.sampling import SamplingParams
from tests.support.gpu.stages import plan_on
from tests.support.models.mtp import expected_head_logits, model_and_head
from tests.support.mtp import SteeredHead
from tests.support.pipelines import PROMPT, answer, answer_all


def test_recurrent_state_goes_back_on_wrong_drafts(models, gpus, monkeypatch):
    monkeypatch.setattr(speculator, "best_stride", lambda *_: Stride(3, 2))
    # The penalty forces the tokens, which lookup gets right at first and then wrong.
    sampling = SamplingParams(temperature=0, presence_penalty=500, repeat_last_n=2)
    request = {
        "prompt": [3, 4, 5, 3, 9, 4, 5],
        "max_tokens": 8,
        "sampling": sampling,
        "logit_bias": {3: 300, 4: 200, 5: 100},
        "logprobs": 0,
    }
    with run_locally(plan_on(models["bailingmoe3"], gpus, speculation="on")) as coordinator:
        plain, drafted = (answer(coordinator, **request, speculate=each) for each in (False, True))
        stats = coordinator.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert [token[0] for token in drafted] == [token[0] for token in plain]
    assert [token[1] for token in drafted] == pytest.approx([token[1] for token in plain], abs=1e-3)


@pytest.mark.parametrize(
    ("case", "stages", "experts"),
    [("qwen35", 1, "auto"), ("qwen4exp", 2, "pool"), ("deepseek-v3", 1, "auto"), ("deepseek4", 1, "auto")],
)
def test_an_mtp_head_matches_transformers(gpus, monkeypatch, case, stages, experts):
    (model, file), head = model_and_head(case), SteeredHead(monkeypatch)
    plan = plan_on(model, gpus[:stages], mtp="on", draft=file, experts=experts, parallel=1)
    with run_locally(plan) as coordinator:
        plain, drafted = head.ask(
            coordinator, PROMPT[:35], 7, wrong={37}, sampling=SamplingParams(temperature=0)
        )
        stats = coordinator.stats()
    assert [token[0] for token in drafted] == [token[0] for token in plain]
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    head.check(case)


def test_an_mtp_head_drafts_for_more_streams_than_a_graph_scores(gpus, monkeypatch):
    (model, file), head = model_and_head("glm4moe"), SteeredHead(monkeypatch, rows=2)
    plan = plan_on(model, gpus[:1], mtp="on", draft=file, parallel=9, draft_max=20)
    with run_locally(plan) as coordinator:
        coordinator.fix_micro_batches(1)
        request = {"prompt": PROMPT[:3], "max_tokens": 5, "sampling": SamplingParams(temperature=0)}
        plain = [token[0] for token in answer(coordinator, **request, speculate=False)]
        answers = answer_all(coordinator, [request] * 9)
    assert [[token[0] for token in each] for each in answers] == [plain] * 9
    for position, _, logits in head.chains:
        (expected,) = expected_head_logits("glm4moe", (PROMPT[:3] + plain)[: position + 1], [])
        assert logits[0] == pytest.approx(expected, abs=0.05)
    assert len(head.chains) >= 18
