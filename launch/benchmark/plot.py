"""This plots speed against whatever a benchmark swept, with a panel each for prefill and decode."""

import io
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from launch.benchmark.figures import Row
from pipe.units import format_size

# The first of these that varies runs along the x axis. The others that do tell the lines apart.
_SETTINGS = {
    "stages": "stages",
    "sequences": "sequences",
    "expert_cache": "cache",
    "micro_batches": "micro-batches",
    "tokens": "tokens",
    "depth": "depth",
    "micro_batch": "-ub",
}
_MOST_IN_LEGEND = 12


def as_png(rows: Sequence[Row], title: str) -> bytes:
    tests = list(dict.fromkeys(row.test for row in rows))
    figure = Figure(figsize=(5.5 * len(tests), 4.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, test in zip(figure.subplots(1, len(tests), squeeze=False)[0], tests, strict=True):
        _draw(axes, [row for row in rows if row.test == test])
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    return image.getvalue()


def _draw(axes: Axes, rows: list[Row]) -> None:
    varying = [name for name in _SETTINGS if len({getattr(row, name) for row in rows}) > 1]
    along, *others = varying or ["stages"]
    # The planner's own choice of -ub follows the stages, and would cut each line in two.
    if "micro_batch" in others and len({_key(row, varying[:-1]) for row in rows}) == len(rows):
        others.remove("micro_batch")
    places = sorted({getattr(row, along) or 0 for row in rows})
    lines: dict[str, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: getattr(row, along) or 0):
        lines[_key(row, others)].append(row)
    for label, own in lines.items():
        below = [row.tokens_per_second - min(row.samples) for row in own]
        above = [max(row.samples) - row.tokens_per_second for row in own]
        across = [places.index(getattr(row, along) or 0) for row in own]
        speeds = [row.tokens_per_second for row in own]
        axes.errorbar(across, speeds, (below, above), marker="o", capsize=3, label=label)
    axes.set_xticks(range(len(places)), [_show(along, place) for place in places])
    axes.set(title=rows[0].test, xlabel=_SETTINGS[along], ylabel="tokens/s", ylim=(0, None))
    axes.grid(alpha=0.3)
    if others and len(lines) <= _MOST_IN_LEGEND:
        axes.legend(fontsize="small")


def _key(row: Row, names: Sequence[str]) -> str:
    return ", ".join(f"{_SETTINGS[name]} {_show(name, getattr(row, name))}" for name in names)


def _show(name: str, value: int | None) -> str:
    return format_size(value) if name == "expert_cache" and value else str(value or 0)
