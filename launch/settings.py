"""The one place where settings are built, from `start()`'s keywords or from the flags of the same names."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from pipe.errors import InputError
from pipe.formats.overrides import parse_overrides
from pipe.models.rope import RopeOverrides
from pipe.planning.manual.request import Manual
from pipe.settings import Settings
from pipe.units import parse_margins, parse_size

FileName = str | os.PathLike[str]


class Keywords(TypedDict, total=False):
    devices: str
    threads: int | None
    context: int | None
    parallel: int | None
    micro_batch: int | None
    batch: int | None
    runtime: str
    address: str | None
    backend: str
    rope_freq_base: float | None
    rope_freq_scale: float | None
    rope_scaling: str | None
    rope_scale: float | None
    yarn_orig_ctx: int | None
    override_kv: str | Sequence[str] | None
    key_type: str
    value_type: str
    cache_prompt: bool
    snapshots: int | None
    speculation: str
    draft: FileName | None
    draft_max: int | None
    draft_min: int | None
    draft_threads: int | None
    ram: str | int | None
    fit_target: str | None
    mlock: bool
    experts: str
    expert_cache: str | int | None
    prefetch: str
    profile: FileName | None
    save_profile: FileName | None
    direct_io: bool
    check_tensors: bool
    plan: FileName | None
    manual: Manual


def build_settings(**keywords: Any) -> Settings:
    if unknown := sorted(keywords.keys() - Keywords.__annotations__.keys()):
        raise TypeError(f"there is no setting {unknown[0]!r}")
    given = {name: value for name, value in keywords.items() if value is not None}
    rope = RopeOverrides(
        given.pop("rope_freq_base", None),
        _freq_scale(given.pop("rope_freq_scale", None), given.pop("rope_scale", None)),
        given.pop("rope_scaling", None),
        given.pop("yarn_orig_ctx", None),
    )
    rows = given.pop("override_kv", ())
    overrides = parse_overrides([rows] if isinstance(rows, str) else rows)
    for name, value in list(given.items()):
        flag = "--" + name.replace("_", "-")
        if name in ("threads", "parallel", "draft_threads") and value == -1:  # llama.cpp's "you choose"
            del given[name]
        elif name in ("ram", "expert_cache"):
            given[name] = parse_size(f"{value}B" if type(value) is int else str(value), flag)
        elif name == "draft":
            given[name] = os.fspath(value)
        elif name == "fit_target":
            given[name] = parse_margins(str(value), flag)
        elif name in ("profile", "save_profile", "plan"):
            given[name] = file_path(value, flag)
    chosen = frozenset(name for name, value in given.items() if value != "auto")
    return Settings(rope=rope, overrides=overrides, given=chosen, **given)


def _freq_scale(freq_scale: float | None, scale: float | None) -> float | None:
    """--rope-scale is another way to give --rope-freq-scale."""
    if scale is None:
        return freq_scale
    if not 1e-6 <= scale <= 1e6:
        raise InputError(f"--rope-scale must be from 1e-6 to 1e6, not {scale}")
    if freq_scale and not math.isclose(freq_scale * scale, 1, rel_tol=1e-2):
        raise InputError(f"--rope-scale {scale:g} means --rope-freq-scale {1 / scale:g}, not {freq_scale:g}")
    return 1 / scale


def file_path(name: FileName, flag: str) -> Path:
    if not os.fspath(name):
        raise InputError(f"{flag} needs the name of a file")
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path's own raises for an unknown ~user)
