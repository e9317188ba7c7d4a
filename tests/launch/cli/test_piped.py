"""Standard input beside -p and -f."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from launch.cli import input
from launch.cli.input import exact_text, joined_text


@pytest.fixture
def stdin(monkeypatch):
    """Makes a descriptor standard input. This process stands in for the parent that holds it open."""
    monkeypatch.setattr(os, "getppid", os.getpid)
    monkeypatch.setattr(input, "OWN_PIPE_SECONDS", 0.01)
    with ExitStack() as stack:
        yield lambda source: monkeypatch.setattr(sys, "stdin", stack.enter_context(open(source)))  # noqa: PTH123


def holding(content):
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    return reader


def test_run_uses_both_texts(pipe, smol, stdin):
    stdin(holding(b"1,\r\n"))
    report = json.loads(pipe("run", smol, "-c", 64, "-n", 1, "--json", "--raw", "-p", "2,").out)
    assert report["prompt_tokens"] == [33, 28, 1116, 34, 28]  # "1,\n\n2,"


def test_a_file_goes_with_piped_text_but_not_with_itself(stdin, tmp_path):
    (file := tmp_path / "question").write_text("Why?\n")
    stdin(holding(b"text"))
    assert joined_text(None, str(file)) == "text\n\nWhy?"
    stdin(file)
    assert joined_text(None, str(file)) == "Why?"
    assert joined_text("Well?", None) == "Why?\n\nWell?"


def test_a_file_that_a_loop_is_reading_is_left_alone(stdin, tmp_path):
    (tmp_path / "list").write_text("one\ntwo\n")
    stdin(tmp_path / "list")
    os.read(sys.stdin.fileno(), 4)
    assert (joined_text("one", None), os.read(sys.stdin.fileno(), 9)) == ("one", b"two\n")


@pytest.mark.parametrize("ends", [os.pipe, lambda: [end.detach() for end in socket.socketpair()]])
def test_an_idle_pipe_is_not_waited_for_and_late_text_is_reported(stdin, ends, caplog, pipe):
    reader, writer = ends()
    stdin(reader)
    assert joined_text("Hi", None) == "Hi"
    input.warn_of_late_text()
    assert "too late" not in caplog.text
    os.write(writer, b"late")
    input.warn_of_late_text()
    assert "too late" in caplog.text
    os.close(writer)


def test_a_slow_producer_is_waited_for(stdin, monkeypatch):
    monkeypatch.setattr(input, "NOTICE_SECONDS", 0)
    with subprocess.Popen(
        ["sh", "-c", "sleep 0.2; echo one; sleep 0.1; echo two"], stdout=subprocess.PIPE
    ) as sh:
        stdin(os.dup(sh.stdout.fileno()))
        assert joined_text("Hi", None) == "one\ntwo\n\nHi"


def test_a_pipe_that_does_not_block_is_read_to_its_end(stdin):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    stdin(reader)
    os.write(writer, b"one ")
    threading.Timer(0.05, lambda: (os.write(writer, b"two"), os.close(writer))).start()
    assert joined_text(None, None) == "one two"


def test_the_unreadable_input_of_nohup_is_no_error(stdin):
    stdin(os.open(os.devnull, os.O_WRONLY))
    assert joined_text("Hi", None) == "Hi"


def test_tokenize_refuses_two_texts(pipe, smol, stdin):
    stdin(holding(b"text"))
    status, _, err = pipe("tokenize", smol, "-p", "Hi")
    assert status == 2 and "both -p and standard input" in err
    stdin(holding(b""))
    assert pipe("tokenize", smol, "-p", "Hi").status == 0


def test_tokenize_leaves_a_loop_its_input(stdin, monkeypatch):
    stdin(holding(b"two\n"))
    with subprocess.Popen(["sleep", "60"], stdin=sys.stdin) as loop:
        try:
            monkeypatch.setattr(os, "getppid", lambda: loop.pid)
            assert (exact_text("one", None), os.read(sys.stdin.fileno(), 9)) == ("one", b"two\n")
        finally:
            loop.kill()


@pytest.mark.parametrize("words", [("a.gguf", "Why", "not?"), ("Why is it blue?",)])
def test_a_question_in_the_wrong_place_gets_a_hint(pipe, words):
    status, _, err = pipe("run", *words)
    assert status == 2 and "goes after -p" in err
