"""These flags say how answers are made."""

from argparse import ArgumentParser, BooleanOptionalAction

from launch.cli.flags.settings import add_setting
from pipe.settings.declaration import all_declarations
from pipe.settings.parsers import switch, token_count
from pipe.settings.sampling import SamplingParams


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
    for declared in all_declarations(SamplingParams):
        add_setting(add, declared)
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
