"""This module reads how a model's makers want it prompted and sampled."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from pipe.errors import InputError
from pipe.formats.io.files import decode_text, read_small_file
from pipe.formats.io.json_files import MAX_COUNT, read_settings

MAX_TEMPLATE_BYTES = 1 << 20

_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def sampling_defaults(folder: Path) -> dict[str, Any]:
    generation = read_settings(folder / "generation_config.json", optional=True)
    values: dict[str, Any] = {ours: generation.real(theirs, None) for theirs, ours in _SAMPLING.items()}
    if (top_k := generation.integer("top_k", None)) is not None:
        values["top_k"] = np.int32(min(max(top_k, 0), MAX_COUNT))
    return {f"general.sampling.{key}": value for key, value in values.items() if value is not None}


def chat_templates(folder: Path) -> dict[str, Any]:
    """Returns the GGUF keys of the chat templates.

    As in transformers, chat_template.jinja wins over tokenizer_config.json.
    """
    templates = _configured_templates(folder / "tokenizer_config.json")
    if (path := folder / "chat_template.jinja").exists():
        text = decode_text(path, read_small_file(path, MAX_TEMPLATE_BYTES))
        templates["default"] = text.replace("\r\n", "\n")
    keys: dict[str, Any] = {}
    if default := templates.pop("default", None):
        keys["tokenizer.chat_template"] = default
    if templates:
        keys["tokenizer.chat_templates"] = list(templates)
    return keys | {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}


def _configured_templates(path: Path) -> dict[str, str]:
    configured = read_settings(path, optional=True).metadata.get("chat_template", [])
    templates = {}
    for entry in (
        configured if isinstance(configured, list) else [{"name": "default", "template": configured}]
    ):
        match entry:
            case {"name": str(name), "template": str(text)}:
                templates[re.sub(r"\W", "_", name[:64], flags=re.ASCII)] = text
            case _:
                raise InputError(f"{path}: chat_template should be a string or a list of named templates")
    return templates
