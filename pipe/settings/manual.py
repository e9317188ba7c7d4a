"""These settings place a model by hand, in the words of llama.cpp and KTransformers."""

from argparse import ArgumentTypeError
from dataclasses import dataclass
from pathlib import Path

from pipe.settings.declaration import Flag, setting

BY_HAND = "placement by hand"


@dataclass(frozen=True)
class CpuMoe:
    """This stands for --cpu-moe or, with a number of first layers, for --n-cpu-moe."""

    layers: int | None = None


def _first_layers(text: str) -> CpuMoe:
    try:
        return CpuMoe(int(text))
    except ValueError:
        raise ArgumentTypeError(f"{text[:80]!r} is not a whole number") from None


@dataclass(frozen=True, kw_only=True)
class Manual:
    """A manual placement is what the user decided for the planner. `pipe.planning.manual` checks it.

    None, or nothing, leaves the choice to the planner.
    """

    tensor_split: str | None = setting(
        BY_HAND, "-ts --tensor-split N,N", "each GPU's share of the layers", env="TENSOR_SPLIT"
    )
    gpu_layers: str | int | None = setting(
        BY_HAND,
        "-ngl --gpu-layers --n-gpu-layers N|all|auto",
        "put the last N layers on GPUs; the output counts as one",
        env="N_GPU_LAYERS",
    )
    # Three flags share this list, since the first match wins.
    overrides: tuple[str | CpuMoe, ...] = setting(
        BY_HAND,
        "-cmoe --cpu-moe",
        "keep all routed experts on the host",
        default=(),
        convert=lambda overrides, _: tuple(overrides),
        env="CPU_MOE",
        repeats=True,
        const=CpuMoe(),
        more_flags=(
            Flag(
                "-ncmoe --n-cpu-moe N", "keep those of the first N layers there", _first_layers, "N_CPU_MOE"
            ),
            Flag(
                "-ot --override-tensor REGEX=DEVICE",
                "put the tensors that match on CPU, CUDA0, ...",
                env="OVERRIDE_TENSOR",
            ),
        ),
    )
    split_mode: str | None = setting(
        BY_HAND, "-sm --split-mode layer|none", "none uses one GPU alone", env="SPLIT_MODE"
    )
    main_gpu: int | None = setting(
        BY_HAND, "-mg --main-gpu N", "the GPU for -sm none", parse=int, env="MAIN_GPU"
    )
    rules: Path | None = setting(
        BY_HAND,
        "--rules FILE",
        "place the model as a KTransformers rule file does",
        convert=lambda name, _: Path(name).expanduser(),
    )
    notes: tuple[str, ...] = ()  # on flags that are accepted and change nothing

    @property
    def places_anything(self) -> bool:
        return self != Manual(notes=self.notes)
