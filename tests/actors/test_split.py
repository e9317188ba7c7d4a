"""A split changes nothing, and neither does the runtime."""

from actors.caller.runtime import run_on_ray
from pipe.engine.local import run_locally
from pipe.formats.io.direct import READ_DELAY
from pipe.models.registry import load_model
from pipe.planning.planner import make_plan
from pipe.protocol.request import Request
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from pipe.transport.network import LINKS
from pipe.worker.loading import page_map

TOP = 128


def answer(runtime, plan):
    assert {stage.backend for stage in plan.stages} == {"cpu"}
    prompt = [
        (37 * position + 11) % plan.vocab_size for position in range(3 * plan.capacity.micro_batch_tokens + 5)
    ]
    request = Request(prompt=prompt, max_tokens=6, sampling=SamplingParams(temperature=0), logprobs=TOP)
    with runtime(plan) as coordinator:
        tokens = list(coordinator.generate(request))
    assert [len(token.top_logprobs) for token in tokens] == [TOP] * 6
    return [(token.id, [(best, logprob.hex()) for best, logprob in token.top_logprobs]) for token in tokens]


def test_actors_that_page_through_one_cache_over_tcp_change_no_bit(moe, plan_for, tree, monkeypatch):
    whole = answer(run_locally, plan_for(1))
    assert answer(run_locally, plan_for(2)) == whole
    monkeypatch.setenv(READ_DELAY, "1000")
    monkeypatch.setenv(LINKS, "tcp")
    smallest = page_map(load_model(moe)).smallest_bytes
    settings = Settings(
        devices="cpu,cpu,cpu", context=256, micro_batch=16, experts="ssd", expert_cache=smallest
    )
    assert answer(run_on_ray, make_plan(moe, settings)) == whole
