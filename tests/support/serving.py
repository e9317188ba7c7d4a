"""A server in this process, over a mock engine that the test drives."""

import http.client
import json
import queue
import socket
import threading
from contextlib import contextmanager

import openai

from launch.server.app import make_app
from launch.server.auth import Access
from launch.server.hosting import listen, serving
from pipe.protocol.request import Prefill, Token, is_allowed

PATIENCE = 60


class MockJob:
    def __init__(self, request, listener, on_prefill, on_progress=None):
        self.request, self.send, self._on_prefill = request, listener, on_prefill
        self.on_progress = on_progress
        self.cancelled = threading.Event()

    def answer(self, tokens, finish="length", cached=0):
        self._on_prefill(Prefill(cached, 0.0, 1.0, []))
        for number, token in enumerate(tokens, 1):
            self.send(Token(token, -1.0, [], finish if number == len(tokens) else None, float(number)))


class MockEngine:
    def __init__(self):
        self.failure = self.outage = None
        self._jobs = queue.SimpleQueue()

    def submit(self, request, listener, on_prefill, on_progress):
        self._jobs.put(job := MockJob(request, listener, on_prefill, on_progress))
        return job.cancelled.set

    def has_job(self):
        return not self._jobs.empty()

    def next_job(self):
        return self._jobs.get(timeout=PATIENCE)


class ScriptedEngine:
    """A mock engine that answers each request at once with `text`, and keeps the last one."""

    def __init__(self, tokenizer, text="Yes"):
        self.failure = self.outage = self.request = None
        self.text, self._tokenizer = text, tokenizer

    @property
    def prompt(self):
        return self._tokenizer.decode(self.request.prompt, special=True)

    def submit(self, request, listener, on_prefill, on_progress):
        self.request = request
        tokens = [*self._tokenizer.encode(self.text), self._tokenizer.eos]
        MockJob(request, listener, on_prefill).answer(tokens, "stop")
        return lambda: None


class Script:
    """Writes its texts, turning to the next where a token is banned. It takes any token that is forced."""

    failure = outage = None

    def __init__(self, tokenizer):
        self.texts, self._tokenizer = [], tokenizer
        self.request = None

    def submit(self, request, listener, on_prefill, on_progress):
        self.request = request
        tokens, constraint, eos = [], request.constraint, self._tokenizer.eos
        for text in self.texts:
            for token in [*self._tokenizer.encode(text, parse_special=True), eos]:
                if constraint and not is_allowed(constraint.mask(), token):
                    while (bits := int.from_bytes(constraint.mask(), "little")).bit_count() == 1:
                        tokens.append(bits.bit_length() - 1)
                        constraint.advance(tokens[-1])
                    break
                tokens.append(token)
                if constraint and token != eos:
                    constraint.advance(token)
        MockJob(request, listener, on_prefill).answer(tokens, "stop" if tokens[-1] == eos else "length")
        return lambda: None


def openai_client(send, key="unused"):
    http = openai.DefaultHttpxClient(verify=False)  # loading certificates takes longer than most tests
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{send.port}/v1", api_key=key, max_retries=0, http_client=http
    )


@contextmanager
def served(service, access=None):
    """Gives a function that sends a request, and returns its connection."""
    connections = []

    def send(method, path, body=None, **options):
        connections.append(http.client.HTTPConnection(*listener.getsockname(), timeout=PATIENCE))
        connections[-1].request(method, path, json.dumps(body) if isinstance(body, dict) else body, **options)
        return connections[-1]

    app = make_app(service, access or Access())
    with listen("127.0.0.1", 0) as listener, serving(app, listener, service.most_connections):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 14)  # quick to fill
        send.port = listener.getsockname()[1]
        try:
            yield send
        finally:
            for connection in connections:
                connection.close()
