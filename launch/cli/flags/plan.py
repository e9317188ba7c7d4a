"""These are the flags of `pipe plan` alone."""

from argparse import SUPPRESS, ArgumentParser

from launch.cli.flags.generation import add_generation
from launch.cli.flags.server import add_server


def add_plan(parser: ArgumentParser) -> None:
    parser.add_argument("--save", metavar="FILE", help="write the plan, for --plan to run")
    parser.add_argument("--measure", action="store_true", help="measure this machine's speeds anew")
    parser.epilog = "The other flags of `pipe launch` are accepted, and do not affect the plan."
    others = ArgumentParser(add_help=False)
    add_server(others)
    add_generation(others)
    for flag in others._actions:
        action = "store_true" if flag.nargs == 0 else "store"
        parser.add_argument(*flag.option_strings, dest="unused", action=action, help=SUPPRESS)
