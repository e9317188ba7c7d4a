"""This holds a chat in the terminal."""

import logging
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from launch.cli.console import report_speed, show
from launch.frontend.generation import BlockingGeneration
from launch.frontend.options import GenerationOptions, PreparedRequest
from launch.frontend.processor import Processor
from launch.frontend.startup import run_plan
from pipe.errors import InputError
from pipe.text.tokenizer.tokenizer import TooManyTokens

Message = dict[str, str]

HISTORY = "PIPE_HISTORY"  # the file; empty keeps none
MOST_HISTORY_BYTES = 1 << 20
HELP = '''\
/clear         forget the conversation
/system TEXT   set the system message; without TEXT, drop it
/exit, /bye    leave, as Ctrl-D does
/help          show this

Enter sends, and a paste is one message. For more lines, press Alt-Enter, end a line with \\, or put the
text between two """. Up and Ctrl-R recall earlier messages. Ctrl-C stops an answer. A message that
would read as a command starts with a space.'''

_COMMAND = re.compile(r"(/[a-z]+|/\?)(?:\s+(.*))?", re.DOTALL)
_QUOTES = '"""'

log = logging.getLogger("pipe")


def chat(model: Processor, system: list[Message], options: GenerationOptions) -> None:
    model.chat([*system, {"role": "user", "content": "Hi"}], options)  # finds faults before the load
    turns: list[Message] = []
    with run_plan(model.plan, model.checkpoint) as coordinator:
        editor = line_editor()
        log.info("/help shows the commands and keys. Ctrl-D leaves.")
        while True:
            command, text = read_message(editor)
            if command in ("/exit", "/bye"):
                return
            if command == "/clear":
                turns = []
            elif command == "/system":
                system = [{"role": "system", "content": text}] if text else []
            elif command in ("/help", "/?"):
                print(HELP, file=sys.stderr)
            elif command:
                log.error(
                    "there is no command %s; see /help. To send it as text, start with a space", command
                )
            elif text:
                try:
                    turns, prepared = _fit(
                        model, system, [*turns, {"role": "user", "content": text}], options
                    )
                except InputError as error:
                    log.error("%s", error)
                    continue
                generation = BlockingGeneration(coordinator, prepared)
                with suppress(KeyboardInterrupt):
                    show(generation)
                turns.append({"role": "assistant", "content": generation.text})
                report_speed(generation, model.plan.context)


def line_editor() -> PromptSession[str]:
    keys = KeyBindings()

    @keys.add("enter")
    def send_or_go_on(event: KeyPressEvent) -> None:
        buffer, text = event.current_buffer, event.current_buffer.text
        is_quoted = text.removeprefix("/system ").startswith(_QUOTES) and text.count(_QUOTES) == 1
        # Keys that are already waiting were pasted: during an answer, or in a terminal that marks no paste.
        waiting = event.key_processor.input_queue
        is_pasted = any(key.data.strip() for key in waiting if key.key != Keys.CPRResponse)
        if is_quoted or (is_pasted and not _COMMAND.fullmatch(text)):
            buffer.insert_text("\n")
        elif buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab")
    def add_tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return PromptSession(
        "> ",
        multiline=True,
        prompt_continuation=". ",
        key_bindings=keys,
        history=_history(),
        output=create_output(always_prefer_tty=True),  # under `pipe run | tee`, only answers are piped
    )


def read_message(editor: PromptSession[str]) -> tuple[str | None, str]:
    """Returns a command and its argument, or None and a message."""
    try:
        typed = editor.prompt()
    except KeyboardInterrupt:
        if not editor.default_buffer.text:
            raise
        return None, ""
    except EOFError:
        return "/exit", ""
    if re.search("[\ud800-\udfff]", typed):
        log.error("that message is not %s text", sys.stdin.encoding)
        return None, ""
    if command := _COMMAND.fullmatch(typed.rstrip()):
        return command[1], _unquoted(command[2] or "")
    return None, _unquoted(typed)


def _unquoted(text: str) -> str:
    if quoted := re.fullmatch(rf"{_QUOTES}((?:(?!{_QUOTES}).)*){_QUOTES}\s*", text, re.DOTALL):
        text = quoted[1]
    # The indentation of a first line belongs to code with more lines.
    return text.strip("\n").rstrip() if "\n" in text.strip() else text.strip()


class _PrivateHistory(FileHistory):
    """This history is for its owner's eyes alone, and a disk that refuses it does not end the chat."""

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):
            Path(os.fsdecode(self.filename)).touch(mode=0o600)
            super().store_string(string)


def _history() -> History:
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    if not (name := os.environ.get(HISTORY, str(state / "pipe" / "history"))):
        return InMemoryHistory()
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        if len(content := path.read_bytes()) > MOST_HISTORY_BYTES:
            path.write_bytes(content[-MOST_HISTORY_BYTES // 2 :].partition(b"\n\n")[2])
    except OSError as error:
        log.warning("%s: %s, so the history ends with this chat", path, error.strerror)
        return InMemoryHistory()
    return _PrivateHistory(path)


def _fit(
    model: Processor, system: list[Message], turns: list[Message], options: GenerationOptions
) -> tuple[list[Message], PreparedRequest]:
    """Leaves out the oldest exchanges until there is room for an answer, and prepares the rest."""
    room = model.plan.context // 4 + 1
    if options.max_tokens and options.max_tokens > 0:
        room = min(room, options.max_tokens)
    first, context, template = 0, model.plan.context, model.template
    while first + 1 < len(turns):
        prompt = model.prompt(system + turns[first:], options)
        with suppress(TooManyTokens):
            if len(template.encode(prompt, at_most=context)) + room <= context:
                break
        first += 2
    prepared = model.chat(system + turns[first:], options)
    if first:
        log.warning("the context is full, so the oldest %d exchange(s) are forgotten", first // 2)
    return turns[first:], prepared
