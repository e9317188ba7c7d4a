"""`pipe plan` shows the placement, without loading the model."""

import json
import logging
from argparse import Namespace
from dataclasses import asdict, replace

from launch.cli.flags.settings import settings_from
from launch.frontend.planning import open_planner
from launch.frontend.quants import compare_quants
from launch.output.plan_text import describe, describe_quants
from launch.output.terminal import printable
from pipe.errors import InputError
from pipe.formats.hub.store import pin
from pipe.planning.hardware.measured import forget_speeds
from pipe.planning.plan import FORMAT_VERSION
from pipe.settings.manual import Manual
from pipe.settings.parsers import file_path

log = logging.getLogger("pipe")


def execute(arguments: Namespace) -> None:
    settings = replace(settings_from(arguments), imagine=True)
    destination = None if arguments.save is None else file_path(arguments.save, "--save")
    if arguments.measure:
        forget_speeds()
    quants = compare_quants(arguments.model, settings)
    compared = {"quants": [asdict(each) for each in quants]} if quants else {}
    if quants and not arguments.json:
        print(describe_quants(quants), end="\n\n", flush=True)
    try:
        checkpoint, planner = open_planner(arguments.model, settings)
    except InputError:  # the repository may have no default among them
        if quants and arguments.json:
            print(json.dumps({"version": FORMAT_VERSION, "fits": False} | compared), flush=True)
        raise
    plan = planner(replace(settings, advises=True))
    automatic = planner(replace(settings, manual=Manual())) if settings.manual.rules else None
    if arguments.json:
        others = compared | ({"automatic": automatic.to_json()} if automatic else {})
        print(json.dumps(plan.to_json() | others), flush=True)
    else:
        print(printable(plan.home.model), describe(plan), sep="\n", flush=True)
        if automatic:
            verdict = "" if automatic.fits else ", which does not fit"
            print(f"\nThe automatic plan, without --rules{verdict}:\n{describe(automatic)}", flush=True)
    for warning in plan.warnings:
        log.warning("%s", warning)
    plan.require_fit()
    if destination:
        from pipe.planning.saved import save_plan  # pydantic is slow to import

        save_plan(destination, plan, checkpoint)
        pin(checkpoint.path)
        log.info("saved the plan to %s", destination)
