"""This compares greedy answers from GPUs with what the cpu back end makes of the same tokens."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from bench.gpu.steps import Figures, StepFailed, rounded
from launch.frontend.planning import plan_model
from launch.frontend.startup import run_plan
from pipe.engine.coordinator import Coordinator
from pipe.protocol.request import Request
from pipe.protocol.sizes import MAX_TOP_LOGPROBS
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams

# In log-probability, for any one token. Rounding may tip a close choice of tokens or of experts. In the files
# of random weights the embedding outweighs the layers: leaving all experts out moves them by little over 0.1.
REAL_TOLERANCE, RANDOM_TOLERANCE = 0.5, 0.06
RATED = 20  # of the best tokens at each step

Rated = list[tuple[int, float]]  # tokens with their log-probabilities, the chosen one first


class GreedyAnswer(NamedTuple):
    """This is a prompt, with the best tokens at each step of its greedy answer."""

    prompt: list[int]
    steps: list[Rated]


def greedy(coordinator: Coordinator, prompt: list[int], count: int, rated: int = RATED) -> GreedyAnswer:
    request = Request(prompt=prompt, max_tokens=count, sampling=SamplingParams(temperature=0), logprobs=rated)
    return GreedyAnswer(prompt, [token.top_logprobs for token in coordinator.generate(request)])


def compare_with_cpu(model: Path, answers: Sequence[GreedyAnswer], tolerance: float) -> Figures:
    """Checks that each token is the CPU's own choice after those before it, or as good, and rated alike."""
    context = max(len(answer.prompt) + len(answer.steps) for answer in answers) + 64
    checkpoint, plan = plan_model(
        model, Settings(devices="cpu", context=context, parallel=1, direct_io=False)
    )
    errors, gaps = [], []
    with run_plan(plan, checkpoint) as coordinator:
        for prompt, steps in answers:
            for place, rated in enumerate(steps):
                before = prompt + [earlier[0][0] for earlier in steps[:place]]
                (own,) = greedy(coordinator, before, 1, MAX_TOP_LOGPROBS).steps
                expected, least = dict(own), own[-1][1]
                errors.append(mean(abs(logprob - expected.get(token, least)) for token, logprob in rated))
                gaps.append(own[0][1] - expected.get(rated[0][0], least))
    error, gap = rounded(max(errors)), rounded(max(gaps))
    yield {"tokens": len(gaps), "same_as_cpu": gaps.count(0), "logprob_error": error, "logprob_gap": gap}
    if not max(error, gap) <= tolerance:
        raise StepFailed(
            f"the answers differ from the cpu back end's by {max(error, gap)} in log-probability"
        )
