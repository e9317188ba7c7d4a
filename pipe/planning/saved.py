"""A saved plan holds the decisions alone. Opening it works out all sizes again, for the machine as it is."""

import hashlib
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint, Preview
from pipe.formats.io.atomic import write_atomically
from pipe.formats.io.files import read_small_file
from pipe.formats.io.json_files import parse_json
from pipe.formats.sources import HUB_SCHEME
from pipe.models.model import MAX_LAYERS
from pipe.planning.cost.model import Catalog, open_catalog
from pipe.planning.hardware.devices import MAX_STAGES, named_gpus, parse_devices
from pipe.planning.hardware.host import Host
from pipe.planning.hardware.machine import Machine, Site
from pipe.planning.plan import Plan, StagePlan
from pipe.planning.search.build_plan import Sizes, StageShare
from pipe.planning.search.choose_devices import Found
from pipe.planning.search.limits import shortfalls
from pipe.planning.search.place_layers import Placement, assemble
from pipe.settings import MAX_CONTEXT, Settings
from pipe.settings.declaration import declarations
from pipe.settings.overrides import MAX_CHARACTERS
from pipe.settings.rope import RopeOverrides

FORMAT, FORMAT_VERSION = "pipe-plan", 2
MAX_BYTES = 1 << 20

Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Text = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]
LongText = Annotated[str, Field(max_length=MAX_CHARACTERS)]


class _Checked(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class SavedStage(_Checked):
    """This is one stage of a saved plan: its device, its layers, and its offloaded experts."""

    device: Text  # as in --devices
    layers: Annotated[list[Count], Field(min_length=2, max_length=2)]
    # Pairs of a layer whose experts the host holds, and how many of them the stage keeps.
    outside: Annotated[
        list[Annotated[list[Count], Field(min_length=2, max_length=2)]], Field(max_length=MAX_LAYERS)
    ]
    # For each of those pairs, the experts that it keeps. Without this, they are each layer's first.
    resident: Annotated[list[list[Count]], Field(max_length=MAX_LAYERS)] = []
    paged: bool


# Every plan has these settings, in this order. Any other is left out at its default, and so may be missing.
_REQUIRED_SETTINGS = """context parallel threads backend runtime key_type value_type cache_prompt ram experts
    expert_cache""".split()  # noqa: SIM905


def _saved_fields() -> dict[str, Any]:
    """Returns the type and default of each saved setting, as pydantic takes them."""
    stored: dict[Any, Any] = {int: Count, str: Text, bool: bool}
    stored |= {kind | None: checked | None for kind, checked in stored.items()}
    kinds = {each.name: each.type for each in fields(Settings)}
    kinds |= {"context": int, "parallel": int}  # the planner has settled them
    defaults = {name: each.default for name, each in declarations(Settings).items() if each.saved}
    required = {name: (stored[kinds[name]], ...) for name in _REQUIRED_SETTINGS}
    return required | {
        name: (stored[kinds[name]], defaults[name]) for name in defaults if name not in required
    }


class SavedSettings(create_model("Fields", __base__=_Checked, **_saved_fields())):  # type: ignore[misc]
    """These are the settings that are declared as saved. `Settings` checks their ranges."""


class SavedRope(_Checked):
    """These are the RoPE flags that a plan was made with."""

    freq_base: float | None
    freq_scale: float | None
    scaling: Text | None
    original_context: Count | None = None


class SavedPlan(_Checked):
    """This is the JSON format that `pipe plan --save` writes."""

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
    model = checkpoint.name if isinstance(checkpoint, Preview) else str(checkpoint.path.absolute())
    saved = SavedPlan(
        format="pipe-plan",
        version=FORMAT_VERSION,
        model=model.encode(errors="replace").decode(),
        tensors=tensor_digest(checkpoint.overridden(plan.overrides)),
        settings=SavedSettings.model_validate(
            settings | {"context": plan.context, "parallel": plan.parallel}
        ),
        rope=SavedRope(**vars(plan.rope)),
        override_kv=dict(plan.overrides),
        fit_target=list(plan.settings.fit_target),
        micro_batch=plan.capacity.micro_batch_tokens,
        snapshots=plan.capacity.snapshots,
        rows_on_demand=plan.stages[0].rows_on_demand,
        stages=[_saved_stage(plan, stage) for stage in plan.stages],
    )
    content = saved.model_dump_json(indent=1, exclude_defaults=True).encode() + b"\n"
    write_atomically(path, content)


def read_plan(path: Path) -> SavedPlan:
    content = read_small_file(path, MAX_BYTES)
    data = parse_json(path, content) if content else {}
    if data.get("format") != FORMAT:
        raise InputError(f"{path} is not a saved plan. `pipe plan MODEL --save FILE` writes one")
    if data.get("version") not in (1, FORMAT_VERSION):
        version = repr(data.get("version"))[:20]
        raise InputError(f"{path}: its version is {version}, and this pipe reads 1 and {FORMAT_VERSION}")
    try:
        saved = SavedPlan.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))[:80]}: {first['msg']}") from None
    if saved.version == 1:  # its experts stay where it puts them
        saved.settings.freeze_experts = True
    return saved


def planned_model(path: Path) -> Path | str:
    """Returns the model file that a plan was made for, or the hub name of one that was yet to be fetched."""
    model = read_plan(path).model
    return model if model.startswith(HUB_SCHEME) else Path(model)


def with_saved_overrides(path: Path, asked: Settings) -> Settings:
    """Returns the settings with the plan's RoPE flags and --override-kv, unless they have their own."""
    saved = read_plan(path)
    try:
        rope = asked.rope.over(RopeOverrides(**saved.rope.model_dump()))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return replace(asked, rope=rope, overrides=tuple((saved.override_kv | dict(asked.overrides)).items()))


def _saved_stage(plan: Plan, stage: StagePlan) -> SavedStage:
    resident = [sorted(each.resident) for each in stage.offloaded]
    are_first = all(experts == list(range(len(experts))) for experts in resident)
    cache = plan.cache_on(stage.host)
    return SavedStage(
        device=stage.entry,
        layers=list(stage.layers),
        outside=[[each.layer, len(each.resident)] for each in stage.offloaded],
        resident=[] if are_first else resident,
        paged=bool(stage.offloaded and cache and cache.share < 1),
    )


def _require_replaceable(path: Path) -> None:
    try:
        if not path.exists() or (path.is_file() and path.stat().st_size == 0):
            return
        if parse_json(path, read_small_file(path, MAX_BYTES)).get("format") != FORMAT:
            raise InputError(f"{path} is something else")
    except (InputError, OSError) as error:
        raise InputError(f"--save replaces only a saved plan: {error}") from None


def follow_saved(path: Path, checkpoint: Checkpoint, asked: Settings, hosts: Sequence[Host]) -> Found:
    saved = read_plan(path)
    asked = with_saved_overrides(path, asked)
    checkpoint = checkpoint.overridden(asked.overrides)
    if saved.tensors != tensor_digest(checkpoint):
        raise InputError(
            f"{path} is a plan for other tensors ({saved.model!r}) than those of {checkpoint.path}"
        )
    if (
        asked.devices not in ("auto", saved.devices)
        or asked.experts not in ("auto", saved.settings.experts)
        or asked.manual.places_anything
    ):
        raise InputError(
            "--plan settles the placement, so leave out --devices, --experts and placement by hand"
        )
    try:
        settings = _merged(saved, asked)
        devices = parse_devices(settings.devices)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    catalog = open_catalog(checkpoint, settings)
    machine = Machine(hosts, settings, checkpoint)
    sites = machine.sites(devices)
    if list(settings.fit_target) == saved.fit_target:
        sites = tuple(map(_with_half_margin, sites))
    parts = _parts(path, saved, catalog, sites)
    if settings.freeze_experts or not settings.profile:  # a frozen set is a decision, which no profile moves
        catalog.hottest = _resident(path, saved, catalog)
    assert settings.context is not None and settings.parallel and settings.micro_batch
    context = settings.context or min(catalog.model.trained_context, MAX_CONTEXT)
    snapshots = saved.snapshots if asked.snapshots is None else asked.snapshots * settings.parallel
    snapshots *= settings.cache_prompt and bool(catalog.whole.states)
    sizes = Sizes(context, settings.parallel, snapshots, settings.micro_batch, saved.rows_on_demand)
    paging = {site.host for site, stage in zip(sites, saved.stages, strict=True) if stage.paged}
    plan = assemble(catalog, machine, sites, sizes, parts, paging)
    if short := "; ".join(map(str, shortfalls(plan))):
        # It may have been made without room for drafts. The planner tries it without an MTP head first.
        if plan.speculation and not (plan.mtp or asked.asks_for_drafts):
            return follow_saved(path, checkpoint, replace(asked, speculation="off"), hosts)
        shortfall = f"the plan in {path} does not fit now: {short}. Leave out --plan to plan anew"
        plan = replace(plan, shortfall=shortfall)
    return Found(Placement(catalog, machine, sites), sizes, replace(plan, warnings=asked.manual.notes))


def _merged(saved: SavedPlan, asked: Settings) -> Settings:
    """Returns the saved settings, under whatever the command line gives."""
    stored: dict[str, Any] = saved.settings.model_dump() | {
        "devices": saved.devices,
        "micro_batch": saved.micro_batch,
        "fit_target": tuple(saved.fit_target),
    }
    unset = Settings()
    open_names = [
        name for name in stored.keys() - asked.given if getattr(asked, name) == getattr(unset, name)
    ]
    # Later on, a saved -ub looks like a given one.
    if named_gpus(saved.devices) and asked.micro_batch and not asked.asks_for_drafts:
        asked = replace(asked, speculation="off")
    return replace(asked, **{name: stored[name] for name in open_names})


def _with_half_margin(site: Site) -> Site:
    """Gives a GPU half of its margin back: a plan fills it to the margin, and free VRAM drifts."""
    half = site.margin_bytes // 2
    return replace(
        site,
        limit_bytes=site.limit_bytes + half,
        device_bytes=site.device_bytes + half,
        margin_bytes=site.margin_bytes - half,
    )


def _parts(path: Path, saved: SavedPlan, catalog: Catalog, sites: Sequence[Site]) -> list[StageShare]:
    if len(sites) != len(saved.stages):
        raise InputError(f"{path}: each stage must name one device")
    parts, start, count = [], 0, catalog.model.layer_count
    for index, (stage, site) in enumerate(zip(saved.stages, sites, strict=True)):
        first, last = stage.layers
        if not first == start <= last < count or (index == len(sites) - 1 and last != count - 1):
            raise InputError(
                f"{path}: stage {index} breaks the order; layers 0 to {count - 1} must each appear once"
            )
        outside = {pair[0]: pair[1] for pair in stage.outside}
        for layer, kept in outside.items():
            if not (first <= layer <= last and layer in catalog.moe_layers):
                raise InputError(f"{path}: stage {index} has no experts in layer {layer}")
            if kept >= (catalog.expert_count(layer) if site.gpu else 1):
                raise InputError(f"{path}: stage {index} cannot keep {kept} of the experts of layer {layer}")
        parts.append(StageShare(range(first, start := last + 1), tuple(sorted(outside.items()))))
    return parts


def _resident(path: Path, saved: SavedPlan, catalog: Catalog) -> dict[int, Sequence[int]]:
    """Returns the experts that the plan names for its layers' slots."""
    found: dict[int, Sequence[int]] = {}
    for index, stage in enumerate(saved.stages):
        if stage.resident and [len(each) for each in stage.resident] != [kept for _, kept in stage.outside]:
            raise InputError(f"{path}: stage {index} lists other numbers of experts than it keeps")
        for (layer, kept), experts in zip(stage.outside, stage.resident, strict=False):
            if len(set(experts).intersection(range(count := catalog.expert_count(layer)))) < kept:
                raise InputError(f"{path}: layer {layer} should keep different experts, all below {count}")
            found[layer] = experts
    return found
