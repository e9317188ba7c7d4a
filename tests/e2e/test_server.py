"""The real openai client, against two Ray stages. No test relies on one CPU's rounding."""

import json
import re
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.process_tree import DEADLINE_SECONDS, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4,"
KEY = "sesame"
CONTEXT = 512

# The client marks text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    flags = ["--devices", "cpu,cpu", "--port", "0", "-c", str(CONTEXT), "-np", "4", "--temp", "0", "-n", "10"]
    with log.open("w") as file:
        command = [sys.executable, "-m", "launch", "launch", MODEL, *flags, "--api-key", KEY]
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=file)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"listening on (\S+)\n", log.read_text())

    try:
        yield SimpleNamespace(url=wait_for(address, "the server")[1], process=process)
    finally:
        process.terminate()
        status = process.wait(DEADLINE_SECONDS)
    assert status == 0 and "ray runtime" in log.read_text()
    assert not any(word in log.read_text() for word in ("Traceback", "France", KEY))


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def fetch(server):
    def fetch(path, **body):
        content = json.dumps(body).encode() if body else None
        request = urllib.request.Request(server.url + path, content, {"Authorization": f"Bearer {KEY}"})
        with urllib.request.urlopen(request) as response:
            is_json = response.headers["Content-Type"] == "application/json"
            return json.load(response) if is_json else response.read().decode()

    return fetch


def metrics(fetch):
    families = text_string_to_metric_families(fetch("/metrics"))
    return {sample.name: sample.value for family in families for sample in family.samples}


def valid(reply):
    return type(reply).model_validate(reply.to_dict())


def test_what_the_server_is(client, fetch):
    assert fetch("/health") == {"status": "ok"}
    assert (
        [valid(model).id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    )
    props = fetch("/props")
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (CONTEXT, 4)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_chat_whole_and_streamed(client):
    request = {"model": "any name", "logprobs": True, "top_logprobs": 2, "max_tokens": 7}
    reply = valid(client.chat.completions.create(messages=QUESTION, **request))
    (choice,) = reply.choices
    assert choice.message.role == "assistant" and "Paris" in choice.message.content
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (37, 7, 44)
    assert reply.timings["predicted_n"] == 7 and reply.timings["predicted_per_second"] > 0
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert all(
        0 > one.logprob == one.top_logprobs[0].logprob >= one.top_logprobs[1].logprob for one in entries
    )

    messages = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    stream = client.chat.completions.create(
        messages=messages, stream=True, stream_options={"include_usage": True}, **request
    )
    *chunks, last = map(valid, stream)
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    text = "".join(choice.delta.content or "" for choice in choices)
    assert "Paris" in text
    assert text == "".join(entry.token for one in choices if one.logprobs for entry in one.logprobs.content)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], 44)


def test_a_second_turn_reuses_the_first(client):
    def cached(messages, **extra):
        reply = client.chat.completions.create(
            model="m", messages=messages, max_completion_tokens=1, extra_body=extra
        )
        assert reply.timings["cache_n"] + reply.timings["prompt_n"] == reply.usage.prompt_tokens
        return reply.usage.prompt_tokens_details.cached_tokens

    first = [{"role": "developer", "content": "Be brief. " * 25}, *QUESTION]
    second = [*first, {"role": "assistant", "content": "Paris."}, *QUESTION]
    assert cached(first) == 0
    assert cached(second) >= 64
    assert cached(second, cache_prompt=False) == 0


def test_logit_bias_and_ignore_eos(client):
    request = {"model": "m", "messages": QUESTION, "logit_bias": {"2": 100}, "max_tokens": 3}
    reply = client.chat.completions.create(**request)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("", "stop")
    extra = {"ignore_eos": True, "top_k": 1, "min_p": 0, "repeat_penalty": 1, "typical_p": 1}
    assert client.chat.completions.create(**request, extra_body=extra).usage.completion_tokens == 3


def test_stop_strings(client):
    request = {"model": "m", "prompt": COUNTING, "stop": [", 7", "never"]}
    (choice,) = valid(client.completions.create(**request)).choices
    assert (choice.text, choice.finish_reason) == (" 5, 6", "stop")
    chunks = client.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 5, 6"


def test_seeds_and_choices(client):
    def texts(seed, n):
        request = {"prompt": [6403], "max_tokens": 6, "temperature": 2, "seed": seed, "n": n}
        reply = client.completions.create(model="m", **request, extra_body={"ignore_eos": True})
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (1, 6 * n)
        assert [choice.index for choice in reply.choices] == list(range(n))
        return [choice.text for choice in reply.choices]

    assert texts(1, 1) == texts(1, 1) != texts(2, 1)
    assert len(set(texts(1, 3))) == 3


def test_echo_scores_a_prompt_as_generation_scored_it(client):
    (made,) = client.completions.create(model="m", prompt=COUNTING, max_tokens=4, logprobs=1).choices
    prompts = [COUNTING + made.text, "é"]
    scored, other = client.completions.create(
        model="m", prompt=prompts, max_tokens=0, logprobs=1, echo=True
    ).choices
    assert [scored.text, other.text] == prompts
    columns = scored.logprobs
    assert (columns.token_logprobs[0], columns.top_logprobs[0]) == (None, None)
    assert columns.token_logprobs[-4:] == pytest.approx(made.logprobs.token_logprobs, abs=0.1)
    assert [
        len("".join(columns.tokens[:count])) for count in range(len(columns.tokens))
    ] == columns.text_offset


def test_json(client):
    reply = client.chat.completions.parse(model="m", messages=QUESTION, response_format=Place, max_tokens=60)
    assert isinstance(reply.choices[0].message.parsed, Place) and reply.choices[0].finish_reason == "stop"
    reply = client.chat.completions.create(
        model="m", messages=QUESTION, response_format={"type": "json_object"}, max_tokens=2
    )
    assert reply.choices[0].message.content.startswith("{")


def test_a_forced_call_and_its_result(client):
    request = {"model": "m", "tools": [openai.pydantic_function_tool(Place)], "max_tokens": 80}
    named = {"type": "function", "function": {"name": "Place"}}
    with client.chat.completions.stream(messages=QUESTION, tool_choice=named, **request) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Place)
    messages = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Yes"}]
    reply = client.chat.completions.create(messages=messages, **request | {"max_tokens": 1})
    assert reply.usage.prompt_tokens_details.cached_tokens > 100


def test_llama_servers_own_routes(fetch):
    tokens = fetch("/tokenize", content=COUNTING + "<|im_end|>")["tokens"]
    spelled = dict.fromkeys(("content", "prompt"), COUNTING + "<|im_end|>")  # the second is for lm-eval
    assert (tokens[-1], fetch("/detokenize", tokens=tokens)) == (2, spelled)
    assert fetch("/tokenize", content="1", with_pieces=True)["tokens"] == [{"id": 33, "piece": "1"}]
    request = {"prompt": [*tokens[:2], COUNTING[2:]], "n_predict": 9, "stop": [", 6"], "n_probs": 2}
    reply = fetch("/completion", **request)
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == (" 5", "word", ", 6")
    assert (reply["prompt"], reply["tokens_evaluated"]) == (COUNTING, len(tokens) - 1)
    assert len(reply["completion_probabilities"]) == reply["tokens_predicted"] == 5
    events = [
        json.loads(line[6:]) for line in fetch("/completion", **request, stream=True).splitlines() if line
    ]
    assert "".join(event["content"] for event in events) == " 5"
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]


def test_more_streams_than_sequences(client):
    def count_from(first):
        prompt = "".join(f"{number}, " for number in range(first, first + 5)).strip()
        chunks = client.completions.create(model="m", prompt=prompt, max_tokens=8, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    firsts = range(11, 71, 10)
    with ThreadPoolExecutor(len(firsts)) as pool:
        assert list(pool.map(count_from, firsts)) == [f" {first + 5}, {first + 6}," for first in firsts]


def test_a_full_context(client):
    with pytest.raises(openai.BadRequestError, match=f"{CONTEXT} tokens.*context of {CONTEXT}") as caught:
        client.completions.create(model="m", prompt=[100] * CONTEXT, stream=True)
    assert (caught.value.type, caught.value.code) == ("invalid_request_error", "context_length_exceeded")
    reply = client.completions.create(
        model="m", prompt=[100] * (CONTEXT - 2), extra_body={"ignore_eos": True}
    )
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", CONTEXT)


def test_clients_that_leave_free_their_work(client, fetch):
    before = metrics(fetch)
    endless = {"model": "m", "stream": True, "max_tokens": -1, "extra_body": {"ignore_eos": True}}
    with client.completions.create(prompt=COUNTING, **endless) as running:
        next(running)
        with client.completions.create(prompt=[[101 + row] * 200 for row in range(8)], **endless):
            assert metrics(fetch)["pipe_requests_waiting"] > 0
    wait_for(
        lambda: not (now := metrics(fetch))["pipe_blocks_held"] + now["pipe_requests_waiting"], "the blocks"
    )
    after = metrics(fetch)
    assert after["pipe_kv_blocks_free"] + after["pipe_kv_blocks_cached"] == after["pipe_kv_blocks"]
    assert after["pipe_generated_tokens_total"] - before["pipe_generated_tokens_total"] < CONTEXT // 2
    assert after["pipe_prompt_tokens_total"] - before["pipe_prompt_tokens_total"] < 8 * 200


def test_sigterm_lets_an_answer_finish(server, client):
    """Last, since it ends the server."""
    stream = client.completions.create(
        model="m", prompt=COUNTING, max_tokens=24, stream=True, extra_body={"ignore_eos": True}
    )
    server.process.terminate()
    *_, last = stream
    assert (last.choices[0].finish_reason, last.timings["predicted_n"]) == ("length", 24)
    assert server.process.wait(DEADLINE_SECONDS) == 0
