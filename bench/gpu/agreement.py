"""Compares greedy answers from GPUs with what the cpu back end makes of the same tokens."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from bench.gpu.steps import Figures, StepFailed, rounded
from launch.planning import plan_model
from launch.runtime import run_plan
from pipe.engine.coordinator import Coordinator
from pipe.engine.requests import Request, Sampling, Token
from pipe.planning.settings import Settings

# In log-probability. Rounding may tip a close choice of tokens or of experts, and random weights have many.
# A wrong kernel makes the choice among those arbitrary, which is off by about 4.
REAL_TOLERANCE, RANDOM_TOLERANCE = 0.25, 1.0


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


def greedy(coordinator: Coordinator, prompt: list[int], count: int) -> list[Token]:
    sampling = Sampling(temperature=0)
    return list(
        coordinator.generate(Request(prompt=prompt, max_tokens=count, sampling=sampling, logprobs=20))
    )


def compare_with_cpu(model: Path, answers: Sequence[Answer], tolerance: float) -> Figures:
    """Each token must be the CPU's own choice after those before it, or as good as that."""
    context = max(len(answer.prompt) + len(answer.tokens) for answer in answers) + 64
    checkpoint, plan = plan_model(
        model, Settings(devices="cpu", context=context, parallel=1, direct_io=False)
    )
    same, errors, gaps = 0, [], []
    with run_plan(plan, checkpoint) as coordinator:
        for prompt, tokens, logprobs in answers:
            for place, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True)):
                (own,) = greedy(coordinator, prompt + tokens[:place], 1)
                best = dict(own.top_logprobs)
                if token not in best:
                    raise StepFailed(
                        f"token {place} of an answer is not among the cpu back end's best {len(best)}"
                    )
                same += token == own.id
                errors.append(abs(logprob - best[token]))
                gaps.append(best[own.id] - best[token])
    error, gap = rounded(mean(errors)), rounded(max(gaps))
    yield {"tokens": len(gaps), "same_as_cpu": same, "mean_logprob_error": error, "largest_logprob_gap": gap}
    if not max(error, gap) <= tolerance:
        raise StepFailed(
            f"the answers differ from the cpu back end's by {max(error, gap)} in log-probability"
        )
