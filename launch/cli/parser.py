"""This says which flags each command has. It imports nothing slow; the library checks the values."""

import argparse
import logging
import os
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from launch.cli.flags.bench import add_bench
from launch.cli.flags.generation import add_generation
from launch.cli.flags.llama_cpp import take_nearest
from launch.cli.flags.parser import Parser
from launch.cli.flags.plan import add_plan
from launch.cli.flags.selftest import add_selftest
from launch.cli.flags.server import add_server
from launch.cli.flags.settings import add_settings
from launch.cli.flags.variables import unread

log = logging.getLogger("pipe")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib import metadata  # slow to import

        try:
            print("pipe", metadata.version("pipe-llm"))
        except metadata.PackageNotFoundError:
            print("pipe (not installed, so its version is unknown)")
        parser.exit()


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = build_parser(argv[0] if argv else "")
    if not argv or argv[0] not in commands:
        return parser.parse_args(argv or ["--help"])
    command = commands[argv[0]]
    arguments = command.read(argv[1:], os.environ)
    arguments.command = argv[0]
    if "question" in arguments:
        _take_question(command, arguments)
    if "model_flag" in arguments:
        arguments.model = _named_model(command, arguments)
    if arguments.command in ("inspect", "tokenize", "pull") and arguments.model is None:
        command.error("name a MODEL")
    if command.places_a_model:
        _check_draft(command, arguments.draft)
        has_model = arguments.model is not None or arguments.plan is not None
        if names := unread(os.environ, serves=arguments.command == "launch", has_model=has_model):
            log.warning("pipe has no flag for these variables, and ignores them: %s", ", ".join(names))
        for note in take_nearest(arguments):
            log.warning("%s", note)
    return arguments


def build_parser(chosen: str) -> tuple[Parser, dict[str, Parser]]:
    """Returns the parser, and that of each command. Only the `chosen` command gets its flags."""
    parser = Parser(
        prog="pipe",
        description="Run a language model as a pipeline of stages.",
        epilog="After a command, @FILE stands for the flags in that file.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, add_flags, summary in (
        ("run", _run, "answer a prompt, or chat in the terminal"),
        ("launch", _launch, "serve the OpenAI and Anthropic APIs"),
        ("plan", _plan, "show whether and how fast a model would run, and what would help"),
        ("list", _list, "show the models that are downloaded or converted"),
        ("pull", _pull, "download a model, or update it"),
        ("rm", _rm, "remove models that pipe has downloaded or converted"),
        ("bench", _bench, "measure speed, and what another device buys"),
        ("perplexity", _perplexity, "measure how well a model predicts a text"),
        ("inspect", _inspect, "show a model's metadata and tensors"),
        ("tokenize", _tokenize, "turn text into a JSON list of token ids"),
        ("convert", _convert, "write a safetensors model as GGUF or SDNQ"),
        ("selftest", _selftest, "check the kernels, the expert cache or a GPU"),
        ("completion", _completion, "print the script that completes pipe's words in a shell"),
    ):
        command = commands.add_parser(
            name, help=summary, description=summary, usage=f"pipe {name} [MODEL] [flags]"
        )
        if name == chosen:
            add_flags(command)
    return parser, commands.choices


def _take_question(parser: Parser, arguments: argparse.Namespace) -> None:
    """Makes the prompt of the word after MODEL, which is the first word where a flag names the model."""
    is_named = (arguments.model_flag, arguments.hf_repo) != (None, None)
    word = arguments.model
    is_text = word and (not _is_a_model(word) if is_named else arguments.plan and _is_a_sentence(word))
    if arguments.question is None and is_text:
        arguments.model, arguments.question = None, word
    if arguments.question is not None:
        if re.fullmatch(r"\S*\.gguf", arguments.question, re.IGNORECASE):  # as from a glob
            parser.error(f"two models are named, the second as {arguments.question}")
        if (arguments.prompt, arguments.file) != (None, None):
            parser.error("a word follows MODEL, but -p or -f gives the prompt; quote a value that has spaces")
        arguments.prompt = arguments.question


def _is_a_model(word: str) -> bool:
    return bool(re.fullmatch(r"[^\s?]*/[^\s?]*|.*\.gguf", word, re.IGNORECASE))


def _check_draft(parser: Parser, draft: str | None) -> None:
    if draft and draft.isdecimal() and not os.path.exists(draft):  # noqa: PTH110
        parser.error(f"--draft names a model; for a number of drafts, write --draft-max {draft[:20]}")


def _named_model(parser: Parser, arguments: argparse.Namespace) -> str | None:
    """Returns the model as one name, whichever flags gave it, so that it can travel to other nodes."""
    repo, file = arguments.hf_repo, arguments.hf_file
    if file is not None:
        if repo is None or not file.lower().endswith(".gguf"):
            parser.error("--hf-file names a .gguf file in the repository of -hf")
        repo = f"{re.sub(':(?!//).*', '', repo)}:{file}"
    on_hub = None if repo is None else f"hf://{repo}"
    names = [name for name in (arguments.model, arguments.model_flag, on_hub) if name is not None]
    if len(names) > 1:
        parser.error(f"two models are named: {names[0]} and {names[1]}")
    if parser.prompt_hint and _is_a_sentence(arguments.model):
        parser.error(f"{arguments.model[:80]}: no such file or folder{parser.prompt_hint}")
    return names[0] if names else None


def _is_a_sentence(model: str | None) -> bool:
    # Path.exists raises for a name that is too long.
    return bool(
        model
        and re.fullmatch(r"[^/:]*[\s?].*", model, re.DOTALL)
        and not model.lower().endswith(".gguf")
        and not os.path.lexists(model.partition(":")[0])
    )


def _run(parser: Parser) -> None:
    parser.usage = "pipe run [MODEL [PROMPT]] [flags]"
    _model(parser)
    parser.add_argument(
        "question", metavar="PROMPT", nargs="?", help="the same as -p; without either, a chat"
    )
    _text(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    form.add_argument("-sys", "--system-prompt", metavar="TEXT", help="the system message")
    _json(parser)
    add_generation(parser)
    add_settings(parser)
    _log(parser)


def _launch(parser: Parser) -> None:
    _model(parser)
    add_server(parser)
    add_generation(parser)
    add_settings(parser)
    _log(parser)


def _plan(parser: Parser) -> None:
    _model(parser)
    add_plan(parser)
    _json(parser)
    add_settings(parser)
    _log(parser)


def _list(parser: Parser) -> None:
    parser.usage = "pipe list [--json]"
    _json(parser)


def _pull(parser: Parser) -> None:
    parser.usage = "pipe pull MODEL [flags]"
    _model_names(parser, "a hub name: org/repo[@REVISION][:QUANT]")


def _rm(parser: Parser) -> None:
    parser.usage = "pipe rm NAME [NAME ...]"
    parser.add_argument("names", metavar="NAME", nargs="+", help="as `pipe list` shows it")


def _perplexity(parser: Parser) -> None:
    parser.epilog = "Here -c is the length of each chunk of the text (default: 512), as in llama-perplexity."
    _model(parser)
    parser.add_argument("-f", "--file", help="the text; without it, standard input")
    parser.add_argument("--chunks", type=int, default=-1, metavar="N", help="score only so many; -1: all")
    parser.add_argument("--reference", metavar="MODEL", help="also give the KL divergence from this model")
    _json(parser)
    add_settings(parser)
    _log(parser)


def _completion(parser: Parser) -> None:
    parser.usage = 'eval "$(pipe completion SHELL)"'
    parser.add_argument("shell", metavar="SHELL", choices=("bash", "zsh", "fish"), help="bash, zsh or fish")


def _bench(parser: Parser) -> None:
    _model(parser)
    _json(parser)
    parser.conflict_handler = "resolve"
    add_settings(parser)
    _log(parser)
    add_bench(parser)


def _inspect(parser: Parser) -> None:
    _model(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    _json(parser)


def _tokenize(parser: Parser) -> None:
    _model(parser)
    _text(parser)
    parser.add_argument("--add-bos", action="store_true", help="start with BOS, if the model uses one")
    parser.add_argument("--parse-special", action="store_true", help="read <s> and the like as one token")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)  # it prints nothing else


def _convert(parser: Parser) -> None:
    parser.usage = "pipe convert SOURCE [OUTPUT] [flags]"
    parser.add_argument("source", metavar="SOURCE", help="a safetensors folder, or a hub name (org/repo)")
    parser.add_argument("output", metavar="OUTPUT", nargs="?", help="default: NAME-TYPE.gguf, here")
    parser.add_argument("-o", "--outfile", metavar="OUTPUT", help="the same")
    parser.add_argument("--type", "--outtype", metavar="TYPE", help="f32, f16, Q8_0 (default) or Q4_0")
    formats = ("gguf", "sdnq")
    parser.add_argument("--to", choices=formats, default="gguf", type=str.lower, help="default: gguf")
    parser.add_argument("--config", metavar="FILE", help="for --to sdnq: a quantization_config.json")
    _hub(parser)


def _selftest(parser: Parser) -> None:
    _model(parser)
    add_selftest(parser)
    _json(parser)


def _model(parser: Parser) -> None:
    _model_names(parser, "a GGUF file or shard, a folder, or a hub name (org/repo[@REVISION][:QUANT])")
    _hub(parser)


def _model_names(parser: Parser, forms: str) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=forms)
    parser.add_argument("-m", "--model", dest="model_flag", metavar="MODEL", help="the same")
    parser.add_argument("-hf", "-hfr", "--hf-repo", metavar="NAME", help="a model on the hub")
    parser.add_argument("-hff", "--hf-file", metavar="FILE", help="one of its GGUF files, in place of QUANT")
    parser.add_argument("-hft", "--hf-token", metavar="TOKEN", help="default: HF_TOKEN, or the saved login")


def _hub(parser: Parser) -> None:
    reach = parser.add_mutually_exclusive_group()
    reach.add_argument("--offline", action="store_true", help="never call the hub")
    reach.add_argument("--update", action="store_true", help="first fetch the hub's newest copy of the model")


def _text(parser: Parser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", metavar="TEXT", help="the text")
    source.add_argument("-f", "--file", help="a file that holds it; with neither, standard input")


def _log(parser: Parser) -> None:
    add = parser.add_argument_group("the log").add_argument
    add("--log-file", metavar="FILE", help="append the log to this file too, with the time on each line")
    add(
        "-v",
        "--verbose",
        "--log-verbose",
        action="store_true",
        help="log arrivals, polls and every chunk too",
    )


def _json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
