"""This module computes the frequencies of rotary position embeddings, and their scalings."""

import math
from dataclasses import dataclass

from pipe.models.header import ModelHeader
from pipe.program.ops import Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import SCALINGS, RopeOverrides

MAX_TRAINED_CONTEXT = 1 << 31


@dataclass(frozen=True)
class RopeScaling:
    """This says how far RoPE extends the context that the model first learned."""

    kind: str  # one of SCALINGS
    factor: float
    original_context: int  # 0 where neither the file nor a flag states it


@dataclass(frozen=True)
class Rotation:
    """A rotation is the frequencies and gains of RoPE in one kind of layer."""

    frequencies: tuple[float, ...]  # radians per position, for each pair
    magnitude: float
    score_gain: float = 1.0  # DeepSeek's YaRN scales whole scores, and not just their rotated part
    divisors: str | None = "rope_freqs"  # a tensor that the file may have

    def angles(self, record: Recorder, step: int = 1) -> Value:
        return record.angles(self.frequencies, self.divisors, self.magnitude, step)


def read_window_rotation(header: ModelHeader, head_dim: int) -> Rotation:
    """Returns the rotation of windowed layers that have their own.

    They never see far, so no scaling or override applies.
    """
    dims, base = (
        _read_dims(header, "rope.dimension_count_swa", head_dim),
        _read_base(header, "rope.freq_base_swa"),
    )
    return Rotation(tuple(base ** (-2 * pair / dims) for pair in range(dims // 2)), 1.0, divisors=None)


def read_rotation(
    header: ModelHeader,
    head_dim: int,
    overrides: RopeOverrides,
    yarn_rounds: bool = True,
    scales_scores: bool = False,
) -> Rotation:
    """Returns the rotation that the file and the flags ask for.

    `yarn_rounds` stands in for a missing rope.scaling.yarn_truncate.

    A caller that `scales_scores` applies the `score_gain`.
    """
    dims = _read_dims(header, "rope.dimension_count", head_dim)
    base = overrides.freq_base or _read_base(header, "rope.freq_base")
    scaling = read_scaling(header, overrides)
    magnitude, score_gain = header.positive("rope.scaling.attn_factor", 1.0), 1.0

    # How far each pair is slowed down: 0 keeps its frequency, 1 divides it by the whole factor.
    shares = [1.0] * (dims // 2)
    if scaling.kind == "yarn":
        rounds = header.flag("rope.scaling.yarn_truncate", yarn_rounds)
        shares = _yarn_shares(header, dims, base, scaling.original_context, rounds)
        gain, score_gain = _yarn_gains(header, scaling.factor, scales_scores)
        magnitude *= gain
    frequencies = (
        base ** (-2 * pair / dims) * (1 - share + share / scaling.factor) for pair, share in enumerate(shares)
    )
    return Rotation(tuple(frequencies), magnitude, score_gain)


def read_scaling(header: ModelHeader, overrides: RopeOverrides) -> RopeScaling:
    kind = overrides.scaling or header.text("rope.scaling.type", "linear")
    if kind not in SCALINGS:
        raise header.error(f"unsupported RoPE scaling {kind!r}. Supported: {', '.join(SCALINGS)}")
    if kind == "none" and overrides.freq_scale and not overrides.scaling:
        kind = "linear"  # the flag outranks the file
    factor = 1 / overrides.freq_scale if overrides.freq_scale else _read_factor(header)
    original = header.count("rope.scaling.original_context_length", 0, least=0)
    if kind == "yarn":
        original = overrides.original_context or original
    return RopeScaling(kind, 1.0 if kind == "none" else factor, original)


def read_trained_context(header: ModelHeader, overrides: RopeOverrides) -> int:
    """Returns the file's context length, or the one that RoPE scaling leads to."""
    stated, scaling = (
        header.count("context_length", most=MAX_TRAINED_CONTEXT),
        read_scaling(header, overrides),
    )
    stated_kind = header.text("rope.scaling.type", "linear")
    stated_factor = 1.0 if stated_kind == "none" else _read_factor(header)
    if scaling.factor == stated_factor and not (scaling.kind == "yarn" and overrides.original_context):
        # Qwen's users add YaRN to a config, and leave its length as it was.
        length = max(stated, scaling.original_context * scaling.factor * (scaling.kind == "yarn"))
    elif scaling.factor == stated_factor == 1:
        length = stated
    else:
        unscaled = stated if "yarn" in (stated_kind, scaling.kind) else stated / stated_factor
        length = (scaling.original_context or unscaled) * scaling.factor
    return min(max(round(length), 1), MAX_TRAINED_CONTEXT)


def _read_factor(header: ModelHeader) -> float:
    return header.positive("rope.scaling.factor", header.positive("rope.scale_linear", 1.0))


def _read_dims(header: ModelHeader, key: str, head_dim: int) -> int:
    dims = header.count(key, head_dim, least=2, most=head_dim)
    if dims % 2:
        raise header.error(f"RoPE rotates pairs, so it cannot cover {dims} dimensions")
    return dims


def _read_base(header: ModelHeader, key: str) -> float:
    base = header.positive(key, 10000.0)
    if base <= 1:
        raise header.error(f"the RoPE base is {base}, but must be above 1")
    return base


def _yarn_gains(header: ModelHeader, factor: float, scales_scores: bool) -> tuple[float, float]:
    """Returns the gains of the rotated part of queries and keys, and of whole scores."""
    log_factor = math.log(max(factor, 1))
    multiplier = header.positive_or_zero("rope.scaling.yarn_log_multiplier")
    # The key holds transformers' mscale_all_dim, but for latent attention a tenth of it.
    if scales_scores and multiplier:
        gain, score_gain = 1.0, (1 + multiplier * log_factor) ** 2
    else:
        gain, score_gain = (1 + 0.1 * log_factor) / (1 + 0.1 * multiplier * log_factor), 1.0
    stated = header.positive("rope.scaling.yarn_attn_factor", gain)
    # llama.cpp's converter also puts a config's attn_factor there, which transformers ignores.
    # DeepSeek-R1-0528-Qwen3-8B has one: the inverse of the usual gain.
    inverse = math.isclose(stated * (1 + 0.1 * math.log(_read_factor(header))), 1, abs_tol=1e-4)
    return gain if inverse and stated != 1 else stated, score_gain


def _yarn_shares(
    header: ModelHeader, dims: int, base: float, original_context: int, rounds: bool
) -> list[float]:
    """Returns how far each pair is slowed.

    YaRN keeps the pairs that turn often within the trained length, and slows those that hardly turn.
    """
    trained = original_context or header.count("context_length")

    def pair_turning(times: float) -> float:
        return dims / 2 * math.log(trained / (times * math.tau), base)

    first = pair_turning(header.positive("rope.scaling.yarn_beta_fast", 32.0))
    last = pair_turning(header.positive("rope.scaling.yarn_beta_slow", 1.0))
    if rounds:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    return [min(max((pair - first) / max(last - first, 1e-3), 0), 1) for pair in range(dims // 2)]
