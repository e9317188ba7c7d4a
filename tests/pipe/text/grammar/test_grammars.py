"""The grammars of calls and of JSON, against the parser, `jsonschema` and real templates."""

import json
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import jsonschema
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from pipe.errors import InputError
from pipe.text.grammar.grammars import AllowedCalls, answer_grammar
from pipe.text.parsing.answer_formats import HERMES, TOOL_FORMATS, find_reasoning_format, find_tool_format
from pipe.text.parsing.answer_patterns import tags_of, words_of
from pipe.text.parsing.tools import Tool, fill, write_calls
from tests.support.answers import CALLS, SCHEMA, TOOLS, as_openai, decoded, parse, with_tags
from tests.support.schemas import TEXTS, random_parameters

FORMATS = {form.name: form for form in TOOL_FORMATS}
THINK, HARMONY = find_reasoning_format("<think>"), find_reasoning_format("<|channel|>analysis")
ROUNDS = int(os.environ.get("PIPE_GRAMMAR_ROUNDS", "4"))
# With the DeepSeek R1 templates, which garble calls, pipe writes them itself.
TEMPLATES = {
    "GLM-4.7-Flash": "glm4.7",
    "GLM-4.6": "bailing",
    "inclusionai-ling-3.0-flash": "bailing",
    "MiniMax-M2": "minimax-m2",
    "Qwen3.5-4B": "qwen3-coder",
    "Qwen3-Coder": "qwen3-coder",
    "Qwen-Qwen3-0.6B": "hermes",
    "ibm-granite-granite-3.3-2B-Instruct": "granite",
    "meta-llama-Llama-3.3-70B-Instruct": "llama3",
    "upstage-Solar-Open-100B": "solar",
    "GigaChat3.1-10B-A1.8B": "gigachat3.1",
    "GigaChat3-10B-A1.8B": "gigachat3",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral-id",
    "unsloth-mistral-Devstral-Small-2507": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-list",
    "openai-gpt-oss-120b": "harmony",
    "google-gemma-4-31B-it": "gemma4",
    "moonshotai-Kimi-K2": "kimi-k2",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "deepseek-r1",
    "deepseek-ai-DeepSeek-V3.1": "deepseek",
    "deepseek-ai-DeepSeek-V3.2": "deepseek-dsml",
    "deepseek-ai-DeepSeek-V4": "deepseek-dsml",
}
_END_OF_TURN = re.compile(
    r"(<\|(im_end|call|calls|eot_id|role_end|message_sep)\|>|<\|tool_response>|<.end▁of▁sentence.>|</s>"
    r"|\[e~\[)\s*\Z"
)


def validate(value, schema):
    jsonschema.Draft202012Validator(schema).validate(value)


@pytest.fixture(scope="module")
def vocabularies(make_checkpoint, spm_fields):
    return [with_tags(make_checkpoint, spm_fields, as_tokens=choice) for choice in (True, False)]


@pytest.fixture(scope="module")
def grammars(vocabularies):
    return vocabularies[0]


@pytest.fixture(scope="module", params=TEMPLATES)
def real(request, llama_cpp_models):
    """A template's formats, and a function that has transformers write a call with it."""
    source = (llama_cpp_models / "templates" / f"{request.param}.jinja").read_text()
    form = find_tool_format(source)
    assert form.name == TEMPLATES[request.param]

    def render(arguments):
        calls = as_openai([("f", arguments)])
        if form.garbled_by_templates or "tool_calls" not in source:
            return write_calls(form, calls)
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": calls}]
        variables = {"chat_template": source, "bos_token": "<s>", "eos_token": "</s>"}
        text = _END_OF_TURN.sub("", render_jinja_template([turns], **variables)[0][0].rpartition("?")[2])
        first = "to=functions" if form.name == "harmony" else words_of(write_calls(form, calls))[0]
        return text[text.index(first, max(text.find("assistant"), 0)) :]

    return form, find_reasoning_format(source), render


def test_any_valid_call_that_a_template_writes_is_allowed_and_read_back(real, vocabularies):
    form, reasoning, render = real
    generator = random.Random(form.name)
    for number in range(ROUNDS):
        parameters, draw = random_parameters(generator)
        tools, grammars = [Tool("f", parameters, strict=True), *TOOLS], vocabularies[number % 2]
        matcher = grammars.matcher(None, AllowedCalls(form, tools, number // 2 % 2, parallel=True), reasoning)
        for arguments in (draw() for _ in range(3)):
            validate(arguments, parameters)
            text = render(arguments)
            assert grammars.accepts(matcher, text), text
            _, content, calls = parse(text, reasoning, form, everywhere=False, tools=tools)
            assert (content, json.dumps(decoded(calls), sort_keys=True)) == (
                "",
                json.dumps([("f", arguments)], sort_keys=True),
            )


def test_whatever_the_grammar_allows_is_read_as_calls_that_fit(real, vocabularies):
    form, reasoning, _ = real
    generator, count = random.Random(form.name), 0
    examples = [*form.openings, *form.calls, form.closing, form.argument or "", form.quote or ""]
    examples += [reasoning.opening, reasoning.closing] if reasoning else []
    slots = {
        "NAME": "f",
        "ID": "a",
        "INDEX": "0",
        "KEY": "a",
        "VALUE": "",
        "IS_STRING": "true",
        "ARGUMENTS": "",
    }
    phrases = [*TEXTS[::2], *'"}],:', *(fill(word, **slots) for text in examples for word in words_of(text))]
    phrases += [form.openings[0] + fill(call.partition("ARGUMENTS")[0], **slots) for call in form.calls]
    if tags := tags_of(form):
        phrases += [tags.padded_closing + tags.between + after for after in (tags.opening, tags.end)] * 3
    for number in range(10 * ROUNDS):
        if number >= ROUNDS and count:
            break
        tools = [Tool("f", random_parameters(generator)[0], strict=True), Tool("f_2", SCHEMA)]
        grammars, required = vocabularies[number % 2], bool(number // 2 % 2)
        matcher = grammars.matcher(
            None, AllowedCalls(form, tools, required, parallel=number % 3 == 0), reasoning
        )
        for text in filter(
            None, (grammars.wander(matcher, generator, [*dict.fromkeys(phrases)]) for _ in range(3))
        ):
            _, content, calls = parse(text, reasoning, form, everywhere=False, tools=tools)
            assert not required or (calls and not content.strip()), text
            for name, arguments in decoded(calls):
                validate(arguments, {tool.name: tool.parameters for tool in tools}[name])
                count += 1
    assert count


def test_random_schemas_as_response_formats(grammars):
    generator = random.Random(0)
    for _ in range(5 * ROUNDS):
        schema, draw = random_parameters(generator)
        matcher = grammars.matcher(schema)
        assert grammars.accepts(matcher, json.dumps(draw(), indent=generator.choice([None, 2])))
        if text := grammars.wander(matcher, generator, ['"', "}", "]", ",", ":"]):
            validate(json.loads(text), schema)


def _keys(count, kind):
    names = [f"k{number}" for number in range(count)]
    closed = {"properties": dict.fromkeys(names, True), "additionalProperties": False}
    return closed | {"required": names * (kind == "required")}, dict.fromkeys(names, 1)


INTEGER = {"type": "integer"}
VALUES = [
    *[
        None,
        True,
        0,
        1,
        2.5,
        7,
        "",
        "a",
        "xa",
        [],
        [1],
        [1, "a"],
        [1, 2, 3],
        ["a", 1],
        {},
        {"a": 1},
        {"a": "x"},
    ],
    *[{"b": 1, "a": 2}, {"xa": 1}, {"xa": "y", "c": 1}, {"a": 1, "b": 2, "c": 3}, {"a": {"a": 1}}],
]


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": "object", "properties": {"a": INTEGER, "b": False}},
        {"patternProperties": {"^x": {"type": "string"}}, "additionalProperties": INTEGER},
        {"properties": {"xa": {}}, "patternProperties": {"a$": INTEGER}, "additionalProperties": False},
        {
            "properties": {"a": {}, "b": {}, "c": {}},
            "required": ["a"],
            "minProperties": 2,
            "maxProperties": 2,
        },
        {"allOf": [{"properties": {"a": {}}, "additionalProperties": False}, {"properties": {"b": {}}}]},
        {"anyOf": [{"required": ["a", "b"]}, {"required": ["xa"]}], "type": "object"},
        {
            "type": ["number", "string"],
            "allOf": [{"type": ["integer", "string"]}],
            "enum": [1, 2.5, "a", None],
        },
        {"allOf": [{"minimum": 1}, {"anyOf": [{"maximum": 0}, {"minimum": 3}]}]},
        {"enum": [1, {"a": 2, "b": 1}, [1]], "const": {"b": 1, "a": 2}},
        {"prefixItems": [INTEGER], "items": {"type": "string"}, "minItems": 1},
        {"minProperties": 2},
        {"items": INTEGER, "minItems": 2, "maxItems": 3},
        {"maxItems": 0, "maxLength": 1, "maxProperties": 0},
        {"anyOf": [INTEGER, {"type": "object", "additionalProperties": {"$ref": "#"}}]},
        {"$ref": "#/$defs/a~1b%20c/anyOf/0", "$defs": {"a/b c": {"anyOf": [INTEGER]}}},
        {
            "$ref": "#whole",
            "$defs": {"a": INTEGER | {"$anchor": "whole"}},
            "propertyNames": {"type": "string"},
        },
    ],
)
def test_a_grammar_means_what_its_schema_means(grammars, schema):
    matcher, validator = grammars.matcher(schema), jsonschema.Draft202012Validator(schema)
    allowed = [value for value in VALUES if grammars.accepts(matcher, json.dumps(value))]
    assert allowed == [value for value in VALUES if validator.is_valid(value)] != []


def test_keys_come_in_any_order_and_once(grammars):
    matcher = grammars.matcher(
        {"properties": dict.fromkeys(["end", "start", "x"], INTEGER), "required": ["x"]}
    )
    for keys in permutations(["end", "start", "x"]):
        assert grammars.accepts(matcher, json.dumps(dict.fromkeys(keys, 1)))
    for text in ('{"x": 1, "x": 1}', '{"end": 1}', '{"x": 1, "\\u0065nd": "a"}'):
        assert not grammars.accepts(matcher, text)


@pytest.mark.parametrize("kind", ["required", "optional"])
def test_more_keys_than_a_rule_has_bits(grammars, kind):
    schema, value = _keys(100, kind)
    matcher = grammars.matcher(schema)
    assert grammars.accepts(matcher, json.dumps(value))
    assert grammars.accepts(matcher, json.dumps({"k40": 1} | value))
    del value["k99"]
    assert grammars.accepts(matcher, json.dumps(value)) == (kind == "optional")


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
@pytest.mark.parametrize("required", [True, False])
def test_what_a_grammar_of_calls_accepts(vocabularies, form, required):
    grammars = vocabularies[required]
    matcher = grammars.matcher(None, AllowedCalls(form, TOOLS, required, parallel=False), THINK)
    one, two = (write_calls(form, as_openai(CALLS[:count])) for count in (1, 2))
    for text in (f"Hm <b>.</think>\n\n{one}", f"Hm.\n{one}", f"Hm.\n{one}\n</think>"):
        assert grammars.accepts(matcher, f"<think>{text}")
    for text in ("Hello", f"So: {one}"):
        assert grammars.accepts(matcher, f"<think></think>{text}") != required
    for wrong in (two, one.replace("2]", "8]"), *[one.replace("weather", "other")] * (not form.unmarked)):
        assert not grammars.accepts(matcher, f"<think></think>{wrong}")


@pytest.mark.parametrize("opening", ["<|tool_call|>", "<tool_call>"])
def test_granite_may_spell_its_opening_either_way(grammars, opening):
    matcher = grammars.matcher(None, AllowedCalls(FORMATS["granite"], TOOLS, required=False, parallel=True))
    for name in ("clock", "other"):
        text = f'{opening}[{{"arguments": {{}}, "name": "{name}"}}]'
        spelled = grammars.tokenizer.encode(text, continues=True)
        assert grammars.accepts(matcher, text) == grammars.accepts(matcher, spelled) == (name == "clock")


def test_a_tagged_value_that_is_closed_leads_to_the_next_required_one(grammars):
    parameters = {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}, "required": ["a", "b"]}
    matcher = grammars.matcher(
        None, AllowedCalls(FORMATS["qwen3-coder"], [Tool("f", parameters)], True, False)
    )
    for closing in ("</parameter>\n", "\n</parameter>\n"):
        begun = f"<tool_call>\n<function=f>\n<parameter=a>\nx{closing}"
        assert not matcher.allows(grammars.compiler.encode(begun + "</f"))
        assert grammars.accepts(matcher, begun + "<parameter=b>\ny\n</parameter>\n</function>\n</tool_call>")


def test_a_key_may_come_before_the_one_that_decides_its_type(grammars):
    branches = [
        {"properties": {"a": {"type": kind}, "kind": {"const": kind}}, "required": ["kind"]}
        for kind in ("string", "array")
    ]
    form, tools = FORMATS["qwen3-coder"], [Tool("f", {"anyOf": branches})]
    matcher = grammars.matcher(None, AllowedCalls(form, tools, required=True, parallel=False))
    for call in (("f", {"a": [1], "kind": "array"}), ("f", {"a": "[1]", "kind": "string"})):
        text = write_calls(form, as_openai([call]))
        assert grammars.accepts(matcher, text) and decoded(parse(text, form=form, tools=tools)[2]) == [call]


def test_a_lenient_matcher_lets_go_where_another_fails(grammars):
    calls = AllowedCalls(HERMES, TOOLS, required=True, parallel=False)
    lenient, other = (
        grammars.compiler.compile(answer_grammar(None, calls), lenient=on) for on in (True, False)
    )
    lenient.advance(token := grammars.compiler.encode("x")[0])
    assert len(grammars.allowed(lenient)) >= grammars.tokenizer.size and not lenient.finished
    with pytest.raises(InputError):
        other.advance(token)


def read_back(grammars, name, parameters, text, *, strict=False):
    """The arguments, or None if the grammar bans the text."""
    form, tools = FORMATS[name], [Tool("f", parameters, strict)]
    text = text if isinstance(text, str) else write_calls(form, as_openai([("f", text)]))
    if grammars.accepts(
        grammars.matcher(None, AllowedCalls(form, tools, required=False, parallel=True)), text
    ):
        return [arguments for _, arguments in decoded(parse(text, None, form, False, tools)[2])]
    return None


STRING = {"type": "string"}


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, 3.5e-07, 1e22),
        ({"type": "integer", "nullable": True}, None, "x"),
        (STRING | {"pattern": r"^[\w.]+$"}, "José", "a b"),
        (STRING | {"format": "time", "maxLength": 5}, "07:30", "07:30:00"),
        (STRING | {"minLength": 2, "maxLength": 1025}, "x" * 1026, "x"),
        ({"anyOf": [STRING | {"minLength": 5}, {"type": "null"}]}, None, "abc"),
        ({"type": "array", "enum": ["u", "v"]}, ["u"], ...),
        (STRING, "<parameter>1</parameter>\n</bean>", ...),
    ],
)
def test_what_a_tool_that_is_not_strict_takes(grammars, name, schema, good, bad):
    parameters = {"properties": {"a": schema, "b": INTEGER}, "required": ["a", "b"]}
    assert read_back(grammars, name, parameters, {"a": good, "b": 1}) == [{"a": good, "b": 1}]
    assert bad is ... or read_back(grammars, name, parameters, {"a": bad, "b": 1}) is None


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", "gemma4"])
def test_an_optional_argument_that_is_null_is_left_out(grammars, name):
    parameters = {"properties": {"a": INTEGER, "b": INTEGER, "c": {}}, "required": ["b"]}
    for written in ({"a": None, "b": 1, "c": None}, {"b": 1, "c": None, "a": None}):
        assert read_back(grammars, name, parameters, written) == [{"b": 1, "c": None}]
        assert read_back(grammars, name, parameters, written, strict=True) is None
    assert read_back(grammars, name, parameters, {"b": None}) is None


@pytest.mark.parametrize("listed", [{"properties": {}}, {"properties": {"b": {}}, "if": {}, "then": {}}])
def test_a_tool_is_open_where_its_list_of_parameters_may_be_incomplete(grammars, listed):
    assert read_back(grammars, "hermes", listed, {"a": 1}) == [{"a": 1}]


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", "gemma4"])
def test_the_formats_of_a_strict_tool(grammars, name):
    values = {
        "date-time": "2024-02-29T07:30:00Z",
        "email": "a.b@c.de",
        "uri": "http://h/p?q=%20",
        "path": "?",
    }
    parameters = {"properties": {key: STRING | {"format": key} for key in values}}
    assert read_back(grammars, name, parameters, values, strict=True) == [values]
    assert read_back(grammars, name, parameters, {"date-time": "2024-02-30T07:30:00Z"}, strict=True) is None


def test_ways_to_stray_that_the_grammar_allows(grammars):
    parameters = {"properties": {"a": STRING | {"minLength": 1}, "b": {"type": "object"}}}
    text = "So:\n<function=f>\n<parameter=a>\nx</parameter>\n</function>\n</tool_call>"
    assert read_back(grammars, "qwen3-coder", parameters, text) == [{"a": "x"}]
    text = '<|tool_call>call:f{b:{<|"|>a:b<|"|>:1}}<tool_call|>'
    assert read_back(grammars, "gemma4", parameters, text) == [{"b": {"a:b": 1}}]
    text = " and then ".join([write_calls(HERMES, as_openai([("f", {})]))] * 2) + " Done."
    assert read_back(grammars, "hermes", parameters, text) == [{}, {}]


@pytest.mark.parametrize("name", ["glm4.7", "bailing", "qwen3-coder", "hermes"])
def test_a_model_may_speak_of_its_tags(grammars, name):
    text = "Use the <tool_call> format</think>, as in `<tool_call>`, <function=example> or <function=(.*)>."
    assert read_back(grammars, name, {}, text) == []


def test_harmony_under_a_grammar_may_still_think_and_answer(grammars):
    form, thought = FORMATS["harmony"], f"{HARMONY.opening}use to=functions.x{HARMONY.closing}"
    call, final = write_calls(form, as_openai(CALLS[:1])), HARMONY.answer_opening
    free = grammars.matcher(None, AllowedCalls(form, TOOLS, required=False, parallel=True), HARMONY)
    assert all(
        grammars.accepts(free, text) for text in (thought + call, f"{thought}{final}Hi", f"{final}Hi", call)
    )
    for head in ("<|channel|>commentary", "<|channel|>analysis", "", "So"):
        assert not grammars.accepts(free, f"{thought}{head} to=functions.other<|message|>{{}}")
    assert grammars.accepts(grammars.matcher({"type": "integer"}, None, HARMONY), f"{thought}{final}7")


@pytest.mark.parametrize("name", ["hermes", "llama3", "mistral-list"])
def test_json_or_calls_after_optional_reasoning(grammars, name):
    matcher = grammars.matcher(
        SCHEMA, AllowedCalls(FORMATS[name], TOOLS, required=False, parallel=True), THINK
    )
    answer = json.dumps({"text": "a", "days": [1]})
    for text in (answer, f"\n<think>{{</think>\n{answer}", write_calls(FORMATS[name], as_openai(CALLS[:1]))):
        assert grammars.accepts(matcher, text)
    for text in ("Hello", '{"text": "a"}', answer.replace(" ", " " * 99)):
        assert not grammars.accepts(matcher, text)


@pytest.mark.parametrize("name", ["granite", "qwen3-coder", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "pattern": "^(?!b)[a-z]$"}, "pattern.*look-?around"),
        ({"type": "string", "not": {"const": "b"}}, "not is not supported"),
        ({"type": "text"}, "no type 'text'"),
        ({"$ref": "http://localhost/other.json"}, "leads to no other part"),
        ({"oneOf": [{"type": "string"}, {"maxLength": 3}]}, "oneOf"),
    ],
)
def test_what_cannot_be_enforced_is_left_out_unless_the_tool_is_strict(grammars, name, schema, cause):
    form, parameters = FORMATS[name], {"properties": {"a": schema, "n": INTEGER}, "required": ["a", "n"]}
    matcher = grammars.matcher(
        None, AllowedCalls(form, [Tool("f", parameters), Tool("g", SCHEMA, True)], True, True)
    )
    assert grammars.accepts(matcher, write_calls(form, as_openai([("f", {"a": "b", "n": 1})])))
    assert not grammars.accepts(matcher, write_calls(form, as_openai([("f", {"a": "b"})])))
    with pytest.raises(InputError, match=f"strict tool f: .*{cause}"):
        grammars.matcher(None, AllowedCalls(form, [Tool("f", parameters, strict=True)], False, True))


def test_tools_that_are_too_large_together_lose_the_largest_schemas(grammars):
    large = [Tool(name, {"properties": {"a": {"const": name * 100_000}}}) for name in "xyz"]
    matcher = grammars.matcher(None, AllowedCalls(HERMES, [*TOOLS, *large], required=True, parallel=False))
    assert grammars.accepts(matcher, write_calls(HERMES, as_openai([("z", {"b": 1})])))
    assert not grammars.accepts(matcher, write_calls(HERMES, as_openai([("weather", {"b": 1})])))


def chain(links, link=lambda reference: reference):
    definitions = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {"const": 7}}}


def nested(reference):
    return {"type": "array", "items": reference}


def test_the_longest_chains_of_references_fit_a_threads_stack(grammars):
    with ThreadPoolExecutor() as pool:
        assert grammars.accepts(pool.submit(grammars.matcher, chain(1000)).result(), "7")
        assert grammars.accepts(
            pool.submit(grammars.matcher, chain(64, nested)).result(), "[" * 64 + "]" * 64
        )


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value fits"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"type": "string", "pattern": "("}, "unclosed group"),
        ({"const": [1] * 1100}, "longer chain of rules than the limit of 1,024"),
        (chain(65, nested), "nested deeper than the limit of 64"),
        ({"allOf": [{"anyOf": [{"minLength": 1}, {"maxLength": 9}]} for _ in range(30)]}, "more steps"),
        ({"properties": {str(key): True for key in range(1025)}}, "limit of 1,024"),
        ({"anyOf": [{}] * 8192}, "limit of 8,192"),
        ({"enum": ["a" * 300_000]}, "limit of 256.0 KiB"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(grammars, schema, cause):
    with pytest.raises(InputError, match=cause):
        grammars.matcher(schema)
