"""The `pipe` command as a process of its own."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from pipe.formats.locate import open_model
from tests.support.process_tree import DEADLINE_SECONDS

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France? Answer in one word."
ENDLESS = ("--raw", "-p", "1, 2, 3,", "--ignore-eos")


@pytest.fixture(scope="module", autouse=True)
def converted():
    open_model(MODEL)


@contextmanager
def started(*arguments, **streams):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-m", "launch", *arguments],
        cwd=ROOT,
        text=True,
        # A shell starts background jobs with SIGINT ignored, and that is inherited.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes | streams,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def succeed(*arguments, stdin=""):
    with started(*arguments) as process:
        out, err = process.communicate(stdin, DEADLINE_SECONDS)
    assert process.returncode == 0, err
    return out, err


def imported(err):
    return set(re.findall(r"^import time:.*\| +(\w+)", err, re.MULTILINE))


def test_help_imports_nothing_slow(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    out, err = succeed("--help")
    assert "tokenize" in out and "argparse" in imported(err)
    assert not imported(err) & {"numpy", "tokenizers", "torch", "ray", "starlette"}


def test_run_streams_an_answer_without_slow_imports(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    out, err = succeed("run", MODEL, "--temp", "0", "-c", "256", "-n", "16", stdin=QUESTION + "\r\n")
    assert "Paris" in out and out == out.strip() + "\n"
    assert "instruction set" in err and re.search(r"answer: \d+ token\(s\), [\d.]+ tokens/s", err)
    assert "numpy" in imported(err)
    assert not imported(err) & {"torch", "ray", "starlette", "llguidance"}
    assert "huggingface_hub.utils" not in err  # its constants are quick


def test_json_is_the_same_from_ray_and_from_one_process():
    flags = ("--raw", "-p", "1, 2,", "-n", "6", "-s", "7", "-c", "256", "--json")
    local, ray = (
        json.loads(succeed("run", "-m", MODEL, *flags, "--devices", devices)[0])
        for devices in ("cpu", "cpu,cpu")
    )
    assert all(ray["timings"][key] > 0 for key in ("load_s", "prompt_per_second", "predicted_per_second"))
    del local["timings"], ray["timings"]
    assert local == ray
    assert ray["prompt_tokens"] == [33, 28, 216, 34, 28]
    assert len(ray["tokens"]) == len(ray["logprobs"]) == 6 and max(ray["logprobs"]) < 0


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_an_answer_quietly(number, status):
    with started("run", MODEL, *ENDLESS) as process:
        assert process.stdout.read(1)
        process.send_signal(number)
        _, err = process.communicate(timeout=DEADLINE_SECONDS)
    assert process.returncode == status and "Traceback" not in err


def test_a_closed_pipe_is_quiet():
    with started("run", MODEL, *ENDLESS) as process:
        process.stdout.close()
        assert process.wait(DEADLINE_SECONDS) == 141
        assert "Broken" not in process.stderr.read()


def test_terminal_chat(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPE_HISTORY", str(tmp_path / "history"))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    asking = b"\x1b[?2004h"  # the editor turns bracketed paste on
    ours, theirs = pty.openpty()

    def read_until(marker):
        seen = b""
        while marker not in seen:
            assert select.select([ours], [], [], DEADLINE_SECONDS)[0], seen
            seen += os.read(ours, 4096)
        return seen.decode()

    def say(line, until=asking):
        os.write(ours, line.encode() + b"\r")
        return read_until(until)

    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with started("run", MODEL, "--temp", "0", "-c", "128", **terminal) as process:
        os.close(theirs)
        read_until(asking)
        assert "Paris" in say(QUESTION)
        assert "leaves no room" in say("word " * 150)
        assert "Tokyo" in say("And that of Japan?")  # the refusal lost nothing
        assert "context of 128 tokens is full" in say("Write a very long story about a dragon.")
        reply = say(QUESTION)
        assert "forgotten" in reply and "Paris" in reply
        say("/clear")
        assert "no command /save" in say("/save x") and "/system" in say("/help")
        say("Write a very long story about a dragon.", until=b" the ")
        process.send_signal(signal.SIGINT)
        assert "is full" not in read_until(asking)
        assert "Paris" in say(QUESTION)
        os.write(ours, b"/bye\r")
        assert process.wait(DEADLINE_SECONDS) == 0
    os.close(ours)


def test_a_program_that_never_closes_its_pipeline_still_ends():
    program = f"import launch; launch.start({MODEL!r}, context=512).generate('Hi', ignore_eos=True)"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, timeout=DEADLINE_SECONDS
    )
    assert done.returncode == 0 and b"Traceback" not in done.stderr
