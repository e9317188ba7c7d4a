"""How answers are made."""

from argparse import ArgumentParser, BooleanOptionalAction

from pipe.settings.parsers import switch, token_count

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


def add_generation(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("generation", "Sampling defaults come from the model file.").add_argument
    add(
        "-n",
        "--n-predict",
        "--predict",
        type=token_count,
        default=-1,
        metavar="N",
        help="most new tokens; -1: any",
    )
    add("--ignore-eos", action="store_true", help="never sample a token that ends the answer")
    add("--chat-template", metavar="NAME", help="alpaca, chatml or llama2, in place of the file's own")
    add("--chat-template-file", metavar="FILE", help="a Jinja template, in place of the file's own")
    add("--chat-template-kwargs", metavar="JSON", help="variables for the template, as a JSON object")
    for field, (flags, kind, meaning) in SAMPLING_FLAGS.items():
        add(*flags.split(), dest=field, type=kind, metavar="N" if kind is int else "X", help=meaning)
    add(
        "--prefill-assistant",
        action=BooleanOptionalAction,
        default=True,
        help="continue a last assistant message (default)",
    )
    _add_reasoning(parser)
    _add_form(parser)


def _add_reasoning(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reasoning").add_argument
    add("-rea", "--reasoning", type=switch, metavar="on|off|auto", help="auto: a model that can think does")
    add(
        "--reasoning-format",
        default="auto",
        type=str.lower,
        choices=("auto", "deepseek", "deepseek-legacy", "none"),
        help="none: within the content; any other: apart from it (default)",
    )
    add("--reasoning-effort", metavar="LEVEL", help="low, medium, high and so on, for templates that ask")
    add(
        "--reasoning-budget",
        type=token_count,
        default=-1,
        metavar="N",
        help="most tokens of thought; -1: any",
    )
    add("--reasoning-budget-message", default="", metavar="TEXT", help="ends thoughts that the budget cuts")
    add(
        "--reasoning-preserve",
        action=BooleanOptionalAction,
        help="keep earlier turns' thoughts in the prompt",
    )


def _add_form(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the form of the answer").add_mutually_exclusive_group().add_argument
    add("--grammar", metavar="GBNF", help="hold the answer to this grammar")
    add("--grammar-file", metavar="FILE", help="the same, from a file")
    add("-j", "--json-schema", metavar="JSON", help="hold it to this schema; {} is any JSON")
    add("-jf", "--json-schema-file", metavar="FILE", help="the same, from a file")
