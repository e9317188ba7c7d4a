"""These types hold what is asked of a model, before and after it has been checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from pipe.protocol.request import Constraint, Request
from pipe.text.parsing.tools import Json
from pipe.text.tokenizer.detokenizer import TextStream

if TYPE_CHECKING:
    from launch.frontend.infill import LineLimits
    from pipe.text.parsing.answers import AnswerParser

FILL_CONTEXT = -2  # llama.cpp's limit of tokens that ends with the context, as pipe's -1 does too


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """These options say how to answer. Those on tools, reasoning and templates apply to a chat alone."""

    max_tokens: int | None = None  # None and -1 set no limit
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    cache_prompt: bool = True
    cache_scope: str = ""  # only requests of the same scope share a prefix
    schema: Json | None = None  # the answer is JSON of this form
    gbnf: str | None = None  # or follows this grammar
    tools: Sequence[Json] = ()  # as OpenAI describes them
    allowed_tools: Sequence[str] | None = None  # the names that may be called, if not all
    requires_call: bool = False
    parallel_calls: bool = True
    thinking: bool | None = None  # None: a model that can think does
    reasoning_effort: str | None = None
    reasoning_format: str = "auto"  # or deepseek, deepseek-legacy, none
    reasoning_budget: int = -1  # tokens; -1 sets no limit
    reasoning_budget_message: str = ""  # ends reasoning that the budget cuts short
    prefill_assistant: bool = True  # a last assistant message is continued
    add_generation_prompt: bool = True  # False opens no turn after the last message
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)  # in place of the model's own values


@dataclass(frozen=True)
class PreparedRequest:
    """A prepared request is checked and tokenized, and can be submitted many times.

    Each answer makes its own detokenizer and parser, and its own copy of the constraint.
    """

    request: Request
    new_stream: Callable[[], TextStream]
    known_tokens: int  # a model may have more rows than its tokenizer has tokens; those spell nothing
    constraint: Constraint | None = None
    grammar: tuple[int, int] | None = None  # which compiled grammar that holds on to, and its bytes
    new_parser: "Callable[[], AnswerParser | LineLimits] | None" = None

    def variant(self, number: int) -> Self:
        """Returns the request for choice `number`, which has another seed."""
        sampling = self.request.sampling
        if sampling.seed is None or not number:
            return self
        reseeded = replace(sampling, seed=(sampling.seed + number) % 2**64)
        if reseeded.seed is None:  # the sum is the one seed that means "draw one"
            reseeded = replace(sampling, seed=2**63 + number)
        return replace(self, request=replace(self.request, sampling=reseeded))
