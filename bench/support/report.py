"""This prints results as a Markdown table, under the name of the machine."""

import statistics
import sys
from collections.abc import Sequence

from pipe.planning.hardware.host import probe_host
from pipe.planning.hardware.measured import cpu_name


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def median_and_range(samples: Sequence[float]) -> str:
    return f"{statistics.median(samples):.1f} ({min(samples):.1f}-{max(samples):.1f})"


def print_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    host = probe_host()
    print(f"{cpu_name()}, {host.cores} cores, {host.instruction_set} kernels\n")
    for cells in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(cells)} |")
