"""The Responses API over a mock model. Every reply and event must be valid for the types of OpenAI's SDK."""

from itertools import groupby

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from launch.server import service
from pipe.errors import PipelineError
from tests.support.agent_server import SCHEMA, agent_server, call, events_in
from tests.support.serving import MockEngine

PATH = "/v1/responses"
QUESTION = {"role": "user", "content": "Weather?"}
TOOLS = [{"type": "function", "name": "weather", "description": "Looks", "parameters": SCHEMA}]
CALLS = f"Hm.\n</think>\n\nI look.\n\n{call(city='Zürich')}"
EVENT = TypeAdapter(ResponseStreamEvent)


def stream(server, *texts, **fields):
    events = server.ask(PATH, {"input": "Weather?", "stream": True} | fields, *texts)
    assert [EVENT.validate_python(each).sequence_number for each in events] == list(range(len(events)))
    return events


def ask(server, *texts, **fields):
    """Returns the response. A stream must give the same, in its items and in its last event."""
    events = stream(server, *texts, **fields)
    streamed, whole = events[-1]["response"], server.ask(PATH, {"input": "Weather?"} | fields, *texts)
    assert [each["item"] for each in events if each["type"] == "response.output_item.done"] == streamed[
        "output"
    ]
    for index, item in enumerate(streamed["output"]):
        text = "".join(each.get("delta", "") for each in events if each.get("output_index") == index)
        assert text == (
            item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        )
    alike = [[item | {"id": "", "call_id": ""} for item in each["output"]] for each in (streamed, whole)]
    assert alike[0] == alike[1] and streamed["usage"] == whole["usage"]
    Response.model_validate(whole)
    return whole


def result_of(response):
    return {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": "Rain"}


def test_the_events_come_in_the_order_of_the_reference(server):
    kinds = [kind for kind, _ in groupby(each["type"] for each in stream(server, CALLS, tools=TOOLS))]
    expected = """created in_progress
        output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done
        output_item.done
        output_item.added content_part.added output_text.delta output_text.done content_part.done
        output_item.done
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done
        completed"""
    assert kinds == [f"response.{kind}" for kind in expected.split()]


def test_reasoning_text_and_calls_are_items(server):
    response = Response.model_validate(ask(server, CALLS, tools=TOOLS))
    thought, _, called = response.output
    assert (thought.content[0].text, response.output_text.strip()) == ("Hm.", "I look.")
    assert (called.name, called.arguments, response.status) == ("weather", '{"city": "Zürich"}', "completed")
    assert response.usage.output_tokens_details.reasoning_tokens == len(
        server.service.model.tokenizer.encode("Hm.")
    )


def test_a_history_its_references_and_its_id_all_give_the_prompt_of_the_same_chat(server):
    fields = {"tools": TOOLS, "instructions": "Be brief."}
    first = ask(server, CALLS, **fields, include=["reasoning.encrypted_content"])
    thought, *others = first["output"]
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    prompts = set()
    for history in (
        {"input": [QUESTION, *first["output"], result_of(first)]},
        {"input": [QUESTION, thought | {"id": "rs_0", "content": []}, *others, result_of(first)]},
        {"input": [QUESTION, {"type": "reasoning", "id": thought["id"]}, *others, result_of(first)]},
        {"input": [QUESTION, *references, result_of(first)]},
        {"input": [result_of(first)], "previous_response_id": first["id"]},
    ):
        second = ask(server, **history, **fields)
        prompts.add(server.prompt)
    calls = [{"id": "1", "function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}]
    chat = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": "I look.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    tools = [{"function": {"name": "weather", "description": "Looks", "parameters": SCHEMA}}]
    assert prompts == {server.ask("/apply-template", {"messages": chat, "tools": tools})["prompt"]}
    ask(server, input="Thanks", previous_response_id=second["id"])
    assert "Rain" in server.prompt and "Be brief." not in server.prompt


def test_a_stored_response_is_its_own_keys_alone(model):
    with agent_server(model, ["one", "two"]) as server:
        first = server.ask(PATH, {"input": "Hi"}, key="one")
        following, path = {"input": "Hi", "previous_response_id": first["id"]}, f"{PATH}/{first['id']}"
        assert (
            server.ask(PATH, following, key="two", status=400)["error"]["code"]
            == "previous_response_not_found"
        )
        server.ask(PATH, {"input": [{"id": first["output"][0]["id"]}]}, key="two", status=404)
        for method in ("GET", "DELETE"):
            server.ask(path, method=method, key="two", status=404)
        assert server.ask(path, method="GET", key="one") == first
        assert server.ask(path, method="DELETE", key="one")["deleted"]
        server.ask(PATH, following, key="one", status=400)
        unstored = server.ask(PATH, {"input": "Hi", "store": False}, key="one")
        server.ask(f"{PATH}/{unstored['id']}", method="GET", key="one", status=404)


def test_a_key_owns_its_prefixes_wherever_it_stands_in_the_list(model):
    scopes = []
    for keys in (["one", "two"], ["two", "one"]):
        with agent_server(model, keys) as server:
            for key in ("one", "two"):
                server.ask(PATH, {"input": "Hi"}, key=key)
                scopes.append(server.script.request.cache_scope)
    assert scopes[:2] == scopes[2:] and scopes[0] != scopes[1]


def test_the_store_is_bounded_for_each_key(model, monkeypatch):
    monkeypatch.setattr(service, "MOST_BYTES", 12_000)
    with agent_server(model, ["one", "two"]) as server:
        quiet = server.ask(PATH, {"input": "Hi"}, key="two")
        busy = [server.ask(PATH, {"input": "Hi"}, key="one") for _ in range(8)]
        for response, key, status in ((quiet, "two", 200), (busy[-1], "one", 200), (busy[0], "one", 404)):
            server.ask(f"{PATH}/{response['id']}", method="GET", key=key, status=status)
        assert server.ask(PATH, {"input": " " * 6000}, key="one")["store"] is False


def test_stored_responses_give_way_to_a_request_that_needs_their_ram(server, monkeypatch):
    old = server.ask(PATH, {"input": "Hi", "metadata": {"padding": " " * 2_000_000}})
    monkeypatch.setattr(type(server.service.memory), "limit", 2_010_000)
    server.ask(PATH, {"input": "Hi"})
    server.ask(f"{PATH}/{old['id']}", method="GET", status=404)


def test_references_count_as_what_they_stand_for(server):
    item = server.ask(PATH, {"input": "Hi"}, "word " * 1000)["output"][0]["id"]
    assert (
        "limit of 4.0 MiB"
        in server.ask(PATH, {"input": [{"id": item}] * 1000}, status=413)["error"]["message"]
    )


def test_custom_tools_and_namespaces_keep_their_identity(server):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
    }
    tools = [patch, {"type": "namespace", "name": "mcp", "description": "", "tools": TOOLS}]
    script = f"</think>\n\n{call('patch', input='aaa')}\n{call('mcp.weather', city='Oslo')}"
    custom, inner = ask(server, script, tools=tools)["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "aaa")
    assert (inner["namespace"], inner["name"]) == ("mcp", "weather")
    result = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Done"}
    ask(server, input=[QUESTION, custom, inner, result], tools=tools)
    assert script.removeprefix("</think>") in server.prompt and "a+" in server.prompt


def test_the_form_of_the_answer_is_enforced(server):
    form, off = {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}, {"effort": "none"}
    (message,) = ask(server, "Sure", '{"city": "Oslo"}', text=form, reasoning=off)["output"]
    assert message["content"][0]["text"] == '{"city": "Oslo"}'
    named = {"type": "function", "name": "weather"}
    for choice in ("required", named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        (called,) = ask(server, "No", call(city="A"), tools=TOOLS, tool_choice=choice, reasoning=off)[
            "output"
        ]
        assert called["arguments"] == '{"city": "A"}'


def test_a_cut_answer_is_incomplete_and_a_failed_one_says_why(server):
    server.service.coordinator = engine = MockEngine()
    connections = [server.send("POST", PATH, {"input": "Hi", "max_output_tokens": 2, "stream": True})]
    (job := engine.next_job()).answer([100, 101], cached=5)
    connections.append(server.send("POST", PATH, {"input": "Hi", "stream": True}))
    engine.next_job().send(PipelineError("a stage died"))
    cut, failed = (
        [EVENT.validate_python(each) for each in events_in(one.getresponse().read().decode())]
        for one in connections
    )
    response = cut[-1].response
    assert (cut[-1].type, response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (response.output[0].status, response.usage.input_tokens_details.cached_tokens) == ("incomplete", 5)
    assert job.request.max_tokens == 2 and [each.type for each in failed[2:]] == ["error", "response.failed"]
    assert failed[-1].response.error.message == "a stage died"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": None}, "input: Field required"),
        ({"input": 3}, "input: "),
        ({"input": [3]}, "input.0: should be an object"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "'input_image' is not supported",
        ),
        ({"input": [{"type": "web_search_call"}]}, "'web_search_call' is not supported"),
        ({"tools": [{"type": "web_search"}]}, "tools.0: tool of type 'web_search' is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search' is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_text"}]}]}, "text: Field required"),
        ({"metadata": {"a": []}}, "metadata.a: "),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema: Field required"),
        ({"previous_response_id": 1}, "previous_response_id: "),
        ({"input": "word " * 3000}, "prompt is too long"),
    ],
)
def test_bad_requests_are_refused(server, fields, cause):
    assert cause in server.ask(PATH, {"input": "Hi", "stream": True} | fields, status=400)["error"]["message"]
