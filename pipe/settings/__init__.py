"""`Settings` declares each thing that a user can ask of the planner, once.

To add a flag, add a field with `setting()`, and read it where it matters. The command line, `launch.start`
and the range checks follow, and with `saved=True` saved plans too. This package imports nothing slow, since
`pipe --help` needs it.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pipe.errors import InputError
from pipe.settings.declaration import (
    Allowed,
    Flag,
    check_ranges,
    declarations,
    field_values,
    one_of,
    require,
    setting,
    whole_numbers,
)
from pipe.settings.manual import Manual
from pipe.settings.overrides import Overrides, parse_overrides
from pipe.settings.parsers import (
    byte_rate,
    byte_size,
    count_or_auto,
    file_path,
    mtp_of_spec_types,
    size_or_auto,
    token_count,
)
from pipe.settings.rope import RopeOverrides
from pipe.units import parse_margins

MAX_THREADS = 1024
MAX_CONTEXT = 1 << 24
MAX_PARALLEL = 1024
MAX_MICRO_BATCH = 8192
MAX_SNAPSHOTS = 1024
MAX_DRAFTS = 63
MAX_RECOVERY_SECONDS = 7 * 86400

BACKENDS = ("auto", "torch")
RUNTIMES = ("auto", "ray", "local")
KV_TYPES = ("f16", "q8_0")
EXPERT_HOMES = ("auto", "stage", "pool", "ssd")
AUTO_ON_OFF = ("auto", "on", "off")

# The sections of --help.
PLACEMENT, STATE, SPECULATION, MEMORY = "placement", "KV and state", "speculation", "memory and paging"
SPEEDS = "hardware speeds, in place of measured or assumed ones"

_RATES = Allowed("from 1MB/s to 10TB/s", lambda rate: type(rate) in (int, float) and 1e6 <= rate <= 1e13)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings say where a model runs, and in how much memory. None leaves the choice to the planner."""

    devices: str = setting(
        PLACEMENT,
        "-dev --devices --device LIST",
        "one stage for each entry, as in cuda:0,cuda:1; cuda:0=12GiB or cuda:0=rtx3090 describes a GPU",
        default="auto",
        env="DEVICE",
    )
    plan: Path | None = setting(
        PLACEMENT, "--plan FILE", "follow a plan that `pipe plan --save` wrote", convert=file_path
    )
    threads: int | None = setting(
        PLACEMENT,
        "-t --threads N",
        "threads for each CPU stage, and for the expert pool",
        parse=int,
        convert=count_or_auto,
        allowed=whole_numbers(1, MAX_THREADS),
        env="THREADS",
        saved=True,
    )
    context: int | None = setting(
        PLACEMENT,
        "-c --ctx-size N",
        "KV tokens for all sequences, as in 32k; 0: the trained length (default: as much of it as fits)",
        parse=token_count,
        allowed=whole_numbers(0, MAX_CONTEXT),
        env="CTX_SIZE",
        saved=True,
    )
    parallel: int | None = setting(
        PLACEMENT,
        "-np --parallel N",
        "concurrent sequences",
        parse=int,
        convert=count_or_auto,
        allowed=whole_numbers(1, MAX_PARALLEL),
        env="N_PARALLEL",
        saved=True,
    )
    micro_batch: int | None = setting(
        PLACEMENT,
        "-ub --ubatch-size N",
        "tokens in a micro-batch",
        parse=token_count,
        allowed=whole_numbers(1, MAX_MICRO_BATCH),
        env="UBATCH",
    )
    batch: int | None = setting(
        PLACEMENT,
        "-b --batch-size N",
        "the most that a micro-batch may be",
        parse=token_count,
        allowed=whole_numbers(1, MAX_CONTEXT),
        env="BATCH",
    )
    runtime: str = setting(
        PLACEMENT,
        "--runtime",
        "stages as Ray actors, or as threads",
        default="auto",
        allowed=one_of(RUNTIMES),
        saved=True,
    )
    address: str | None = setting(PLACEMENT, "--address HOST:PORT", "run on this Ray cluster")
    recovery_timeout: int = setting(
        PLACEMENT,
        "--recovery-timeout SECONDS",
        "how long requests wait for a lost node that the model needs (default: 300)",
        default=300,
        parse=int,
        allowed=whole_numbers(0, MAX_RECOVERY_SECONDS),
    )
    backend: str = setting(
        PLACEMENT,
        "--backend",
        "torch forces the reference back end",
        default="auto",
        allowed=one_of(BACKENDS),
        saved=True,
    )
    rope: RopeOverrides = field(default_factory=RopeOverrides)
    overrides: Overrides = setting(
        PLACEMENT,
        "--override-kv KEY=TYPE:VALUE,...",
        "replace the file's metadata; TYPE is int, float, bool or str",
        default=(),
        convert=lambda rows, _: parse_overrides([rows] if isinstance(rows, str) else rows),
        keyword="override_kv",
        repeats=True,
    )
    manual: Manual = field(default_factory=Manual)

    key_type: str = setting(
        STATE,
        "-ctk --cache-type-k",
        "how keys are stored",
        default="f16",
        parse=str.lower,
        allowed=one_of(KV_TYPES),
        env="CACHE_TYPE_K",
        saved=True,
    )
    value_type: str = setting(
        STATE,
        "-ctv --cache-type-v",
        "how values are stored",
        default="f16",
        parse=str.lower,
        allowed=one_of(KV_TYPES),
        env="CACHE_TYPE_V",
        saved=True,
    )
    cache_prompt: bool = setting(
        STATE,
        "--cache-prompt",
        "reuse the start of earlier prompts (default)",
        default=True,
        env="CACHE_PROMPT",
        saved=True,
    )
    snapshots: int | None = setting(
        STATE,
        "-ctxcp --swa-checkpoints --ctx-checkpoints N",
        "snapshots of recurrent state for that reuse: the most for each sequence",
        parse=int,
        allowed=whole_numbers(0, MAX_SNAPSHOTS),
        env="CTX_CHECKPOINTS",
        label="--ctx-checkpoints",
    )
    cache_ram: int | None = setting(  # bytes
        STATE,
        "-cram --cache-ram SIZE",
        "RAM on each host for conversations that leave the KV cache (default: half of what is spare)",
        convert=size_or_auto,
        env="CACHE_RAM",
        label="--cache-ram",
    )
    cache_dir: Path | None = setting(
        STATE,
        "--cache-dir DIR",
        "keep conversations on disk too, across restarts; the files give their text away",
        convert=file_path,
    )
    cache_dir_size: int = setting(  # bytes
        STATE,
        "--cache-dir-size SIZE",
        "the most that they take there, on each host (default: 16GiB)",
        default=16 << 30,
        convert=byte_size,
        allowed=Allowed("from 16MiB to 4TiB", lambda size: 16 << 20 <= size <= 4 << 40),
    )

    speculation: str = setting(
        SPECULATION,
        "--speculation",
        "check drafted tokens where that pays",
        default="auto",
        allowed=one_of(AUTO_ON_OFF),
    )
    mtp: str = setting(
        SPECULATION,
        "--mtp",
        "draft with the model's multi-token prediction head; auto: if it has one, and that pays",
        default="auto",
        allowed=one_of(AUTO_ON_OFF),
        more_flags=(
            Flag(
                "--spec-type LIST",
                "llama.cpp's kinds of drafts: draft-mtp is --mtp on, and none is --mtp off",
                parse=mtp_of_spec_types,
                env="SPEC_TYPE",
            ),
        ),
    )
    draft_vocab: int = setting(
        SPECULATION,
        "--draft-vocab N",
        "that head drafts among the first N tokens, the most frequent; 0: all (default: 32k)",
        default=32768,
        parse=token_count,
        allowed=whole_numbers(0, MAX_CONTEXT),
    )
    draft: str | None = setting(
        SPECULATION,
        "-md --model-draft --spec-draft-model --draft MODEL",
        "draft with this small model or mtp-*.gguf, besides looking text up in the context",
        convert=lambda name, _: os.fspath(name),
        env="MODEL_DRAFT SPEC_DRAFT_MODEL",
        more_flags=(
            Flag(
                "-hfd -hfrd --hf-repo-draft --spec-draft-hf ORG/REPO[:QUANT]",
                "the same, on the hub",
                parse="hf://{}".format,
                env="SPEC_DRAFT_HF_REPO",
            ),
        ),
    )
    draft_max: int | None = setting(
        SPECULATION,
        "--spec-draft-n-max --draft-n --draft-max N",
        "the most drafts in a micro-batch",
        parse=int,
        allowed=whole_numbers(0, MAX_DRAFTS),
        env="DRAFT_MAX SPEC_DRAFT_N_MAX",
        label="--draft-max",
    )
    draft_min: int | None = setting(  # its range depends on draft_max
        SPECULATION,
        "--spec-draft-n-min --draft-n-min --draft-min N",
        "the least, if any",
        parse=int,
        env="DRAFT_MIN SPEC_DRAFT_N_MIN",
    )
    draft_threads: int | None = setting(
        SPECULATION,
        "-td --spec-draft-threads --threads-draft N",
        "for the draft model",
        parse=int,
        convert=count_or_auto,
        allowed=whole_numbers(1, MAX_THREADS),
    )

    ram: int | None = setting(  # bytes, for all of a host's processes together
        MEMORY,
        "--ram SIZE",
        "the most that pipe uses of each host, as in 1GiB (default: all free)",
        convert=byte_size,
        saved=True,
    )
    fit_target: tuple[int, ...] = setting(  # bytes
        MEMORY,
        "-fitt --fit-target MiB,...",
        "memory to leave free on every GPU, or on each",
        default=(),
        convert=lambda sizes, flag: parse_margins(str(sizes), flag),
        env="FIT_TARGET",
        label="--fit-target",
    )
    mlock: bool = setting(MEMORY, "--mlock", "keep the model in RAM, out of swap", default=False, env="MLOCK")
    experts: str = setting(
        MEMORY,
        "--experts",
        "where routed experts live",
        default="auto",
        allowed=one_of(EXPERT_HOMES),
        saved=True,
    )
    expert_cache: int | None = setting(  # bytes
        MEMORY,
        "--expert-cache SIZE",
        "page experts through a cache of this size",
        convert=byte_size,
        saved=True,
    )
    freeze_experts: bool = setting(
        MEMORY,
        "--freeze-experts",
        "never swap the experts in VRAM; otherwise rounding depends on earlier requests",
        default=False,
        saved=True,
    )
    prefetch: str = setting(
        MEMORY,
        "--prefetch",
        "read the next layer's likely experts early",
        default="auto",
        allowed=one_of(AUTO_ON_OFF),
    )
    profile: Path | None = setting(
        MEMORY,
        "--profile FILE",
        "start VRAM and the RAM cache with the experts that this profile found hot",
        convert=file_path,
    )
    save_profile: Path | None = setting(
        MEMORY, "--save-profile FILE", "at the end, record how often each expert was used", convert=file_path
    )
    direct_io: bool = setting(MEMORY, "--no-direct-io", "read through the page cache", default=True)
    check_tensors: bool = setting(
        MEMORY, "--check-tensors", "first look for NaNs and infinities in the whole file", default=False
    )

    ram_speed: float | None = setting(  # bytes per second, like the next two
        SPEEDS,
        "--ram-speed RATE",
        "at which all cores read RAM, as in 60GB/s",
        convert=byte_rate,
        allowed=_RATES,
    )
    pcie_speed: float | None = setting(
        SPEEDS, "--pcie-speed RATE", "of uploads to each GPU", convert=byte_rate, allowed=_RATES
    )
    disk_speed: float | None = setting(
        SPEEDS, "--disk-speed RATE", "of reads from the model's disk", convert=byte_rate, allowed=_RATES
    )

    # Users cannot set these.
    advises: bool = False  # the plan also says how much context would fit, and which changes would help
    distribution_rows: int = 0  # of a prompt's tokens, the most whose whole distribution a request asks for
    imagine: bool = False  # sizes may describe hardware that is not here, so the plan is not for running
    # The fields that were given, and so override a saved plan even with their default value.
    given: frozenset[str] = field(default=frozenset(), compare=False)

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.draft_min is not None:
            require(whole_numbers(0, self.draft_max or MAX_DRAFTS), "--draft-min", self.draft_min)
        if self.experts == "stage" and self.asks_for_cache:
            raise InputError(
                "--expert-cache and profiles need the expert cache, which --experts stage turns off"
            )
        if self.draft is not None and self.forbids_drafts:
            raise InputError("--draft names a model, which --speculation off and --draft-max 0 leave unused")
        if self.cache_dir is not None and not self.cache_prompt:
            raise InputError("--cache-dir keeps prompts for reuse, which --no-cache-prompt turns off")
        if self.address is not None and self.runtime == "local":
            raise InputError("--address names a Ray cluster, which --runtime local does not use")

    @classmethod
    def keywords(cls) -> set[str]:
        """Returns the names that `from_keywords` takes, besides `manual`."""
        kinds: list[type] = [cls, RopeOverrides]
        return {each.keyword for kind in kinds for each in declarations(kind).values()}

    @classmethod
    def from_keywords(cls, *, manual: Manual | None = None, **keywords: Any) -> Self:
        """Returns the settings for `launch.start`'s keywords, or for the parsed flags of the same names."""
        if unknown := sorted(keywords.keys() - cls.keywords()):
            raise TypeError(f"there is no setting {unknown[0]!r}")
        rope = RopeOverrides(**field_values(RopeOverrides, keywords))
        values = field_values(cls, keywords)
        given = frozenset(name for name, value in values.items() if value != "auto")
        return cls(rope=rope, manual=manual or Manual(), given=given, **values)

    @property
    def asks_for_cache(self) -> bool:
        given = (self.expert_cache, self.profile, self.save_profile)
        return self.experts in ("pool", "ssd") or any(each is not None for each in given)

    @property
    def asks_for_drafts(self) -> bool:
        return (
            "on" in (self.speculation, self.mtp)
            or self.draft is not None
            or bool(self.draft_max or self.draft_min)
        )

    @property
    def forbids_drafts(self) -> bool:
        return self.speculation == "off" or self.draft_max == 0
