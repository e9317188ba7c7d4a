"""This module turns the RoPE settings of config.json into GGUF's keys."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from pipe.errors import InputError
from pipe.formats.io.json_files import JsonSettings

_USUAL_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}


def rope_settings(config: JsonSettings) -> JsonSettings:
    section = config.section("rope_scaling" if config.metadata.get("rope_scaling") else "rope_parameters")
    if any(isinstance(value, dict) for value in section.metadata.values()):
        raise InputError(f"{config.path}: rope_parameters that differ by layer are not supported")
    # Older files keep some at the top.
    return JsonSettings(config.path, {**config.metadata, **section.metadata})


@lru_cache(maxsize=4)  # the layers share one array
def paired_rows(heads: int, head_size: int, rotated: int) -> np.ndarray:
    """Returns the order of a projection's rows in GGUF.

    transformers rotates the halves of a head's last `rotated` rows together; GGUF wants neighbours.
    """
    rows = np.arange(heads * head_size).reshape(heads, head_size)
    rows[:, -rotated:] = rows[:, -rotated:].reshape(heads, 2, -1).swapaxes(1, 2).reshape(heads, -1)
    return rows.ravel()


def convert_rope(rope: JsonSettings, rotated: int, context: int) -> tuple[dict[str, Any], np.ndarray | None]:
    """Returns the rope.* keys, and the values of rope_freqs.weight if the model needs that tensor."""
    if rotated % 2 or not rotated:
        raise InputError(f"{rope.path}: the rotated part of head_dim must be even, but is {rotated}")
    base = rope.positive("rope_theta")
    keys: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": rotated}
    trained = rope.count("original_max_position_embeddings", context)
    match rope.text("rope_type", None) or rope.text("type", "default"):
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
            return keys, _llama3_divisors(rope, base, rotated, trained)
        case other:
            raise InputError(
                f"{rope.path}: rope scaling {other!r} is not supported, only linear, yarn and llama3"
            )


def _yarn_keys(rope: JsonSettings, trained: int, context: int) -> dict[str, Any]:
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
    for name, usual in _USUAL_BETAS.items():
        if (beta := rope.positive(name, usual)) != usual:
            keys[f"rope.scaling.yarn_{name}"] = beta
    if not rope.flag("truncate", True):
        keys["rope.scaling.yarn_truncate"] = False
    # transformers' factor replaces the usual magnitude, whereas GGUF's multiplies it.
    return keys if wanted == magnitude(1) else keys | {"rope.scaling.attn_factor": wanted / magnitude(1)}


def _llama3_divisors(rope: JsonSettings, base: float, head_size: int, trained: int) -> np.ndarray:
    """Returns what divides each pair's frequency.

    Pairs that turn often within the trained length keep their speed; slow ones are slowed by `factor`.
    """
    few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if many < few:
        raise InputError(f"{rope.path}: high_freq_factor is below low_freq_factor")
    turns = trained / (2 * math.pi) * base ** (-np.arange(0, head_size, 2) / head_size)
    speed = np.interp(turns, [few, many], [1 / rope.positive("factor"), 1])
    return (1 / speed).astype(np.float32)
