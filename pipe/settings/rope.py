"""These settings replace what a model file says about its rotary position embeddings."""

import math
from dataclasses import InitVar, dataclass, replace

from pipe.errors import InputError
from pipe.settings.declaration import Allowed, check_ranges, one_of, require, setting, whole_numbers
from pipe.settings.parsers import token_count

SCALINGS = ("none", "linear", "yarn")
MAX_ORIGINAL_CONTEXT = 1 << 24

_SECTION = "placement"
_FACTORS = Allowed("from 1e-6 to 1e6", lambda factor: 1e-6 <= factor <= 1e6)


@dataclass(frozen=True, kw_only=True)
class RopeOverrides:
    """This holds what the --rope flags and --yarn-orig-ctx say. None, or 0, keeps the file's value."""

    freq_base: float | None = setting(
        _SECTION,
        "--rope-freq-base X",
        "RoPE's base frequency",
        parse=float,
        allowed=Allowed("above 1", lambda base: not base or 1 < base < math.inf),
        env="ROPE_FREQ_BASE",
        keyword="rope_freq_base",
    )
    freq_scale: float | None = setting(
        _SECTION,
        "--rope-freq-scale X",
        "stretches the context by 1/X",
        parse=float,
        allowed=Allowed(_FACTORS.description, lambda factor: not factor or _FACTORS.holds(factor)),
        env="ROPE_FREQ_SCALE",
        keyword="rope_freq_scale",
    )
    scaling: str | None = setting(
        _SECTION,
        "--rope-scaling",
        "how RoPE is stretched",
        allowed=one_of(SCALINGS),
        env="ROPE_SCALING_TYPE",
        keyword="rope_scaling",
    )
    # This is another way to give freq_scale, so it is not kept.
    scale: InitVar[float | None] = setting(
        _SECTION,
        "--rope-scale X",
        "stretches the context by X",
        parse=float,
        env="ROPE_SCALE",
        keyword="rope_scale",
    )
    original_context: int | None = setting(
        _SECTION,
        "--yarn-orig-ctx N",
        "the context that YaRN stretches; 0: the file's",
        parse=token_count,
        allowed=whole_numbers(0, MAX_ORIGINAL_CONTEXT),
        env="YARN_ORIG_CTX",
        keyword="yarn_orig_ctx",
    )

    def __post_init__(self, scale: float | None) -> None:
        if scale is not None:
            require(_FACTORS, "--rope-scale", scale)
            if self.freq_scale and not math.isclose(self.freq_scale * scale, 1, rel_tol=1e-2):
                raise InputError(
                    f"--rope-scale {scale:g} means --rope-freq-scale {1 / scale:g}, not {self.freq_scale:g}"
                )
            object.__setattr__(self, "freq_scale", 1 / scale)
        check_ranges(self)

    def over(self, others: "RopeOverrides") -> "RopeOverrides":
        """Returns these flags, with `others` for those that were not given."""
        if self.freq_scale and others.scaling == "none":
            others = replace(others, scaling=None)
        return replace(others, **{name: value for name, value in vars(self).items() if value is not None})
