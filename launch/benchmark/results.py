"""This collects a benchmark's results, and saves them as JSON, CSV and a picture."""

import json
import os
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from launch.benchmark.figures import Row, add_efficiency
from launch.benchmark.sweep import Case, Setup
from launch.benchmark.tables import as_csv, as_table
from pipe.errors import InputError
from pipe.formats.io.atomic import write_atomically
from pipe.planning.hardware.measured import cpu_name
from pipe.planning.plan import Plan
from pipe.settings.parsers import file_path

FORMAT_VERSION = 1
SIMULATION = "Simulation: modelled times for equal stages. Nothing was run."
_SUFFIXES = (".json", ".csv", ".png")


@dataclass
class Results:
    """These are the rows of one sweep, with the plans that they were taken on."""

    simulation: str  # what the figures are, if they are not of real hardware
    plans: list[Plan]  # the last has the most stages
    _alike: dict[tuple[Case, int | None, int | None], list[Row]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def add(self, setup: Setup, case: Case, row: Row) -> None:
        alike = self._alike[case, setup.micro_batch_tokens, setup.cache_bytes]
        alike.append(row)
        add_efficiency(alike)

    @property
    def rows(self) -> list[Row]:
        """Returns the rows with prefill first, and those that differ only in their stages together."""
        rows = (row for alike in self._alike.values() for row in alike)
        return sorted(rows, key=lambda row: row.test != "prefill")

    def to_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "simulated": bool(self.simulation),
            "cpu": cpu_name(),
            "plan": self.plans[-1].to_json(),
            "results": [asdict(row) for row in self.rows],
        }

    def to_text(self) -> str:
        return f"{self.simulation}\n{as_table(self.rows)}" if self.simulation else as_table(self.rows)

    def save(self, paths: list[Path]) -> None:
        from launch.benchmark.plot import as_png  # slow to import

        document, sheet, picture = paths
        write_json(document, self.to_json())
        write_atomically(sheet, as_csv(self.rows, bool(self.simulation)).encode())
        model = Path(self.plans[-1].home.model).name.encode(errors="replace").decode()
        write_atomically(picture, as_png(self.rows, f"{model}\n{self.simulation or cpu_name()}"))


def output_paths(name: str) -> list[Path]:
    stem = next((name.removesuffix(suffix) for suffix in _SUFFIXES if name.endswith(suffix)), name)
    return [new_file(stem and stem + suffix, "--output") for suffix in _SUFFIXES]


def new_file(name: str, flag: str) -> Path:
    """Returns a path that is free and can be written. Call it before a run, or its results may be lost."""
    path = file_path(name, flag)
    if not os.access(f"{path.parent}/.", os.W_OK):
        raise InputError(f"{flag}: {path.parent} is not a folder that can be written to")
    if os.path.lexists(path):
        raise InputError(f"{flag}: {path} exists, and is never overwritten. Remove it, or give another name")
    return path


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(document).encode() + b"\n")
