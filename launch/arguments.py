"""The grammar of the command line. Imports nothing slow; the library checks the values."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from pipe.errors import InputError

# Sampling's field -> its flags, type and help.
SAMPLING_FLAGS: dict[str, tuple[str, type, str]] = {
    "temperature": ("--temp --temperature", float, "0 is greedy"),
    "top_k": ("--top-k", int, "keep the N likeliest tokens; 0 is off"),
    "top_p": ("--top-p", float, "keep the likeliest tokens up to this total probability; 1 is off"),
    "min_p": ("--min-p", float, "drop tokens below this share of the best one's probability; 0 is off"),
    "repeat_penalty": ("--repeat-penalty", float, "1 is off"),
    "repeat_last_n": ("--repeat-last-n", int, "how far back the penalties look; -1 is as far as possible"),
    "presence_penalty": ("--presence-penalty", float, "0 is off"),
    "frequency_penalty": ("--frequency-penalty", float, "0 is off"),
    "seed": ("-s --seed", int, "-1, the default, draws one for each answer"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def attach_values(self, words: Iterator[str]) -> Iterator[str]:
        """Read flags as llama.cpp does: whole, with the next word as the value.

        Left alone, argparse takes `-fa` for `-f a`, and refuses a prompt that starts with a dash.
        """
        actions = {flag: action for action in self._actions for flag in action.option_strings}
        for word in words:
            flag = word.partition("=")[0]
            if word == "--":
                yield from (word, *words)
            elif not word.startswith("-") or re.fullmatch(r"-[a-z]\d+", word):
                yield word
            elif flag not in actions:
                self.error(f"there is no flag {flag[:80]}")
            elif word != flag or actions[flag].nargs == 0:
                yield word
            elif (value := next(words, "--")) == "--":
                self.error(f"{flag} needs a value")
            else:
                yield f"{actions[flag].option_strings[-1]}={value}"


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib import metadata  # slow to import

        try:
            print("pipe", metadata.version("pipe-llm"))
        except metadata.PackageNotFoundError:
            print("pipe (not installed, so its version is unknown)")
        parser.exit()


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="pipe", description="Run a language model as a pipeline of stages.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, add_flags, job in (
        ("run", _run, "answer a prompt, or chat in the terminal"),
        ("launch", _launch, "serve the OpenAI API"),
        ("plan", _plan, "show the placement, without loading the model"),
        ("bench", _bench, "measure prefill and decode speed"),
        ("inspect", _inspect, "show a model's metadata and tensors"),
        ("tokenize", _tokenize, "turn text into a JSON list of token ids"),
        ("convert", _convert, "write a safetensors model as GGUF"),
        ("selftest", _selftest, "check the kernels and the expert cache on this machine"),
    ):
        add_flags(commands.add_parser(name, help=job, description=job, usage=f"pipe {name} [MODEL] [flags]"))
    if not argv or argv[0] not in commands.choices:
        return parser.parse_args(argv or ["--help"])
    command = commands.choices[argv[0]]
    arguments = command.parse_intermixed_args(list(command.attach_values(iter(argv[1:]))))
    arguments.command = argv[0]
    if "model_flag" in arguments and arguments.model_flag is not None:
        if arguments.model is not None:
            command.error(f"two models are named: {arguments.model} and {arguments.model_flag}")
        arguments.model = arguments.model_flag
    if arguments.command in ("inspect", "tokenize") and arguments.model is None:
        command.error("name a MODEL")
    return arguments


def _run(parser: _Parser) -> None:
    _model(parser)
    _text(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    form.add_argument("-sys", "--system-prompt", metavar="TEXT", help="the system message")
    _json(parser)
    _generation(parser)
    _placement(parser)


def _launch(parser: _Parser) -> None:
    _model(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8080, help="0 picks a free one (default: 8080)")
    _generation(parser)
    _placement(parser)


def _plan(parser: _Parser) -> None:
    _model(parser)
    _json(parser)
    _placement(parser)


def _bench(parser: _Parser) -> None:
    _model(parser)
    for flags, default, meaning in (
        ("-p --n-prompt", 512, "prompt tokens; 0 skips the prefill test"),
        ("-n --n-gen", 128, "new tokens for each sequence; 0 skips the decode test"),
        ("-r --repetitions", 5, "timed runs of each test"),
    ):
        parser.add_argument(
            *flags.split(), type=int, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    _json(parser)
    _placement(parser, parallel=1)


def _inspect(parser: _Parser) -> None:
    _model(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    _json(parser)


def _tokenize(parser: _Parser) -> None:
    _model(parser)
    _text(parser)
    parser.add_argument("--add-bos", action="store_true", help="start with BOS, if the model uses one")
    parser.add_argument("--parse-special", action="store_true", help="read <s> and the like as one token")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)  # it prints nothing else


def _convert(parser: _Parser) -> None:
    parser.usage = "pipe convert SOURCE [OUTPUT] [flags]"
    parser.add_argument("source", metavar="SOURCE", help="a safetensors folder, or a hub name (org/repo)")
    parser.add_argument("output", metavar="OUTPUT", nargs="?", help="default: NAME-TYPE.gguf, here")
    parser.add_argument("-o", "--outfile", metavar="OUTPUT", help="the same")
    parser.add_argument("--type", "--outtype", metavar="TYPE", help="f32, f16, Q8_0 (default) or Q4_0")


def _selftest(parser: _Parser) -> None:
    _model(parser)
    parser.add_argument("--layer", type=int, metavar="L", help="default: one for each mix of tensor types")
    parser.add_argument("--expert", type=int, metavar="E", help="default: the first and the last")
    _direct_io(parser.add_argument)
    _json(parser)


def _direct_io(add: Callable[..., object]) -> None:
    add("--no-direct-io", dest="direct_io", action="store_false", help="read through the page cache")


def _model(parser: _Parser) -> None:
    forms = "a GGUF file or shard, a folder, or a hub name (org/repo[:QUANT])"
    parser.add_argument("model", metavar="MODEL", nargs="?", help=forms)
    parser.add_argument("-m", "--model", dest="model_flag", metavar="MODEL", help="the same")


def _text(parser: _Parser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", metavar="TEXT", help="the text")
    source.add_argument("-f", "--file", help="a file that holds it; with neither, standard input")


def _json(parser: _Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _generation(parser: _Parser) -> None:
    add = parser.add_argument_group("generation", "Sampling defaults come from the model file.").add_argument
    add("-n", "--n-predict", "--predict", type=int, default=-1, metavar="N", help="most new tokens; -1: any")
    add("--ignore-eos", action="store_true", help="never sample a token that ends the answer")
    add("--chat-template", metavar="NAME", help="alpaca, chatml or llama2, in place of the file's own")
    for field, (flags, kind, meaning) in SAMPLING_FLAGS.items():
        add(*flags.split(), dest=field, type=kind, metavar="N" if kind is int else "X", help=meaning)


def _placement(parser: _Parser, parallel: int | None = None) -> None:
    add = parser.add_argument_group("placement").add_argument
    add("--devices", default="auto", metavar="LIST", help="one stage for each entry, as in cpu,cpu")
    add("-t", "--threads", type=int, metavar="N", help="threads for each CPU stage")
    add("-c", "--ctx-size", type=int, metavar="N", help="KV tokens, for all sequences; 0: the trained length")
    add("-np", "--parallel", type=int, default=parallel, metavar="N", help="concurrent sequences")
    add("-ub", "--ubatch-size", type=int, metavar="N", help="tokens in a micro-batch")
    add("--runtime", default="auto", metavar="auto|ray|local", help="stages as Ray actors, or as threads")
    add("--backend", default="auto", metavar="auto|torch", help="torch forces the reference back end")
    add("--rope-freq-base", type=float, metavar="X", help="RoPE's base frequency")
    add("--rope-freq-scale", type=float, metavar="X", help="stretches the context by 1/X")
    add("--rope-scaling", metavar="none|linear|yarn", help="how RoPE is stretched")
    add = parser.add_argument_group("memory and paging").add_argument
    add("--ram", metavar="SIZE", help="a hard budget for everything, as in 1GiB (default: what is free)")
    add("--experts", default="auto", metavar="auto|stage|ssd", help="auto pages them if they do not fit")
    add("--expert-cache", metavar="SIZE", help="page experts through a cache of this size")
    add(
        "--prefetch", default="auto", metavar="auto|on|off", help="read the next layer's likely experts early"
    )
    add("--profile", metavar="FILE", help="warm the cache with the experts that this profile found hot")
    add("--save-profile", metavar="FILE", help="at the end, record how often each expert was used")
    _direct_io(add)
    add("--check-tensors", action="store_true", help="first look for NaNs and infinities in the whole file")
