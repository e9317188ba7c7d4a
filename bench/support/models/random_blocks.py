"""This makes quantized blocks of random bytes whose weights have zero mean, at the speed of memory."""

import gguf
import numpy as np

from pipe.formats.quants import quant_type
from pipe.units import ceil_div

# The largest scales, which a scale field of all ones gives to every sub-block.
_Q2_K_SCALE, _Q4_K_SCALE = 15, 63
# Their weights are symmetric about 0, or nearly, whatever their bytes. One scale sets a block's size.
SYMMETRIC = ("IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M", "MXFP4", "NVFP4")
_SAMPLE_BLOCKS = 256


def random_blocks(rng: np.random.Generator, kind: str, weights: int, deviation: float) -> np.ndarray:
    """Returns blocks, a row of bytes each, that hold `weights` values.

    Their type is Q2_0, Q2_K, Q3_K, Q4_K, Q5_0, Q6_K, Q8_0, IQ4_NL, F8_E4M3 or a SYMMETRIC one.
    """
    count, block_bytes = weights // quant_type(kind).block_size, quant_type(kind).block_bytes
    size = count * block_bytes
    blocks = rng.bit_generator.random_raw(ceil_div(size, 8)).view(np.uint8)[:size].reshape(count, block_bytes)
    if kind in (*SYMMETRIC, "Q8_0", "IQ4_NL"):
        sample = blocks[:_SAMPLE_BLOCKS]
        _set_scale(sample, kind, 1)
        _set_scale(blocks, kind, deviation / gguf.dequantize(sample, gguf.GGMLQuantizationType[kind]).std())
        return blocks
    if kind == "F8_E4M3":  # a random sign, and the 16 codes around the deviation
        return (blocks & 0x8F) + max(_e4m3(deviation) - 8, 0)
    halves = blocks.view(np.float16)
    if kind == "Q2_0":
        halves[:, 0] = rng.choice([-1, 1], count) * deviation / np.sqrt(np.mean(np.arange(-1, 3) ** 2))
    elif kind == "Q2_K":
        step = np.float16(deviation / (_Q2_K_SCALE * np.arange(4).std()))
        halves[:, -2], halves[:, -1] = step, 1.5 * float(step)
        blocks[:, :16] = 0xFF
    elif kind == "Q3_K":
        halves[:, -1] = rng.choice([-1, 1], count) * deviation / (np.arange(64).std() * np.arange(8).std())
    elif kind == "Q4_K":
        # A weight is step * scale * code - floor * minimum, so this floor centres the codes 0 to 15.
        step = np.float16(deviation / (_Q4_K_SCALE * np.arange(16).std()))
        halves[:, 0], halves[:, 1] = step, 7.5 * float(step)
        blocks[:, 4:16] = 0xFF
    elif kind == "Q5_0":
        halves[:, 0] = rng.choice([-1, 1], count) * deviation / np.arange(32).std()
    elif kind == "Q6_K":
        halves[:, -1] = deviation / (np.arange(256).std() * np.arange(64).std())  # the scales are signed
    else:
        supported = ", ".join(
            ("Q2_0", "Q2_K", "Q3_K", "Q4_K", "Q5_0", "Q6_K", "Q8_0", "IQ4_NL", "F8_E4M3", *SYMMETRIC)
        )
        raise ValueError(f"cannot make {kind} blocks; supported: {supported}")
    return blocks


def _e4m3(value: float) -> int:
    """Returns the code of an E4M3 float near a positive value."""
    return max(round(8 * (np.log2(value) + 7)), 1)


def _set_scale(blocks: np.ndarray, kind: str, scale: float) -> None:
    half = np.array([scale], np.float16)
    if kind == "MXFP4":
        blocks[:, 0] = round(128 + np.log2(scale))
    elif kind == "NVFP4":
        blocks[:, :4] = _e4m3(scale)
    elif kind == "IQ1_M":  # the top nibbles of the last four 16-bit words
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (half.view(np.uint16) >> np.arange(0, 16, 4) & 15) << 4
    else:
        blocks[:, :2] = half.view(np.uint8)
