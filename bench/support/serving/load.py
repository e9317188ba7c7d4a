"""This puts a steady load on a server, and checks every answer."""

import http.client
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bench.support.serving.server import PATIENCE_SECONDS, Refused, Server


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
