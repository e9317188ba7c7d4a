"""This turns the generation flags into the front end's types, for `pipe run` and `pipe launch`."""

from argparse import Namespace
from typing import Any

from launch.cli.input import read_prompt
from launch.frontend.options import FILL_CONTEXT, GenerationOptions
from launch.frontend.processor import Processor
from pipe.errors import InputError
from pipe.formats.io.json_files import parse_json_text
from pipe.settings import Settings
from pipe.settings.declaration import field_values
from pipe.settings.sampling import SamplingParams
from pipe.text.chat.sandbox import check_template


def options_from(arguments: Namespace) -> GenerationOptions:
    if arguments.reasoning_budget < -1:
        raise InputError(
            f"--reasoning-budget must be at least 0, or -1 for no limit, not {arguments.reasoning_budget}"
        )
    if arguments.n_predict < 1 and arguments.n_predict not in (-1, FILL_CONTEXT):
        raise InputError(f"-n must be at least 1, or -1 for no limit, not {arguments.n_predict}")
    sampling = field_values(SamplingParams, vars(arguments))
    SamplingParams(**sampling)  # refuses a bad value now, not after a download
    return GenerationOptions(
        max_tokens=max(arguments.n_predict, -1),
        ignore_eos=arguments.ignore_eos,
        sampling=sampling,
        schema=_schema(arguments),
        gbnf=_grammar(arguments),
        thinking=arguments.reasoning,
        reasoning_effort=None
        if arguments.reasoning_effort in ("", "default")
        else arguments.reasoning_effort,
        reasoning_format=arguments.reasoning_format,
        reasoning_budget=arguments.reasoning_budget,
        reasoning_budget_message=arguments.reasoning_budget_message,
        prefill_assistant=arguments.prefill_assistant,
        template_variables=_template_variables(arguments),
    )


def model_from(arguments: Namespace, settings: Settings) -> Processor:
    name, jinja = arguments.chat_template, None
    if (file := arguments.chat_template_file) is not None:
        if name is not None:
            raise InputError("give --chat-template or --chat-template-file, not both")
        jinja = read_prompt(file) + "\n"  # Jinja drops the last line end itself
        if "{{" not in jinja or (jinja.lstrip().startswith("{") and jinja.lstrip()[1] not in "{%#"):
            raise InputError(f"{file}: is not a Jinja template")
        try:
            check_template(jinja)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
    elif name is not None and "{{" in name:  # llama.cpp takes the template itself here
        check_template(name)
        name, jinja = None, name
    return Processor(arguments.model, settings, name, jinja)


def _grammar(arguments: Namespace) -> str | None:
    grammar: str | None = arguments.grammar
    if arguments.grammar_file is not None:
        grammar = read_prompt(arguments.grammar_file) + "\n"
    if grammar is not None and not grammar.strip():
        raise InputError(f"{arguments.grammar_file or '--grammar'} holds no grammar")
    return grammar


def _schema(arguments: Namespace) -> dict[str, Any] | None:
    example = '{"type": "object"}'
    if (file := arguments.json_schema_file) is not None:
        return parse_json_text(file, read_prompt(file), example)
    text = arguments.json_schema
    return None if text is None else parse_json_text("--json-schema", text, example)


def _template_variables(arguments: Namespace) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if (keep := arguments.reasoning_preserve) is not None:  # each family of templates has its own word
        variables = dict.fromkeys(("preserve_reasoning", "preserve_thinking"), keep)
        variables |= dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), not keep)
    if (text := arguments.chat_template_kwargs) is not None:
        variables |= parse_json_text("--chat-template-kwargs", text, '{"enable_thinking": false}')
    return variables
