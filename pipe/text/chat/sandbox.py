"""This module renders an untrusted Jinja template within limits.

Jinja's sandbox keeps a template away from Python's internals, but not from time and memory: one filter,
power or comparison can take any amount of both, inside C, where no thread can be interrupted. So templates
run in a small child process, and the kernel enforces the limits.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipe.errors import InputError, PipelineError
from pipe.units import format_size

MAX_TEMPLATE_CHARACTERS = 1 << 18
MAX_INPUT_BYTES = 16 << 20
MAX_OUTPUT_CHARACTERS = 8 << 20
MAX_MEMORY_BYTES = 256 << 20
_LEAST_MEMORY_BYTES = 32 << 20  # to import Jinja and compile a large template
# The largest real templates take about 2 s to compile on a slow core.
MAX_CPU_SECONDS = 5.0


class TemplateFault(InputError):
    """This is an error in a template's own code, as opposed to a refusal or a passed limit."""


class SandboxedTemplate:
    """This is a template that renders in a process of its own.

    Threads may share one. Its process starts at the first rendering, and again after a kill.
    """

    def __init__(self, source: str, most_bytes: int = MAX_MEMORY_BYTES) -> None:
        self._source, self._most_bytes = source, min(max(most_bytes, _LEAST_MEMORY_BYTES), MAX_MEMORY_BYTES)
        self._lock = threading.Lock()
        self._worker: _Worker | None = None

    def render(self, variables: Mapping[str, Any] | None) -> str:
        """Returns the rendered text. None for `variables` only compiles the template."""
        if len(self._source) > MAX_TEMPLATE_CHARACTERS:
            raise InputError(
                f"the chat template has {len(self._source):,} characters; "
                f"the limit is {MAX_TEMPLATE_CHARACTERS:,}"
            )
        request = _serialize(variables)
        with self._lock:
            try:
                reply = self._ask(request)
            except PipelineError:  # something else has killed the process
                reply = self._ask(request)
        if "error" in reply:
            kind = TemplateFault if reply["error"].startswith("failed:") else InputError
            raise kind(f"the chat template {reply['error']}")
        return reply["text"]

    def close(self) -> None:
        with self._lock:
            if self._worker is not None:
                self._worker.stop()

    def _ask(self, request: bytes) -> dict[str, str]:
        if self._worker is None or not self._worker.is_running():
            self._worker = _Worker(self._source, self._most_bytes)
        return self._worker.ask(request)


def check_template(source: str) -> None:
    with contextlib.closing(SandboxedTemplate(source)) as template:
        template.render(None)


class _Worker:
    def __init__(self, source: str, most_bytes: int) -> None:
        settings = {
            "source": source,
            "path": [str(folder) for folder in sys.path],
            "characters": MAX_OUTPUT_CHARACTERS,
            "memory": most_bytes,
            "seconds": MAX_CPU_SECONDS,
        }
        self._unsent = json.dumps(settings).encode() + b"\n"
        # Its own session keeps the terminal's Ctrl-C away from it.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("jinja_worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ
            | {"MALLOC_MMAP_THRESHOLD_": "131072"},  # or glibc keeps the longest prompt's memory
            start_new_session=True,
        )
        self.stop = weakref.finalize(self, _stop, self._process)

    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: bytes) -> dict[str, str]:
        assert self._process.stdin and self._process.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.writelines([self._unsent, request, b"\n"])
                self._process.stdin.flush()
            self._unsent = b""
            reply = self._process.stdout.readline()
        except BaseException:
            # After Ctrl-C, its answer would be taken for the next request's.
            self.stop()
            raise
        if reply.endswith(b"\n"):
            return json.loads(reply)
        status = self._process.wait()
        self.stop()
        if status == -signal.SIGPROF:
            return {"error": f"ran longer than the limit of {MAX_CPU_SECONDS:g} s"}
        if status == -signal.SIGSEGV:
            return {"error": "nested its values too deeply"}
        raise PipelineError(f"the process that renders the chat template ended with status {status}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:
        pass


def _serialize(variables: Mapping[str, Any] | None) -> bytes:
    try:
        request = json.dumps(variables, ensure_ascii=False, default=_plain).encode(errors="surrogatepass")
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the conversation is not plain JSON data: {error}") from None
    if len(request) > MAX_INPUT_BYTES:
        raise InputError(f"the conversation is larger than the limit of {format_size(MAX_INPUT_BYTES)}")
    return request


def _plain(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")
