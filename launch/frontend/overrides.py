"""This checks that each of --override-kv's keys, and --yarn-orig-ctx, has an effect on the model."""

import difflib
import logging
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.models.registry import load_model
from pipe.settings import Settings
from pipe.settings.overrides import TYPE_NAMES
from pipe.settings.sampling import SamplingParams
from pipe.text.tokenizer.tokenizer import load_tokenizer
from pipe.text.tokenizer.vocabulary import PREFIX

_CHAT_KEYS = {"tokenizer.chat_template", "tokenizer.chat_template.tool_use"}  # read at the first chat
# llama.cpp reads these, so its users' commands may set them for any model.
_NEEDLESS_KEYS = {
    *(f"{PREFIX}add_{role}_token" for role in ("eos", "sep")),
    *(f"{PREFIX}{role}_token_id" for role in ("padding", "unknown", "seperator", "mask")),
}


class _Watched(Mapping[str, Any]):
    """This metadata notes each key that is looked up, whether or not it is there."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.asked: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return self._metadata[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._metadata)

    def __len__(self) -> int:
        return len(self._metadata)


def check_overrides(checkpoint: Checkpoint, settings: Settings) -> None:
    """Refuses a key that the file lacks and nothing reads, and warns of others that change nothing."""
    if not (settings.overrides or settings.rope.original_context):
        return
    warn = logging.getLogger("pipe").warning
    for key, value in settings.overrides:
        _check_type(key, value, checkpoint.metadata.get(key))
    metadata = _Watched(checkpoint.overridden(settings.overrides).metadata)
    watched = replace(checkpoint, metadata=metadata)
    try:
        model = load_model(watched, settings.rope)
        SamplingParams.from_metadata(metadata)
        if any(key.startswith(PREFIX) for key, _ in settings.overrides):
            load_tokenizer(watched)
    except InputError as error:
        raise InputError(f"{error} (with --override-kv applied)" if settings.overrides else error) from None
    read = metadata.asked | _CHAT_KEYS
    for key in (key for key, _ in settings.overrides if key not in read):
        if key not in checkpoint.metadata and key not in _NEEDLESS_KEYS:
            raise InputError(
                f"--override-kv: the model has no key {key[:120]!r}, and pipe reads none of that name "
                f"for it{_nearest(key, {*read, *checkpoint.metadata}, watched.architecture)}"
            )
        warn("--override-kv %s changes nothing, since pipe does not read that key for this model", key)
    if settings.rope.original_context and model.rope_scaling.kind != "yarn":
        warn("--yarn-orig-ctx changes nothing without --rope-scaling yarn")


def _check_type(key: str, value: object, stored: object) -> None:
    """Refuses a value of another type than the file's. A whole number may stand for a float."""
    wanted = TYPE_NAMES.get(type(stored))
    if wanted and TYPE_NAMES[type(value)] != wanted and (wanted, type(value)) != ("float", int):
        raise InputError(f"--override-kv: {key} has the type {wanted}; the file says {reprlib.repr(stored)}")


def _nearest(key: str, known: set[str], architecture: str) -> str:
    """Returns a hint at the key that was meant. Commands are often copied from another architecture."""
    guesses = [f"{architecture}.{rest}" for rest in (key, key.partition(".")[2])]
    near = [guess for guess in guesses if guess in known] or difflib.get_close_matches(
        key[:120], known, 1, 0.8
    )
    return f". Did you mean {near[0]}?" if near else ". `pipe inspect` lists the model's keys"
