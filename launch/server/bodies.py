"""What a request may say, and the task that it stands for."""

from dataclasses import fields, replace
from typing import Annotated, Any, Literal, Self

import pydantic
import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from launch.model import Options, PlannedModel, Task
from pipe.engine.requests import Sampling
from pipe.errors import InputError

MAX_JSON_DEPTH = 32
MAX_MESSAGES = 16384

# Fields that cannot change an answer.
_IGNORED = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt"),
}
# Fields that are not implemented, with the values that ask for nothing. All others must be null.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({}, []),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class _Part(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Part], Field(fail_fast=True), BeforeValidator(_as_parts)]
    name: str | None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None
    function_call: None = None

    def for_template(self) -> dict[str, str | None]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content), "name": self.name}


class Body(_Strict):
    """What both endpoints share. Sampling checks its own fields."""

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: Annotated[list[str], Field(fail_fast=True), BeforeValidator(_listed)] = []
    ignore_eos: bool | None = None
    _sampling: dict[str, Any]

    @classmethod
    def parse(cls, content: bytes) -> Self:
        given = {name: value for name, value in _parse_json(content).items() if value is not None}
        sampling = {field.name: given.pop(field.name) for field in fields(Sampling) if field.name in given}
        for name, value in given.items():
            if name not in cls.model_fields and name not in _IGNORED and not _is_neutral(name, value):
                raise InputError(f"the field {name[:80]!r} is not supported; leave it out")
        try:
            body = cls.model_validate(given)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        body._sampling = sampling
        return body

    def task(self, model: PlannedModel, defaults: Options) -> Task:
        raise NotImplementedError

    def _options(self, defaults: Options) -> Options:
        limits = (self.max_completion_tokens, self.max_tokens, defaults.max_tokens)
        return replace(
            defaults,
            max_tokens=next((limit for limit in limits if limit is not None), None),
            stop=self.stop,
            ignore_eos=defaults.ignore_eos if self.ignore_eos is None else self.ignore_eos,
            sampling={**defaults.sampling, **self._sampling},
        )


class CompletionBody(Body):
    prompt: Any

    def task(self, model: PlannedModel, defaults: Options) -> Task:
        prompt = self.prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise InputError("prompt: several prompts in one request are not supported")
            prompt = prompt[0]
        if not isinstance(prompt, str | list):
            raise InputError("prompt: should be a string or a list of token ids")
        return model.completion(prompt, self._options(defaults))


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(max_length=MAX_MESSAGES, fail_fast=True)]

    def task(self, model: PlannedModel, defaults: Options) -> Task:
        return model.chat([message.for_template() for message in self.messages], self._options(defaults))


def _is_neutral(name: str, value: Any) -> bool:
    # By type too: "logprobs": 0 asks for something, although 0 == False.
    return any(type(value) is type(neutral) and value == neutral for neutral in _NEUTRAL.get(name, ()))


def _parse_json(content: bytes) -> dict[str, Any]:
    try:  # unlike the json module, this parser refuses lone surrogates, and runaway nesting at once
        parsed = pydantic_core.from_json(content.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InputError("the body must be a JSON object")
    level: list[Any] = [parsed]
    for _ in range(MAX_JSON_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, (dict, list))]
    if level:
        raise InputError(f"the body is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    return parsed
