"""`pipe plan` shows the placement, without loading the model."""

import json
import logging
from argparse import Namespace
from dataclasses import replace

from launch.cli.flags.settings import settings_from
from launch.frontend.planning import plan_model
from launch.output.plan_text import describe
from launch.output.terminal import printable
from pipe.formats.hub.store import pin
from pipe.settings.manual import Manual
from pipe.settings.parsers import file_path


def execute(arguments: Namespace) -> None:
    settings = replace(settings_from(arguments), imagine=True)
    destination = None if arguments.save is None else file_path(arguments.save, "--save")
    checkpoint, plan = plan_model(arguments.model, settings)
    automatic = None
    if settings.manual.rules:
        _, automatic = plan_model(arguments.model, replace(settings, manual=Manual()))
    if arguments.json:
        print(
            json.dumps(plan.to_json() | ({"automatic": automatic.to_json()} if automatic else {})), flush=True
        )
    else:
        print(printable(plan.home.model), describe(plan), sep="\n", flush=True)
        if automatic:
            verdict = "" if automatic.fits else ", which does not fit"
            print(f"\nThe automatic plan, without --rules{verdict}:\n{describe(automatic)}", flush=True)
    for warning in plan.warnings:
        logging.getLogger("pipe").warning("%s", warning)
    plan.require_fit()
    if destination:
        from pipe.planning.saved import save_plan  # pydantic is slow to import

        save_plan(destination, plan, checkpoint)
        pin(checkpoint.path)
        logging.getLogger("pipe").info("saved the plan to %s", destination)
