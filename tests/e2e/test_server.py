"""The real openai client, against two Ray stages."""

import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.e2e.process_tree import DEADLINE_SECONDS, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."

# The client marks text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    flags = ["--devices", "cpu,cpu", "--port", "0", "-c", "512", "-np", "4", "--temp", "0"]
    with log.open("w") as file:
        command = [sys.executable, "-m", "launch", "launch", MODEL, *flags]
        server = subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=file)

    def address():
        assert server.poll() is None, log.read_text()
        return re.search(r"listening on (\S+)\n", log.read_text())

    try:
        yield wait_for(address, "the server")[1]
    finally:
        server.terminate()
        status = server.wait(DEADLINE_SECONDS)
    assert status == 0
    assert "ray runtime" in log.read_text() and "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_health_and_models(url, client):
    with urllib.request.urlopen(f"{url}/health") as response:
        assert json.load(response) == {"status": "ok"}
    assert [model.id for model in client.models.list()] == [MODEL]


def test_chat(client):
    reply = client.chat.completions.create(model="any name", messages=QUESTION, n=1, user="me")
    type(reply).model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        ANSWER,
        "stop",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (37, 8, 45)


def test_streamed_chat_with_parts(client):
    messages = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    *chunks, last = client.chat.completions.create(
        model="m", messages=messages, stream=True, stream_options={"include_usage": True}
    )
    for chunk in (*chunks, last):
        type(chunk).model_validate(chunk.to_dict())
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content or "" for choice in choices) == ANSWER
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], 45)


@pytest.mark.parametrize("spelling", ["max_tokens", "max_completion_tokens"])
def test_token_limit(client, spelling):
    (choice,) = client.chat.completions.create(model="m", messages=QUESTION, **{spelling: 2}).choices
    assert (choice.message.content, choice.finish_reason) == ("The capital", "length")


def test_ignore_eos(client):
    extra = {"ignore_eos": True, "top_k": 1, "min_p": 0, "repeat_penalty": 1}
    reply = client.chat.completions.create(model="m", messages=QUESTION, max_tokens=12, extra_body=extra)
    assert reply.usage.completion_tokens == 12


def test_stop_strings(client):
    request = {"model": "m", "prompt": "1, 2, 3, 4,", "stop": [", 7", "never"]}
    (choice,) = client.completions.create(**request).choices
    assert (choice.text, choice.finish_reason) == (" 5, 6", "stop")
    assert (
        "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True))
        == " 5, 6"
    )


def test_seeds(client):
    first, again, other = (
        client.completions.create(model="m", prompt=[6403], max_tokens=8, temperature=2, seed=seed).choices
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_more_streams_than_sequences(client):
    def count_from(first):
        prompt = "".join(f"{number}, " for number in range(first, first + 5)).strip()
        chunks = client.completions.create(model="m", prompt=prompt, max_tokens=8, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    firsts = range(11, 71, 10)
    with ThreadPoolExecutor(len(firsts)) as pool:
        assert list(pool.map(count_from, firsts)) == [f" {first + 5}, {first + 6}," for first in firsts]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 2}, "'n' is not supported"),
        ({"logprobs": True}, "'logprobs' is not supported"),
        ({"logit_bias": {"1": 5}}, "'logit_bias' is not supported"),
        ({"response_format": {"type": "json_object"}}, "'response_format' is not supported"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "'tools' is not supported"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
        ({"messages": [{"role": "user", "content": "word " * 600}]}, "631 tokens.*context of 512"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": ["x"] * 65}, "limit is 64"),
    ],
)
def test_bad_fields_are_refused_before_a_stream_opens(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        client.chat.completions.create(**{"model": "m", "messages": QUESTION, "stream": True} | fields)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"prompt": "Hi"', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": 1e999}', "temperature must be"),
        (b'{"prompt": "Hi", "stop": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "Hi", "metadata": ' + b"[" * 32 + b"]" * 32 + b"}", "limit of 32 levels"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="runaway nesting"),
        (b"[]", "must be a JSON object"),
        (b"{}", "prompt: Field required"),
        (b'{"prompt": 5}', "a string or a list"),
        (b'{"prompt": [49152]}', "a token id must be"),
        (b'{"prompt": ["a", "b"]}', "several prompts"),
        (b'{"prompt": "Hi", "logprobs": 0}', "'logprobs' is not supported"),
    ],
)
def test_bad_bodies(url, body, cause):
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(f"{url}/v1/completions", body)
    assert caught.value.code == 400
    assert cause in json.load(caught.value)["error"]["message"]
