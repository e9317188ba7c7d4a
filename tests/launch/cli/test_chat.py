"""The chat's line editor, fed the bytes that a terminal sends."""

import asyncio

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from launch.cli import chat

CODE = "Fix this code:\ndef f(x):\n\treturn x +"
UP, ALT_ENTER, CTRL_C = "\x1b[A", "\x1b\r", "\x03"


@pytest.fixture
def typed(tmp_path, monkeypatch):
    """Starts a chat, and returns the first thing that it reads. Each part is typed after a pause."""
    monkeypatch.delenv(chat.HISTORY, raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(chat, "create_output", lambda **_: DummyOutput())

    def read(*parts):
        with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
            editor = chat.line_editor()

            async def type_all():
                for part in parts:
                    await asyncio.sleep(0.02)
                    keyboard.send_text(part)
                await asyncio.sleep(10)
                editor.app.exit(exception=TimeoutError("nothing was sent"))

            editor.app.pre_run_callables.append(lambda: editor.app.create_background_task(type_all()))
            return chat.read_message(editor)

    return read


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([f"\x1b[200~{CODE.replace(chr(10), chr(13))}\r\x1b[201~", "\r"], CODE),
        ([CODE.replace("\n", "\r"), "\r"], CODE),  # a terminal that marks no paste
        ([f"{CODE}\n"], CODE),  # pasted during an answer
        (["\x1b[200~    a\r    b\x1b[201~", "\r"], "    a\n    b"),
        (["a\\\r", "b\r"], "a\nb"),
        ([f"a{ALT_ENTER}", "b\r"], "a\nb"),
        (['"""a\r', "\r", 'b"""\r'], "a\n\nb"),
        (['"""Doc.""" is wrong; write """Doc"""\r'], '"""Doc.""" is wrong; write """Doc"""'),
        (['"""Doc.""" is what?\r'], '"""Doc.""" is what?'),
        (["/etc/hosts is what?\r"], "/etc/hosts is what?"),
        ([" /help\r"], "/help"),
        ([f"half a thought{CTRL_C}"], ""),
    ],
)
def test_what_makes_one_message(typed, parts, message):
    assert typed(*parts) == (None, message)


def test_commands(typed):
    assert typed("/system Be brief.\r") == ("/system", "Be brief.")
    assert typed("\x04") == ("/exit", "")
    with pytest.raises(KeyboardInterrupt):
        typed(CTRL_C)


def test_the_history_lasts_and_is_private_and_bounded(typed, tmp_path, monkeypatch):
    monkeypatch.setattr(chat, "MOST_HISTORY_BYTES", 300)
    for text in (*["old " * 20] * 8, CODE):
        typed(f"{text}\n")
    assert typed(UP, "\r") == (None, CODE)
    status = (file := tmp_path / "pipe/history").stat()
    assert (status.st_mode & 0o777, status.st_size < 450) == (0o600, True)
    monkeypatch.setenv(chat.HISTORY, "")
    typed("secret\r")
    assert "secret" not in file.read_text()
    monkeypatch.setenv(chat.HISTORY, str(file / "below-a-file"))
    assert typed("still works\r") == (None, "still works")
