"""The server keeps requests within its RAM and its descriptors, over a mock engine."""

import json
import logging
import socket
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from launch.frontend.options import GenerationOptions
from launch.frontend.processor import Processor
from launch.output.repeats import MOST_REPEATS, WINDOW_SECONDS, RepeatFilter
from launch.server import hosting
from launch.server.auth import Access
from launch.server.service import Service
from pipe.errors import InputError
from pipe.planning.cost.process_memory import grammar_bytes
from pipe.protocol.request import Token
from pipe.settings import Settings
from pipe.text.grammar.matcher import GrammarCompiler
from tests.support.process_tree import wait_for
from tests.support.serving import PATIENCE, MockEngine, served

MIB = 1 << 20
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(smol):
    with closing(Processor(smol, Settings(context=4096, parallel=1))) as model:
        yield model


@pytest.fixture
def service(model, monkeypatch):
    """Its plan leaves 8 MiB for requests. What this process really holds is not looked at."""
    plan = model.plan
    home = replace(plan.home, ram_bytes=plan.most_ram() + grammar_bytes(plan.vocab_size) + 2 * MIB)
    model.budget.follow(replace(plan, hosts=(home,)))
    monkeypatch.setattr("launch.frontend.budget.process_bytes", lambda: (0, 0))
    service = Service(model, "smol", GenerationOptions())
    service.coordinator = MockEngine()
    assert model.budget.bytes == 8 * MIB
    return service


@pytest.fixture
def send(service):
    with served(service) as send:
        yield send
    wait_for(lambda: not service.memory.shares, "the requests to end")
    assert (service.memory.used, service.memory.in_work) == (0, 0)


def outcome(connection):
    response = connection.getresponse()
    return response.status, response.read().decode()


def schema(name, fields=1):
    return {"type": "object", "properties": {f"{name}{n}": {"type": "integer"} for n in range(fields)}}


def queued_until_refused(service, send, body_of):
    """Returns how many were admitted, and the refusal."""
    for count in range(1000):
        connection = send("POST", "/v1/completions", body_of(count))
        connection.sock.setblocking(False)

        def is_refused(connection=connection):
            try:
                return bool(connection.sock.recv(1, socket.MSG_PEEK))
            except BlockingIOError:
                return False

        wait_for(lambda: is_refused() or service.coordinator.has_job(), "an outcome")
        if is_refused():
            connection.sock.settimeout(PATIENCE)
            return count, connection.getresponse()
        service.coordinator.next_job()
        assert service.memory.used <= service.memory.limit
    raise AssertionError("nothing was refused")


def test_queued_prompts_count(service, send):
    count, refusal = queued_until_refused(service, send, lambda _: {"prompt": [1000] * 4000})
    assert 4 < count < 16 and (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
    assert "raise --ram" in refusal.read().decode()


@pytest.mark.parametrize(("same", "counts"), [(True, range(12, 60)), (False, range(2, 8))])
def test_a_grammar_counts_once_for_all_who_share_it(service, send, same, counts):
    count, refusal = queued_until_refused(
        service, send, lambda number: {"prompt": "Hi", "json_schema": schema("a" if same else number, 40)}
    )
    assert count in counts and refusal.status == 429


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "word " * 600_000}]}),
        ("/v1/chat/completions", {"messages": HELLO * 4000}),
        ("/v1/completions", {"prompt": [9] * 4000, "logprobs": 20, "echo": True}),
        ("/tokenize", {"content": "1" * 100_000}),
    ],
)
@pytest.mark.parametrize("chunked", [False, True])
def test_what_could_never_fit_is_too_large(send, path, body, chunked):
    content = json.dumps(body).encode()
    status, text = outcome(send("POST", path, iter([content]) if chunked else content))
    assert status == 413 and "raise --ram" in text


def test_an_answer_that_outgrows_the_ram_ends_with_length(service, send):
    connection = send("POST", "/v1/completions", {"prompt": "Hi", "logprobs": 20})
    job = service.coordinator.next_job()
    job.answer([], None)
    for _ in range(512):
        job.send(Token(100, -1.0, [], None, 1.0))
    assert json.loads(outcome(connection)[1])["choices"][0]["finish_reason"] == "length"
    assert job.cancelled.wait(PATIENCE)


def test_a_huge_schema_is_refused_and_as_many_tools_go_unchecked(service, send):
    status, text = outcome(send("POST", "/v1/completions", {"prompt": "Hi", "json_schema": schema("a", 300)}))
    assert status == 400 and "Raise --ram" in text
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema("a", 300)}}]
    send("POST", "/v1/chat/completions", {"messages": HELLO, "tools": tools})
    assert service.coordinator.next_job().request.constraint is None


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("allocates", [False, True])
def test_a_matcher_gives_up_once_it_has_grown_by_more_than_is_free(model, lenient, allocates):
    """Memory that is touched but not allocated meanwhile is a stage's."""
    readings = (((200 - step) * MIB, step * MIB * allocates) for step in range(0, 200, 10))
    compiler = GrammarCompiler(model.tokenizer, lambda: next(readings))
    matcher, (letter,) = compiler.compile("start: /a+/", lenient=lenient), compiler.encode("a")

    def is_free_after(count):
        return set([(matcher.advance(letter), matcher.mask())[1] for _ in range(count)][-1]) == {0xFF}

    assert not is_free_after(5)
    if allocates and not lenient:
        with pytest.raises(InputError, match="more RAM than --ram leaves"):
            is_free_after(3)
    else:
        assert is_free_after(3) == allocates and not matcher.finished


def test_log_probabilities_without_a_limit_are_not_counted_before_they_come(service, send):
    send("POST", "/v1/completions", {"prompt": "Hi", "n": 2, "logprobs": 1})
    assert [service.coordinator.next_job().request.logprobs for _ in range(2)] == [1, 1]


def test_a_process_beyond_its_budget_serves_one_request_at_a_time(service, send, monkeypatch):
    monkeypatch.setattr("launch.frontend.budget.process_bytes", lambda: (1 << 50, 0))
    count, refusal = queued_until_refused(service, send, lambda _: {"prompt": "Hi"})
    assert (count, refusal.status) == (1, 429)


def test_idle_connections_give_way_and_answers_leave_some_for_health(service, send):
    with ExitStack() as held:
        idle = [
            held.enter_context(socket.create_connection(("127.0.0.1", send.port), PATIENCE))
            for _ in range(100)
        ]
        count, refusal = queued_until_refused(service, send, lambda _: {"prompt": "Hi"})
        assert count == service.most_connections() - 8 and refusal.status == 429
        assert outcome(send("GET", "/health"))[0] == 200
        assert idle[0].recv(1) == b""


def test_a_connection_that_never_ends_its_headers_is_closed(send, monkeypatch):
    monkeypatch.setattr(hosting, "MAX_IDLE_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", send.port), PATIENCE) as slow:
        slow.sendall(b"GET /health HTTP/1.1\r\nHost: loc")
        assert slow.recv(1) == b""


def test_only_a_caller_with_a_key_learns_what_is_awaited(service):
    service.coordinator.outage = "waiting for node beta"
    with served(service, Access(keys=["sesame"])) as send:
        told = [outcome(send("GET", "/health", headers={"X-Api-Key": key})) for key in ("guess", "sesame")]
    assert [(status, "beta" in text) for status, text in told] == [(503, False), (503, True)]


def test_a_repeated_warning_is_logged_a_few_times_a_minute():
    def record(message, second, level=logging.WARNING):
        return logging.makeLogRecord({"msg": message, "levelno": level, "created": 1e9 + second})

    repeats = RepeatFilter()
    passed = [each for number in range(1000) if repeats.filter(each := record(f"request {number} failed", 0))]
    assert len(passed) == MOST_REPEATS and "left out" in passed[-1].getMessage()
    assert repeats.filter(record("another thing", 1)) and repeats.filter(
        record("request 1 failed", 1, logging.INFO)
    )
    assert repeats.filter(record("request 1 failed", WINDOW_SECONDS + 1))


def test_in_a_job_a_taken_port_8080_is_blamed_on_kuberay(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(hosting, "_KUBERAY_METRICS_PORT", port := taken.getsockname()[1])
        monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
        with pytest.raises(InputError, match=r"KubeRay serves Ray's metrics there.*another --port"):
            hosting.listen("127.0.0.1", port)
