"""The file of a saved plan. It holds the decisions alone: all sizes are worked out again when it is run."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.io.atomic import atomic_output
from pipe.formats.io.files import read_small_file
from pipe.formats.io.json_files import parse_json
from pipe.formats.overrides import MAX_CHARACTERS
from pipe.models.model import MAX_LAYERS
from pipe.models.rope import RopeOverrides
from pipe.planning.hardware.devices import MAX_STAGES
from pipe.planning.plan import FORMAT_VERSION, Plan, StagePlan
from pipe.settings import Settings

FORMAT = "pipe-plan"
MAX_BYTES = 1 << 20

Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Text = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]
LongText = Annotated[str, Field(max_length=MAX_CHARACTERS)]


class _Checked(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class SavedStage(_Checked):
    device: Text  # as in --devices
    layers: Annotated[list[Count], Field(min_length=2, max_length=2)]
    # Pairs of a layer whose experts the host holds, and how many of them the stage keeps.
    outside: Annotated[
        list[Annotated[list[Count], Field(min_length=2, max_length=2)]], Field(max_length=MAX_LAYERS)
    ]
    paged: bool


class SavedSettings(_Checked):
    """Fields of Settings, which checks their ranges."""

    context: Count
    parallel: Count
    threads: Count | None
    backend: Text
    runtime: Text
    key_type: Text
    value_type: Text
    cache_prompt: bool
    ram: Count | None
    experts: Text
    expert_cache: Count | None


class SavedRope(_Checked):
    freq_base: float | None
    freq_scale: float | None
    scaling: Text | None
    original_context: Count | None = None


class SavedPlan(_Checked):
    format: Literal["pipe-plan"]
    version: int
    model: Text
    tensors: Text  # a digest of their names, shapes and types
    settings: SavedSettings
    rope: SavedRope
    override_kv: dict[LongText, bool | int | float | LongText] = {}
    fit_target: Annotated[list[Count], Field(max_length=MAX_STAGES)]
    micro_batch: Count
    snapshots: Annotated[int, Field(ge=0, le=1 << 20)]
    rows_on_demand: bool
    stages: Annotated[list[SavedStage], Field(min_length=1, max_length=MAX_STAGES)]

    @property
    def devices(self) -> str:
        return ",".join(stage.device for stage in self.stages)


def tensor_digest(checkpoint: Checkpoint) -> str:
    tensors = sorted((each.name, each.shape, each.type.name) for each in checkpoint.tensors.values())
    return hashlib.sha256(repr((checkpoint.architecture, tensors)).encode()).hexdigest()


def save_plan(path: Path, plan: Plan, checkpoint: Checkpoint) -> None:
    assert plan.settings
    _require_replaceable(path)
    settings = {name: getattr(plan.settings, name) for name in SavedSettings.model_fields}
    saved = SavedPlan(
        format="pipe-plan",
        version=FORMAT_VERSION,
        model=str(checkpoint.path.absolute()).encode(errors="replace").decode(),
        tensors=tensor_digest(checkpoint.overridden(plan.overrides)),
        settings=SavedSettings.model_validate(
            settings | {"context": plan.context, "parallel": plan.parallel}
        ),
        rope=SavedRope(**vars(plan.rope)),
        override_kv=dict(plan.overrides),
        fit_target=list(plan.settings.fit_target),
        micro_batch=plan.capacity.tokens,
        snapshots=plan.snapshots,
        rows_on_demand=plan.stages[0].rows_on_demand,
        stages=[_saved_stage(plan, stage) for stage in plan.stages],
    )
    content = saved.model_dump_json(indent=1, exclude_defaults=True).encode() + b"\n"
    with atomic_output(path, len(content)) as file:
        file.write(content)


def read_plan(path: Path) -> SavedPlan:
    content = read_small_file(path, MAX_BYTES)
    data = parse_json(path, content) if content else {}
    if data.get("format") != FORMAT:
        raise InputError(f"{path} is not a saved plan. `pipe plan MODEL --save FILE` writes one")
    if data.get("version") != FORMAT_VERSION:
        version = repr(data.get("version"))[:20]
        raise InputError(f"{path}: its version is {version}, and this pipe reads {FORMAT_VERSION}")
    try:
        return SavedPlan.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))[:80]}: {first['msg']}") from None


def planned_model(path: Path) -> Path:
    """The file that a plan was made for."""
    return Path(read_plan(path).model)


def with_saved_overrides(path: Path, asked: Settings) -> Settings:
    """The plan's RoPE flags and --override-kv, each where the command line does not give it."""
    saved = read_plan(path)
    try:
        rope = asked.rope.over(RopeOverrides(**saved.rope.model_dump()))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return replace(asked, rope=rope, overrides=tuple((saved.override_kv | dict(asked.overrides)).items()))


def _saved_stage(plan: Plan, stage: StagePlan) -> SavedStage:
    cache = plan.hosts[stage.host].cache
    return SavedStage(
        device=stage.entry,
        layers=list(stage.layers),
        outside=[list(pair) for pair in stage.outside],
        paged=bool(stage.outside and cache and cache.share < 1),
    )


def _require_replaceable(path: Path) -> None:
    try:
        if not path.exists() or (path.is_file() and path.stat().st_size == 0):
            return
        if parse_json(path, read_small_file(path, MAX_BYTES)).get("format") != FORMAT:
            raise InputError(f"{path} is something else")
    except (InputError, OSError) as error:
        raise InputError(f"--save replaces only a saved plan: {error}") from None
