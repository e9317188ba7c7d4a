"""Parsing reasoning and tool calls."""

import json
import random

import pytest

from pipe.text.parsing.answer_formats import HERMES, TOOL_FORMATS, find_reasoning_format
from pipe.text.parsing.answers import AnswerParser
from pipe.text.parsing.tools import Tool, write_calls
from tests.support.answers import CALLS, TOOLS, as_openai, decoded, parse

FORMATS = {form.name: form for form in TOOL_FORMATS}
THINK, HARMONY = find_reasoning_format("<think>"), find_reasoning_format("<|channel|>analysis")


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
def test_what_is_written_is_read(form):
    reasoning, content, calls = parse(
        f"Hm.\n</think>\n\nSure.\n{write_calls(form, as_openai(CALLS))}", THINK, form, begun="<think>"
    )
    assert (reasoning, content, decoded(calls)) == ("Hm.", "Sure.", CALLS)


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments":{"text":"a"},"name":"weather"}</tool_call>\n', {"text": "a"}),
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": "{\\"text\\": \\"a\\"}"}', {"text": "a"}),
        ("hermes", '<tool_call>\n{"name": "weather"}\n</tool_call>', {}),
        ("granite", '<tool_call>[\n  {\n    "name": "weather",\n    "arguments": {}\n  }\n]', {}),
        ("llama3", '{"type": "function", "name": "weather", "parameters": {"days": [1]}}', {"days": [1]}),
        ("mistral-list", '[TOOL_CALLS] [{"name": "weather", "arguments": {}, "id": "a1"}]', {}),
        (
            "bailing",
            "<tool_call>weather<arg_key>text</arg_key><arg_value>12</arg_value></tool_call>",
            {"text": "12"},
        ),
        (
            "bailing",
            "<tool_call>weather<arg_key>a</arg_key><arg_value>True</arg_value></tool_call>",
            {"a": True},
        ),
        (
            "bailing",
            "<tool_call>weather<arg_key>a</arg_key><arg_value>NaN</arg_value></tool_call>",
            {"a": "NaN"},
        ),
        (
            "qwen3-coder",
            "<function=weather>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
            {"a": 1},
        ),
        (
            "kimi-k2",
            "<|tool_call_begin|> functions.weather:12 <|tool_call_argument_begin|> {} <|tool_call_end|>",
            {},
        ),
        ("gemma4", "<|tool_call>call:weather{\n" + " " * 40 + "}<tool_call|>", {}),
        ("harmony", "<|channel|>analysis to=functions.weather code<|message|>{}", {}),
        (
            "gemma4",
            """<|tool_call>call:weather{ 'a b': None, "c":[-1.5,<|"|>}<tool_call|><|"|>]}<tool_call|>""",
            {"a b": None, "c": [-1.5, "}<tool_call|>"]},
        ),
        (
            "gemma4",
            '<|tool_call>call:weather{text:<|"|>a:"<|"|>,b:{c:1}}<tool_call|>',
            {"text": 'a:"', "b": {"c": 1}},
        ),
    ],
)
def test_models_stray_from_the_template(name, text, arguments):
    _, content, calls = parse(text, form=FORMATS[name])
    assert (content, decoded(calls)) == ("", [("weather", arguments)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write <tool_call> and then JSON.\n\n"),
        ("hermes", ' <tool_call>\n{"name": "weath'),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "nome": 2}</tool_call>'),
        ("llama3", 'Here: {"name": "Ada", "parameters": {}} and {"name": "Bo"}'),
        ("hermes", "No <think>tag</think> counts here <"),
    ],
)
def test_what_is_no_call_stays_content(name, text):
    assert parse(text, THINK, FORMATS[name]) == ("", text, [])


def test_reasoning():
    assert parse("<think>\na <\n</think>\n\nb ", THINK) == ("a <", "b ", [])
    assert parse("a</thi", THINK, begun="<think>") == ("a</thi", "", [])
    analysis = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
    assert parse(f"{analysis}<|channel|>final<|message|> b", HARMONY) == ("a", " b", [])
    call = "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}"
    preamble = "<|channel|>commentary<|message|>b<|end|><|start|>assistant"
    assert parse(analysis + preamble + call, HARMONY, FORMATS["harmony"]) == ("a", "b", [("clock", "{}")])


@pytest.mark.parametrize(
    ("sign", "text", "expected"),
    [
        (
            "harmony",
            "{think}a{next}{think}b{next}<|channel|>final <|constrain|>json<|message|>c",
            ("ab", "c"),
        ),
        (
            "harmony",
            "<|channel|>commentary to=assistant{think}a{next}<|channel|>final<|message|>c",
            ("a", "c"),
        ),
        ("harmony", "{think}a{next}<|channel|>commentary to=browser code<|message|>c", ("a", "c")),
        ("harmony", "{think}a<|end|>", ("a", "")),
        ("harmony", "{think}a{next}<|channel|>fin", ("a", "")),
        ("<|channel>thought", "<|channel>thought\na\n<channel|>b<|channel>thought\n<channel|>", ("a", "b")),
        ("<|channel>thought", "b<channel|>", ("", "b")),
        ("<response></response>", "<think>a</think><response>b</response>", ("a", "b")),
        ("<response></response>", "<response>b</response>", ("", "<response>b</response>")),
        (
            "Here is my thought process:",
            "Here is my thought process:\na\n\nHere is my response:\nb",
            ("a", "b"),
        ),
    ],
)
def test_no_marker_reaches_the_answer(sign, text, expected):
    text = text.format(think=HARMONY.opening, next=HARMONY.closing)
    assert parse(text, find_reasoning_format(sign) or HARMONY) == (*expected, [])


def test_a_gap_after_reasoning_that_the_prompt_closed_is_dropped():
    assert parse("\nHi", THINK, begun="<think></think>") == ("", "Hi", [])


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
@pytest.mark.parametrize("after", ["", "\n</think>\n"])
def test_a_call_ends_open_reasoning(form, after):
    text = "Hm.\n" + write_calls(form, as_openai(CALLS[1:])) + after
    assert parse(text, THINK, form, everywhere=False, begun="<think>\n") == ("Hm.", "", [("clock", "{}")])


@pytest.mark.parametrize(
    ("begun", "text", "expected"),
    [
        ("1, 2, ", "3", ("", "3")),
        ("1, 2,", " 3", ("", " 3")),
        ("<think>\nSo <", "b> </think>\nYes", ("b>", "Yes")),
        ("<think>a</think>\n\nIt is\n", "\nso", ("", "\nso")),
    ],
)
def test_only_what_is_new_comes_out_of_a_continued_answer(begun, text, expected):
    assert parse(text, THINK, HERMES, begun=begun) == (*expected, [])


def test_stop_strings_apply_to_the_content_alone():
    call = write_calls(HERMES, as_openai([("weather", {"text": "Q: a"})]))
    options = {"begun": "<think>\n", "stop": ["Q:", "\n\n"]}
    assert parse("Q: easy.\n</think>\n\n4 Q: 5", THINK, **options) == ("Q: easy.", "4 ", [])
    assert parse(f"</think>Q{call}", THINK, HERMES, **options) == ("", "Q", [("weather", '{"text": "Q: a"}')])
    assert parse(f"</think>a Q: {call}", THINK, HERMES, **options) == ("", "a ", [])


def test_json_content_holds_no_calls_and_no_markers():
    text = json.dumps({"a": "<tool_call>clock</tool_call> <|end|>"})
    assert parse(text, HARMONY, FORMATS["glm4.7"], is_json=True) == ("", text, [])


STRING, VERSIONS = {"type": "string"}, {"enum": ["3.9", "3.10"]}
BY_KIND = [
    {"properties": {"a": {"type": kind}, "kind": {"const": kind}}, "required": ["kind"]}
    for kind in ("number", "string")
]


@pytest.mark.parametrize("name", ["qwen3-coder", "bailing", "glm4.7"])
@pytest.mark.parametrize(
    ("parameters", "written", "expected"),
    [
        ({"properties": {"a": VERSIONS}}, "3.10", "3.10"),
        ({"properties": {"a": {"$ref": "#/$defs/s"}}, "$defs": {"s": STRING}}, '{"b": 1}', '{"b": 1}'),
        ({"allOf": [{"properties": {"a": {"allOf": [STRING]}}}]}, "true", "true"),
        ({"additionalProperties": STRING}, "7", "7"),
        ({"properties": {"a": {"anyOf": [STRING, {"type": "null"}]}}}, "7", "7"),
        ({"properties": {"a": {"anyOf": [STRING, {"type": "null"}]}}}, "None", None),
        ({"properties": {"a": {"anyOf": [STRING, {"type": "integer", "minimum": 5}]}}}, "3", "3"),
        ({"properties": {"a": {"anyOf": [STRING, {"type": "integer", "minimum": 5}]}}}, "7", 7),
        ({"properties": {"a": {"type": "array"}}}, "['x', None]", ["x", None]),
        ({"oneOf": BY_KIND}, "3.10", "3.10"),
        ({"$ref": "#/absent"}, "7", 7),
    ],
)
def test_the_schema_gives_a_tagged_value_its_type(name, parameters, written, expected):
    text = write_calls(FORMATS[name], as_openai([("f", {"a": written, "kind": "string"})]))
    calls = parse(text, form=FORMATS[name], everywhere=False, tools=[Tool("f", parameters)])[2]
    assert json.dumps(decoded(calls)) == json.dumps([("f", {"a": expected, "kind": "string"})])


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("x\n<parameter=unit>\nC\n</parameter>\n</function>\n</tool_call>", {"text": "x", "unit": "C"}),
        ("x\n</function>\n</tool_call>", {"text": "x"}),
        ("x</parameter>\n</function>\n</tool_call>", {"text": "x"}),
        ("x\n</parameter>\n</tool_call>", {"text": "x"}),
        ("x\n</parameter>\n", {"text": "x"}),
        (
            "x\n</parameter>\ny</parameter>\n</parameter>\n</function>",
            {"text": "x\n</parameter>\ny</parameter>"},
        ),
    ],
)
def test_where_a_tagged_value_ends(written, arguments):
    text = f"<tool_call>\n<function=weather>\n<parameter=text>\n{written}"
    assert decoded(parse(text, form=FORMATS["qwen3-coder"])[2]) == [("weather", arguments)]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{a:['12']}", {"a": ["12"]}),
        ("{a:'http://h/p, {x}',b:'it's'}", {"a": "http://h/p, {x}", "b": "it's"}),
        ('{a:"x",b="y"}', {"a": "x", "b": "y"}),
        ("{a:http://h/p, b:[1,2,],}", {"a": "http://h/p", "b": [1, 2]}),
    ],
)
def test_gemma_strays_into_python(written, arguments):
    calls = parse(f"<|tool_call>call:f{written}<tool_call|>", form=FORMATS["gemma4"])[2]
    assert decoded(calls) == [("f", arguments)]


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
def test_calls_count_only_if_they_are_json(form):
    """Whatever a model writes without a grammar, the parser does not fail, or vouch for broken JSON."""
    generator, verdicts = random.Random(0), set()
    for _ in range(60):
        text = write_calls(form, as_openai(CALLS[:1]))
        start = generator.randrange(len(text))
        text = (
            text[:start]
            + generator.choice(["", *"'\"{[<,\\"])
            + text[start + generator.choice([0, 1, 9, 99]) :]
        )
        parser = AnswerParser(THINK, form, TOOLS)
        parts = parser.push(text, last=True)
        verdicts.add(parser.made_calls)
        if parser.made_calls:
            assert isinstance(json.loads("".join(text for kind, text in parts if kind == "arguments")), dict)
    assert verdicts == {True, False}


@pytest.mark.parametrize(("name", "tool"), [("kimi-k2", "a:1"), ("harmony", "to_json"), ("glm4.7", "a.b:c")])
def test_a_name_may_look_like_what_follows_it(name, tool):
    text = write_calls(FORMATS[name], as_openai([(tool, {})])).replace(" <|constrain|>json", "")
    assert parse(text, form=FORMATS[name])[2] == [(tool, "{}")]


@pytest.mark.parametrize("name", ["hermes", "bailing", "gemma4"])
def test_arguments_stream_and_a_cut_value_is_left_open(name):
    text = write_calls(FORMATS[name], as_openai([("weather", {"text": "long text"})])).partition(" text")[0]
    parts = AnswerParser(None, FORMATS[name], TOOLS).push(text)
    streamed = "".join(part.text for part in parts[1:])
    assert streamed.replace(" ", "") == '{"text":"long'
    assert parse(text, form=FORMATS[name])[2] == [("weather", streamed)]


@pytest.mark.parametrize("name", ["bailing", "gemma4"])
def test_a_number_is_passed_on_as_written(name):
    text = write_calls(FORMATS[name], as_openai([("weather", {"days": [7]})])).replace("7", "1e999")
    assert parse(text, form=FORMATS[name])[2][0][1].endswith("[1e999]}")


def test_one_call():
    assert decoded(parse(write_calls(HERMES, as_openai(CALLS)), form=HERMES, one_call=True)[2]) == CALLS[:1]
