"""However the `pipe` command ends, it leaves no process, shared memory or temporary file behind."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models.tiny import write_tiny
from tests.support.process_tree import DEADLINE_SECONDS, Tree, wait_for

ROOT = Path(__file__).parents[2]
CONTEXT = 65536  # takes minutes to fill


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny(tmp_path_factory.mktemp("cleanup"), context=CONTEXT))


class Command:
    def __init__(self, folder, arguments):
        self.temporary, self._out, self._err = folder / "tmp", folder / "out", folder / "err"
        self.temporary.mkdir()
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "launch", *arguments],
                cwd=ROOT,
                env=os.environ | {"TMPDIR": str(self.temporary)},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                # A shell starts background jobs with SIGINT ignored, and that is inherited.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.tree = Tree(self.process.pid)
        self._shared_memory = set()

    out = property(lambda self: self._out.read_text())
    err = property(lambda self: self._err.read_text())

    def until(self, condition, what):
        def check():
            assert self.process.poll() is None, self.err
            return condition()

        found = wait_for(check, what)
        self._shared_memory |= self.tree.shared_memory_files()
        assert list(self.temporary.iterdir()), "Ray's files are somewhere else"
        return found

    def until_running(self, name):
        return self.until(lambda: self.tree.named(name), name)

    def ends_cleanly(self):
        status = self.process.wait(DEADLINE_SECONDS)
        wait_for(lambda: not self.tree.living(), "every process to end")
        assert not list(self.temporary.iterdir())
        assert not [path for path in self._shared_memory if Path(path).exists()]
        assert "Traceback" not in self.err
        return status


@pytest.fixture
def start(model, tmp_path):
    commands = []

    def start(verb, *flags):
        common = ["--devices", "cpu", "--runtime", "ray", "-t", "1", "-c", str(CONTEXT)]
        commands.append(Command(tmp_path, [verb, model, *common, *flags]))
        return commands[-1]

    yield start
    for command in commands:
        command.tree.kill()
        command.process.kill()
        command.process.wait()


@pytest.fixture
def endless(start):
    return start("run", "--raw", "-p", "Once upon a time", "--ignore-eos", "-n", str(CONTEXT - 100))


STOPS = {
    "ctrl-c": lambda pid: os.killpg(pid, signal.SIGINT),
    "sigterm": lambda pid: os.kill(pid, signal.SIGTERM),
    "kill-9": lambda pid: os.kill(pid, signal.SIGKILL),
    "kill-9-group": lambda pid: os.killpg(pid, signal.SIGKILL),
}


def test_normal_exit(start):
    command = start("run", "--raw", "-p", "Hello", "-n", "4", "--ignore-eos", "--json")
    command.until_running("raylet")
    assert command.ends_cleanly() == 0
    assert len(json.loads(command.out)["tokens"]) == 4


@pytest.mark.parametrize("stop", ["ctrl-c", "kill-9"])
def test_stopped_while_streaming(stop, endless):
    endless.until(lambda: endless.out, "the first token")
    STOPS[stop](endless.process.pid)
    endless.ends_cleanly()


@pytest.mark.parametrize(("stop", "newest"), [("sigterm", "raylet"), ("kill-9-group", "gcs_server")])
def test_stopped_while_starting(stop, newest, endless):
    endless.until_running(newest)
    STOPS[stop](endless.process.pid)
    endless.ends_cleanly()


def kill(command, victim):
    if victim in ("reaper", "head"):  # the head is the reaper's fork, under the same name
        [reaper] = [
            child for child in command.tree.root.children() if "actors.supervisor.reaper" in child.cmdline()
        ]
        head = next(child for child in reaper.children() if "actors.supervisor.reaper" in child.cmdline())
        (reaper if victim == "reaper" else head).kill()
    else:
        command.until_running(victim)[0].kill()


@pytest.mark.parametrize("victim", ["reaper", "raylet"])
def test_a_process_is_killed_while_streaming(victim, endless):
    endless.until(lambda: endless.out, "the first token")
    before = set(endless.tree.living())
    kill(endless, victim)
    endless.until(lambda: "the pipeline is back" in endless.err, "the recovery")
    assert "died" in endless.err and not before & set(endless.tree.living())
    endless.process.terminate()
    assert endless.ends_cleanly() == 128 + signal.SIGTERM


@pytest.mark.parametrize("victim", ["head", "gcs_server"])
def test_a_process_is_killed_while_starting(victim, endless):
    endless.until_running("gcs_server")
    kill(endless, victim)
    assert endless.ends_cleanly() == 1
    assert "died" in endless.err
