"""This plots pipe's speed over its peers' as bars, with a panel for each file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from bench.support.contenders import IK, LLAMA
from pipe.planning.hardware.measured import cpu_name


class Ratio(NamedTuple):
    """A ratio is pipe's speed over each peer's, for one file and one kind of work."""

    file: str
    work: str
    over_llama: float
    over_ik: float | None


def write_plot(ratios: Sequence[Ratio], path: Path) -> None:
    files = list(dict.fromkeys(ratio.file for ratio in ratios))
    works = list(dict.fromkeys(ratio.work for ratio in ratios))
    figure = Figure(figsize=(2 + 3 * len(files), 3.6), layout="constrained")
    figure.suptitle(f"pipe's tokens/s over a peer's best setting, on {cpu_name()}", parse_math=False)
    panels = figure.subplots(1, len(files), squeeze=False, sharex=True, sharey=True)[0]
    for axes, file in zip(panels, files, strict=True):
        own = [ratio for ratio in ratios if ratio.file == file]
        peers = {LLAMA: [ratio.over_llama for ratio in own], IK: [ratio.over_ik or 0 for ratio in own]}
        for shift, (peer, widths) in zip((-0.2, 0.2), peers.items(), strict=True):
            bars = axes.barh([works.index(ratio.work) + shift for ratio in own], widths, 0.38, label=peer)
            axes.bar_label(
                bars, [f"{width:.2f}" if width else "" for width in widths], padding=-24, color="w"
            )
        axes.axvline(1, color="k", linewidth=0.6)
        axes.set_yticks(range(len(works)), works)
        axes.set_title(file, parse_math=False)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=100)
