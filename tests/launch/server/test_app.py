"""The server's handling of a request's life, over a mock engine that the test drives."""

import json
import math
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from launch.frontend.budget import RequestBudget
from launch.frontend.options import GenerationOptions
from launch.frontend.processor import Processor
from launch.server import handler, wire
from launch.server import service as services
from launch.server.auth import Access
from pipe.errors import InputError, PipelineError
from pipe.planning.cost.process_memory import grammar_bytes
from pipe.protocol.request import Token
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from tests.support.process_tree import wait_for
from tests.support.serving import PATIENCE, MockEngine, served

# It opens the reasoning itself, and refuses one role.
TEMPLATE = """{{ tools | tojson }}{% for message in messages %}
{{ raise_exception("no system") if message.role == "system" else message.content }}
{% for call in message.tool_calls %}<tool_call>{{ call.function.arguments | tojson }}</tool_call>{% endfor %}
{% endfor %}{{ mood }}<think>"""
HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
DENSE_CALL = {
    "role": "assistant",
    "tool_calls": [{"function": {"name": "weather", "arguments": json.dumps({"a": [1] * 50_000})}}],
}
EOS = 2
GRAMMAR_PEAK = """
import re, sys, pathlib
from pipe.formats.gguf.reader import open_gguf
from pipe.text.tokenizer.tokenizer import load_tokenizer
def size(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
tokenizer = load_tokenizer(open_gguf(sys.argv[1]))
before = size("VmRSS")
from pipe.text.grammar.matcher import GrammarCompiler
GrammarCompiler(tokenizer).compile("start: %json {}")
print(size("VmHWM") - before)
"""


@pytest.fixture(scope="module")
def model(smol):
    with closing(Processor(smol, Settings(context=4096, parallel=1), jinja=TEMPLATE)) as model:
        yield model


@pytest.fixture
def service(model):
    service = services.Service(
        model, "smol", GenerationOptions(max_tokens=9, sampling={"temperature": 0.25, "top_k": 7})
    )
    service.coordinator = MockEngine()
    return service


@pytest.fixture
def send(service):
    with served(service) as send:
        yield send


def complete(send, **fields):
    return send("POST", "/v1/completions", {"prompt": "Hi"} | fields)


def chat(send, **fields):
    return send("POST", "/v1/chat/completions", {"messages": HELLO} | fields)


def message_of(connection, status):
    response = connection.getresponse()
    assert response.status == status
    return json.load(response)["error"]["message"]


def events_of(connection):
    events = connection.getresponse().read().decode().split("\n\n")
    assert events[-2:] == ["data: [DONE]", ""]
    return [json.loads(event.removeprefix("data: ")) for event in events[:-2]]


def test_commas_in_a_calls_text_are_no_values(send):
    call = {"function": {"name": "weather", "arguments": json.dumps({"a": '\\",' * 100_000})}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call]}]}
    assert send("POST", "/apply-template", body).getresponse().status == 200


def test_a_batch_is_refused_at_its_longest_prompt_and_answered_in_order(service, send, monkeypatch):
    encoded, encode = [], service.model.tokenizer.encode
    monkeypatch.setattr(
        service.model.tokenizer, "encode", lambda text, **rest: encoded.append(text) or encode(text, **rest)
    )
    assert "5000 tokens" in message_of(complete(send, prompt=["a", "1" * 5000, "b"]), 400)
    assert encoded == ["1" * 5000]
    prompts = ["12", "1", "123"]
    complete(send, prompt=prompts)
    assert [service.coordinator.next_job().request.prompt for _ in prompts] == list(map(encode, prompts))


def test_tokenize_has_a_limit_in_bytes(send):
    assert "limit of 1.0 MiB" in message_of(send("POST", "/tokenize", {"content": "é" * (2**19 + 1)}), 400)


@pytest.mark.parametrize(("drafted", "shown"), [(0, {}), (3, {"draft_n": 3, "draft_n_accepted": 0})])
def test_timings_count_drafts_if_there_were_any(service, send, drafted, shown):
    waiting = complete(send)
    service.coordinator.next_job().send(Token(5, -1.0, [], "length", 1.0, drafted=drafted))
    timings = json.load(waiting.getresponse())["timings"]
    assert {name: value for name, value in timings.items() if "draft" in name} == shown


def test_health(service, send):
    engine, service.coordinator = service.coordinator, None
    assert send("GET", "/health").getresponse().status == complete(send).getresponse().status == 503
    service.coordinator = engine
    assert send("GET", "/health").getresponse().status == 200
    engine.outage = "stage 1 died"
    assert "being rebuilt: stage 1 died" in message_of(send("GET", "/health"), 503)
    waiting = complete(send)
    engine.next_job().answer([EOS], "stop")
    assert waiting.getresponse().status == 200
    engine.failure = PipelineError("stage 1 died again")
    assert "died again" in message_of(send("GET", "/health"), 503)
    assert "died again" in message_of(complete(send), 503)


def test_a_request_outranks_the_flags_which_outrank_the_file(service, send, monkeypatch):
    monkeypatch.setattr(service.model, "sampling", SamplingParams(temperature=0.5, top_k=5, top_p=0.5))
    complete(send, temperature=0, top_p=None, seed=3, repetition_penalty=1.5)
    request = service.coordinator.next_job().request
    assert request.sampling == SamplingParams(temperature=0, top_k=7, top_p=0.5, seed=3, repeat_penalty=1.5)
    assert request.max_tokens == 9
    complete(
        send,
        n_predict=-1,
        logit_bias=[[5, False], ["Hi", 2]],
        cache_prompt=False,
        typical_p=1.0,
        mirostat_tau=3,
    )
    request = service.coordinator.next_job().request
    assert (request.max_tokens, request.cache_prompt) == (None, False)
    assert request.logit_bias == {5: -math.inf, request.prompt[0]: 2}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_all_its_answers(service, send, stream):
    connection = complete(send, stream=stream, n=2)
    jobs = [service.coordinator.next_job() for _ in range(2)]
    jobs[0].answer([100], finish=None)
    assert not any(job.cancelled.is_set() for job in jobs)
    connection.close()
    assert all(job.cancelled.wait(PATIENCE) for job in jobs)
    wait_for(lambda: not service.open_answers, "its place in the queue")


def test_a_client_that_stops_reading_stalls_nobody_and_loses_nothing(service, send):
    stalled = complete(send, stream=True)
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 15)
    tokenizer = service.model.tokenizer
    longest = max(range(tokenizer.size), key=lambda token: len(tokenizer.piece(token)))
    job = service.coordinator.next_job()
    for finish in (None, None, "length"):  # several times what the sockets hold
        job.answer([longest] * 2000, finish)
        other = complete(send)
        service.coordinator.next_job().answer([100])
        assert other.getresponse().status == 200
    text = "".join(event["choices"][0]["text"] for event in events_of(stalled))
    assert text == tokenizer.decode([longest]) * 6000


@pytest.mark.parametrize(("stream", "status"), [(False, 500), (True, 200)])
def test_a_failure_reaches_the_client(service, send, stream, status):
    connection = complete(send, stream=stream)
    service.coordinator.next_job().send(PipelineError("stage 1 died"))
    response = connection.getresponse()
    assert response.status == status
    assert json.loads(response.read().removeprefix(b"data: "))["error"]["message"] == "stage 1 died"


def test_a_silent_stream_gets_comments(send, monkeypatch):
    monkeypatch.setattr(handler, "PING_SECONDS", 0.01)
    assert complete(send, stream=True).getresponse().read(6) == b":\n\n:\n\n"


def test_a_stream_keeps_characters_whole_and_holds_back_only_what_may_stop_it(service, send):
    response = complete(send, stream=True, stop="🌍!").getresponse()
    job, encode = service.coordinator.next_job(), service.model.tokenizer.encode
    globe = encode("🌍")
    assert len(globe) > 1
    for tokens, text in ((encode("a") + globe[:1], "a"), (globe[1:] + encode("?") + globe, "🌍?")):
        job.answer(tokens, finish=None)
        assert json.loads(response.readline()[6:])["choices"][0]["text"] == text
        response.readline()
    job.answer(encode("!"), finish=None)
    (choice,) = json.loads(response.readline()[6:])["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert job.cancelled.wait(PATIENCE)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("parallel", [False, True])
def test_reasoning_and_calls_reach_the_openai_client(service, send, stream, parallel):
    def ask():
        request = {"model": "m", "messages": HELLO, "tools": TOOLS, "parallel_tool_calls": parallel}
        with openai.OpenAI(base_url=f"http://127.0.0.1:{send.port}/v1", api_key="k", max_retries=0) as client:
            if not stream:
                return client.chat.completions.create(**request)
            state = ChatCompletionStreamState()
            for chunk in client.chat.completions.create(**request, stream=True):
                state.handle_chunk(type(chunk).model_validate(chunk.to_dict()))
            return state.get_final_completion()

    with ThreadPoolExecutor() as pool:
        asked = pool.submit(ask)
        tokens = service.model.tokenizer.encode(f"Hm.</think>\n\n{CALL}\n{CALL}")
        service.coordinator.next_job().answer([*tokens, EOS], "stop")
        (choice,) = asked.result().choices
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm.")
    assert choice.message.content == ("" if stream else None)
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    assert calls == [("weather", '{"city": "Zürich"}')] * (1 + parallel)
    assert len({call.id for call in choice.message.tool_calls}) == 1 + parallel


def test_what_the_template_is_given(send):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Bern"}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Fog", "tool_call_id": "1"},
    ]
    body = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"mood": "calm"}}
    prompt = json.load(send("POST", "/apply-template", body).getresponse())["prompt"]
    assert '"name": "weather"' in prompt and "a\nb\n" in prompt and "Bern" in prompt
    assert prompt.endswith("calm<think>") and "Fog" in prompt


@pytest.mark.parametrize("arguments", ['{"city": "Be', "null", "Bern"])
def test_a_conversation_goes_on_after_a_malformed_call(send, arguments):
    call = {"id": None, "type": None, "index": 0, "function": {"name": "weather", "arguments": arguments}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Error"}]
    prompt = json.load(send("POST", "/apply-template", {"messages": messages}).getresponse())["prompt"]
    assert json.dumps({"invalid_json": arguments}) in prompt


def test_values_as_other_clients_write_them(service, send):
    unasked = {"image_data": [], "skip_special_tokens": True, "chat_id": "1", "logprobs": False}
    complete(send, top_k=40.0, max_tokens=2.0, seed=-5, **unasked)
    request = service.coordinator.next_job().request
    assert (request.sampling.top_k, request.sampling.seed) == (40, 2**64 - 5)
    assert (request.max_tokens, request.logprobs) == (2, None)
    complete(send, n_predict=-2, logprobs=True)
    request = service.coordinator.next_job().request
    assert (request.max_tokens, request.logprobs) == (None, 0)


def test_brackets_and_quotes_in_text_are_not_items(monkeypatch):
    body = {"a\\": ['\\"[{' * 9, "\\"]}
    monkeypatch.setattr(wire, "MAX_JSON_ITEMS", 5)
    assert wire.parse_object(json.dumps(body).encode()) == body
    monkeypatch.setattr(wire, "MAX_JSON_ITEMS", 4)
    with pytest.raises(InputError, match="limit of 4"):
        wire.parse_object(json.dumps(body).encode())


@pytest.mark.parametrize("fields", [{"json_schema": {}}, {"grammar": "root ::= [a]"}])
def test_a_grammar_needs_room_in_the_budget(service, send, monkeypatch, fields):
    plan = service.model.plan

    def leave(spare):
        home = replace(plan.home, ram_bytes=plan.most_ram() + spare)
        monkeypatch.setattr(service.model.grammars, "_budget", RequestBudget(replace(plan, hosts=(home,))))

    leave(grammar_bytes(plan.vocab_size) - 1)
    assert "Raise --ram" in message_of(complete(send, **fields), 400)
    complete(send)
    assert service.coordinator.next_job().request.constraint is None
    leave(grammar_bytes(plan.vocab_size))
    complete(send, **fields)
    assert service.coordinator.next_job().request.constraint


def test_grammars_take_no_more_than_their_room(smol):
    peak = subprocess.run([sys.executable, "-c", GRAMMAR_PEAK, smol], stdout=subprocess.PIPE, check=True)
    assert 0.5 < int(peak.stdout) / grammar_bytes(49152) <= 1


def test_the_queue_has_a_limit(service, send, monkeypatch):
    monkeypatch.setattr(services, "MAX_WAITING", 1)
    assert "limit is 1" in message_of(complete(send, n=3), 429)
    admitted = [(complete(send), service.coordinator.next_job()) for _ in range(2)]
    assert complete(send).getresponse().status == 429
    connection, job = admitted[0]
    job.answer([EOS], "stop")
    assert connection.getresponse().status == 200
    complete(send)
    assert service.coordinator.next_job().request.prompt


def test_the_body_has_limits(send, monkeypatch):
    monkeypatch.setattr(wire, "MAX_BODY_BYTES", 100)
    assert complete(send, prompt="a" * 100).getresponse().status == 413
    assert send("POST", "/tokenize", iter([b" " * 60] * 2)).getresponse().status == 413
    monkeypatch.setattr(wire, "MAX_BODY_SECONDS", 0.01)
    assert send("POST", "/v1/completions", headers={"Content-Length": "9"}).getresponse().status == 408


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "developer", "content": "a"}]}, "refused the conversation: no system"),
        ({"messages": [{"role": "judge", "content": "4"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only parts like"),
        ({"messages": [{"role": "user", "content": "word " * 5000}]}, "tokens, which leaves no room"),
        ({"messages": [{"role": "user", "content": "word " * 60_000}]}, "the prompt has at least"),
        ({"chat_template_kwargs": {"a": [{}, "", []] * 33_334}}, "limit of 100,000"),
        ({"logit_bias": [[token, 1] for token in range(1023)] + [["Hello Hello", 1]]}, "stands for more"),
        ({"top_k": 1.5}, "top_k must be"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"max_tokens": -3}, "max_tokens must be"),
        ({"max_tokens": True}, "max_tokens must be"),
        ({"stop": ["x"] * 65}, "limit is 64"),
        ({"chat_template_kwargs": {"a": [1] * 100_000}}, "more values than the limit of 100,000"),
        ({"messages": [DENSE_CALL] * 2}, "more values than the limit of 100,000"),
        ({"n": 129}, "n: Input should be less than or equal to 128"),
        ({"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 9999}, "limit of 1,048,576"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"49152": 1}}, "a token id must be"),
        ({"logit_bias": {"1": "a"}}, "a logit bias must be"),
        ({"logit_bias": [1]}, "logit_bias: should be"),
        ({"mirostat": 2}, "mirostat is not supported; leave it out, or set it to 0"),
        ({"samplers": ["temperature", "top_p"]}, "order is fixed"),
        ({"tools": TOOLS * 2}, "listed twice"),
        ({"tools": [{"type": "custom"}]}, "tools.0: tool of type 'custom' is not supported"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": TOOLS[0]}, "not in tools"),
        ({"tool_choice": "any"}, "tool_choice: should be"),
        ({"response_format": {"type": "json_schema"}}, "schema: Field required"),
        ({"json_schema": {"type": "word"}}, "cannot be enforced"),
        ({"json_schema": {"type": "object"}, "grammar": "root ::= [a]"}, "only one of"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot be given"),
    ],
)
def test_bad_fields_are_refused_before_a_stream_opens(send, fields, cause):
    assert cause in message_of(chat(send, stream=True, **fields), 400)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"prompt": "Hi"', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": 1e999}', "temperature must be"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "Hi", "json_schema": ' + b'{"items":' * 31 + b"{}" + b"}" * 32, "limit of 32 levels"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="runaway nesting"),
        (b"[]", "must be a JSON object"),
        (b"{}", "prompt: Field required"),
        (b'{"prompt": 5}', "a string or a list"),
        (b'{"prompt": []}', "prompt is empty"),
        (b'{"prompt": [49152]}', "a token id must be"),
        (b'{"prompt": [1, null]}', "a token id must be"),
        (b'{"prompt": ["a", "b"], "n": 65}', "130 choices"),
        (b'{"prompt": "Hi", "best_of": 2}', "best_of"),
    ],
)
def test_bad_bodies(send, body, cause):
    assert cause in message_of(send("POST", "/v1/completions", body), 400)


def test_the_key_guards_all_but_health_and_the_page(service):
    gets = ("/v1/models", "/v1/models/a", "/props", "/metrics", "/status", "/absent")
    posts = (
        "/v1/completions",
        "/v1/chat/completions",
        "/completion",
        "/tokenize",
        "/detokenize",
        "/apply-template",
    )
    with served(service, Access(keys=["one", "two"])) as send:
        for method, paths in (("GET", gets), ("POST", posts)):
            assert {send(method, path).getresponse().status for path in paths} == {401}
        assert {send("GET", path).getresponse().status for path in ("/", "/health")} == {200}
        for header, key, status in [
            ("Authorization", "Bearer two", 200),
            ("X-Api-Key", "one", 200),
            ("Authorization", "Bearer on", 401),
            ("Authorization", "Bearer é", 401),
        ]:
            assert send("GET", "/props", headers={header: key}).getresponse().status == status


def test_other_hosts_and_origins_are_refused_unless_named(service):
    with served(service, Access(origins=["http://app.test"], hosts=["proxy.test"])) as send:
        for headers, status in [
            ({"Host": "localhost:1"}, 200),
            ({"Host": "[::1]:1"}, 200),
            ({"Host": "Proxy.test"}, 200),
            ({"Host": "localhost.other.test"}, 403),
            ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
            ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
            ({"Origin": "null"}, 403),
            ({"Origin": "http://app.test"}, 200),
        ]:
            response = send("GET", "/v1/models", headers=headers).getresponse()
            assert response.status == status, headers
            shared = response.getheader("Access-Control-Allow-Origin")
            assert shared == ("http://app.test" if "http://app.test" in headers.values() else None)
        preflight = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST"}
        assert send("OPTIONS", "/v1/completions", headers=preflight).getresponse().status == 200


def test_draining_refuses_new_requests_and_waits_for_open_ones(service, send):
    connection, job = complete(send), service.coordinator.next_job()
    service.drain(0)
    assert "shutting down" in message_of(complete(send), 503)
    with ThreadPoolExecutor() as pool:
        drained = pool.submit(service.drain, PATIENCE)
        assert send("GET", "/health").getresponse().status == 503 and not drained.done()
        job.answer([100])
    assert connection.getresponse().status == 200 and not service.open_answers
