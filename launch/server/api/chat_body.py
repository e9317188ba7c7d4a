"""These classes validate what only a chat request has: messages, tools, and how much to think."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from launch.frontend.budget import count_values
from launch.frontend.options import GenerationOptions, PreparedRequest
from launch.frontend.processor import Processor
from launch.server.api.bodies import Body, Strict, TopLogprobs
from launch.server.api.translation import only
from launch.server.wire import Json, count_written_values, parse_object
from pipe.errors import InputError
from pipe.text.chat.template import THINKING_SWITCHES, Prompt, is_continued

_WORDS = dict.fromkeys(("true", "on", "enabled"), True) | dict.fromkeys(("false", "off", "disabled"), False)

_Budget = Annotated[int, Field(ge=-1, lt=2**31)]
_Effort = Annotated[str, Field(max_length=64)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
# Claude Code starts its system prompt with this, and changes it with each request.
_BILLING_LINE = re.compile(r"\s*x-anthropic-billing-header:(?:[ \t]*[\w.-]+=[^;\s]*;?)*\s*", re.IGNORECASE)

MAX_MESSAGES = 16384
MAX_TOOLS = 512
MAX_VALUES = 100_000  # numbers too, unlike in a prompt of ids: each passes through the template


# Each type of part, with the key of its text.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THOUGHT_PARTS = {"thinking": "thinking", "reasoning": "text", "redacted_thinking": ""}


class _ReasoningOptions(Strict):
    """This reads both OpenRouter's `reasoning` and Anthropic's `thinking`."""

    enabled: bool | None = None
    type: Literal["enabled", "adaptive", "auto", "disabled"] | None = None
    effort: _Effort = ""
    max_tokens: _Budget = -1
    budget_tokens: _Budget = -1
    exclude: bool = False


def _as_reasoning_options(given: Any) -> Any:
    """Turns a bare switch or effort, as in Ollama's `think`, into an object."""
    if isinstance(given, str):
        return {"enabled": _WORDS[given.lower()]} if given.lower() in _WORDS else {"effort": given}
    return {"enabled": given} if isinstance(given, bool) else given


class ThinkingFields(Strict):
    """These are the fields of a chat request that control reasoning, in every client's spelling."""

    chat_template_kwargs: Json = Field(default_factory=dict)
    enable_thinking: bool | None = None
    thinking: Annotated[_ReasoningOptions | None, BeforeValidator(_as_reasoning_options)] = None
    think: Annotated[_ReasoningOptions | None, BeforeValidator(_as_reasoning_options)] = None
    reasoning: Annotated[_ReasoningOptions | None, BeforeValidator(_as_reasoning_options)] = None
    reasoning_effort: _Effort = ""
    include_reasoning: bool | None = None
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] | None = None
    reasoning_budget_tokens: _Budget = -1
    reasoning_budget_message: Annotated[str, Field(max_length=4096)] | None = None

    @property
    def hides_reasoning(self) -> bool:
        return self.include_reasoning is False or any(
            options.exclude for options in self._reasoning_options()
        )

    def with_thinking(self, defaults: GenerationOptions) -> GenerationOptions:
        """Returns the options with these fields applied. The request outranks all of the server's flags."""
        given, kwargs, message = (
            self._reasoning_options(),
            self.chat_template_kwargs,
            self.reasoning_budget_message,
        )
        effort = next(filter(None, [self.reasoning_effort, *(options.effort for options in given)]), None)
        budgets = [count for options in given for count in (options.budget_tokens, options.max_tokens)]
        budget = next((count for count in (self.reasoning_budget_tokens, *budgets) if count >= 0), None)
        switches = [
            *(kwargs.get(name) for name in THINKING_SWITCHES),
            self.enable_thinking,
            *(options.enabled if options.type is None else options.type != "disabled" for options in given),
            effort and effort != "none",
            *(count > 0 for count in budgets if count >= 0),
            False if budget == 0 else self.include_reasoning,
        ]
        thinking = next((switch for switch in switches if isinstance(switch, bool)), None)
        outranked = [
            *(() if thinking is None else THINKING_SWITCHES),
            *(["reasoning_effort"] if effort else ()),
        ]
        inherited = {
            name: value for name, value in defaults.template_variables.items() if name not in outranked
        }
        if effort is None and thinking is not False:
            effort = defaults.reasoning_effort
        if budget is None:
            budget = -1 if thinking and not defaults.reasoning_budget else defaults.reasoning_budget
        return replace(
            defaults,
            thinking=defaults.thinking if thinking is None else thinking,
            reasoning_effort=None if thinking and effort == "none" else effort,
            reasoning_format=self.reasoning_format or defaults.reasoning_format,
            reasoning_budget=budget,
            reasoning_budget_message=defaults.reasoning_budget_message if message is None else message,
            template_variables=inherited | kwargs,
        )

    def _reasoning_options(self) -> list[_ReasoningOptions]:
        return [options for options in (self.thinking, self.think, self.reasoning) if options]


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [
        part.get(_TEXT_PARTS.get(_type_of(part), "")) if _type_of(part) in _TEXT_PARTS else None
        for part in content
    ]
    if not all(isinstance(text, str) for text in texts):
        other = next((kind for part in content if (kind := _type_of(part)) not in _TEXT_PARTS), "")
        named = f", not {other[:80]!r}" if other else ""
        raise ValueError(f'only parts like {{"type": "text", "text": "..."}} are supported{named}')
    return "\n".join(map(str, texts))


def _type_of(part: Any) -> str:
    return str(part.get("type")) if isinstance(part, dict) else ""


def _as_message(given: Any) -> Any:
    """Normalises an assistant's message.

    An answer may come back with its reasoning among its parts, or in OpenAI's older form of a call.
    """
    if not isinstance(given, dict) or given.get("role") != "assistant":
        return given
    if given.get("function_call") and not given.get("tool_calls"):
        given = given | {"tool_calls": [{"function": given["function_call"]}]}
    thoughts = [given["thinking"]] if isinstance(given.get("thinking"), str) else []
    if isinstance(parts := given.get("content"), list):
        thoughts += [part.get(key) for part in parts if (key := _THOUGHT_PARTS.get(_type_of(part)))]
        given = given | {"content": [part for part in parts if _type_of(part) not in _THOUGHT_PARTS]}
    if thoughts and not given.get("reasoning_content"):
        texts = [{"type": "text", "text": _as_text(thought or "")} for thought in thoughts]
        given = given | {"reasoning_content": _as_text(texts)}
    return given


def as_object(arguments: Any) -> Any:
    """Parses a call's arguments, since templates take an object where clients send its JSON.

    A model may write arguments that are cut short or malformed. Refusing those would end the conversation.
    """
    if not isinstance(arguments, str):
        return arguments
    try:
        return parse_object(arguments.encode()) if arguments.strip() else {}
    except InputError:
        return {"invalid_json": arguments}


class _Called(Strict):
    name: str
    arguments: Annotated[Json, BeforeValidator(as_object)] = Field(default_factory=dict)


class _Call(Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class _Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | None, BeforeValidator(_as_text)] = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: Annotated[list[_Call], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None  # DeepSeek's and Mistral's word for a message that is to be continued
    partial: bool | None = None  # Moonshot's
    audio: None = None

    def for_template(self) -> Json:
        return {
            "role": {"developer": "system", "function": "tool"}.get(self.role, self.role),
            "content": self.content or self.refusal or "",
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.model_dump() for call in self.tool_calls] if self.tool_calls else None,
            "tool_call_id": self.tool_call_id,
        }


class _Function(Strict):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Strict):
    type: Literal["function"] = "function"
    function: _Function

    def for_template(self) -> Json:
        """Returns the tool with a description and parameters.

        OpenAI lets a client leave them out, but many templates fail without them.
        """
        function = self.function
        return {
            "type": "function",
            "function": {
                "name": function.name,
                "description": function.description or "",
                "parameters": function.parameters or {"type": "object", "properties": {}},
                **({"strict": True} if function.strict else {}),
            },
        }


Tools = Annotated[
    list[Annotated[_Tool, only("function", default="function", what="tool")]],
    Field(max_length=MAX_TOOLS, fail_fast=True),
]


def _as_allowed(choice: Any) -> Any:
    """Turns each form of tool_choice into a mode, with or without a list of tools."""
    if choice in ("auto", "required", "none"):
        return {"mode": choice}
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        return choice.get("allowed_tools")
    if isinstance(choice, dict) and choice.get("type") == "function":
        return {"mode": "named", "tools": [choice]}
    raise ValueError(
        'should be "none", "auto", "required", or an object of type "function" or "allowed_tools"'
    )


class _ToolChoice(Strict):
    mode: Literal["none", "auto", "required", "named"]
    tools: Tools | None = None


class ChatBody(Body, ThinkingFields):
    """This is the body of /v1/chat/completions."""

    messages: Annotated[
        list[Annotated[_Message, BeforeValidator(_as_message)]],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
    ]
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Tools = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice | None, BeforeValidator(_as_allowed)] = None
    parallel_tool_calls: bool = True
    continue_final_message: Literal[True, False, "content", "reasoning_content"] | None = None
    add_generation_prompt: bool | None = None
    echo: bool = False

    @property
    def scored(self) -> bool:
        return self.logprobs or self.n_probs > 0

    @classmethod
    def parse(cls, given: Json) -> Self:
        values = count_values(given, MAX_VALUES)
        if values <= MAX_VALUES:
            values += sum(count_written_values(text.encode()) for text in _written_arguments(given))
        if values > MAX_VALUES:
            raise InputError(
                f"the request and its calls' arguments hold more values than the limit of {MAX_VALUES:,}"
            )
        return super().parse(given)

    def grammar_bytes(self, defaults: GenerationOptions) -> int:
        return super().grammar_bytes(replace(defaults, tools=[tool.for_template() for tool in self.tools]))

    def rendered(self, model: Processor, defaults: GenerationOptions) -> Prompt:
        return model.prompt(self._conversation(), self._chat_options(defaults))

    def echoed(self, defaults: GenerationOptions) -> tuple[str, str]:
        """Returns the reasoning and the content of a continued message, if the reply is to repeat them."""
        last = self._conversation()[-1] if self.echo else None
        if not last or not is_continued(last, defaults.prefill_assistant):
            return "", ""
        return last["reasoning_content"] or "", last["content"]

    def _prepare(self, model: Processor, options: GenerationOptions) -> list[PreparedRequest]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        options = replace(options, logprobs=self.scored, top_logprobs=self.top_logprobs or self.n_probs)
        if self.tools:  # the server's own grammar would leave no room for a call
            options = replace(options, gbnf=self.grammar or None)
        return [model.chat(self._conversation(), self._chat_options(options))]

    def _conversation(self) -> list[Json]:
        for index, message in enumerate(self.messages):
            if message.content is None and message.role not in ("assistant", "tool", "function"):
                raise InputError(f"messages.{index}.content: Field required")
        turns = [message.for_template() for message in self.messages]
        if turns and turns[0]["role"] == "system" and (line := _BILLING_LINE.match(turns[0]["content"])):
            turns[0]["content"] = turns[0]["content"][line.end() :]
            del turns[: not turns[0]["content"]]
        if turns and (prefix := self._prefix()) is not None:
            turns[-1] |= {"prefix": prefix} | ({"content": ""} if prefix == "reasoning_content" else {})
        return turns

    def _prefix(self) -> bool | str | None:
        """Returns whether, or which part of, the last message is continued. None leaves it to the server."""
        last = self.messages[-1]
        said = next(
            (it for it in (self.continue_final_message, last.prefix, last.partial) if it is not None), None
        )
        if said and self.add_generation_prompt:
            raise InputError("add_generation_prompt cannot be true when the last message is to be continued")
        return False if self.add_generation_prompt else said

    def _chat_options(self, defaults: GenerationOptions) -> GenerationOptions:
        options = self.with_thinking(defaults)
        choice = self.tool_choice or _ToolChoice(mode="auto")
        names = [tool.function.name for tool in self.tools]
        allowed = None if choice.tools is None else [tool.function.name for tool in choice.tools]
        if len(set(names)) < len(names):
            raise InputError(f"tools: {max(names, key=names.count)!r} is listed twice")
        if unknown := set(allowed or ()) - set(names):
            raise InputError(f"tool_choice names {min(unknown)!r}, which is not in tools")
        required = choice.mode in ("required", "named")
        if required and (not names or allowed == []):
            raise InputError("tool_choice asks for a call, but there are no tools")
        offered = [] if choice.mode == "none" or allowed == [] else self.tools
        return replace(
            options,
            add_generation_prompt=self.add_generation_prompt is not False,
            tools=[tool.for_template() for tool in offered],
            allowed_tools=allowed,
            requires_call=required,
            parallel_calls=self.parallel_tool_calls and choice.mode != "named",
        )


def _written_arguments(given: Json) -> Iterator[str]:
    """Yields the JSON text of each call's arguments, in a request that has not been validated yet."""
    for message in _list_in(given, "messages"):
        older = {"function": message.get("function_call")} if isinstance(message, dict) else None
        for call in (*_list_in(message, "tool_calls"), older):
            match call:
                case {"function": {"arguments": str(text)}}:
                    yield text


def _list_in(node: Any, key: str) -> list[Any]:
    value = node.get(key) if isinstance(node, dict) else None
    return value if isinstance(value, list) else []
