"""This runs `pipe launch` on loopback, here or on a node in namespaces, and talks to it as a client would."""

import http.client
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from bench.support.namespaces import NamespaceNode

PATIENCE_SECONDS = 600


class Server:
    """A server is one `pipe launch`, or a llama-server. Making one waits until it listens."""

    def __init__(
        self,
        words: Sequence[str | Path],
        log: Path,
        node: NamespaceNode | None = None,
        environment: Mapping[str, str] | None = None,
        before: Sequence[str] = (),
        program: Sequence[str] = (sys.executable, "-m", "launch", "launch"),
    ) -> None:
        """Starts it with these arguments. `before` is a command that runs it, such as prlimit."""
        self._log, self._node = log, node
        command = [*before, *program, *map(str, words), "--port", "0"]
        with log.open("w") as errors:
            self.child = subprocess.Popen(
                node.command(command) if node else command,
                env=node.environment if node else environment,
                stdin=subprocess.DEVNULL,
                stderr=errors,
            )
        try:
            self.port = int(self.await_log(r"listening on http://[\d.]+:(\d+)")[1])
        except BaseException:
            self.close()
            raise

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def process(self) -> psutil.Process:
        """Returns the server's own process. nsenter forks to enter a node."""
        root = psutil.Process(self.child.pid)
        return root.children()[0] if self._node else root

    def await_log(self, pattern: str, start: int = 0) -> re.Match[str]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            has_ended = self.child.poll() is not None
            if found := re.search(pattern, self.log[start:]):
                return found
            if has_ended or time.monotonic() > deadline:
                raise RuntimeError(f"the server's log never had {pattern!r}:\n{self.log[-4000:]}")
            time.sleep(0.05)

    def connect(self) -> socket.socket:
        connection = self._node.new_socket() if self._node else socket.socket()
        connection.settimeout(PATIENCE_SECONDS)
        connection.connect(("127.0.0.1", self.port))
        return connection

    @contextmanager
    def request(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1")) as connection:
            connection.sock = self.connect()
            content = None if body is None else json.dumps(body, ensure_ascii=False).encode()
            connection.request("GET" if body is None else "POST", path, content)
            with connection.getresponse() as response:
                yield response

    def ask(self, path: str, body: object = None) -> tuple[int, str]:
        with self.request(path, body) as response:
            return response.status, response.read().decode()

    def stream(self, prompt: str, count: int, **fields: Any) -> Iterator[tuple[int, float]]:
        """Yields the id and the log-probability of each of `count` sampled tokens. Raises on any error."""
        body = {"prompt": prompt, "n_predict": count, "ignore_eos": True, "seed": 1, "temperature": 1}
        with self.request("/completion", body | {"stream": True, "n_probs": 1} | fields) as response:
            if response.status != 200:
                raise Refused(response.status, response.read().decode())
            for line in response:
                event = json.loads(line[6:]) if line.startswith(b"data: ") else {}
                if "error" in event:
                    raise RuntimeError(event["error"]["message"])
                yield from (
                    (each["id"], each["logprob"]) for each in event.get("completion_probabilities", ())
                )

    def close(self) -> None:
        if self.child.poll() is None:
            with suppress(psutil.Error, IndexError):
                self.process.terminate()
        self.child.wait()


class Refused(RuntimeError):
    """The server answered a request with an error's status."""
