"""This compares the RAM that a plan predicts with the peak of all of its processes, sampled from outside."""

import argparse
import json
import shlex
import subprocess
import sys
from itertools import product
from pathlib import Path

from bench.paging_budget import long_text, run, serve
from bench.support.report import note, print_table

_MIB = 1 << 20
_NEW_TOKENS, _TEMPLATE_TOKENS = 32, 128
_FLAGS = "-np 1 --ctx-checkpoints 0 --cache-ram 0"  # one request would fill none of these
HOMES = {"resident": [], "pooled": ["--experts", "pool"], "paged": ["--expert-cache", "200MiB"]}
RUNTIMES = {"local": ["--devices", "cpu"], "ray": ["--devices", "cpu,cpu", "--runtime", "ray"]}


def predicted_bytes(model: Path, flags: list[str]) -> int:
    command = [sys.executable, "-m", "launch", "plan", str(model), *flags, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["hosts"][0]["bytes"]


def peak_bytes(model: Path, flags: list[str], command: str, text: str) -> int:
    peaks: list[int] = []
    if command == "run":
        run(model, flags, text, _NEW_TOKENS, peaks)
    else:
        serve(model, flags, text, peaks, _NEW_TOKENS)
    return max(peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="MoE models, each in one GGUF file")
    parser.add_argument("--experts", nargs="+", choices=HOMES, default=list(HOMES))
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument("--commands", nargs="+", choices=("run", "launch"), default=["run", "launch"])
    parser.add_argument("--prompt-tokens", type=int, default=600)
    parser.add_argument("--flags", default=_FLAGS, help="for every run")
    args = parser.parse_args()
    # KV and state take RAM only once they are used, so the run must fill what is planned.
    context = args.prompt_tokens + _TEMPLATE_TOKENS + _NEW_TOKENS
    rows = []
    for model in args.models:
        text = long_text(model, args.prompt_tokens)
        for case in product(args.experts, args.runtimes, args.commands):
            home, runtime, command = case
            flags = ["-c", str(context), *shlex.split(args.flags), *HOMES[home], *RUNTIMES[runtime]]
            predicted, peak = predicted_bytes(model, flags), peak_bytes(model, flags, command, text)
            sizes = (f"{size / _MIB:.0f}" for size in (predicted, peak, predicted - peak))
            rows.append([model.stem, *case, *sizes, f"{predicted / peak - 1:.1%}"])
            note(" ".join(rows[-1]))
    print_table(["file", "experts", "runtime", "command", "predicted, MiB", "peak", "over", ""], rows)


if __name__ == "__main__":
    main()
