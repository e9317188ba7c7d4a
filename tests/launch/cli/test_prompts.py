import codecs

import pytest

from launch.cli.input import read_exactly, read_prompt
from pipe import progress
from pipe.errors import InputError

TEXT = "Grüße, 世界 🌍\n\n  second line"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "prompt.txt").write_bytes(content)
        return str(tmp_path / "prompt.txt")

    return save


@pytest.mark.parametrize("ending", ["", "\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", f"utf-{form}") for form in ("8", "16-le", "16-be", "32-le", "32-be"))],
)
def test_a_prompt_reads_the_same_however_it_was_saved(saved, mark, encoding, newline, ending):
    assert read_prompt(saved((mark + TEXT + ending).replace("\n", newline).encode(encoding))) == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("one\ncafé".encode("cp1252"), r"line 2 is not UTF-8 \(byte 0xE9\)"),
        (b"\x7fELF\2\1\1\0", "NUL bytes"),
        (b"a\0bc", "NUL bytes"),
        (b"\0a", "NUL bytes"),
        *(("hello".encode(f"utf-{kind}"), "NUL bytes") for kind in ("16-le", "16-be", "32-le", "32-be")),
        ("hello".encode("utf-16")[:-1], "not UTF-16"),
    ],
)
def test_bytes_that_are_not_text_are_refused(saved, content, cause):
    with pytest.raises(InputError, match=cause):
        read_prompt(saved(content))


@pytest.mark.parametrize("text", ["a", "é", "ab", "中"])
def test_a_prompt_may_be_shorter_than_a_mark(saved, text):
    assert read_prompt(saved(text.encode())) == text


def test_exact_reading_keeps_every_byte(saved):
    content = codecs.BOM_UTF8 + b"a\r\nb\r\0\n"
    assert read_exactly(saved(content)).encode() == content
    with pytest.raises(InputError, match=r"not UTF-8 \(byte 0xFF\); save it as UTF-8"):
        read_exactly(saved("hello".encode("utf-16")))


def test_a_long_prompt_shows_its_progress(pipe, smol, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_EVERY_SECONDS", 0)
    outcome = pipe("run", smol, "--raw", "-p", "a" + " a" * 63, "-ub", 16, "-n", 1, "-c", 128)
    shown = [line.split()[-1] for line in outcome.err.splitlines() if line.startswith("reading the prompt")]
    assert shown[-1] == "100%" and len(shown) > 1 and set(shown) <= {f"{n}%" for n in range(0, 101, 25)}
