"""The server's handling of a request's life, over a mock engine that the test drives."""

import http.client
import json
import queue
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from launch.model import Options, PlannedModel
from launch.server import app
from launch.server.hosting import listen, serving, warn_if_exposed
from pipe.engine.requests import Sampling, Token
from pipe.errors import PipelineError
from pipe.planning.settings import Settings

PATIENCE = 60


class MockEngine:
    def __init__(self):
        self.failure = None
        self._jobs = queue.SimpleQueue()

    def submit(self, request, listener):
        cancelled = threading.Event()
        self._jobs.put(SimpleNamespace(request=request, send=listener, cancelled=cancelled))
        return cancelled.set

    def next_job(self):
        return self._jobs.get(timeout=PATIENCE)


@pytest.fixture(scope="module")
def model(smol):
    with closing(PlannedModel(smol, Settings(context=256, parallel=1))) as model:
        yield model


@pytest.fixture
def service(model):
    service = app.Service(model, "smol", Options(max_tokens=9, sampling={"temperature": 0.25, "top_k": 7}))
    service.coordinator = MockEngine()
    return service


@pytest.fixture
def send(service):
    connections = []

    def send(method, path, body=None, **options):
        connections.append(http.client.HTTPConnection(*listener.getsockname(), timeout=PATIENCE))
        connections[-1].request(method, path, body, **options)
        return connections[-1]

    with listen("127.0.0.1", 0) as listener, serving(app.make_app(service), listener):
        yield send
        for connection in connections:
            connection.close()


def complete(send, **fields):
    return send("POST", "/v1/completions", json.dumps({"prompt": "Hi"} | fields))


def test_health(service, send):
    engine, service.coordinator = service.coordinator, None
    assert send("GET", "/health").getresponse().status == complete(send).getresponse().status == 503
    service.coordinator = engine
    assert send("GET", "/health").getresponse().status == 200
    engine.failure = PipelineError("stage 1 died")
    response = send("GET", "/health").getresponse()
    assert (response.status, json.load(response)["error"]["message"]) == (503, "stage 1 died")


def test_a_request_outranks_the_flags_which_outrank_the_file(service, send, monkeypatch):
    monkeypatch.setattr(service.model, "_sampling", Sampling(temperature=0.5, top_k=5, top_p=0.5))
    complete(send, temperature=0, top_p=None, seed=3)
    request = service.coordinator.next_job().request
    assert request.sampling == Sampling(temperature=0, top_k=7, top_p=0.5, seed=3)
    assert request.max_tokens == 9
    complete(send, max_tokens=-1)
    assert service.coordinator.next_job().request.max_tokens is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(service, send, stream):
    connection = complete(send, stream=stream)
    job = service.coordinator.next_job()
    assert not job.cancelled.is_set()
    connection.close()
    assert job.cancelled.wait(PATIENCE)


@pytest.mark.parametrize(("stream", "status"), [(False, 500), (True, 200)])
def test_a_failure_reaches_the_client(service, send, stream, status):
    connection = complete(send, stream=stream)
    service.coordinator.next_job().send(PipelineError("stage 1 died"))
    response = connection.getresponse()
    assert response.status == status
    assert json.loads(response.read().removeprefix(b"data: "))["error"]["message"] == "stage 1 died"


def test_the_queue_has_a_limit(service, send, monkeypatch):
    monkeypatch.setattr(app, "MAX_WAITING", 1)
    admitted = [(complete(send), service.coordinator.next_job()) for _ in range(2)]
    assert complete(send).getresponse().status == 429
    connection, job = admitted[0]
    job.send(Token(2, None, [], "stop", 0.0))
    assert connection.getresponse().status == 200
    complete(send)
    assert service.coordinator.next_job().request.prompt


def test_the_body_has_limits(send, monkeypatch):
    monkeypatch.setattr(app, "MAX_BODY_BYTES", 100)
    assert complete(send, prompt="a" * 100).getresponse().status == 413
    assert send("POST", "/v1/completions", iter([b" " * 60] * 2)).getresponse().status == 413
    monkeypatch.setattr(app, "MAX_BODY_SECONDS", 0.01)
    assert send("POST", "/v1/completions", headers={"Content-Length": "9"}).getresponse().status == 408


@pytest.mark.parametrize(("address", "warned"), [("127.0.0.1", 0), ("::1", 0), ("0.0.0.0", 1), ("::", 1)])
def test_a_wider_address_gets_a_warning(caplog, address, warned):
    warn_if_exposed(address)
    assert caplog.text.count("not a loopback address") == warned
