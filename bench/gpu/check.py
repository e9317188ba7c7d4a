"""The part `check` finds out whether pipe is right on this machine."""

import asyncio
import json
import platform
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from bench.gpu.agreement import RANDOM_TOLERANCE, RATED, REAL_TOLERANCE, GreedyAnswer, compare_with_cpu
from bench.gpu.setup import GIB, SHORT_MOE, GpuSetup
from bench.gpu.steps import ROOT, Figures, Outcomes, Step, StepFailed, rounded
from bench.support.serving.http_client import fetch
from launch.output.cuda_report import software
from pipe.backends.cuda.device.discovery import machine, open_driver
from pipe.backends.cuda.device.nvidia.compiler import architecture_for, compile_source
from pipe.backends.cuda.jit.kernel_names import every_source
from pipe.backends.cuda.jit.variants import STANDARD
from pipe.native.loader import instruction_sets
from pipe.planning.hardware.measured import cpu_name

PIPE = (sys.executable, "-m", "launch")
_GPU_TESTS = ROOT / "tests/pipe/backends/cuda"
_CPU_TESTS = [
    ROOT / f"tests/pipe/backends/test_{name}.py" for name in ("kernels", "integer_types", "splitting")
]
_REHEARSED_TESTS = "test_driver or test_the_embedding_table_can_stay or test_splitting"
_VRAM_PER_TEST_PROCESS, _MOST_TEST_PROCESSES = 3 * GIB, 8
_NO_TESTS = 5  # pytest's status
_QUESTION = "The capital of France is"
_STORY = "A keeper lived in a lighthouse. Each night he climbed its stairs and lit the lamp for the ships. "


def steps(setup: GpuSetup, outcomes: Outcomes) -> Iterator[Step]:
    yield Step("machine", 30, partial(describe, setup))
    yield Step("cpu kernel tests", 120, partial(cpu_tests, setup))  # before a hung GPU can use up the time
    yield Step("compile", 120, partial(compile_kernels, setup))
    for gpu in {(gpu.name, gpu.capability): gpu for gpu in reversed(setup.gpus)}.values():
        name, extra = f"selftest cuda:{gpu.index}", gpu is not setup.gpus[0]
        yield Step(name, 150, partial(selftest, gpu.index), extra=extra)
        if case := outcomes.get(name, {}).get("failed_sample"):
            yield Step(f"sanitizer cuda:{gpu.index}", 90, partial(sanitize, gpu.index, case), extra=extra)
    yield Step("first token", 120, partial(first_token, setup), (SHORT_MOE,))
    yield Step("launch on ray with the pool", 120, partial(launch_random, setup), (SHORT_MOE,))
    yield Step("gpu tests", 240, partial(gpu_tests, setup))
    if setup.model:
        yield Step("real model", 600, partial(launch_real, setup, setup.model, ()), extra=True)
        if setup.moe_model:
            pooled = partial(launch_real, setup, setup.model, ("--experts", "pool"))
            yield Step("real model with the pool", 600, pooled, extra=True)


def describe(setup: GpuSetup) -> Figures:
    yield {
        "software": software().data | {"libc": " ".join(platform.libc_ver())},
        "cpu": cpu_name(),
        "cores": setup.cores,
        "instruction_sets": instruction_sets(),
        "gpus": [{key: value for key, value in asdict(gpu).items() if key != "uuid"} for gpu in setup.gpus],
    }


def compile_kernels(setup: GpuSetup) -> Figures:
    """Compiles the kernels on all cores, so that the later steps find them in the cache."""
    architecture, sources = (
        architecture_for(setup.gpus[0].capability),
        every_source(STANDARD)[: setup.size(None, 3)],
    )
    with ThreadPoolExecutor(min(setup.cores, max(setup.ram_bytes // GIB, 1))) as compilers:
        built = list(compilers.map(partial(compile_source, architecture=architecture), sources))
    usages = {kernel: usage for each in built for kernel, usage in each.usages.items()}
    spilling = [kernel for kernel, usage in usages.items() if usage.spilled_bytes]
    yield {"architecture": f"sm_{architecture}", "kernels": len(usages), "spilling": spilling}


def selftest(index: int) -> Figures:
    done = subprocess.run([*PIPE, "selftest", "--devices", f"cuda:{index}", "--json"], stdout=subprocess.PIPE)
    if not done.stdout:
        raise StepFailed(f"pipe selftest ended with status {done.returncode}, and without a report")
    checks = json.loads(done.stdout)["cards"][0]["checks"]
    print(*(f"{check['name']}: {check['detail']}" for check in checks), sep="\n")
    failed = {check["name"]: check["detail"] for check in checks if not check["passed"]}
    yield {"checks": len(checks), "failed": failed}
    # A case is named in its own row if it disagrees, and in the error if it faults.
    cases = [name for name in failed if name[0].isupper()] + re.findall(
        r"^\w+: (.*?): ", failed.get("kernels", "")
    )
    if cases:
        yield {"failed_sample": cases[0]}
    if failed:
        raise StepFailed(f"{len(failed)} checks failed, first {': '.join(next(iter(failed.items())))}")


def sanitize(index: int, case: str) -> Figures:
    tool = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if not tool:
        raise StepFailed("compute-sanitizer, of the CUDA toolkit, is not installed")
    script = f"from {__name__} import run_case; run_case({index}, {case!r})"
    command = [tool, "--error-exitcode", "1", "--print-limit", "3", sys.executable, "-c", script]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    print(done.stdout)
    yield {"sample": case, "report": done.stdout.splitlines()[:60]}
    if done.returncode:
        raise StepFailed(f"compute-sanitizer ended with status {done.returncode}")


def run_case(index: int, case: str) -> None:
    from pipe.backends.cuda.selfcheck.compare import verify_all  # imports torch

    with closing(open_driver(index)) as driver:
        print(*verify_all(driver, machine().arithmetic(driver).variant, only=case))


def first_token(setup: GpuSetup) -> Figures:
    model, began = setup.file(SHORT_MOE), time.monotonic()
    flags = f"--devices {setup.gpu} -c 256 -n {setup.size(8, 2)} --temp 0 --ignore-eos --raw --json"
    done = subprocess.run(
        [*PIPE, "run", str(model), *flags.split(), "-p", "hello there"], stdout=subprocess.PIPE
    )
    if done.returncode:
        raise StepFailed(f"pipe run ended with status {done.returncode}")
    report = json.loads(done.stdout)
    yield {"command_seconds": rounded(time.monotonic() - began), "timings": report["timings"]}
    answer = GreedyAnswer(
        report["prompt_tokens"], [[pair] for pair in zip(report["tokens"], report["logprobs"], strict=True)]
    )
    yield from compare_with_cpu(model, [answer], RANDOM_TOLERANCE)


def launch_random(setup: GpuSetup) -> Figures:
    """Serves two prompts at once: a long one whose experts may be streamed, and a short one that decodes
    through the pool.
    """
    ids = range(setup.shape(SHORT_MOE).vocabulary.first_control)
    prompts = [random.Random(count).choices(ids, k=count) for count in (setup.size(900, 34), 5)]
    model = setup.file(SHORT_MOE)
    with _server(setup, model, ("--experts", "pool")) as port:
        answers = [answer for answer, _ in asyncio.run(_ask(port, prompts, setup.size(8, 2)))]
    yield {"devices": setup.two_stages}
    yield from compare_with_cpu(model, answers, RANDOM_TOLERANCE)


def launch_real(setup: GpuSetup, model: Path, flags: Sequence[str]) -> Figures:
    texts = setup.size([_QUESTION, 12 * _STORY + _QUESTION], [_QUESTION])
    with _server(setup, model, flags) as port:
        replies = (
            asyncio.run(fetch(port, "/tokenize", {"content": text, "add_special": True})) for text in texts
        )
        answered = asyncio.run(
            _ask(port, [json.loads(reply)["tokens"] for reply in replies], setup.size(16, 3))
        )
    yield {"model": model.name, "devices": setup.two_stages, "texts": [text for _, text in answered]}
    yield from compare_with_cpu(model, [answer for answer, _ in answered], REAL_TOLERANCE)


@contextmanager
def _server(setup: GpuSetup, model: Path, flags: Sequence[str]) -> Iterator[int]:
    """Runs `pipe launch` on two stages, and yields its port."""
    sizes = (
        "--devices",
        ",".join(setup.two_stages),
        "--runtime",
        "ray",
        "--port",
        "0",
        "-c",
        "2048",
        "-np",
        "2",
    )
    command = [*PIPE, "launch", str(model), *sizes, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as server:
        assert server.stderr
        try:
            for line in server.stderr:
                print(line, end="")
                if found := re.search(r"listening on \S+:(\d+)", line):
                    break
            else:
                raise StepFailed(f"pipe launch ended with status {server.wait()}")
            echo = threading.Thread(target=sys.stdout.writelines, args=(server.stderr,))
            echo.start()
            yield int(found[1])
            # Requests outlast a restart of the workers, but none should have been needed.
            if not re.search(r"breaks_total 0", asyncio.run(fetch(int(found[1]), "/metrics"))):
                raise StepFailed("a worker died, and the pipeline was restarted")
        finally:
            server.terminate()
        echo.join()
    if server.returncode:
        raise StepFailed(f"pipe launch ended with status {server.returncode}")


async def _ask(port: int, prompts: Sequence[list[int]], count: int) -> list[tuple[GreedyAnswer, str]]:
    """Sends all prompts at once, and returns each answer with its text."""

    async def ask(prompt: list[int]) -> tuple[GreedyAnswer, str]:
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "repeat_penalty": 1, "n_probs": RATED}
        reply = json.loads(await fetch(port, "/completion", body))
        steps = [step["top_logprobs"] for step in reply["completion_probabilities"]]
        rated = [[(each["id"], each["logprob"]) for each in step] for step in steps]
        return GreedyAnswer(prompt, rated), reply["content"]

    return await asyncio.gather(*map(ask, prompts))


def gpu_tests(setup: GpuSetup) -> Figures:
    room = max(min(setup.gpus[0].free_bytes, setup.ram_bytes) // _VRAM_PER_TEST_PROCESS, 1)
    # The stages' tests take longest, so they start first.
    files = sorted(_GPU_TESTS.rglob("test_*.py"), key=lambda path: (path.parent.name != "stages", path))
    yield from _pytest(
        setup, setup.size(files, [_GPU_TESTS]), "gpu", min(room, setup.cores, _MOST_TEST_PROCESSES)
    )


def cpu_tests(setup: GpuSetup) -> Figures:
    yield {"instruction_sets": instruction_sets()}
    yield from _pytest(setup, _CPU_TESTS, "not gpu", setup.cores)


def _pytest(setup: GpuSetup, paths: Sequence[Path], marks: str, processes: int) -> Figures:
    """Runs each path's tests in a process of its own. A rehearsal collects all tests, and runs a few."""
    chosen = ("-m", marks, "-k", setup.size("", _REHEARSED_TESTS))
    counts, failed = Counter[str](), list[str]()

    def run(path: Path) -> tuple[Path, int, list[ElementTree.Element]]:
        with tempfile.TemporaryDirectory(dir=setup.folder) as scratch:
            report = Path(scratch, "report.xml")
            flags = (
                "-q",
                "--tb=short",
                "-pno:cacheprovider",
                f"--junitxml={report}",
                f"--basetemp={scratch}/t",
            )
            status = subprocess.run([sys.executable, "-m", "pytest", *flags, *chosen, str(path)]).returncode
            return path, status, list(ElementTree.parse(report).iter("testcase")) if report.exists() else []

    with ThreadPoolExecutor(processes) as threads:
        for done in as_completed([threads.submit(run, path) for path in paths]):
            path, status, cases = done.result()
            wrong = [case for case in cases if {child.tag for child in case} & {"failure", "error"}]
            skipped = sum(case.find("skipped") is not None for case in cases)
            counts.update(passed=len(cases) - len(wrong) - skipped, skipped=skipped)
            failed += [f"{path.name}::{case.get('name')}" for case in wrong]
            if status not in (0, _NO_TESTS) and not wrong:
                failed.append(f"{path.name} ended with status {status}")
            yield {**counts, "failed": failed}
    if failed or not counts["passed"]:
        raise StepFailed(f"{len(failed)} tests failed, first {failed[0]}" if failed else "no test ran")
