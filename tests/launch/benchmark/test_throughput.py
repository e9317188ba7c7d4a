"""The arithmetic of the measurements, on a simulated engine with a scripted clock."""

from types import SimpleNamespace

import pytest

from launch.benchmark.throughput import decode_speed, prefill_speed
from pipe.errors import InputError, PipelineError
from pipe.protocol.request import Token


class SimulatedEngine:
    """A prompt is done at 100 s, and each step after it takes a quarter of a second."""

    def __init__(self):
        self.plan = SimpleNamespace(parallel=4, context=64, vocab_size=1000)
        self.prompts = []

    def generate(self, request):
        self.prompts.append(request.prompt)
        for step in range(request.max_tokens):
            yield Token(0, None, [], "length" if step == request.max_tokens - 1 else None, 100 + step / 4)

    def submit(self, request, listener):
        for token in self.generate(request):
            listener(token)
        return lambda: None


@pytest.mark.parametrize(("tokens", "sequences"), [(1, 1), (8, 1), (8, 3)])
def test_decode_counts_neither_the_prompt_nor_its_token(tokens, sequences):
    assert decode_speed(SimulatedEngine(), tokens, sequences) == 4 * sequences


def test_prefill_uses_varied_seeded_ids(monkeypatch):
    engine = SimulatedEngine()
    monkeypatch.setattr("launch.benchmark.throughput.time", SimpleNamespace(perf_counter=lambda: 98.0))
    assert [prefill_speed(engine, 40, seed=seed) for seed in (0, 0, 1)] == [20] * 3
    first, again, other = engine.prompts
    assert first == again != other and len(set(first)) > 30


def test_sequences_that_would_queue_are_refused():
    with pytest.raises(InputError, match="not 5"):
        decode_speed(SimulatedEngine(), 4, 5)
    with pytest.raises(InputError, match="context of 92"):
        decode_speed(SimulatedEngine(), 20, 4)


def test_a_failure_is_no_measurement():
    engine = SimulatedEngine()
    engine.generate = lambda request: [PipelineError("stage 1 died")]
    with pytest.raises(PipelineError, match="stage 1 died"):
        decode_speed(engine, 4)
