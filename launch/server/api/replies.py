"""These classes write replies, whole or streamed, as OpenAI and llama-server do."""

import secrets
import string
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from launch.server.api.bodies import Body, NativeBody, TextBody
from launch.server.api.chat_body import ChatBody
from launch.server.api.choices import Choice, ChoiceDelta
from launch.server.api.logprobs import LogprobColumns, token_entries
from launch.server.errors import describe
from launch.server.service import Service
from launch.server.wire import Json, event
from pipe.protocol.request import Request
from pipe.text.parsing.answers import Part


class Reply:
    """A reply turns one request's choices into one route's JSON.

    `whole` takes each choice's only step. A stream is `opening`, `events` for each step, and then `closing`
    or `failure`.
    """

    def __init__(self, service: Service, body: Any, choices: Sequence[Choice]) -> None:
        self._service, self._tokenizer = service, service.model.tokenizer
        self._body: Body = body
        self._choices = choices

    def whole(self, steps: Sequence[ChoiceDelta]) -> object:
        raise NotImplementedError

    def events(self, choice: Choice, step: ChoiceDelta) -> Iterator[str]:
        raise NotImplementedError

    def opening(self) -> str:
        return ""

    def progress(self, choice: Choice, progress: Json) -> str:
        raise NotImplementedError

    def ping(self) -> str:
        return ":\n\n"

    def closing(self) -> str:
        return ""

    def failure(self, error: Exception) -> str:
        return event(describe(error)[1])


class _OpenAiReply(Reply):
    _ID_PREFIX: str
    _WHOLE: str
    _CHUNK: str
    _NOTHING: ClassVar[Json]  # the content of a chunk without news

    def __init__(self, service: Service, body: Body, choices: Sequence[Choice]) -> None:
        super().__init__(service, body, choices)
        identity = f"{self._ID_PREFIX}-{secrets.token_hex(12)}"
        kind = self._CHUNK if body.stream else self._WHOLE
        self._envelope: Json = {
            "id": identity,
            "object": kind,
            "created": int(time.time()),
            "model": service.name,
        }
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)

    def progress(self, choice: Choice, progress: Json) -> str:
        return event(self._envelope | {"choices": [_choice(choice, self._NOTHING, None, None)]} | progress)

    def closing(self) -> str:
        usage = event(self._envelope | {"choices": []} | self._totals()) if self._streams_usage else ""
        return usage + "data: [DONE]\n\n"

    def _chunk(
        self, choice: Choice, content: Json, logprobs: Json | None = None, finish: str | None = None
    ) -> str:
        chunk = self._envelope | {"choices": [_choice(choice, content, logprobs, finish)]}
        if self._streams_usage:
            chunk["usage"] = None
        if finish or self._body.timings_per_token:
            chunk["timings"] = choice.timings()
        return event(chunk)

    def _totals(self) -> Json:
        """Returns the usage and the first choice's timings.

        A prompt counts once, however many choices it has.
        """
        firsts = [choice.generation for choice in self._choices[:: self._body.n]]
        prompt = sum(len(generation.prompt) for generation in firsts)
        new = sum(len(choice.generation.tokens) for choice in self._choices)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens for first in firsts)},
        }
        return {"usage": usage, "timings": self._choices[0].timings()}


class TextReply(_OpenAiReply):
    """This is the reply of /v1/completions."""

    _ID_PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"
    _NOTHING: ClassVar[Json] = {"text": ""}
    _body: TextBody

    def __init__(self, service: Service, body: TextBody, choices: Sequence[Choice]) -> None:
        super().__init__(service, body, choices)
        self._columns = [LogprobColumns(self._tokenizer) for _ in choices] if body.top is not None else None

    def whole(self, steps: Sequence[ChoiceDelta]) -> Json:
        pairs = zip(self._choices, steps, strict=True)
        choices = [_choice(choice, *self._describe(choice, step), step.finish) for choice, step in pairs]
        return self._envelope | {"choices": choices} | self._totals()

    def events(self, choice: Choice, step: ChoiceDelta) -> Iterator[str]:
        content, logprobs = self._describe(choice, step)
        if content["text"] or step.finish or (logprobs and logprobs["tokens"]):
            yield self._chunk(choice, content, logprobs, step.finish)

    def _describe(self, choice: Choice, step: ChoiceDelta) -> tuple[Json, Json | None]:
        generation, echoed = choice.generation, ""
        columns = self._columns[choice.index] if self._columns else None
        if step.first and self._body.echo:
            given = self._body.prompts[choice.index // self._body.n]
            echoed = given if isinstance(given, str) else self._service.spell(generation.prompt)
            if columns and generation.prefill:
                columns.add_prompt(generation.prompt, generation.prefill, echoed)
        if columns:
            columns.add(step.tokens)  # with any stop token: harnesses take the last entry for the new one
        return {"text": echoed + step.text()}, columns.take() if columns else None


class ChatReply(_OpenAiReply):
    """This is the reply of /v1/chat/completions."""

    _ID_PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _NOTHING: ClassVar[Json] = {"delta": {}}
    _body: ChatBody

    def __init__(self, service: Service, body: ChatBody, choices: Sequence[Choice]) -> None:
        super().__init__(service, body, choices)
        self._calls = [0] * len(choices)
        thought, content = body.echoed(service.defaults)
        self._echoed = [part for part in (Part("reasoning", thought), Part("content", content)) if part.text]
        self._hides_reasoning = body.hides_reasoning

    def whole(self, steps: Sequence[ChoiceDelta]) -> Json:
        choices = []
        for choice, step in zip(self._choices, steps, strict=True):
            message: Json = {"role": "assistant", "content": "", "refusal": None}
            message |= self._delta(choice, step)
            for call in message.get("tool_calls", ()):
                del call["index"]
                message["content"] = message["content"] or None
            choices.append(_choice(choice, {"message": message}, self._logprobs(step), step.finish))
        return self._envelope | {"choices": choices} | self._totals()

    def events(self, choice: Choice, step: ChoiceDelta) -> Iterator[str]:
        if step.first:  # no sooner, since benchmarks time the first token by the first chunk
            yield self._chunk(choice, {"delta": {"role": "assistant", "content": ""}})
        delta, logprobs = self._delta(choice, step), self._logprobs(step)
        if delta or (logprobs and logprobs["content"]):
            yield self._chunk(choice, {"delta": delta}, logprobs)
        if step.finish:
            yield self._chunk(choice, {"delta": {}}, finish=step.finish)

    def _delta(self, choice: Choice, step: ChoiceDelta) -> Json:
        delta: Json = {}
        calls: list[Json] = []
        for kind, text in [*self._echoed, *step.parts] if step.first else step.parts:
            if kind == "call":
                call = {"index": self._calls[choice.index], "id": call_id(), "type": "function"}
                calls.append(call | {"function": {"name": text, "arguments": ""}})
                self._calls[choice.index] += 1
            elif kind == "arguments":
                calls = calls or [{"index": self._calls[choice.index] - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
            elif kind == "content" or not self._hides_reasoning:
                field = "content" if kind == "content" else "reasoning_content"
                delta[field] = delta.get(field, "") + text
        return delta | {"tool_calls": calls} if calls else delta

    def _logprobs(self, step: ChoiceDelta) -> Json | None:
        if not self._body.scored:
            return None
        spelled = [token for token in step.tokens if token.finish != "stop"]
        return {"content": token_entries(self._tokenizer, spelled), "refusal": None}


class NativeReply(Reply):
    """This is the reply of llama-server's /completion."""

    _body: NativeBody

    def whole(self, steps: Sequence[ChoiceDelta]) -> object:
        pairs = zip(self._choices, steps, strict=True)
        results = [self._chosen(self._news(choice, step) | self._summary(choice)) for choice, step in pairs]
        return results if len(results) > 1 else results[0]

    def events(self, choice: Choice, step: ChoiceDelta) -> Iterator[str]:
        if step.tokens or step.parts:
            timings = {"timings": choice.timings()} if self._body.timings_per_token else {}
            yield event(self._news(choice, step) | timings)
        if step.finish:
            yield event(self._news(choice, ChoiceDelta(False, [], [], None)) | self._summary(choice))

    def progress(self, choice: Choice, progress: Json) -> str:
        return event(self._news(choice, ChoiceDelta(False, [], [], None)) | progress)

    def _chosen(self, result: Json) -> Json:
        """Keeps only the `response_fields`, if there are any. `a/b` names a field within another."""
        nested = {
            f"{name}/{key}": inner
            for name, value in result.items()
            if isinstance(value, dict)
            for key, inner in value.items()
        }
        named, wanted = result | nested, self._body.response_fields
        return {name: named[name] for name in wanted if name in named} if wanted else result

    def _news(self, choice: Choice, step: ChoiceDelta) -> Json:
        ids = [token.id for token in step.tokens] if self._body.stream or self._body.return_tokens else []
        news = {"index": choice.index, "content": step.text(), "tokens": ids, "stop": False}
        if self._body.top:
            news["completion_probabilities"] = token_entries(self._tokenizer, step.tokens, ids=True)
        return news

    def _summary(self, choice: Choice) -> Json:
        generation = choice.generation
        prompt, new, limited = (
            len(generation.prompt),
            len(generation.tokens),
            generation.finish_reason != "stop",
        )
        return {
            "stop": True,
            "model": self._service.name,
            "prompt": self._service.spell(generation.prompt),
            "generation_settings": generation_settings(generation.request) | {"stop": self._body.stop},
            "stop_type": "limit" if limited else "word" if generation.stop_string else "eos",
            "stopping_word": generation.stop_string,
            "truncated": limited and generation.fills(self._service.model.plan.context),
            "tokens_evaluated": prompt,
            "tokens_predicted": new,
            "tokens_cached": generation.cached_tokens,
            "timings": choice.timings(),
        }


def generation_settings(request: Request) -> Json:
    seed, limit = request.sampling.seed, request.max_tokens
    unset = {"seed": -1 if seed is None else seed, "n_predict": -1 if limit is None else limit}
    return vars(request.sampling) | unset | {"ignore_eos": request.ignore_eos}


def _choice(choice: Choice, content: Json, logprobs: Json | None, finish: str | None) -> Json:
    return {"index": choice.index, **content, "logprobs": logprobs, "finish_reason": finish}


def call_id() -> str:
    """Returns nine random letters or digits, since Mistral's templates take no other id back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
