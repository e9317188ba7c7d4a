"""`pipe pull` downloads a model or its newest copy, and converts it if it needs that."""

import logging
from argparse import Namespace

from pipe.errors import InputError
from pipe.formats.inventory import stored_models
from pipe.formats.locate import open_model, update_model
from pipe.formats.sources import HubRepo, parse_source
from pipe.planning.runnable import check_runnable
from pipe.units import format_size


def execute(arguments: Namespace) -> None:
    name = arguments.model
    if "/" not in name or not isinstance(repo := parse_source(name)[0], HubRepo):
        raise InputError(f"{name}: pull takes a hub name, such as org/repo:Q4_K_M, and not a path")
    update_model(name, check_runnable)
    open_model(name, check_runnable)
    for model in stored_models():
        if model.repo and model.repo.name.lower() == repo.name.lower():
            logging.getLogger("pipe").info(
                "here: %s (%s, %s)", model.name, model.kind, format_size(model.bytes)
            )
