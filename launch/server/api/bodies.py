"""These classes validate the bodies of completion requests, and turn them into prepared requests."""

import math
from dataclasses import fields, replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from launch.frontend.budget import compiling_bytes
from launch.frontend.infill import InfillInput, LineLimits
from launch.frontend.options import FILL_CONTEXT, GenerationOptions, PreparedRequest
from launch.frontend.processor import Processor
from launch.server.api.fields import is_known, require_harmless, unify_spellings
from launch.server.api.response_store import ResponseStore
from launch.server.api.samplers import read_samplers, with_only
from launch.server.wire import Json
from pipe.errors import InputError
from pipe.protocol.request import MAX_BIASES
from pipe.settings.sampling import MAX_PENALTY_WINDOW, SamplingParams

MAX_CHOICES = 128  # n, times the number of prompts
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 1 << 20  # that the choices of a request with several may hold together
MAX_BIAS_CHARACTERS = 256
MAX_SALT_CHARACTERS = 1024
MAX_RESPONSE_FIELDS = 64


TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class Strict(BaseModel):
    """This is the base of all request bodies: it converts no types, and takes null as absent."""

    # Validators are built on first use, since most servers see few kinds of request.
    model_config = ConfigDict(strict=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def parse(cls, given: Json) -> Self:
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(str(step)[:80] for step in first["loc"])
            # pydantic's own words for this name a private class.
            cause = "should be an object" if first["type"] == "model_type" else first["msg"]
            raise InputError(f"{place}: {cause.removeprefix('Value error, ')}") from None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_count(logprobs: Any) -> Any:
    """Returns `logprobs` as a count, since some clients send the chat route's switch."""
    return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs


class _StreamOptions(Strict):
    include_usage: bool | None = None


class _NamedSchema(Strict):
    form: Json | None = Field(None, alias="schema")


class _ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None
    form: Json | None = Field(None, alias="schema")  # where llama-server also takes it

    def wanted(self) -> Json | None:
        form = self.json_schema.form if self.json_schema else self.form
        if self.type == "json_schema" and form is None:
            raise InputError("response_format.json_schema.schema: Field required")
        return None if self.type == "text" else {"type": "object"} if form is None else form


class Body(Strict):
    """A body holds the fields that the chat route and both completion routes share.

    SamplingParams checks its own fields.
    """

    stream: bool = False
    stream_options: _StreamOptions | None = None
    timings_per_token: bool = False
    return_progress: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_completion_tokens: Any = None
    stop: Annotated[list[str], Field(fail_fast=True), BeforeValidator(_listed)] = []
    ignore_eos: bool | None = None
    cache_prompt: bool = True
    cache_salt: Annotated[str, Field(max_length=MAX_SALT_CHARACTERS)] = ""
    logit_bias: Any = None
    response_format: _ResponseFormat | None = None
    json_schema: Json | None = None
    grammar: str = ""
    n_probs: Annotated[int, Field(ge=0)] = 0
    _sampling: Json
    _samplers: list[str] | None
    _unknown: list[str]
    _recalled_bytes: int = 0

    @classmethod
    def read(cls, given: Json, store: ResponseStore) -> Self:
        """Parses a request, which on one route may name what is in its key's `store`."""
        return cls.parse(given)

    @classmethod
    def parse(cls, given: Json) -> Self:
        given = unify_spellings(given)
        sampling = {
            field.name: given.pop(field.name) for field in fields(SamplingParams) if field.name in given
        }
        implemented = {*cls.model_fields, "samplers"}
        others = [name for name in given if name not in implemented]
        for name in others:
            require_harmless(name, given)
        body = super().parse(given)
        body._sampling, body._samplers = sampling, read_samplers(given.get("samplers"))
        body._unknown = [name for name in others if not is_known(name)]
        return body

    @property
    def unknown_fields(self) -> list[str]:
        """Returns the fields that were ignored because neither OpenAI nor llama-server has them here."""
        return self._unknown

    @property
    def recalled_bytes(self) -> int:
        """Returns the size of what it has taken from the store."""
        return self._recalled_bytes

    def grammar_bytes(self, defaults: GenerationOptions) -> int:
        """Returns the most RAM that `prepare` takes to compile a grammar."""
        schema = (
            (self.response_format and self.response_format.wanted()) or self.json_schema or defaults.schema
        )
        return compiling_bytes(replace(defaults, schema=schema, gbnf=self.grammar or defaults.gbnf))

    def prepare(self, model: Processor, defaults: GenerationOptions) -> list[PreparedRequest]:
        """Returns a prepared request for each choice: `n` for the first prompt, then `n` for the next."""
        prompts = self._prepare(model, self._options(model, defaults))
        for prepared in prompts if self._window_is_cut and model.plan.context > MAX_PENALTY_WINDOW else ():
            _require_within_window(prepared)
        requests = [prepared.variant(number) for prepared in prompts for number in range(self.n)]
        if len(requests) > 1 and self.max_completion_tokens in (None, -1, FILL_CONTEXT):
            requests = [_within_logprobs(prepared, MAX_LOGPROBS // len(requests)) for prepared in requests]
        if (
            len(requests) > 1
            and sum(_most_logprobs(prepared, model.plan.context) for prepared in requests) > MAX_LOGPROBS
        ):
            raise InputError(
                f"the choices could hold more than the limit of {MAX_LOGPROBS:,} log-probabilities; "
                "lower max_tokens, or ask for fewer choices at once"
            )
        return requests

    @property
    def _window_is_cut(self) -> bool:
        """Returns whether repeat_last_n is over the limit. Front ends set it to their whole context."""
        window = self._sampling.get("repeat_last_n")
        return type(window) is int and window > MAX_PENALTY_WINDOW

    def _prepare(self, model: Processor, options: GenerationOptions) -> list[PreparedRequest]:
        raise NotImplementedError

    def _options(self, model: Processor, defaults: GenerationOptions) -> GenerationOptions:
        schema = self.response_format.wanted() if self.response_format else None
        if sum(form is not None for form in (schema, self.json_schema, self.grammar or None)) > 1:
            raise InputError("give only one of response_format, json_schema and grammar")
        if self.response_format or self.json_schema is not None or self.grammar:
            schema = self.json_schema if schema is None else schema
            defaults = replace(defaults, schema=schema, gbnf=self.grammar or None)
        sampling = {**defaults.sampling, **self._sampling}
        if self._window_is_cut:
            sampling["repeat_last_n"] = MAX_PENALTY_WINDOW
        if self._samplers is not None:
            sampling = vars(with_only(self._samplers, replace(model.sampling, **sampling)))
        limit = self.max_completion_tokens
        if limit is not None and type(limit) is not int:
            raise InputError("max_tokens must be a whole number")
        return replace(
            defaults,
            max_tokens=defaults.max_tokens if limit is None else -1 if limit == FILL_CONTEXT else limit,
            stop=self.stop,
            ignore_eos=defaults.ignore_eos if self.ignore_eos is None else self.ignore_eos,
            cache_prompt=self.cache_prompt,
            cache_scope=f"{defaults.cache_scope}:{self.cache_salt}",
            logit_bias=_biases(self.logit_bias, model),
            sampling=sampling,
        )


class PromptBody(Body):
    """This is a body with one or more raw prompts, as text or token ids."""

    prompt: Any

    @property
    def prompts(self) -> list[Any]:
        """Returns the prompts. A list that holds an id is one prompt, as in llama-server."""
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and all(isinstance(one, str | list) for one in prompt)
        return prompt if several else [prompt]

    def _prepare(self, model: Processor, options: GenerationOptions) -> list[PreparedRequest]:
        if (count := len(self.prompts) * self.n) > MAX_CHOICES:
            raise InputError(f"the request asks for {count:,} choices; the limit is {MAX_CHOICES}")
        prompts = self._completed(model)
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise InputError("prompt: should be a string or a list of token ids, or a list of those")
        # The longest come first, so that one that is too long is refused before the others are encoded.
        longest, *others = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        first = model.completion(prompts[longest], options)
        plain = replace(options, schema=None, gbnf=None)  # one compilation serves them all
        requests = {
            index: replace(
                model.completion(prompts[index], plain),
                constraint=first.constraint,
                grammar=first.grammar,
                new_stream=first.new_stream,
            )
            for index in others
        }
        return [requests.get(index, first) for index in range(len(prompts))]

    def _completed(self, model: Processor) -> list[Any]:
        """Returns the prompts as the model reads them."""
        return self.prompts


class TextBody(PromptBody):
    """This is the body of /v1/completions."""

    echo: bool = False
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(_as_count)] = None
    best_of: int | None = None
    suffix: str = ""

    @property
    def top(self) -> int | None:
        """Returns how many of the best tokens to report, if any log-probabilities are wanted."""
        return self.n_probs or self.logprobs

    def _prepare(self, model: Processor, options: GenerationOptions) -> list[PreparedRequest]:
        if self.best_of not in (None, 1, self.n):
            raise InputError("best_of is not supported; leave it out, or set it to n")
        scored, top = self.top is not None, self.top or 0
        options = replace(options, logprobs=scored, prompt_logprobs=scored and self.echo, top_logprobs=top)
        return super()._prepare(model, options)

    def _completed(self, model: Processor) -> list[Any]:
        if not self.suffix:
            return self.prompts
        if self.echo or not all(isinstance(prompt, str) for prompt in self.prompts):
            raise InputError("suffix needs a prompt of text, and cannot go with echo")
        return [model.infill_prompt(InfillInput(prompt, self.suffix)) for prompt in self.prompts]


class NativeBody(PromptBody):
    """This is the body of llama-server's /completion."""

    logprobs: Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_as_count)] = None
    return_tokens: bool = False
    response_fields: Annotated[list[str], Field(max_length=MAX_RESPONSE_FIELDS, fail_fast=True)] = []

    @property
    def top(self) -> int:
        """Returns how many of the best tokens to report."""
        return self.n_probs or self.logprobs or 0

    def _prepare(self, model: Processor, options: GenerationOptions) -> list[PreparedRequest]:
        return super()._prepare(model, replace(options, logprobs=self.top > 0, top_logprobs=self.top))


class _OtherFile(Strict):
    filename: str = "file"
    text: str


class InfillBody(NativeBody):
    """This is the body of llama-server's /infill."""

    prompt: str = ""
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[_OtherFile], Field(fail_fast=True)] = []
    n_indent: Annotated[int, Field(ge=0)] = 0
    t_max_predict_ms: Annotated[int, Field(ge=-1, lt=2**31)] = 0

    def _prepare(self, model: Processor, options: GenerationOptions) -> list[PreparedRequest]:
        limits = partial(LineLimits, self.n_indent, max(self.t_max_predict_ms, 0) / 1000)
        return [replace(prepared, new_parser=limits) for prepared in super()._prepare(model, options)]

    def _completed(self, model: Processor) -> list[Any]:
        others = [(each.filename, each.text) for each in self.input_extra]
        return [model.infill_prompt(InfillInput(self.input_prefix, self.input_suffix, self.prompt, others))]


def _require_within_window(prepared: PreparedRequest) -> None:
    request = prepared.request
    if request.sampling.penalizes and len(request.prompt) + (request.max_tokens or 0) > MAX_PENALTY_WINDOW:
        raise InputError(
            f"the penalties look back at most {MAX_PENALTY_WINDOW} tokens, and the prompt and max_tokens "
            "come to more; lower repeat_last_n to that, or set it to -1"
        )


def _within_logprobs(prepared: PreparedRequest, share: int) -> PreparedRequest:
    """Ends an answer where its log-probabilities would pass its share, which a long context allows."""
    request = prepared.request
    if request.logprobs is None:
        return prepared
    most = share // (request.logprobs + 1) - (0 if request.prompt_logprobs is None else len(request.prompt))
    if most < 1 or (request.max_tokens is not None and request.max_tokens <= most):
        return prepared
    return replace(prepared, request=replace(request, max_tokens=most))


def _most_logprobs(prepared: PreparedRequest, context: int) -> int:
    request = prepared.request
    if request.logprobs is None:
        return 0
    new = min(context if request.max_tokens is None else request.max_tokens, context - len(request.prompt))
    return (request.logprobs + 1) * (new + (0 if request.prompt_logprobs is None else len(request.prompt)))


def _biases(given: Any, model: Processor) -> dict[int, Any]:
    """Returns the bias of each token, from OpenAI's object or llama-server's pairs.

    Text stands for each of its tokens, and false for a ban.
    """
    pairs = list(given.items()) if isinstance(given, dict) else [] if given is None else given
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    ):
        raise InputError("logit_bias: should be an object, or a list of [token, bias] pairs")
    if len(pairs) > MAX_BIASES:
        raise InputError(f"logit_bias has {len(pairs):,} entries; the limit is {MAX_BIASES:,}")
    biases = {}
    for key, bias in pairs:
        if type(key) is not int and not (isinstance(key, str) and 0 < len(key) <= MAX_BIAS_CHARACTERS):
            raise InputError(
                f"logit_bias: a key should be a token id, or 1 to {MAX_BIAS_CHARACTERS} characters"
            )
        is_id = isinstance(key, int) or (isinstance(given, dict) and key.removeprefix("-").isdecimal())
        for token in [int(key)] if is_id else model.tokenizer.encode(str(key)):
            biases[token] = -math.inf if bias is False else bias
        if len(biases) > MAX_BIASES:
            raise InputError(f"logit_bias stands for more tokens than the limit of {MAX_BIASES:,}")
    return biases
