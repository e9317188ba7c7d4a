"""`pipe bench` measures speed through the whole engine, and what another device buys."""

import json
import logging
from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from launch.benchmark.measuring import measure, plan_sweep, simulated_gpus
from launch.benchmark.results import SIMULATION, Results, new_file, output_paths, write_json
from launch.benchmark.simulating import check_size, simulate_setup
from launch.benchmark.sweep import Setup, Sweep, doubling_to, sweep_from
from launch.benchmark.trace import Trace
from launch.cli.flags.settings import settings_from
from launch.frontend.planning import ModelName, plan_model
from pipe.errors import InputError
from pipe.planning.hardware.devices import MAX_STAGES
from pipe.planning.plan import Plan
from pipe.settings import Settings


def execute(arguments: Namespace) -> None:
    sweep, settings = sweep_from(arguments), settings_from(arguments)
    if settings.asks_for_drafts:
        raise InputError("pipe bench measures plain decoding of random tokens, so it takes no drafts")
    settings = replace(settings, speculation="off")
    outputs = [] if arguments.output is None else output_paths(arguments.output)
    trace_path = None if arguments.trace is None else new_file(arguments.trace, "--trace")
    if trace_path and trace_path.resolve() in map(Path.resolve, outputs):
        raise InputError(f"--trace and --output both name {trace_path}")
    plans = (_plan_simulation if arguments.simulate else plan_sweep)(arguments.model, settings, sweep)
    gpus = None if arguments.simulate else simulated_gpus(plans.values())
    results = Results(SIMULATION if arguments.simulate else gpus.label if gpus else "", list(plans.values()))
    trace = Trace() if trace_path else None
    try:
        for setup, plan in plans.items():
            run = simulate_setup if arguments.simulate else measure
            with closing(run(setup, plan, sweep, trace)) as rows:
                for case, row in zip(sweep.cases, rows, strict=True):
                    results.add(setup, case, row)
    finally:  # what a long sweep has found so far outlives Ctrl-C or a failure
        if results.rows:
            try:
                if outputs:
                    results.save(outputs)
                    logging.getLogger("pipe").info("wrote %s", ", ".join(map(str, outputs)))
                if trace_path and trace:
                    write_json(trace_path, trace.to_json())
            finally:
                print(json.dumps(results.to_json()) if arguments.json else results.to_text(), flush=True)


def _plan_simulation(model: ModelName, settings: Settings, sweep: Sweep) -> dict[Setup, Plan]:
    counts = sweep.stages or doubling_to(MAX_STAGES)
    check_size(sweep, counts)
    _, plan = plan_model(model, replace(settings, imagine=True))
    plan.require_fit()
    return dict.fromkeys(sweep.setups(counts), plan)
