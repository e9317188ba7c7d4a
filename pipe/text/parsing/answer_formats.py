"""These formats say how each family of models writes its reasoning and its tool calls.

See docs/guide/tools.md.

A format is stated as examples of the model's own text, with the words NAME, ARGUMENTS, ID, INDEX, KEY, VALUE,
IS_STRING and HEADER for what varies. The parser, the grammars and the writing of past calls all follow from
those. Where there are several examples, all are read and allowed; pipe writes the first.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ReasoningFormat:
    """This says how a model marks its reasoning."""

    sign: str  # what a template of this family holds
    opening: str
    closing: str
    # Where reasoning is one channel among others, and may come again: the markers that are never text.
    framing: tuple[str, ...] = ()
    answer_opening: str = ""  # where the answer after it has markers too
    answer_closing: str = ""
    in_content: bool = False  # the templates read no field for past reasoning, but the model expects it


@dataclass(frozen=True)
class ToolFormat:
    """This says how a model writes its tool calls."""

    name: str
    signs: tuple[str, ...]  # a template of this family holds them all
    calls: tuple[str, ...]
    openings: tuple[str, ...] = ("",)  # before the first call
    separator: str | None = ""  # None where an answer has only one call
    closing: str = ""
    argument: str | None = None  # one argument, where they are not a JSON object
    quote: str | None = None  # what else encloses strings, in objects whose keys may be bare
    unmarked: bool = False  # a call looks like any JSON, so only a known name makes it one
    short_ids: bool = False  # the template insists on nine letters or digits
    numbered_id: str = ""  # the model knows a call, and its result, by an id of this form
    garbled_by_templates: bool = False  # so pipe writes past calls itself
    beside_content: bool = True  # whether the templates have a place for content in a turn with calls


def _json_calls(key: str = "arguments", around: str = "CALL") -> tuple[str, ...]:
    """Returns the examples of a call in JSON. Models stray from their template's order and names of keys."""
    keys = (key, *({"arguments", "parameters"} - {key}))
    objects = (
        *(f'{{"name": "NAME", "{key}": ARGUMENTS}}' for key in keys),
        *(f'{{"type": "function", "name": "NAME", "{key}": ARGUMENTS}}' for key in keys),
        f'{{"name": "NAME", "{key}": ARGUMENTS, "id": "ID"}}',
        f'{{"{key}": ARGUMENTS, "name": "NAME"}}',
        '{"name": "NAME"}',
    )
    return tuple(around.replace("CALL", text) for text in objects)


def _deepseek(text: str) -> str:
    return text.replace("|", "\uff5c").replace("~", "▁")


HERMES = ToolFormat(
    "hermes",
    ("<tool_call>", "arguments"),
    _json_calls(around="<tool_call>\nCALL\n</tool_call>"),
    separator="\n",
)
_DEEPSEEK = ToolFormat(
    "deepseek",
    (_deepseek("<|tool~calls~begin|>"),),
    (
        _deepseek("<|tool~call~begin|>NAME<|tool~sep|>ARGUMENTS<|tool~call~end|>"),
        _deepseek("<|tool~call~begin|>function<|tool~sep|>NAME\n```json\nARGUMENTS\n```<|tool~call~end|>"),
    ),
    openings=(_deepseek("<|tool~calls~begin|>"),),
    closing=_deepseek("<|tool~calls~end|>"),
)
_HARMONY_HEADS = (
    "<|channel|>commentary to=functions.NAME",
    "<|channel|>analysis to=functions.NAME",
    " to=functions.NAME<|channel|>commentary",
    " to=functions.NAME<|channel|>analysis",
    " to=functions.NAME",
)

# The first whose signs match is taken.
TOOL_FORMATS = (
    ToolFormat(
        "glm4.7",
        ("<tool_call>{function-name}<arg_key>{arg-key-1}</arg_key><arg_value>",),
        ("<tool_call>NAMEARGUMENTS</tool_call>",),
        argument="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    ),
    ToolFormat(
        "bailing",
        ("<tool_call>", "<arg_key>"),
        ("<tool_call>NAME\nARGUMENTS</tool_call>",),
        separator="\n",
        argument="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    ),
    ToolFormat(
        "qwen3-coder",
        ("<tool_call>", "<function=", "<parameter="),
        tuple(f"{tag}<function=NAME>\nARGUMENTS</function>\n</tool_call>" for tag in ("<tool_call>\n", "")),
        separator="\n",
        argument="<parameter=KEY>\nVALUE\n</parameter>\n",
    ),
    ToolFormat(
        "minimax-m2",
        ("<minimax:tool_call>",),
        ('<invoke name="NAME">\nARGUMENTS</invoke>',),
        openings=("\n<minimax:tool_call>\n",),
        separator="\n",
        closing="\n</minimax:tool_call>",
        argument='<parameter name="KEY">VALUE</parameter>\n',
    ),
    HERMES,
    ToolFormat(
        "granite",
        ("<|tool_call|>", "<|start_of_role|>"),
        _json_calls(),
        openings=("<|tool_call|>[", "<tool_call>["),
        separator=", ",
        closing="]",
    ),
    ToolFormat(
        "llama3",
        ('"parameters": dictionary',),
        tuple(call for call in _json_calls("parameters") if call.endswith("ARGUMENTS}")),
        separator=None,
        unmarked=True,
    ),
    ToolFormat(
        "solar",
        ("<|tool_call:begin|>",),
        ("<|tool_call:begin|>ID<|tool_call:name|>NAME<|tool_call:args|>ARGUMENTS<|tool_call:end|>",),
        openings=("<|tool_calls|>",),
        beside_content=False,
    ),
    ToolFormat(
        "gigachat3.1", ("<|function_call|>",), _json_calls(around="<|function_call|>CALL"), separator=None
    ),
    ToolFormat(
        "gigachat3",
        ("<|role_sep|>", "'function call'"),
        _json_calls(around="<|message_sep|>\n\nfunction call<|role_sep|>\nCALL"),
        separator=None,
    ),
    ToolFormat(
        "mistral-id",
        ("[TOOL_CALLS]", "[CALL_ID]"),
        ("[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGUMENTS", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS"),
        short_ids=True,
    ),
    ToolFormat("mistral", ("[TOOL_CALLS]", "[ARGS]"), ("[TOOL_CALLS]NAME[ARGS]ARGUMENTS",)),
    ToolFormat(
        "mistral-list",
        ("[TOOL_CALLS]",),
        _json_calls(),
        openings=("[TOOL_CALLS][",),
        separator=", ",
        closing="]",
        short_ids=True,
    ),
    ToolFormat(
        "harmony",
        ("<|channel|>commentary", "functions."),
        tuple(
            f"{head}{kind}<|message|>ARGUMENTS"
            for head in _HARMONY_HEADS
            for kind in (" <|constrain|>json", " json", " code", "")
        ),
        openings=("", "<|start|>assistant"),
        separator=None,
        beside_content=False,
    ),
    ToolFormat(
        "gemma4",
        ("<|tool_call>call:",),
        ("<|tool_call>call:NAMEARGUMENTS<tool_call|>",),
        quote='<|"|>',
        beside_content=False,
    ),
    ToolFormat(
        "kimi-k2",
        ("<|tool_calls_section_begin|>",),
        ("<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",),
        openings=("<|tool_calls_section_begin|>", ""),
        closing="<|tool_calls_section_end|>",
        numbered_id="functions.NAME:INDEX",
    ),
    replace(
        _DEEPSEEK,
        name="deepseek-r1",
        signs=(*_DEEPSEEK.signs, "```json"),
        calls=_DEEPSEEK.calls[::-1],
        separator="\n",
        garbled_by_templates=True,
    ),
    _DEEPSEEK,
    *(
        ToolFormat(
            "deepseek-dsml",
            ("DSML", block),
            (_deepseek('<|DSML|invoke name="NAME">\nARGUMENTS</|DSML|invoke>'),),
            openings=(_deepseek(f"<|DSML|{block}>\n"),),
            separator="\n",
            closing=_deepseek(f"\n</|DSML|{block}>"),
            argument=_deepseek('<|DSML|parameter name="KEY" string="IS_STRING">VALUE</|DSML|parameter>\n'),
        )
        for block in ("function_calls", "tool_calls")
    ),
)

REASONING_FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        framing=(
            "<|channel|>HEADER",
            "<|constrain|>HEADER",
            "<|message|>",
            "<|end|>",
            "<|start|>assistant",
            "<|start|>",
        ),
        answer_opening="<|channel|>final<|message|>",
    ),
    ReasoningFormat(
        "<|channel>thought", "<|channel>thought", "<channel|>", framing=("<|channel>", "<channel|>")
    ),
    ReasoningFormat(
        "<|begin|>assistant<|think|>",
        "<|think|>",
        "<|end|><|begin|>assistant",
        framing=("<|content|>", "<|end|>", "<|begin|>assistant"),
        answer_opening="<|content|>",
    ),
    ReasoningFormat(
        "<response></response>",
        "<think>",
        "</think>",
        answer_opening="<response>",
        answer_closing="</response>",
    ),
    ReasoningFormat("Here is my thought process:", "Here is my thought process:", "Here is my response:"),
    ReasoningFormat("[THINK]", "[THINK]", "[/THINK]", in_content=True),
    ReasoningFormat("think>", "<think>", "</think>"),
)


def find_tool_format(template: str) -> ToolFormat | None:
    return next((found for found in TOOL_FORMATS if all(sign in template for sign in found.signs)), None)


def find_reasoning_format(template: str) -> ReasoningFormat | None:
    return next((found for found in REASONING_FORMATS if found.sign in template), None)
