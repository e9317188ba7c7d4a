"""Fuzzes one reader with atheris: python -m tests.fuzz gguf|safetensors|sdnq|rules FOLDER [SECONDS].

FOLDER keeps the corpus from run to run, and an input with its traceback for each kind of fault.
"""

import argparse
import gc
import hashlib
import importlib
import logging
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
import traceback
from pathlib import Path
from types import FunctionType

import atheris

from pipe.errors import InputError

MOST_SECONDS = 4  # of processor time for one input; the patterns of a rule file may take two
MOST_GROWTH_KIB = 256 << 10  # of the peak memory, by one input
MOST_INPUT_BYTES = 16 << 10


def write_seeds(name, corpus):
    with tempfile.TemporaryDirectory() as scratch:
        for number, seed in enumerate(importlib.import_module(name).seeds(Path(scratch), thorough=True)):
            (corpus / f"seed-{number}").write_bytes(seed)


def fault_of(target, data, scratch):
    """What tells this kind of fault from others, and its description. None if all is well."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    try:
        target.read(data, scratch)
    except InputError:
        pass
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        frames = [
            each for each in traceback.extract_tb(error.__traceback__) if "-packages" not in each.filename
        ]
        return (
            f"{type(error).__name__}-{Path(frames[-1].filename).stem}-{frames[-1].lineno}",
            traceback.format_exc(),
        )
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before[0]
    if (seconds := time.process_time() - before[1]) > MOST_SECONDS or growth > MOST_GROWTH_KIB:
        return f"costly-{hashlib.sha1(data).hexdigest()[:8]}", f"{seconds:.1f} s, {growth:,} KiB\n"
    return None


def fuzz(name, folder, seconds):
    target = importlib.import_module(name)
    # atheris.instrument_imports misses what the loader of an editable install brings.
    for each in gc.get_objects():
        if type(each) is FunctionType and (each.__module__ or "").startswith("pipe."):
            atheris.instrument_func(each)
    from tests.fuzz.mutations import restructured

    def mutate(data, most_bytes, seed):
        dice = random.Random(seed)
        changed = restructured(target, data, dice, folder / "scratch") if dice.random() < 0.6 else None
        return changed[:most_bytes] if changed else atheris.Mutate(data, most_bytes)

    def try_one(data):
        if fault := fault_of(target, data, folder / "scratch"):
            (folder / "faults" / f"{fault[0]}.input").write_bytes(data)
            (folder / "faults" / f"{fault[0]}.txt").write_text(fault[1], errors="backslashreplace")

    logging.disable()
    # libFuzzer times an input by the clock, so on a busy machine it should report only a hang.
    options = {
        "report_slow_units": 120,
        "max_total_time": seconds,
        "max_len": MOST_INPUT_BYTES,
        "timeout": 120,
        "print_final_stats": 1,
    }
    flags = [f"-{key}={value}" for key, value in (options | {"artifact_prefix": f"{folder}/faults/"}).items()]
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *flags], try_one, custom_mutator=mutate)
    atheris.Fuzz()


def in_a_child(function, *arguments):
    """libFuzzer ends its process, and making seeds imports far more than reading does."""
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join()
    return child.exitcode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=("gguf", "safetensors", "sdnq", "rules"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("seconds", type=int, nargs="?", default=600)
    arguments = parser.parse_args()
    name, folder = f"tests.fuzz.{arguments.reader}_target", arguments.folder.absolute() / arguments.reader
    for part in ("corpus", "faults", "scratch"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    os.environ["PIPE_CACHE"] = str(folder / "scratch")
    failed = not any((folder / "corpus").glob("seed-*")) and in_a_child(write_seeds, name, folder / "corpus")
    failed = failed or in_a_child(fuzz, name, folder, arguments.seconds)
    faults = sorted(path.name for path in (folder / "faults").iterdir() if path.suffix != ".txt")
    print(f"{len(faults)} fault(s) in {folder / 'faults'}", *faults, sep="\n")
    return 1 if failed or faults else 0


if __name__ == "__main__":
    sys.exit(main())
