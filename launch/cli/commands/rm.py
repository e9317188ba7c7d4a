"""`pipe rm` removes models that pipe has downloaded or converted."""

import logging
from argparse import Namespace
from typing import NoReturn

from pipe.errors import InputError
from pipe.formats.inventory import StoredModel, find_stored, stored_models
from pipe.units import format_size

log = logging.getLogger("pipe")


def execute(arguments: Namespace) -> None:
    stored = stored_models()
    # All names are checked first, so that a mistake in one removes nothing.
    removals = {
        model: model.remove or _refuse(model) for model in (find_stored(n, stored) for n in arguments.names)
    }
    for model, remove in removals.items():
        size = model.bytes
        remove()
        log.info("removed %s, which frees %s", model.name, format_size(size - model.bytes))
    repos = {model.repo.name.lower() for model in removals if model.repo}
    for model in stored_models():
        if model.repo and model.repo.name.lower() in repos:
            log.info("still here: %s (%s, %s)", model.name, model.kind, format_size(model.bytes))


def _refuse(model: StoredModel) -> NoReturn:
    assert model.repo
    raise InputError(
        f"{model.name}: pipe has no record of downloading it, and another program may need it. "
        f"`hf cache rm model/{model.repo.name}` removes all files of that repository"
    )
