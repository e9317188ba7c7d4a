"""What a user can ask of the planner."""

from dataclasses import dataclass, field
from pathlib import Path

from pipe.errors import InputError
from pipe.experts.prefetch import MODES
from pipe.formats.overrides import Overrides
from pipe.models.rope import RopeOverrides
from pipe.planning.manual.request import Manual
from pipe.program.batch import KV_TYPES

MAX_THREADS = 1024
MAX_CONTEXT = 1 << 24
MAX_PARALLEL = 1024
MAX_MICRO_BATCH = 8192
MAX_SNAPSHOTS = 1024
MAX_DRAFTS = 63
SPECULATION = ("auto", "on", "off")
BACKENDS = ("auto", "torch")
EXPERT_HOMES = ("auto", "stage", "pool", "ssd")
RUNTIMES = ("auto", "ray", "local")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves the choice to the planner."""

    devices: str = "auto"
    threads: int | None = None  # -t, for each CPU stage and each pool
    context: int | None = None  # -c, shared by all sequences; 0 is the trained length
    parallel: int | None = None  # -np
    micro_batch: int | None = None  # -ub
    batch: int | None = None  # -b, which caps the micro-batch
    backend: str = "auto"
    runtime: str = "auto"
    address: str | None = None  # of a Ray cluster
    rope: RopeOverrides = field(default_factory=RopeOverrides)
    overrides: Overrides = ()  # of the model's metadata
    key_type: str = "f16"
    value_type: str = "f16"
    cache_prompt: bool = True  # requests reuse the prefixes of earlier ones
    snapshots: int | None = None  # of recurrent state, for that reuse: the most for each sequence
    speculation: str = "auto"
    draft: str | None = None  # the name of a model
    draft_max: int | None = None  # drafts in a micro-batch
    draft_min: int | None = None
    draft_threads: int | None = None
    ram: int | None = None  # bytes, for all of a host's processes together
    fit_target: tuple[int, ...] = ()  # the bytes to leave free: on every GPU, or on each in turn
    mlock: bool = False
    experts: str = "auto"
    expert_cache: int | None = None  # bytes
    prefetch: str = "auto"
    profile: Path | None = None
    save_profile: Path | None = None
    direct_io: bool = True
    check_tensors: bool = False
    plan: Path | None = None  # a saved plan, which settles the placement and the sizes
    # The fields that were given, and so override a saved plan even with their default value.
    given: frozenset[str] = field(default=frozenset(), compare=False)
    manual: Manual = field(default_factory=Manual)
    imagine: bool = False  # sizes may describe hardware that is not here, so the plan is not for running

    @property
    def asks_for_cache(self) -> bool:
        given = (self.expert_cache, self.profile, self.save_profile)
        return self.experts in ("pool", "ssd") or any(each is not None for each in given)

    @property
    def asks_for_drafts(self) -> bool:
        return self.speculation == "on" or self.draft is not None or bool(self.draft_max or self.draft_min)

    @property
    def forbids_drafts(self) -> bool:
        return self.speculation == "off" or self.draft_max == 0

    def __post_init__(self) -> None:
        for flag, count, least, most in (
            ("-t", self.threads, 1, MAX_THREADS),
            ("-c", self.context, 0, MAX_CONTEXT),
            ("-np", self.parallel, 1, MAX_PARALLEL),
            ("-ub", self.micro_batch, 1, MAX_MICRO_BATCH),
            ("-b", self.batch, 1, MAX_CONTEXT),
            ("--ctx-checkpoints", self.snapshots, 0, MAX_SNAPSHOTS),
            ("--draft-max", self.draft_max, 0, MAX_DRAFTS),
            ("--draft-min", self.draft_min, 0, self.draft_max or MAX_DRAFTS),
            ("-td", self.draft_threads, 1, MAX_THREADS),
        ):
            if count is not None and not (type(count) is int and least <= count <= most):
                raise InputError(f"{flag} must be a whole number from {least} to {most}, not {count!r}")
        for flag, choice, choices in (
            ("--backend", self.backend, BACKENDS),
            ("--runtime", self.runtime, RUNTIMES),
            ("--experts", self.experts, EXPERT_HOMES),
            ("--prefetch", self.prefetch, MODES),
            ("--speculation", self.speculation, SPECULATION),
            ("-ctk", self.key_type, KV_TYPES),
            ("-ctv", self.value_type, KV_TYPES),
        ):
            if choice not in choices:
                raise InputError(f"{flag} must be one of {', '.join(choices)}, not {choice!r}")
        if self.experts == "stage" and self.asks_for_cache:
            raise InputError(
                "--expert-cache and profiles need the expert cache, which --experts stage turns off"
            )
        if self.draft is not None and self.forbids_drafts:
            raise InputError("--draft names a model, which --speculation off and --draft-max 0 leave unused")
        if self.address is not None and self.runtime == "local":
            raise InputError("--address names a Ray cluster, which --runtime local does not use")
