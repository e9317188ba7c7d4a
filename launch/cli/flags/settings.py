"""This turns the declarations of `pipe.settings` into flags, and the parsed flags into `Settings`."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from typing import Any

from launch.cli.flags.llama_cpp import add_load_mode
from pipe.settings import Settings
from pipe.settings.declaration import Declaration, all_declarations, field_values
from pipe.settings.manual import Manual


def add_settings(parser: ArgumentParser) -> None:
    """Adds the flags of every setting, section by section."""
    declared = list(all_declarations(Settings))
    titles = dict.fromkeys(each.section for each in declared)
    sections = {title: parser.add_argument_group(title) for title in titles}
    for each in declared:
        add_setting(sections[each.section].add_argument, each)
    add_load_mode(parser)


def add_setting(add_argument: Callable[..., object], declared: Declaration) -> None:
    """Adds one setting's flags. The parsed value is None unless one of them is given."""
    for flag in declared.flags:
        how: dict[str, Any]
        if declared.default is False:
            how = {"action": "store_true"}
        elif declared.default is True:
            how = {"action": "store_false" if flag.usage.startswith("--no-") else BooleanOptionalAction}
        elif flag.const is not None:
            how = {"action": "append_const", "const": flag.const}
        else:
            choices = "|".join(declared.allowed.choices) if declared.allowed else ""
            action = "append" if declared.repeats else "store"
            how = {"action": action, "type": flag.parse, "metavar": flag.metavar or choices or None}
        add_argument(*flag.spellings, dest=declared.keyword, default=None, help=flag.help, **how)


def settings_from(arguments: Namespace) -> Settings:
    given = vars(arguments)
    manual = Manual(**field_values(Manual, given), notes=tuple(arguments.notes))
    return Settings.from_keywords(manual=manual, **{name: given[name] for name in Settings.keywords()})
