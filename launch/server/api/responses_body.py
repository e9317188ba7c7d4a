"""This validates a request of OpenAI's Responses API, and translates it into a chat's."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AliasChoices, BeforeValidator, Field

from launch.frontend.options import GenerationOptions
from launch.server.api.bodies import Strict
from launch.server.api.chat_body import MAX_MESSAGES, MAX_TOOLS, ChatBody, ToolName
from launch.server.api.response_store import ResponseStore, not_stored
from launch.server.api.translation import (
    decode_reasoning,
    joined,
    only,
    text_parts,
    with_untranslated,
)
from launch.server.wire import MAX_BODY_BYTES, Json, body_too_large
from pipe.errors import InputError

CUSTOM_ARGUMENT = "input"  # a custom tool takes free text, which models know how to write only as an argument

_HINTS = ("stream_options", "max_tool_calls", "truncation", "context_management", "client_metadata")
_HOSTED = ("background", "conversation", "prompt")
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
}


class _TextPart(Strict):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_Parts = Annotated[
    list[
        Annotated[
            _TextPart, only("input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text")
        ]
    ],
    Field(fail_fast=True),
    text_parts("input_text"),
]


def _text(parts: list[_TextPart]) -> str:
    return joined(part.text for part in parts)


class _MessageItem(Strict):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class _ReasoningItem(Strict):
    type: Literal["reasoning"]
    content: _Parts = Field(default_factory=list)
    summary: _Parts = Field(default_factory=list)
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        return _text(self.content) or decode_reasoning(self.encrypted_content) or _text(self.summary)


class _CallItem(Strict):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""

    def as_chat(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_ARGUMENT: self.input}
        name = _full_name(self.namespace, self.name)
        return {"id": self.call_id, "function": {"name": name, "arguments": arguments}}


class _OutputItem(Strict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Parts


_ITEM_TYPES = ("message", "reasoning", "function_call", "custom_tool_call")
_Item = Annotated[
    _MessageItem | _ReasoningItem | _CallItem | _OutputItem,
    Field(discriminator="type"),
    only(*_ITEM_TYPES, "function_call_output", "custom_tool_call_output", default="message", what="an item"),
]


class _CustomFormat(Strict):
    syntax: str = ""
    definition: str = ""


class _DescribedTool(Strict):
    type: Literal["function", "custom"]
    name: ToolName
    description: str = ""
    parameters: Json | None = None
    strict: bool | None = None
    format: _CustomFormat | None = None

    def as_chat(self, name: str) -> Json:
        if self.type == "function":
            return {
                "function": self.model_dump(include={"description", "parameters", "strict"}) | {"name": name}
            }
        form = self.format
        grammar = (
            f"The input follows this {form.syntax} grammar:\n{form.definition}"
            if form and form.definition
            else ""
        )
        description = joined([self.description, grammar])
        return {"function": {"name": name, "description": description, "parameters": _CUSTOM_PARAMETERS}}


class _Namespace(Strict):
    type: Literal["namespace"]
    name: ToolName
    tools: Annotated[
        list[Annotated[_DescribedTool, only("function", "custom", what="tool")]],
        Field(max_length=MAX_TOOLS, fail_fast=True),
    ]


_AnyTool = Annotated[
    _DescribedTool | _Namespace,
    Field(discriminator="type"),
    only("function", "custom", "namespace", what="tool"),
]


class _NamedTool(Strict):
    name: str
    namespace: str = ""

    def as_chat(self) -> Json:
        return {"type": "function", "function": {"name": _full_name(self.namespace, self.name)}}


class _AllowedTools(Strict):
    mode: Literal["none", "auto", "required", "named"]
    tools: (
        Annotated[list[Annotated[_NamedTool, only("function", "custom", what="tool")]], Field(fail_fast=True)]
        | None
    ) = None

    def as_chat(self) -> Json | str:
        if self.tools is None:
            return self.mode
        tools = [tool.as_chat() for tool in self.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


def _as_allowed(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return {"mode": choice}
    return choice if choice.get("type") == "allowed_tools" else {"mode": "named", "tools": [choice]}


class _TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    form: Json | None = Field(None, alias="schema")


class _TextOptions(Strict):
    format: _TextFormat | None = None


class _Effort(Strict):
    effort: Annotated[str, Field(max_length=64)] = ""


class _CacheOptions(Strict):
    prewarm: bool = False


class _ResponsesRequest(Strict):
    input: Annotated[list[_Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str = ""
    previous_response_id: str = ""
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    tools: Annotated[list[_AnyTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(
        default_factory=list
    )
    tool_choice: Annotated[_AllowedTools, BeforeValidator(_as_allowed)] | None = None
    text: _TextOptions = Field(default_factory=_TextOptions)
    reasoning: _Effort = Field(default_factory=_Effort)
    include: Annotated[list[str], Field(fail_fast=True)] = Field(default_factory=list)
    store: bool = True
    metadata: dict[str, str] | None = None
    prompt_cache_options: _CacheOptions = Field(default_factory=_CacheOptions)

    def as_chat(self) -> Json:
        if "message.output_text.logprobs" in self.include:
            raise InputError(
                "include: logprobs are not supported on this route; /v1/chat/completions has them"
            )
        if (form := self.text.format) and form.type == "json_schema" and form.form is None:
            raise InputError("text.format.schema: Field required")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return {
            "messages": system + self._messages(),
            "max_tokens": 0 if self.prompt_cache_options.prewarm else self.max_output_tokens,
            "tools": [tool.as_chat(_full_name(namespace, tool.name)) for namespace, tool in self.all_tools()],
            "tool_choice": self.tool_choice and self.tool_choice.as_chat(),
            "response_format": form and form.model_dump(by_alias=True),
            "reasoning_effort": self.reasoning.effort,
            "add_generation_prompt": True,  # a last message of the assistant's is a finished one
        }

    def all_tools(self) -> Iterator[tuple[str, _DescribedTool]]:
        """Yields each tool with its namespace."""
        for tool in self.tools:
            yield from (
                ((tool.name, each) for each in tool.tools) if isinstance(tool, _Namespace) else [("", tool)]
            )

    def _messages(self) -> list[Json]:
        """Returns the conversation. An answer's reasoning, text and calls are items, but one message."""
        messages: list[Json] = []
        for item in self.input:
            if isinstance(item, _OutputItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            elif isinstance(item, _MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": _text(item.content)})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": "", "reasoning": "", "tool_calls": []})
                answer = messages[-1]
                if isinstance(item, _CallItem):
                    answer["tool_calls"].append(item.as_chat())
                elif isinstance(item, _ReasoningItem):
                    answer["reasoning"] = joined([answer["reasoning"], item.text])
                else:
                    answer["content"] = joined([answer["content"], _text(item.content)])
        return [message | {"reasoning": message.get("reasoning") or None} for message in messages]


class ToolIdentity(NamedTuple):
    """This is how the client knows a tool."""

    name: str
    namespace: str = ""
    is_custom: bool = False


class ResponsesBody(ChatBody):
    """This is the body of /v1/responses."""

    _given: Json
    _tools: dict[str, ToolIdentity]
    _store: ResponseStore | None

    @classmethod
    def read(cls, given: Json, store: ResponseStore) -> Self:
        items, recalled_bytes = _with_history(given, store)
        request = _ResponsesRequest.parse(given | {"input": items})
        body = cls.parse(with_untranslated(request.as_chat(), given, request, hints=_HINTS, hosted=_HOSTED))
        body._given, body._store = given | {"input": items}, store if request.store else None
        body._recalled_bytes = recalled_bytes
        body._tools = {
            _full_name(namespace, tool.name): ToolIdentity(tool.name, namespace, tool.type == "custom")
            for namespace, tool in request.all_tools()
        }
        return body

    @property
    def given(self) -> Json:
        return self._given

    def tool(self, name: str) -> ToolIdentity:
        return self._tools.get(name) or ToolIdentity(name)

    def keep(self, response: Json) -> bool:
        """Stores the response if that was asked for and it fits, and returns whether it did."""
        return bool(self._store and self._store.add(self._given["input"], response))

    def _chat_options(self, defaults: GenerationOptions) -> GenerationOptions:
        return replace(super()._chat_options(defaults), reasoning_format="auto")


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _with_history(given: Json, store: ResponseStore) -> tuple[Any, int]:
    """Returns the input with all that it names from the store, and the bytes of that."""
    previous, new = given.get("previous_response_id"), given.get("input")
    items, size = store.history(previous) if previous and isinstance(previous, str) else ([], 0)
    if isinstance(new, str):
        new = [{"role": "user", "content": new}]
    if not isinstance(new, list) or len(new) > MAX_MESSAGES:
        return items if items and new is None else new, size
    known: dict[str, Json] = {}
    looked_up: set[str] = set()
    for item in new:
        if name := _reference(item):
            if (response := name.partition("_")[2].partition("_")[0]) not in looked_up:
                looked_up.add(response)
                output, more = store.output_of(f"resp_{response}")
                known |= {each["id"]: each for each in output}
                size += more
            if name not in known and item.get("type") != "reasoning":
                raise not_stored(name)
            size += len(json.dumps(item := known.get(name, item)))
        if size > MAX_BODY_BYTES:
            raise body_too_large()
        items.append(item)
    return items, size


def _reference(item: Any) -> str | None:
    """Returns the id of a stored item that this one stands for. Such an id holds that of its response."""
    if not (isinstance(item, dict) and isinstance(name := item.get("id"), str)):
        return None
    if item.get("type") == "reasoning":
        return None if item.get("content") or item.get("encrypted_content") else name
    return name if item.get("type") in ("item_reference", None) and "role" not in item else None
