"""The frequencies of rotary position embeddings, and their scalings."""

import math
from dataclasses import dataclass

from pipe.errors import InputError
from pipe.models.header import Header

SCALINGS = ("none", "linear", "yarn")


@dataclass(frozen=True)
class RopeOverrides:
    """What --rope-freq-base, --rope-freq-scale and --rope-scaling say. None, or 0, keeps the file's value."""

    freq_base: float | None = None
    freq_scale: float | None = None
    scaling: str | None = None

    def __post_init__(self) -> None:
        if self.freq_base and not 1 < self.freq_base < math.inf:
            raise InputError(f"--rope-freq-base must be above 1, not {self.freq_base}")
        if self.freq_scale and not 1e-6 <= self.freq_scale <= 1e6:
            raise InputError(f"--rope-freq-scale must be from 1e-6 to 1e6, not {self.freq_scale}")
        if self.scaling not in (None, *SCALINGS):
            raise InputError(f"--rope-scaling must be one of {', '.join(SCALINGS)}, not {self.scaling!r}")


@dataclass(frozen=True)
class Rotation:
    frequencies: tuple[float, ...]  # radians per position, for each pair
    magnitude: float


def read_rotation(header: Header, head_dim: int, overrides: RopeOverrides) -> Rotation:
    dims = header.count("rope.dimension_count", head_dim, least=2, most=head_dim)
    if dims % 2:
        raise header.error(f"RoPE rotates pairs, so it cannot cover {dims} dimensions")
    base = overrides.freq_base or header.positive("rope.freq_base", 10000.0)
    if base <= 1:
        raise header.error(f"the RoPE base is {base}, but must be above 1")
    scaling = overrides.scaling or header.text("rope.scaling.type", "linear")
    if scaling not in SCALINGS:
        raise header.error(f"unsupported RoPE scaling {scaling!r}. Supported: {', '.join(SCALINGS)}")
    if scaling == "none" and overrides.freq_scale and not overrides.scaling:
        scaling = "linear"  # the flag outranks the file
    factor = header.positive("rope.scaling.factor", header.positive("rope.scale_linear", 1.0))
    if overrides.freq_scale:
        factor = 1 / overrides.freq_scale
    magnitude = header.positive("rope.scaling.attn_factor", 1.0)

    # How far each pair is slowed down: 0 keeps its frequency, 1 divides it by the whole factor.
    shares = [float(scaling == "linear")] * (dims // 2)
    if scaling == "yarn":
        shares = _yarn_shares(header, dims, base)
        magnitude *= 1 + 0.1 * math.log(max(factor, 1))
    frequencies = (
        base ** (-2 * pair / dims) * (1 - share + share / factor) for pair, share in enumerate(shares)
    )
    return Rotation(tuple(frequencies), magnitude)


def _yarn_shares(header: Header, dims: int, base: float) -> list[float]:
    """YaRN keeps the pairs that turn often within the trained length, and slows those that hardly turn."""
    trained = header.count("rope.scaling.original_context_length", header.count("context_length"))

    def pair_turning(times: float) -> float:
        return dims / 2 * math.log(trained / (times * math.tau), base)

    first = max(math.floor(pair_turning(header.positive("rope.scaling.yarn_beta_fast", 32.0))), 0)
    last = min(math.ceil(pair_turning(header.positive("rope.scaling.yarn_beta_slow", 1.0))), dims - 1)
    return [min(max((pair - first) / max(last - first, 1e-3), 0), 1) for pair in range(dims // 2)]
