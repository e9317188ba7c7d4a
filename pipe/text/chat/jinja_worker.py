"""This process renders one untrusted Jinja template. `pipe.text.chat.sandbox` runs this file as a script.

It reads lines of JSON: its settings first, then one set of variables per rendering. Each rendering is
answered by one line, with `text` or `error`. It ends when its input does, so it cannot outlive its parent.
"""

import functools
import json
import resource
import signal
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

MAX_ERROR_CHARACTERS = 500


class Refusal(Exception):
    """This is a failure whose message is ready for the user."""


def raise_exception(message: object) -> NoReturn:
    raise Refusal(f"refused the conversation: {message}")


def to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Returns a value as JSON. Unlike Jinja's own filter, it keeps the order of keys and escapes no HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.cache
def compile_template(source: str) -> Any:
    from jinja2 import TemplateSyntaxError, ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """`{% generation %}` marks the assistant's words for training, and leaves the text as it is."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    # Templates written for llama.cpp append to lists. Each rendering has its own copy of the variables.
    environment = sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(
        raise_exception=raise_exception, strftime_now=lambda format: datetime.now().strftime(format)
    )
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        raise Refusal(f"does not parse at line {error.lineno}: {error.message}") from None


def render(source: str, variables: dict[str, Any] | None, max_characters: int) -> str:
    template = compile_template(source)
    parts, length = [], 0
    for part in () if variables is None else template.generate(variables):
        length += len(part)
        if length > max_characters:
            raise Refusal(f"wrote more than the limit of {max_characters:,} characters")
        parts.append(part)
    return "".join(parts)


def answer(request: bytes, settings: dict[str, Any]) -> str:
    try:
        return json.dumps({"text": render(settings["source"], json.loads(request), settings["characters"])})
    except MemoryError:
        problem = f"needed more than the limit of {settings['memory'] >> 20} MiB of memory"
    except Refusal as refusal:
        problem = str(refusal)
    except Exception as error:
        problem = f"failed: {type(error).__name__}: {error}"
    return json.dumps({"error": problem[:MAX_ERROR_CHARACTERS]})


def limit_memory(extra_bytes: int) -> None:
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = mapped + extra_bytes if hard == resource.RLIM_INFINITY else min(mapped + extra_bytes, hard)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def main() -> None:
    settings = json.loads(sys.stdin.buffer.readline())
    sys.path[:] = settings["path"]
    limit_memory(settings["memory"])
    # Left to its default, the timer's signal ends the process even in the middle of a call into C.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, settings["seconds"])
        print(answer(request, settings), flush=True)
        del request


if __name__ == "__main__":
    main()
