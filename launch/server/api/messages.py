"""This is Anthropic's Messages API. A request is translated into a chat's, and the answer into blocks."""

import json
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from launch.frontend.options import GenerationOptions
from launch.server.api.blocks import Block, BlockReply
from launch.server.api.bodies import Strict
from launch.server.api.chat_body import MAX_MESSAGES, MAX_TOOLS, ChatBody, ToolName
from launch.server.api.choices import Choice, ChoiceDelta
from launch.server.api.translation import (
    arguments_so_far,
    decode_reasoning,
    encode_reasoning,
    joined,
    only,
    text_parts,
    with_untranslated,
)
from launch.server.errors import describe_for_anthropic
from launch.server.service import Service
from launch.server.wire import Json, event
from pipe.errors import InputError

_HINTS = ("cache_control", "context_management", "diagnostics", "inference_geo", "speed")
_NOTE = "<system-reminder>"
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _TextBlock(Strict):
    type: Literal["text"]
    text: str


_Texts = Annotated[list[Annotated[_TextBlock, only("text")]], Field(fail_fast=True), text_parts("text")]


class _ThinkingBlock(Strict):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class _ToolUse(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = Field(default_factory=list)
    is_error: bool = False
    status: str = ""

    @property
    def text(self) -> str:
        """Returns the result, which names a failure, since templates have no place for the flag."""
        text = joined(block.text for block in self.content)
        has_failed = self.is_error or self.status == "failed"
        return f"Error: {text}" if has_failed and "error" not in text[:40].lower() else text


_AnyBlock = Annotated[
    _TextBlock | _ThinkingBlock | _ToolUse | _ToolResult,
    Field(discriminator="type"),
    only("text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]


class _Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_AnyBlock], Field(fail_fast=True), text_parts("text")]

    def as_chat(self) -> Iterator[Json]:
        """Yields a message for each result of a tool, and one for the rest."""
        texts = [block.text for block in self.content if isinstance(block, _TextBlock)]
        thoughts = [
            block.thinking or decode_reasoning(block.signature)
            for block in self.content
            if isinstance(block, _ThinkingBlock)
        ]
        calls = [block for block in self.content if isinstance(block, _ToolUse)]
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        if (results and self.role != "user") or (calls and self.role != "assistant"):
            raise InputError("messages: tool_use belongs to the assistant, and tool_result to the user")
        # Claude Code adds notes to results. As a turn of their own, they would make templates drop the loop's
        # reasoning, and the whole loop would be read again.
        notes = list(takewhile(lambda text: text.lstrip().startswith(_NOTE), texts)) if results else []
        texts = texts[len(notes) :]
        for result in results:
            content = joined([result.text, *notes]) if result is results[-1] else result.text
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if texts or not results:
            yield {
                "role": self.role,
                "content": joined(texts),
                "reasoning_content": joined(thoughts) or None,
                "tool_calls": [
                    {"id": call.id, "function": {"name": call.name, "arguments": call.input}}
                    for call in calls
                ],
            }


class _ClientTool(Strict):
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    input_examples: Annotated[list[Json], Field(fail_fast=True)] | None = None

    def as_chat(self) -> Json:
        examples = (f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples or ())
        described = {
            "description": joined([self.description or "", *examples]),
            "parameters": self.input_schema,
        }
        return {"function": {"name": self.name, **described, "strict": self.strict}}


class _WhichTool(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Strict):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    display: str | None = None


class _OutputFormat(Strict):
    type: Literal["json_schema"]
    form: Json = Field(alias="schema")


class _OutputConfig(Strict):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _OutputFormat | None = None


class _MessagesRequest(Strict):
    messages: Annotated[list[_Turn], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    system: _Texts = Field(default_factory=list)
    stop_sequences: Annotated[list[str], Field(fail_fast=True)] = Field(default_factory=list)
    tools: Annotated[
        list[Annotated[_ClientTool, only("custom", default="custom", what="tool")]],
        Field(max_length=MAX_TOOLS, fail_fast=True),
    ] = Field(default_factory=list)
    tool_choice: _WhichTool = Field(default_factory=_WhichTool)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _OutputFormat | None = None  # where the beta has it

    def as_chat(self) -> Json:
        system = joined(block.text for block in self.system)
        turns = (  # the API joins neighbours of one role
            _Turn.model_construct(role=role, content=[block for turn in run for block in turn.content])
            for role, run in groupby(self.messages, lambda turn: turn.role)
        )
        messages = [message for turn in turns for message in turn.as_chat()]
        choice, form = self.tool_choice, self.output_config.format or self.output_format
        return {
            "messages": [{"role": "system", "content": system}, *messages]
            if system and messages
            else messages,
            "stop": self.stop_sequences,
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": _CHOICES.get(choice.type)
            or {"type": "function", "function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "json_schema": form and form.form,
            "reasoning": self._reasoning(),
        }

    def _reasoning(self) -> Json | None:
        if not (thinking := self.thinking):
            return None
        if thinking.type == "disabled":
            return {"enabled": False, "exclude": True}
        return {"enabled": True, "budget_tokens": thinking.budget_tokens}


class MessagesBody(ChatBody):
    """This is the body of /v1/messages."""

    needs_limit: ClassVar[bool] = True
    _omits_thoughts: bool = False
    _effort: str = ""  # unlike a chat's, it does not turn thinking on

    @classmethod
    def parse(cls, given: Json) -> Self:
        request = _MessagesRequest.parse(given)
        limit = given.get("max_tokens")
        if cls.needs_limit and not (isinstance(limit, int | float) and limit >= 0):
            raise InputError(f"max_tokens: {'Field required' if limit is None else 'should be 0 or more'}")
        hosted = ("container", "mcp_servers")
        body = super().parse(
            with_untranslated(request.as_chat(), given, request, hints=_HINTS, hosted=hosted)
        )
        body._effort = request.output_config.effort or ""
        body._omits_thoughts = bool(request.thinking and request.thinking.display == "omitted")
        return body

    @property
    def omits_thoughts(self) -> bool:
        return self._omits_thoughts

    def _chat_options(self, defaults: GenerationOptions) -> GenerationOptions:
        """As at Anthropic, a model thinks only if it is asked to: by the request, or by --reasoning on."""
        options = super()._chat_options(replace(defaults, thinking=bool(defaults.thinking)))
        effort = self._effort or options.reasoning_effort
        return replace(options, reasoning_effort=effort, reasoning_format="auto")


class CountedBody(MessagesBody):
    """This is the body of /v1/messages/count_tokens."""

    needs_limit: ClassVar[bool] = False


class MessagesReply(BlockReply):
    """This is the reply of /v1/messages."""

    _body: MessagesBody

    def __init__(self, service: Service, body: MessagesBody, choices: Sequence[Choice]) -> None:
        super().__init__(service, body, choices)
        self._id = f"msg_{secrets.token_hex(12)}"
        self._hides_reasoning |= not body.with_thinking(service.defaults).thinking

    def events(self, choice: Choice, step: ChoiceDelta) -> Iterator[str]:
        if step.first:  # only now are the cached tokens known
            usage = self._usage() | {"output_tokens": min(len(step.tokens), 1)}
            message = self._envelope() | {"stop_reason": None, "stop_sequence": None, "usage": usage}
            yield from self._written([{"type": "message_start", "message": message}])
        yield from super().events(choice, step)

    def closing(self) -> str:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return "".join(self._written([ending, {"type": "message_stop"}]))

    def ping(self) -> str:
        return event({"type": "ping"}, "ping")

    def progress(self, choice: Choice, progress: Json) -> str:
        return event({"type": "ping"} | progress, "ping")

    def failure(self, error: Exception) -> str:
        return event(describe_for_anthropic(error)[1], "error")

    def _result(self) -> Json:
        content = [self._content(block, block.text) for block in self._blocks]
        return self._envelope() | {"content": content, **self._ending(), "usage": self._usage()}

    def _begun(self, block: Block) -> Iterable[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._content(block)}]

    def _extended(self, block: Block, piece: str) -> Iterable[Json]:
        if block.kind == "reasoning":
            return [] if self._body.omits_thoughts else [_delta(block, "thinking_delta", thinking=piece)]
        if block.kind == "call":
            return [_delta(block, "input_json_delta", partial_json=piece)]
        return [_delta(block, "text_delta", text=piece)]

    def _ended(self, block: Block) -> Iterable[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", signature=self._signature(block))
        yield {"type": "content_block_stop", "index": block.index}

    def _content(self, block: Block, text: str = "") -> Json:
        if block.kind == "reasoning":
            shown = "" if self._body.omits_thoughts else text
            return {
                "type": "thinking",
                "thinking": shown,
                "signature": self._signature(block) if text else "",
            }
        if block.kind == "call":
            return {
                "type": "tool_use",
                "id": f"toolu_{block.id}",
                "name": block.name,
                "input": arguments_so_far(text),
            }
        return {"type": "text", "text": text}

    def _signature(self, block: Block) -> str:
        """Returns what brings an omitted thought back. Others get one too, or clients drop them."""
        return encode_reasoning(block.text) if self._body.omits_thoughts else block.id

    def _envelope(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._service.name,
            "content": [],
        }

    def _ending(self) -> Json:
        generation = self._generation
        if generation.finish_reason == "stop" and generation.stop_string in self._body.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": generation.stop_string}
        is_full = generation.fills(self._service.model.plan.context)
        cut = "model_context_window_exceeded" if is_full else "max_tokens"
        return {"stop_reason": _STOP_REASONS.get(generation.finish_reason or "", cut), "stop_sequence": None}

    def _usage(self) -> Json:
        """Returns the usage, in which the cached tokens are no part of the input tokens."""
        generation = self._generation
        return {
            "input_tokens": len(generation.prompt) - generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": generation.cached_tokens,
            "output_tokens": len(generation.tokens),
        }


def _delta(block: Block, kind: str, **content: Any) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **content}}
