"""A request is what goes into the engine, and tokens are what comes out."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from pipe.errors import InputError, PipelineError
from pipe.protocol.sizes import MAX_BANNED_TOKENS, MAX_BIASES, MAX_PROMPT_LOGPROBS, MAX_TOP_LOGPROBS
from pipe.settings.sampling import SamplingParams

_LARGEST_COUNT = 2**31 - 1
_LARGEST_BIAS = 1e9

Finish = Literal["stop", "length", "complete"]  # the last means that the constraint is finished


class UnreadableWeights(PipelineError):
    """A read of the model's file failed, or gave other bytes than at first. No request is to blame."""


class PromptTooLong(InputError):
    """A prompt fills the context. Clients know this refusal by Anthropic's and llama-server's words."""

    def __init__(self, tokens: int, context: int, *, exact: bool = True) -> None:
        super().__init__(
            "the prompt is too long, and exceeds the available context size: "
            f"the prompt has {'' if exact else 'at least '}{tokens} tokens, which leaves no room for an "
            f"answer in a context of {context} tokens. Shorten it, or raise -c"
        )
        self.tokens, self.context = tokens, context


class Constraint(Protocol):
    """A constraint limits one request's tokens. It is called on other threads, one call at a time."""

    def mask(self) -> bytes:
        """Returns the tokens that may come next: t may if bit t % 8 of byte t // 8 is set."""

    def advance(self, token: int) -> None: ...

    def copy(self) -> "Constraint": ...

    @property
    def finished(self) -> bool:
        """Says whether nothing more may follow."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """A request asks for the tokens that follow a prompt."""

    prompt: Sequence[int]
    max_tokens: int | None = None  # None runs until a stop token, or until the context is full
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_tokens: frozenset[int] = frozenset()
    ignore_eos: bool = False  # never sample a stop token
    logprobs: int | None = None  # report each token's log-probability, and that of this many best ones
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    unscored_tokens: int = 1  # at the start of the prompt, that get none; nothing predicts the first
    prompt_distributions: bool = False  # those that do also get the whole vocabulary's; see distribution_rows
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # -inf bans a token
    constraint: Constraint | None = None
    cache_prompt: bool = True  # False neither uses the state of other requests nor leaves any
    cache_scope: str = ""  # only requests of one scope share state; up to any colon, it names their owner
    speculate: bool = True  # False never sends drafts, as for measuring plain decoding

    def check(self, context: int, vocab_size: int) -> None:
        """Raises InputError unless a model of these sizes can serve it."""
        if not self.prompt:
            raise InputError("the prompt is empty")
        if len(self.prompt) >= context:
            raise PromptTooLong(len(self.prompt), context)
        for token in (*self.prompt, *self.stop_tokens, *self.logit_bias):
            _check("a token id", token, int, 0, vocab_size - 1)
        _check("the number of stop tokens", len(self.stop_tokens), int, 0, MAX_BANNED_TOKENS)
        _check("the number of logit biases", len(self.logit_bias), int, 0, MAX_BIASES)
        for bias in self.logit_bias.values():
            if bias != -math.inf:
                _check("a logit bias", bias, float, -_LARGEST_BIAS, _LARGEST_BIAS)
        if self.prompt_logprobs is not None:
            _check("logprobs for the prompt", self.prompt_logprobs, int, 0, MAX_PROMPT_LOGPROBS)
        if self.max_tokens is not None:
            _check("max_tokens", self.max_tokens, int, 0, _LARGEST_COUNT)
        if self.logprobs is not None:
            _check("logprobs", self.logprobs, int, 0, MAX_TOP_LOGPROBS)


class Token(NamedTuple):
    """This is one generated token. Log-probabilities are the model's own, before any sampling transform."""

    id: int
    logprob: float | None
    top_logprobs: list[tuple[int, float]]
    finish: Finish | None  # set on the last token; with "stop", that is the stop token itself
    time: float  # time.perf_counter() when the coordinator got it
    drafted: int = 0  # how many drafts have been sent for its request so far
    accepted: int = 0  # how many of those were right


class PromptToken(NamedTuple):
    """This says how likely one token of a prompt was."""

    logprob: float
    top_logprobs: list[tuple[int, float]]
    distribution: bytes = b""  # if asked for: every token's log-probability, as float16


class Prefill(NamedTuple):
    """This reports a request's prefill. It comes before the first token; with max_tokens 0, it is the end."""

    cached_tokens: int
    began: float  # time.perf_counter() when its first chunk was sent
    ended: float
    logprobs: list[PromptToken]  # if asked for: of the tokens after the unscored ones


class PromptProgress(NamedTuple):
    """This says how far a request's prefill has come."""

    total: int
    cached: int
    processed: int  # the cached tokens too
    seconds: float  # since its first chunk was sent


def _check(name: str, value: Any, kind: type, least: float, most: float) -> None:
    if type(value) not in (kind, int) or not least <= value <= most:
        what = "a whole number" if kind is int else "a number"
        raise InputError(f"{name} must be {what} from {least} to {most}, not {reprlib.repr(value)}")


def is_allowed(mask: bytes, token: int) -> bool:
    return token >> 3 < len(mask) and bool(mask[token >> 3] >> (token & 7) & 1)
