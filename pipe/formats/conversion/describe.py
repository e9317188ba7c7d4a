"""This module describes a Hugging Face checkpoint in GGUF's terms, without reading a weight."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipe.formats.conversion.config import read_config
from pipe.formats.conversion.defaults import chat_templates, sampling_defaults
from pipe.formats.conversion.layout import Weight
from pipe.formats.conversion.source import Scope
from pipe.formats.conversion.vocabulary import vocabulary_keys


def folder_metadata(
    folder: Path, name: str | None = None, about_file: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Returns the GGUF keys of the model's settings, vocabulary, chat templates and sampling."""
    family = read_config(folder)
    return {
        "general.architecture": family.architecture,
        "general.type": "model",
        "general.name": os.fsencode(name or folder.resolve().name).decode("utf-8", "replace"),
        **(about_file or {}),
        **sampling_defaults(folder),
        **{f"{family.architecture}.{key}": value for key, value in family.keys.items()},
        **vocabulary_keys(folder, family),
        **chat_templates(folder),
    }


def describe_weights(folder: Path, parameters: Iterable[str]) -> list[Weight]:
    """Returns each GGUF tensor, given the names of the checkpoint's parameters.

    One without a place is refused.
    """
    family = read_config(folder)
    model = Scope.of_checkpoint(folder, parameters, family.renames)
    family.describe(model)
    model.refuse_unused()
    return model.weights
