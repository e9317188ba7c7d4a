"""The rotary position settings of config.json, as GGUF states them."""

import math
from typing import Any

import numpy as np

from pipe.errors import InputError
from pipe.formats.json_files import Settings

# llama.cpp runs these architectures with these values, whatever the file says.
_FIXED_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def convert_rope(config: Settings, head_size: int, context: int) -> tuple[dict[str, Any], np.ndarray | None]:
    """The rope.* keys, and the values of rope_freqs.weight if the model needs that tensor."""
    section = config.section("rope_scaling" if config.metadata.get("rope_scaling") else "rope_parameters")
    if any(isinstance(value, dict) for value in section.metadata.values()):
        raise InputError(f"{config.path}: rope_parameters that differ by layer are not supported")
    rope = Settings(config.path, {**config.metadata, **section.metadata})  # older files keep some at the top
    if rope.real("partial_rotary_factor", 1.0) != 1:
        raise InputError(f"{config.path}: partial_rotary_factor is not supported")

    base = rope.positive("rope_theta")
    keys: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": head_size}
    trained = rope.count("original_max_position_embeddings", context)
    match section.text("rope_type", None) or section.text("type", "default"):
        case "default":
            return keys, None
        case "linear":
            return keys | {
                "rope.scaling.type": "linear",
                "rope.scaling.factor": rope.positive("factor"),
            }, None
        case "yarn":
            return keys | _yarn_keys(rope, trained, context), None
        case "llama3":
            return keys, _llama3_divisors(rope, base, head_size, trained)
        case other:
            raise InputError(
                f"{config.path}: rope scaling {other!r} is not supported, only linear, yarn and llama3"
            )


def _yarn_keys(rope: Settings, trained: int, context: int) -> dict[str, Any]:
    for key, fixed in _FIXED_YARN.items():
        if rope.metadata.get(key, fixed) != fixed:
            raise InputError(f"{rope.path}: yarn with a {key} other than {fixed} is not supported")
    factor = rope.positive("factor", context / trained)
    if factor < 1:
        raise InputError(f"{rope.path}: yarn needs a factor of at least 1, not {factor}")

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor)

    wanted = magnitude(1)
    if rope.real("mscale", 0) and rope.real("mscale_all_dim", 0):
        wanted = magnitude(rope.positive("mscale")) / magnitude(rope.positive("mscale_all_dim"))
    wanted = rope.positive("attention_factor", wanted)
    keys = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": trained,
    }
    # transformers' factor replaces the usual magnitude, whereas GGUF's multiplies it.
    return keys if wanted == magnitude(1) else keys | {"rope.scaling.attn_factor": wanted / magnitude(1)}


def _llama3_divisors(rope: Settings, base: float, head_size: int, trained: int) -> np.ndarray:
    """Pairs that turn often within the trained length keep their speed; slow ones are slowed by `factor`."""
    few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if many < few:
        raise InputError(f"{rope.path}: high_freq_factor is below low_freq_factor")
    turns = trained / (2 * math.pi) * base ** (-np.arange(0, head_size, 2) / head_size)
    speed = np.interp(turns, [few, many], [1 / rope.positive("factor"), 1])
    return (1 / speed).astype(np.float32)
