"""This runs `pipe launch` on loopback, here or on a node in namespaces, and talks to it as a client would."""

import http.client
import json
import re
import socket
import subprocess
import sys
import threading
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


class Load:
    """This keeps a few streams going, and compares each with the one that the undisturbed server gave."""

    def __init__(self, server: Server, prompts: Sequence[str], tokens: int, pause: float = 0) -> None:
        self.exact = self.tokens = 0
        self.wrong: list[str] = []
        self._open: set[str] = set()
        self._server, self._count, self._pause = server, tokens, pause
        self._expected = {prompt: list(server.stream(prompt, tokens)) for prompt in prompts}
        self._stopped, self._resting = threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=self._repeat, args=[each], daemon=True) for each in prompts]
        for thread in self._threads:
            thread.start()

    def await_progress(self) -> None:
        """Returns once more tokens have come than can have been under way."""
        wanted, deadline = self.tokens + 4 * len(self._threads), time.monotonic() + PATIENCE_SECONDS
        while self.tokens < wanted:
            if self._server.child.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"no more tokens come:\n{self._server.log[-4000:]}")
            time.sleep(0.02)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Starts no new stream within the block."""
        with self._resting:
            yield

    def await_rest(self) -> None:
        while self._open:
            time.sleep(0.02)

    def close(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, prompt: str) -> None:
        while not self._stopped.wait(self._pause) and self._server.child.poll() is None:
            with self._resting:
                got = []
                self._open.add(prompt)
            try:
                for token in self._server.stream(prompt, self._count):
                    got.append(token)
                    self.tokens += 1
            except (OSError, RuntimeError, http.client.HTTPException) as error:
                if not (isinstance(error, Refused) and error.args[0] == 429):  # which asks for another try
                    self.wrong.append(repr(error))
                time.sleep(1)
            else:
                self.exact += got == self._expected[prompt]
                self.wrong += [] if got == self._expected[prompt] else [f"other tokens for {prompt!r}"]
            self._open.remove(prompt)
