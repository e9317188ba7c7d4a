"""This formats the rows of a benchmark as a table for the terminal, and as CSV."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields

from launch.benchmark.figures import Row
from launch.output.terminal import table
from pipe.units import format_size

_MOST_STAGES_LISTED = 4


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1e3 * seconds:.1f}"


def _per_stage(values: Sequence[float], form: str) -> str:
    if len(values) > _MOST_STAGES_LISTED:
        return f"{min(values):{form}} to {max(values):{form}}"
    return " ".join(f"{value:{form}}" for value in values)


def _of_peak(row: Row) -> str:
    pairs = list(zip(row.gb_per_second or (), row.peak_gb_per_second or (), strict=False))
    shares = [rate / peak for rate, peak in pairs if peak]
    return _per_stage(shares, ".0%") if len(shares) == len(pairs) else ""


# A column that is empty in every row is left out.
_COLUMNS: dict[str, Callable[[Row], object]] = {
    "test": lambda row: row.test,
    "tokens": lambda row: row.tokens,
    "sequences": lambda row: row.sequences,
    "depth": lambda row: row.depth or "",
    "stages": lambda row: row.stages,
    "-ub": lambda row: row.micro_batch,
    "micro-batches": lambda row: row.micro_batches or "",
    "cache": lambda row: format_size(row.expert_cache) if row.expert_cache else "",
    "median tokens/s": lambda row: f"{row.tokens_per_second:.1f}",
    "range": lambda row: f"{min(row.samples):.1f}-{max(row.samples):.1f}" if len(row.samples) > 1 else "",
    "efficiency": lambda row: "" if row.efficiency is None else f"{row.efficiency:.0%}",
    "first ms": lambda row: _milliseconds(row.first_token_s),
    "p50 ms": lambda row: _milliseconds(row.gap_p50_s),
    "p99 ms": lambda row: _milliseconds(row.gap_p99_s),
    "busy": lambda row: _per_stage(row.busy, ".0%"),
    "pool": lambda row: f"{row.pool_busy:.0%}" if row.pool_busy else "",
    "GB/s": lambda row: _per_stage(row.gb_per_second or (), ".1f"),
    "of peak": _of_peak,
}


def as_table(rows: Sequence[Row]) -> str:
    columns = [[title, *map(cell, rows)] for title, cell in _COLUMNS.items()]
    return table(list(zip(*(column for column in columns if any(column[1:])), strict=True)))


def as_csv(rows: Sequence[Row], simulated: bool) -> str:
    """Returns the rows as CSV, with lists joined by spaces. No cell holds text of the user's."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*(field.name for field in fields(Row)), "simulated"])
    for row in rows:
        cells = (*asdict(row).values(), simulated)
        writer.writerow(" ".join(map(str, cell)) if isinstance(cell, list) else cell for cell in cells)
    return text.getvalue()
