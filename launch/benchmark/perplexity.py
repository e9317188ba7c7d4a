"""This scores a text in the chunks that llama-perplexity takes, and compares two models' predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pipe.engine.coordinator import Coordinator
from pipe.protocol.request import Prefill, PromptToken, Request


def scored_tokens(length: int) -> int:
    """Returns how many tokens of a chunk count: those that are predicted from its second half."""
    return length - 1 - length // 2


def chunks_of(tokens: Sequence[int], length: int, bos: int | None) -> list[list[int]]:
    """Cuts a text into whole chunks. With a model that wants a BOS, that replaces each one's first token."""
    starts = range(0, len(tokens) - length + 1, length)
    return [[tokens[at] if bos is None else bos, *tokens[at + 1 : at + length]] for at in starts]


def score(coordinator: Coordinator, chunk: list[int], distributions: bool) -> list[PromptToken]:
    request = Request(
        prompt=chunk,
        max_tokens=0,
        prompt_logprobs=0,
        unscored_tokens=len(chunk) - scored_tokens(len(chunk)),
        prompt_distributions=distributions,
        cache_prompt=False,
    )
    prefills: list[Prefill] = []
    list(coordinator.generate(request, prefills.append))
    return prefills[0].logprobs


@dataclass
class Scores:
    """These are a model's figures for each token so far. The last two are against a reference."""

    logprobs: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    same_top: list[bool] = field(default_factory=list)

    def add(self, token: PromptToken, reference: bytes = b"") -> None:
        self.logprobs.append(token.logprob)
        if reference:
            theirs, own = map(_normalized, (reference, token.distribution))
            self.divergences.append(max(float(np.exp(theirs) @ (theirs - own)), 0))
            self.same_top.append(bool(theirs.argmax() == own.argmax()))

    def perplexity(self) -> tuple[float, float]:
        """Returns it with its standard error."""
        mean, error = _mean_and_error(self.logprobs)
        perplexity = math.exp(min(-mean, 700))
        return perplexity, perplexity * error

    def divergence(self) -> dict[str, float]:
        mean, error = _mean_and_error(self.divergences)
        return {
            "kl_divergence": mean,
            "kl_divergence_error": error,
            "kl_divergence_p99": float(np.percentile(self.divergences, 99)),
            "same_top_token": float(np.mean(self.same_top)),
        }


def _normalized(distribution: bytes) -> NDArray[np.float64]:
    """Returns log-probabilities that sum to one again, after their rounding to float16."""
    logprobs = np.frombuffer(distribution, np.float16).astype(np.float64)
    return logprobs - math.log(np.exp(logprobs).sum())


def _mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values)) / math.sqrt(max(len(values) - 1, 1))
