"""The question after MODEL, files of flags, and completion."""

import os
import subprocess
import sys

import pytest

from launch.cli.flags.file import MAX_BYTES, words_in
from launch.cli.parser import parse_arguments
from pipe.errors import InputError

FLAGS = """\
# The server
-m 'my model.gguf' -c 32k  # for agents
--api-key a#b \\
  -ot "blk\\.1\\..*exps=CPU" --alias ''
"""
WORDS = ["-m", "my model.gguf", "-c", "32k", "--api-key", "a#b", "-ot", r"blk\.1\..*exps=CPU", "--alias", ""]


@pytest.mark.parametrize(
    ("words", "model"),
    [
        (["a.gguf", "Why?"], "a.gguf"),
        (["a.gguf", "-n", "4", "Why?"], "a.gguf"),
        (["-m", "a.gguf", "Why?"], "a.gguf"),
        (["Why?", "-hf", "org/repo"], "hf://org/repo"),
        (["--plan", "saved.json", "Why?"], None),
    ],
)
def test_the_word_after_the_model_is_the_prompt(words, model):
    arguments = parse_arguments(["run", *words])
    assert (arguments.model, arguments.prompt) == (model, "Why?")
    with pytest.raises(InputError, match="-p or -f gives the prompt"):
        parse_arguments(["run", *words, "-p", "Hi"])


def test_a_second_model_or_a_mention_is_no_prompt():
    with pytest.raises(InputError, match="two models are named"):
        parse_arguments(["run", "a.gguf", "b.gguf"])
    with pytest.raises(InputError, match=r"no such file of flags.*goes after -p"):
        parse_arguments(["run", "a.gguf", "@bob said hi"])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_flags_reads_as_a_shell_would(tmp_path, encoding, newline):
    (file := tmp_path / "flags").write_text(FLAGS, encoding, newline=newline)
    assert words_in(str(file)) == WORDS


def test_a_later_flag_wins_and_a_value_is_never_a_file(tmp_path, monkeypatch):
    (file := tmp_path / "flags").write_text(FLAGS)
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "64")
    assert parse_arguments(["launch", f"@{file}"]).context == 32768
    arguments = parse_arguments(["launch", f"@{file}", "-c", "8", "--alias", f"@{file}"])
    assert (arguments.model, arguments.context, arguments.alias) == ("my model.gguf", 8, f"@{file}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-c 8\n--alias 'a", "line 2 opens a quote"),
        ("\u2013port 1", "line 1 has a word processor's"),
        ("--alias \u201ca b\u201d", "line 1 has a word processor's"),
        ("```\n-c 8\n```", "Markdown fence"),
        ("\n", "is empty"),
        ("@other", "may not name another"),
        ("--prot 1", "flags: there is no flag --prot"),
        ("--alias", "flags: --alias needs a value"),
        pytest.param("#" * (MAX_BYTES + 1), "too large", id="large"),
    ],
)
def test_a_bad_file_of_flags_is_refused(tmp_path, text, cause):
    (file := tmp_path / "flags").write_text(text)
    with pytest.raises(InputError, match=cause):
        parse_arguments(["launch", f"@{file}", "a.gguf"])


def test_bash_completes_commands_flags_values_and_models(pipe, tmp_path):
    (converted := tmp_path / "hub/org/repo").mkdir(parents=True)
    (converted / "Q8_0-v1.gguf").touch()
    (tmp_path / "original.gguf").touch()
    script = (
        pipe("completion", "bash").out
        + """
        pipe() { "$PYTHON" -m launch "$@"; }
        for COMP_LINE in "$@"; do
            COMP_POINT=${#COMP_LINE}
            $(complete -p pipe | grep -o '_python[a-z_]*') pipe
            echo "${COMPREPLY[@]}"
        done"""
    )
    lines = ["pipe per", "pipe plan --ram-s", "pipe run or"]
    variables = {
        "PYTHON": sys.executable,
        "PIPE_CACHE": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "none"),
    }
    done = subprocess.run(
        ["bash", "-c", script, "bash", *lines],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    completed = [line.split() for line in done.stdout.splitlines()]
    assert completed == [["perplexity"], ["--ram-speed"], ["org/repo:Q8_0", "original.gguf"]], done.stderr
