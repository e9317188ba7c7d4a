"""This parser reads a command's words and variables as llama.cpp does."""

import logging
import os
import re
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NoReturn

from launch.cli.flags.llama_cpp import foreign_flags
from launch.cli.flags.variables import words_from
from pipe.errors import InputError
from pipe.settings.parsers import SWITCH_WORDS, file_path

_Sorted = tuple[list[str], list[str], list[str]]  # flags with their values, positional words, and notes


class Parser(ArgumentParser):
    """This parser takes llama.cpp's spellings and variables, and raises InputError for a fault."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    @property
    def places_a_model(self) -> bool:
        """Says whether the command has the settings' flags. Such a one also takes llama-server's others."""
        return "--ctx-size" in self._option_string_actions

    @property
    def prompt_hint(self) -> str:
        return '. A text goes after -p, as in -p "Hello"' if "--prompt" in self._option_string_actions else ""

    def read(self, words: Sequence[str], environment: Mapping[str, str]) -> Namespace:
        """Parses a command's words, and then the variables of the flags that they leave out.

        The result also has `notes` on ignored flags, and `typed`: the flags given, in all spellings.
        """
        flags, positionals, notes = self._attach_values(deque(words))
        tail = ["--", *positionals] if positionals else []
        arguments, extra = self.parse_known_args([*flags, *tail])
        if extra:  # not quoted, since it may be the second word of a secret
            self.error(f"{len(extra)} word(s) too many; quote a value that has spaces{self.prompt_hint}")
        arguments.notes = list(dict.fromkeys(notes))
        actions = self._option_string_actions
        typed = {actions[word.partition("=")[0]] for word in flags}
        arguments.typed = {flag for action in typed for flag in action.option_strings}
        if getattr(arguments, "model", None) is not None:
            typed.add(actions["--model"])
        # Of the other commands, selftest has flags of the same names with other meanings.
        usable = {"--offline": actions["--offline"]} if "--compile" in actions else actions
        variables = dict(words_from(environment, usable, typed))
        for variable, word in variables.items():
            try:
                self.parse_args([word, *tail], arguments)
            except InputError as error:
                raise InputError(f"{variable}: {error}") from None
        if variables:
            logging.getLogger("pipe").info("from the environment: %s", ", ".join(sorted(variables)))
        return arguments

    def _attach_values(self, words: deque[str], in_file: bool = False) -> _Sorted:
        """Returns the flags, each with the next word as its value, the positional words, and the notes.

        Left alone, argparse takes `-fa` for `-f a`, and refuses a prompt that starts with a dash.
        """
        actions = self._option_string_actions
        attached: list[str] = []
        positionals: list[str] = []
        notes: list[str] = []
        while words:
            word = words.popleft()
            if word == "--":
                positionals += words
                break
            if word.startswith("@") and not os.path.lexists(word):
                more = self._attach_file(word[1:], in_file)
                for own, others in zip((attached, positionals, notes), more, strict=True):
                    own += others
                continue
            if not word.startswith("-"):
                positionals.append(word)
                continue
            flag, equals, value = re.sub(r"^(-[a-z])(?=\d+[kK]?$)", r"\1=", word).partition("=")
            if flag.startswith("--"):  # llama.cpp takes --ctx_size too
                flag = "--help" if flag == "--usage" else flag.replace("_", "-")
            if flag not in actions:
                notes.append(self._pass_over(flag, value if equals else None, words))
            elif (action := actions[flag]).nargs == 0:
                attached.append(flag + equals + value)
            else:
                attached.append(
                    f"{action.option_strings[-1]}={value if equals else self._value(flag, words)}"
                )
        return attached, positionals, notes

    def _attach_file(self, name: str, in_file: bool) -> _Sorted:
        from launch.cli.flags.file import words_in  # slow to import

        if in_file:
            raise InputError(f"a file of flags may not name another, as @{name[:80]} does")
        if not os.path.lexists(file_path(name, "@")):
            self.error(f"@{name[:80]}: no such file of flags{self.prompt_hint}")
        words = words_in(name)
        try:
            return self._attach_values(deque(words), in_file=True)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None

    def _pass_over(self, flag: str, value: str | None, words: deque[str]) -> str:
        """Takes a flag that pipe lacks and its value, and returns the note on it."""
        if flag == "--version":
            self.error("--version goes alone, as in `pipe --version`")
        if flag == "--config":
            self.error("a file of flags is named as @FILE")
        if not self.places_a_model or not (foreign := foreign_flags().get(flag)):
            self.error(f"there is no flag {flag[:80]}")
        if value is None and foreign.takes == "=":
            value = self._value(flag, words)
        elif value is None and foreign.takes == "?" and words and words[0] in SWITCH_WORDS:
            words.popleft()
        name = flag if flag == foreign.name else f"{flag} / {foreign.name}"
        if not foreign.harmless(value or ""):
            raise InputError(f"{flag} is not supported: {foreign.reason}")
        return f"{name} changes nothing: {foreign.reason}"

    def _value(self, flag: str, words: deque[str]) -> str:
        if not words or (value := words.popleft()) == "--":
            self.error(f"{flag} needs a value")
        return value
