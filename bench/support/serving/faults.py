"""These are the faults that a server must outlast. Each returns once its cause has passed."""

import random
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from bench.support.namespaces import NamespaceNode
from bench.support.serving.server import PATIENCE_SECONDS, Server

BACK = "the pipeline is back"
_IDLE_CONNECTIONS = 400


def titled(processes: list[psutil.Process], words: str) -> list[psutil.Process]:
    """Returns those whose title, program or script holds the words, oldest first."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            command = process.cmdline()
            if words in " ".join(command[:4] if command and "python" in command[0] else command[:1]):
                found.append(process)
    return sorted(found, key=lambda process: (process.create_time(), process.pid))


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the server hangs")
        time.sleep(0.05)


class Faults:
    """These strike one server, which may run on `nodes` and reads its `model`."""

    def __init__(self, server: Server, model: Path, nodes: list[NamespaceNode], dice: random.Random) -> None:
        self._server, self._model, self._nodes, self._dice = server, model, nodes, dice

    def processes(self, words: str) -> list[psutil.Process]:
        on_nodes = [process for node in self._nodes for process in node.processes()]
        return titled(on_nodes or self._server.process.children(recursive=True), words)

    def kill(self, words: str) -> None:
        self._breaking(self._dice.choice(self.processes(words)).kill)

    def stop_a_stage(self) -> None:
        self._breaking(self._dice.choice(self.processes("ray::StageActor")).suspend)

    def kill_a_stage_twice(self) -> None:
        """Kills another as soon as the restart has made one."""

        def strike() -> None:
            (old := self.processes("ray::StageActor"))[0].kill()
            wait_until(lambda: set(self.processes("ray::StageActor")) - set(old))
            with suppress(psutil.Error):
                (set(self.processes("ray::StageActor")) - set(old)).pop().kill()

        self._breaking(strike)

    def remove_rays_folder(self) -> None:
        shutil.rmtree(self.processes("actors.supervisor.reaper")[0].cwd(), ignore_errors=True)
        self.kill("ray::StageActor")

    def kill_the_template(self) -> None:
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        for process in self.processes("jinja_worker"):
            process.kill()
        self._expect({200}, "/v1/chat/completions", chat)

    def touch_the_model(self) -> None:
        self._model.touch()

    def replace_the_model(self) -> None:
        Path(shutil.copy(self._model, self._model.with_suffix(".new"))).replace(self._model)

    def hold_connections(self) -> None:
        with ExitStack() as held:
            for _ in range(_IDLE_CONNECTIONS):
                held.enter_context(self._server.connect())
            self._expect({200}, "/health")
            self.kill("ray::StageActor")

    def send_garbage(self) -> None:
        for _ in range(200):
            with self._server.connect() as connection:
                connection.sendall(self._dice.randbytes(100) + b"\r\n\r\n")

    def send_large_bodies(self) -> None:
        chat = {"messages": [{"role": "user", "content": "word " * 600_000}]}
        with ThreadPoolExecutor(16) as clients:
            list(
                clients.map(lambda _: self._expect({400, 413, 429}, "/v1/chat/completions", chat), range(16))
            )

    def pull_the_cable(self, seconds: float) -> None:
        """Pulls the last node's. Ray ends a node that it has given up, so that gets a new `ray start`."""
        node = self._nodes[-1]
        node.set_cable(False)
        time.sleep(seconds)
        node.set_cable(True)

        def is_in_use() -> bool:
            if not node.raylets:
                node.start_ray()
            return self._server.ask("/health")[0] == 200 and bool(node.processes("ray::StageActor"))

        wait_until(is_in_use)

    def restart_a_node(self, wait_for: str) -> None:
        """Kills the last node's raylet, and starts it again once the server has logged those words."""
        node, logged = self._nodes[-1], len(self._server.log)
        node.raylets[0].kill()
        self._server.await_log(wait_for, logged)
        logged = len(self._server.log)
        node.start_ray()
        self._server.await_log(BACK, logged)

    def _breaking(self, strike: Callable[[], None]) -> None:
        logged = len(self._server.log)
        strike()
        self._server.await_log(BACK, logged)
        wait_until(lambda: self._server.ask("/health")[0] == 200)

    def _expect(self, statuses: set[int], path: str, body: object = None) -> None:
        status, text = self._server.ask(path, body)
        if status not in statuses:
            raise RuntimeError(f"{path} answered {status}: {text[:300]}")
