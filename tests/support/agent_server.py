"""A server whose mock model writes a script in Qwen's format, and a plain client for it."""

import json
from contextlib import contextmanager

from launch.frontend.options import GenerationOptions
from launch.server.auth import Access
from launch.server.service import Service
from tests.support.serving import Script, served

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(name="weather", **arguments):
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{written}</function>\n</tool_call>"


def events_in(stream):
    """Returns the data of each event, whose name must be its type."""
    events = []
    for lines in (text.split("\n") for text in stream.split("\n\n")[:-1] if text != ":"):
        events.append(json.loads(lines[-1].removeprefix("data: ")))
        assert lines[:-1] == ([f"event: {events[-1]['type']}"] if "type" in events[-1] else [])
    return events


class AgentServer:
    def __init__(self, service, send):
        self.service, self.send, self.script = service, send, service.coordinator

    @property
    def prompt(self):
        return self.service.spell(self.script.request.prompt)

    def ask(self, path, body=None, *texts, method="POST", status=200, key=""):
        """Returns the reply's JSON, or its events."""
        self.script.texts = texts or ["Hm.\n</think>\n\nYes"]
        response = self.send(method, path, body, headers={"x-api-key": key}).getresponse()
        content = response.read().decode()
        assert response.status == status, content
        is_stream = response.headers["content-type"].startswith("text/event-stream")
        return events_in(content.removesuffix("data: [DONE]\n\n")) if is_stream else json.loads(content)


@contextmanager
def agent_server(model, keys=(), **defaults):
    service = Service(model, "m", GenerationOptions(**defaults), len(keys))
    service.coordinator = Script(model.tokenizer)
    with served(service, Access(keys)) as send:
        yield AgentServer(service, send)
