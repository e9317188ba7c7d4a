"""Calls, stops and budgets through the `openai` client. A mock model writes a script, as far as it may."""

import json
from contextlib import ExitStack, closing
from functools import partial

import openai
import pytest

from launch.frontend.options import GenerationOptions
from launch.frontend.processor import Processor
from launch.server.service import Service
from pipe.settings import Settings
from tests.support.agent_server import call as written_call
from tests.support.serving import Script, openai_client, served

QUESTION = {"role": "user", "content": "?"}
TWO = {"properties": {"a": {"enum": ["3.9", "3.10"]}, "b": {"type": "integer"}}, "required": ["a"]}
BY_REFERENCE = {"$ref": "#/$defs/A", "$defs": {"A": TWO}}


class Server:
    def __init__(self, stack, path, source):
        self.model = stack.enter_context(closing(Processor(path, Settings(context=2048), jinja=source)))
        service = Service(self.model, "m", GenerationOptions())
        service.coordinator = self.script = Script(self.model.tokenizer)
        self.client = stack.enter_context(openai_client(stack.enter_context(served(service))))

    def ask(self, *texts, messages=(QUESTION,), parameters=None, strict=False, **fields):
        """Reasoning, content, calls and the finish reason, which must be the same in a stream."""
        self.script.texts = texts
        function = {"name": "f", "parameters": parameters, "strict": strict}
        tools = {"tools": [{"type": "function", "function": function}]} if parameters else {}
        request = {"model": "m", "messages": list(messages), "extra_body": fields | tools}
        choice = self.client.chat.completions.create(**request).choices[0]
        written = [call.function.arguments for call in choice.message.tool_calls or ()]
        chunks = [chunk.choices[0] for chunk in self.client.chat.completions.create(**request, stream=True)]
        calls = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
        assert "".join(chunk.delta.content or "" for chunk in chunks) == (choice.message.content or "")
        assert "".join(call.function.arguments for call in calls) == "".join(written)
        assert chunks[-1].finish_reason == choice.finish_reason
        written = list(map(json.loads, written)) if choice.finish_reason == "tool_calls" else written
        reasoning = getattr(choice.message, "reasoning_content", "")
        return reasoning, choice.message.content or "", written, choice.finish_reason


@pytest.fixture(scope="module")
def servers(smol, llama_cpp_source):
    with ExitStack() as stack:
        names = "Qwen3.5-4B", "ibm-granite-granite-3.3-2B-Instruct"
        sources = [
            (llama_cpp_source / "models" / "templates" / f"{name}.jinja").read_text() for name in names
        ]
        yield [Server(stack, smol, source) for source in sources]


@pytest.fixture
def qwen(servers):
    return servers[0]


call = partial(written_call, "f")


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("opening", ["<tool_call>", "<|tool_call|>"])
def test_strict_changes_nothing_about_a_right_call(servers, strict, opening):
    text = opening + '[{"name": "f", "arguments": {"b": 1, "a": "3.9"}}]'
    assert servers[1].ask(text, parameters=TWO, strict=strict) == (
        "",
        "",
        [{"b": 1, "a": "3.9"}],
        "tool_calls",
    )


@pytest.mark.parametrize("choice", ["auto", "required", {"type": "function", "function": {"name": "f"}}])
@pytest.mark.parametrize("between", ["\n</think>\n\n", "\n"])
def test_a_call_keeps_its_arguments_and_their_types(qwen, choice, between):
    answer = qwen.ask(f"Hm.{between}{call(b=2, a='3.10')}", parameters=BY_REFERENCE, tool_choice=choice)
    assert answer == ("Hm.", "", [{"b": 2, "a": "3.10"}], "tool_calls")


def test_under_auto_a_call_that_has_begun_is_held_to_its_schema(qwen):
    rest = "parameter=a>\n3.9\n</parameter>\n</function>\n</tool_call>"
    answer = qwen.ask(f"</think>So:\n{call(b=2)}", f"<{rest}", parameters=TWO)
    assert answer == ("", "So:", [{"b": 2, "a": "3.9"}], "tool_calls")
    assert qwen.ask("</think>No <tool_call> is needed.", parameters=TWO)[1:] == (
        "No <tool_call> is needed.",
        [],
        "stop",
    )


def test_a_pattern_that_cannot_be_compiled_refuses_only_a_strict_tool(qwen):
    parameters = {"properties": {"a": {"type": "string", "pattern": "^(?!b)[a-z]$"}}}
    assert qwen.ask(call(a="c"), parameters=parameters, tool_choice="required")[2] == [{"a": "c"}]
    with pytest.raises(openai.BadRequestError, match=r"strict tool f: .*pattern.*look-around"):
        qwen.ask(call(a="c"), parameters=parameters, strict=True)


def test_without_room_for_a_grammar_a_broken_call_is_not_reported_as_one(qwen, monkeypatch):
    monkeypatch.setattr(type(qwen.model.grammars), "lack_of_ram", "no room")
    assert qwen.ask(call(b=2), parameters=TWO)[2:] == ([{"b": 2}], "tool_calls")
    assert qwen.ask(call(a="3.9")[:-38], parameters=TWO)[2:] == (['{"a": "3.9'], "stop")


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("Q:", ("Q: easy.", "4\n\nor 5 ")),
        ("\n\n", ("Q: easy.", "4")),
        ("</think>", ("Q: easy.\n", "")),
        ("<|im_start|>", ("Q: easy.", "4\n\nor 5 Q: ")),
        ("<|im_start|>user", ("Q: easy.", "4\n\nor 5 Q: ")),
        ("<|im_start|>tool", ("Q: easy.", "4\n\nor 5 Q: user")),
    ],
)
@pytest.mark.parametrize("parameters", [None, TWO])
def test_stop_strings(qwen, stop, expected, parameters):
    text = "Q: easy.\n</think>\n\n4\n\nor 5 Q: <|im_start|>user"
    assert qwen.ask(text, stop=[stop], parameters=parameters) == (*expected, [], "stop")


def test_stop_strings_pass_over_reasoning_that_stays_in_the_content(qwen):
    answer = qwen.ask("Q: easy.\n</think>\n\n4 Q: 5", stop=["Q:", "\n\n"], reasoning_format="none")
    assert answer == ("", "Q: easy.\n</think>\n\n4 ", [], "stop")


def test_a_required_call_follows_a_finished_turn(qwen):
    messages = [QUESTION, {"role": "assistant", "content": "Let me see."}]
    answer = qwen.ask(f"Hm.\n{call(a='3.9')}", messages=messages, parameters=TWO, tool_choice="required")
    assert answer == ("Hm.", "", [{"a": "3.9"}], "tool_calls")


def test_a_stop_string_does_not_cut_a_call(qwen):
    assert qwen.ask(call(a="3.9"), parameters=TWO, stop=["\n", "3"])[2:] == ([{"a": "3.9"}], "tool_calls")


def test_a_control_token_stops_a_completion(qwen):
    qwen.script.texts = ["a<|im_start|>assistant"]
    choice = qwen.client.completions.create(model="m", prompt="Hi", stop="<|im_start|>").choices[0]
    assert (choice.text, choice.finish_reason) == ("a", "stop")


@pytest.mark.parametrize("parameters", [None, TWO])
def test_a_budget_ends_the_reasoning(qwen, parameters):
    answer = qwen.ask("one two three four five", "\n\nYes", thinking_budget_tokens=3, parameters=parameters)
    assert answer == ("one two three", "Yes", [], "stop")
    answer = qwen.ask("one</think>two three four five", thinking_budget_tokens=9, parameters=parameters)
    assert answer == ("one", "two three four five", [], "stop")


def test_json_goes_on_from_a_begun_answer(qwen):
    def ask(begun, *texts, **more):
        messages = [QUESTION, {"role": "assistant", "content": begun, **more}]
        form = {"type": "json_schema", "json_schema": {"name": "n", "schema": TWO}}
        return qwen.ask(*texts, messages=messages, response_format=form)[1]

    assert ask('{"a":', " true", ' "3.9"}').strip() == '"3.9"}'
    for finished in ("Well.", '{"a": "3.10"}'):
        assert ask(finished, '</think>{"a": "3.9"}') == '{"a": "3.9"}'
    with pytest.raises(openai.BadRequestError, match="does not start as"):
        ask("Well", "{}", prefix=True)


def test_a_gbnf_grammar_may_end_where_a_repetition_could_go_on(qwen):
    assert qwen.ask("cats", grammar='root ::= word "s"\nword ::= [a-z]+') == ("", "cats", [], "stop")
