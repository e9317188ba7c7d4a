"""Anthropic's API over a mock model. Every reply and event must be valid for the types of Anthropic's SDK."""

import json
from contextlib import closing

import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from launch.frontend.processor import Processor
from pipe.errors import PipelineError
from pipe.settings import Settings
from tests.support.agent_server import SCHEMA, agent_server, call, events_in
from tests.support.serving import MockEngine

PATH = "/v1/messages"
QUESTION = {"role": "user", "content": "Weather?"}
TOOLS = [{"name": "weather", "description": "Looks", "input_schema": SCHEMA}]
THINKS = {"type": "enabled", "budget_tokens": 1024}
IMAGE = {"type": "image", "source": {}}
EVENT = TypeAdapter(RawMessageStreamEvent)


def request(**fields):
    return {"model": "any", "max_tokens": 500, "messages": [QUESTION]} | fields


def assembled(events):
    """Builds the message as the API's reference says, and checks the order on the way."""
    start, *between, delta, stop = events
    assert [each["type"] for each in (start, delta, stop)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    blocks, is_open, arguments = [], False, ""
    for each in between:
        assert is_open == (each["type"] != "content_block_start")
        blocks += [] if is_open else [dict(each["content_block"])]
        is_open, block = each["type"] != "content_block_stop", blocks[-1]
        assert each["index"] == len(blocks) - 1
        for name, piece in each.get("delta", {}).items():
            if name == "partial_json":
                arguments += piece
            elif name != "type":
                block[name] += piece
        if not is_open and arguments:
            block["input"], arguments = json.loads(arguments), ""
    assert not is_open
    return start["message"] | delta["delta"] | {"content": blocks, "usage": delta["usage"]}


def ask(server, *texts, **fields):
    """Returns the blocks without their random parts, and the message. A stream must give the same."""
    events = server.ask(PATH, request(**fields, stream=True), *texts)
    for each in events:
        EVENT.validate_python(each)
    both = [
        Message.model_validate(each)
        for each in (assembled(events), server.ask(PATH, request(**fields), *texts))
    ]
    blocks = [
        [block.model_dump(exclude={"id", "signature"}, exclude_none=True) for block in each.content]
        for each in both
    ]
    assert blocks[0] == blocks[1]
    assert (
        len({each.model_dump_json(include={"usage", "stop_reason", "stop_sequence"}) for each in both}) == 1
    )
    return blocks[1], both[1]


def refusal(server, status=400, **fields):
    return ErrorResponse.model_validate(server.ask(PATH, request(**fields), status=status)).error


def test_reasoning_text_and_calls_are_blocks(server):
    script = f"Hm.\n</think>\n\nI look.\n\n{call(city='Zürich')}\n{call(city='Oslo')}"
    blocks, message = ask(server, script, tools=TOOLS, thinking=THINKS)
    assert blocks[0] == {"type": "thinking", "thinking": "Hm."} and blocks[1]["text"].strip() == "I look."
    assert blocks[2:] == [
        {"type": "tool_use", "name": "weather", "input": {"city": city}} for city in ("Zürich", "Oslo")
    ]
    assert message.stop_reason == "tool_use" and message.content[2].id != message.content[3].id


def test_a_history_gives_the_prompt_of_the_same_chat(server):
    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [{"type": "text", "text": "Rain"}]}
    turns = [
        QUESTION,
        {"role": "assistant", "content": [thought, use]},
        {"role": "user", "content": [result]},
    ]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    fields = {"messages": turns, "system": system, "tools": TOOLS, "thinking": {"type": "adaptive"}}
    _, message = ask(server, **fields)
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    chat = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    tools = [{"function": {"name": "weather", "description": "Looks", "parameters": SCHEMA}}]
    assert server.prompt == server.ask("/apply-template", {"messages": chat, "tools": tools})["prompt"]
    assert "Rain" in server.prompt and "Hm." in server.prompt
    assert server.ask(f"{PATH}/count_tokens", fields) == {"input_tokens": message.usage.input_tokens}


def test_a_failed_tool_says_so_and_text_follows_the_results(server):
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    blocks = [
        {"type": "tool_result", "tool_use_id": "1", "content": "no city", "is_error": True},
        {"type": "text", "text": "Again"},
    ]
    ask(
        server,
        "Yes",
        messages=[QUESTION, {"role": "assistant", "content": [use]}, {"role": "user", "content": blocks}],
    )
    assert server.prompt.index("Error: no city") < server.prompt.index("Again")


@pytest.mark.parametrize("path", [PATH, "/v1/chat/completions"])
@pytest.mark.parametrize("gap", ["\n", ""])
def test_a_changing_billing_line_is_no_part_of_the_prompt(server, path, gap):
    prompts = set()
    for line in (
        "",
        *(f"x-anthropic-billing-header: cc_version=2.1.{n}.a1; cch={n}f;{gap}" for n in (1, 22)),
    ):
        system = f"{line}You are terse."
        in_chat = {"messages": [{"role": "system", "content": system}, QUESTION]}
        server.ask(path, request(system=system) if path == PATH else in_chat)
        prompts.add(server.prompt)
    assert len(prompts) == 1 and "You are terse." in server.prompt


def test_a_model_thinks_only_when_asked_and_within_the_budget(server, model):
    assert ask(server, "Yes")[0] == [{"type": "text", "text": "Yes"}] and "</think>" in server.prompt
    blocks, _ = ask(server, "one two three four five", "Yes", thinking=THINKS | {"budget_tokens": 3})
    assert blocks == [{"type": "thinking", "thinking": "one two three"}, {"type": "text", "text": "Yes"}]
    assert ask(server, thinking=THINKS | {"display": "omitted"})[0][0] == {"type": "thinking", "thinking": ""}
    with agent_server(model, thinking=True) as thinker:
        assert ask(thinker)[0][0]["thinking"] == "Hm."
        assert ask(thinker, "Yes", thinking={"type": "disabled"})[0] == [{"type": "text", "text": "Yes"}]


def test_an_omitted_thought_and_a_note_leave_the_last_prompt_a_prefix(server):
    fields = {"tools": TOOLS, "thinking": THINKS | {"display": "omitted"}}
    _, first = ask(server, script := f"Hm.\n</think>\n\n{call(city='Oslo')}", **fields)
    so_far, answer = server.prompt + script, first.model_dump(include={"role", "content"})
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "Rain"}
    note = {"type": "text", "text": "<system-reminder>Hurry</system-reminder>"}
    for rest in ([("user", [result, note])], [("user", [result]), ("system", [note])]):
        ask(
            server,
            messages=[QUESTION, answer, *({"role": role, "content": each} for role, each in rest)],
            **fields,
        )
        assert server.prompt.startswith(so_far) and "Hurry" in server.prompt


def test_neighbours_of_one_role_are_one_turn(server):
    ask(server, "b", messages=[QUESTION, QUESTION, *[{"role": "assistant", "content": "It is"}] * 2])
    assert "Weather?\nWeather?" in server.prompt and server.prompt.endswith("It is\nIt is")


def test_a_template_that_insists_on_alternation_takes_an_agents_history(smol, llama_cpp_source):
    source = (llama_cpp_source / "models/templates/mistralai-Mistral-Nemo-Instruct-2407.jinja").read_text()
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]}
    result = [
        {"type": "tool_result", "tool_use_id": "1", "content": "Rain"},
        {"type": "text", "text": "Go on"},
    ]
    turns = [QUESTION, {"role": "system", "content": "Note"}, use, {"role": "user", "content": result}]
    with (
        closing(Processor(smol, Settings(context=512), jinja=source)) as model,
        agent_server(model) as server,
    ):
        ask(server, "Yes", messages=turns, tools=TOOLS)
        assert all(text in server.prompt for text in ("Weather?", "Note", "Rain", "Go on"))


def test_a_call_that_is_cut_has_the_arguments_so_far(server):
    (block,) = server.ask(PATH, request(tools=TOOLS), call(city="Os lo").partition(" ")[0], "")["content"]
    assert block["input"] == {"city": "Os"}


def test_the_form_of_the_answer_is_enforced(server):
    form = {"format": {"type": "json_schema", "schema": SCHEMA}}
    assert ask(server, "Sure", '{"city": "Oslo"}', output_config=form)[0][0]["text"] == '{"city": "Oslo"}'
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}):
        blocks, _ = ask(server, "No", f"{call(city='A')}\n{call(city='B')}", tools=TOOLS, tool_choice=choice)
        assert [block["input"] for block in blocks] == [{"city": "A"}]


def test_stops_limits_and_a_prefilled_answer(server):
    blocks, message = ask(server, "one, two; three", stop_sequences=[";"], temperature=0.5, top_k=3)
    assert (blocks[0]["text"], message.stop_reason, message.stop_sequence) == (
        "one, two",
        "stop_sequence",
        ";",
    )
    assert (server.script.request.sampling.top_k, server.script.request.max_tokens) == (3, 500)
    assert (
        ask(server, "b", messages=[QUESTION, {"role": "assistant", "content": "It is a"}])[1].stop_reason
        == "end_turn"
    )
    assert server.prompt.endswith("It is a")


def test_cached_tokens_are_no_part_of_the_input_tokens(server):
    server.service.coordinator = engine = MockEngine()
    connection = server.send("POST", PATH, request())
    job = engine.next_job()
    job.answer([100, 101], cached=5)
    message = Message.model_validate_json(connection.getresponse().read())
    usage = message.usage.input_tokens, message.usage.cache_read_input_tokens, message.usage.output_tokens
    assert (*usage, message.stop_reason) == (len(job.request.prompt) - 5, 5, 2, "max_tokens")


def test_a_failure_within_a_stream_is_an_error_event(server):
    server.service.coordinator = engine = MockEngine()
    connection = server.send("POST", PATH, request(stream=True))
    engine.next_job().send(PipelineError("a stage died"))
    error = {"type": "error", "error": {"type": "api_error", "message": "a stage died"}}
    assert events_in(connection.getresponse().read().decode()) == [error]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"max_tokens": -1}, "max_tokens: should be 0 or more"),
        ({"messages": []}, "no messages"),
        (
            {"messages": [{"role": "user", "content": [IMAGE]}]},
            "messages.0.content.0: content of type 'image'",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "'document' is not supported"),
        (
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [{"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}],
                    }
                ]
            },
            "'image' is not supported",
        ),
        ({"messages": [{"role": "user", "content": [{"type": ["text"]}]}]}, "is not supported"),
        ({"messages": [{"role": "user", "content": ["Hi"]}]}, "should be an object"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "tool of type 'web_search_20250305'",
        ),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice names 'other'"),
        ({"n": 2}, "n is not supported"),
        ({"temperature": -1}, "temperature must be"),
    ],
)
def test_bad_requests_are_refused_in_its_own_shape(server, fields, cause):
    error = refusal(server, stream=True, **fields)
    assert error.type == "invalid_request_error" and cause in error.message


def test_a_prompt_that_is_too_long_can_still_be_counted(server):
    messages = [{"role": "user", "content": "word " * 3000}]
    count = server.ask(f"{PATH}/count_tokens", {"messages": messages})["input_tokens"]
    assert refusal(server, messages=messages).message.startswith(
        f"prompt is too long: {count} tokens > 2047 maximum"
    )


def test_the_keys_are_those_of_all_routes(model):
    with agent_server(model, ["sesame"]) as server:
        assert refusal(server, 401).type == "authentication_error"
        assert server.ask(PATH, request(), key="sesame")["type"] == "message"
