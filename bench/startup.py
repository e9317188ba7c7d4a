"""This measures the time from starting a command to its first byte of output."""

import argparse
import subprocess
import sys
import time
from statistics import median

from bench.support.report import print_table


def seconds_to_output(arguments: list[str]) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "launch", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        process.stdout.read(1)
        taken = time.perf_counter() - started
        process.stdout.read()
    if process.returncode:
        raise SystemExit(f"pipe {' '.join(arguments)} failed")
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    commands = {"--help": ["--help"], "run": ["run", args.model, "-p", "Why is the sky blue?", "-n", "4"]}
    rows = []
    for name, arguments in commands.items():
        times = [seconds_to_output(arguments) for _ in range(args.rounds)]
        rows.append([f"pipe {name}", f"{median(times):.2f} ({min(times):.2f}-{max(times):.2f})"])
    print_table(["command", "seconds"], rows)


if __name__ == "__main__":
    main()
