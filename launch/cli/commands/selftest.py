"""`pipe selftest` checks the kernels, the expert cache and the GPUs on this machine."""

import json
import logging
from argparse import Namespace

from launch.frontend.planning import open_or_default
from launch.output.terminal import table
from pipe.backends.cuda.device.discovery import Gpu, survey_gpus
from pipe.errors import InputError, PipelineError
from pipe.formats.io.direct import ReadPolicy, direct_refusal
from pipe.models.registry import load_model
from pipe.native.loader import instruction_set
from pipe.planning.hardware.devices import named_gpus, parse_devices, wants_gpus
from pipe.worker.selftest import MOST_RELATIVE_ERROR, check_experts


def execute(arguments: Namespace) -> None:
    gpus = [] if arguments.devices is None else _gpus(arguments.devices)
    if not gpus and not arguments.compile:
        return _check_experts(arguments)
    if (arguments.model, arguments.layer, arguments.expert) != (None, None, None):
        raise InputError("a model's experts are checked by themselves: leave out --compile and the GPUs")
    _check_cuda(arguments.compile or [], gpus, arguments.json)


def _gpus(text: str) -> list[Gpu]:
    devices = parse_devices(text)
    if any(device.node for device in devices):
        raise InputError("--devices: pipe selftest checks this machine alone. Run it on the GPU's own host")
    if not wants_gpus(text):
        return []
    survey = survey_gpus(named := named_gpus(text))
    every = {0, *survey.obstacles, *(gpu.index for gpu in survey.gpus)}
    return [survey.gpu(index) for index in sorted(named or every)]


def _check_cuda(architectures: list[int], gpus: list[Gpu], as_json: bool) -> None:
    from launch.output import cuda_report  # loads NVIDIA's libraries

    software, builds = cuda_report.software(), cuda_report.builds(architectures)
    if not as_json:
        print("\n".join([software.text, "", *(build.text for build in builds)]).rstrip(), flush=True)
    reports = []
    for gpu in gpus:
        logging.getLogger("pipe").info(
            "Checking cuda:%d. The first time, this compiles every kernel", gpu.index
        )
        reports.append(cuda_report.gpu_section(gpu))
        if not as_json:
            print(f"\n{reports[-1].text}", flush=True)
    failures = sum(section.failures for section in (*builds, *reports))
    if as_json:
        lists = {"builds": [each.data for each in builds], "cards": [each.data for each in reports]}
        print(json.dumps({"passed": not failures, "software": software.data} | lists), flush=True)
    if failures:
        raise PipelineError(f"{failures} of the checks failed")


def _check_experts(arguments: Namespace) -> None:
    checkpoint = open_or_default(arguments.model)
    direct = arguments.direct_io and not direct_refusal(checkpoint.shards)
    logging.getLogger("pipe").info(
        "%s kernels, %s reads", instruction_set(), "direct" if direct else "buffered"
    )
    verdicts = check_experts(load_model(checkpoint), ReadPolicy(direct), arguments.layer, arguments.expert)
    passed = all(verdict.passed for verdict in verdicts)
    if arguments.json:
        # JSON has no NaN.
        checks = [
            verdict._asdict()
            | {"passed": verdict.passed}
            | ({} if verdict.relative_error < 1e30 else {"relative_error": None})
            for verdict in verdicts
        ]
        print(json.dumps({"passed": passed, "checks": checks}), flush=True)
    else:
        rows = [
            (
                each.layer,
                each.expert,
                "same" if each.same_bytes else "differ",
                f"{each.relative_error:.2%}",
                "ok" if each.passed else "FAILED",
            )
            for each in verdicts
        ]
        print(table([("layer", "expert", "bytes", "error", "result"), *rows]), flush=True)
    if not passed:
        raise PipelineError(
            f"an expert's bytes differ from the file's, or its error is not within {MOST_RELATIVE_ERROR:.0%}"
        )
