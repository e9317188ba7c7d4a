"""These functions expand the block types to float32. Each takes bytes shaped (blocks, bytes per block)."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from pipe.formats.codebooks import codebook, sign_table
from pipe.formats.quants import IntegerType, QuantType

_IQ4_NL_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # doubled


def dequantize(rows: Tensor, kind: QuantType) -> Tensor:
    """Expands (rows, bytes per row) to (rows, values per row)."""
    blocks = rows.reshape(-1, kind.block_bytes)
    values = _integers(blocks, kind) if isinstance(kind, IntegerType) else _TYPES[kind.name](blocks)
    return values.reshape(len(rows), -1)


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].contiguous().view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks bit fields.

    Each `run` bytes give `run` values from their lowest bits, then `run` from the next bits, and so on.
    """
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return ((packed.reshape(len(packed), -1, 1, run) >> shifts[:, None]) & (2**bits - 1)).flatten(1)


def _grouped(codes: Tensor, scales: Tensor, mins: Tensor | None = None) -> Tensor:
    values = codes.reshape(*scales.shape, -1) * scales[..., None]
    return values if mins is None else values - mins[..., None]


def _five_bit_codes(blocks: Tensor, offset: int) -> Tensor:
    return _fields(blocks[:, offset + 4 :], 4, 16) | _fields(blocks[:, offset : offset + 4], 1, 1) << 4


def _with_six_bit_scales(blocks: Tensor, codes: Tensor) -> Tensor:
    # Twelve bytes: four scales and four mins whole, whose spare top bits complete the nibbles of the rest.
    whole, nibbles = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    first, second = whole & 63, nibbles | (whole >> 6) << 4
    scales = torch.cat([first[:, :4], second[:, :4]], 1)
    mins = torch.cat([first[:, 4:], second[:, 4:]], 1)
    return _grouped(codes, scales * _half(blocks, 0), mins * _half(blocks, 2))


def _q2_k(blocks: Tensor) -> Tensor:
    scales, mins = (blocks[:, :16] & 15) * _half(blocks, 80), (blocks[:, :16] >> 4) * _half(blocks, 82)
    return _grouped(_fields(blocks[:, 16:80], 2, 32), scales, mins)


def _q3_k(blocks: Tensor) -> Tensor:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return _grouped(codes.float() - 4, (scales.float() - 32) * _half(blocks, 108))


def _q5_k(blocks: Tensor) -> Tensor:
    return _with_six_bit_scales(
        blocks, _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    )


def _q6_k(blocks: Tensor) -> Tensor:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _grouped(codes.float() - 32, blocks[:, 192:208].view(torch.int8) * _half(blocks, 208))


def _levels(nibbles: Tensor, levels: tuple[int, ...], run: int = 16) -> Tensor:
    return torch.tensor(levels, dtype=torch.int8, device=nibbles.device)[_fields(nibbles, 4, run).long()]


def _iq4_xs(blocks: Tensor) -> Tensor:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _grouped(_levels(blocks[:, 8:], _IQ4_NL_LEVELS), (scales.float() - 32) * _half(blocks, 0))


def _mxfp4(blocks: Tensor) -> Tensor:
    # Half of 2 ** (exponent - 127). As in the kernels, the two scales that would be denormal count as 0.
    scales = ((blocks[:, :1].int() - 1).clamp(min=0) << 23).view(torch.float32)
    return _levels(blocks[:, 1:], _FP4_LEVELS) * scales


def _nvfp4(blocks: Tensor) -> Tensor:
    # Read as a float16, an E4M3 is 256 times too small. As in llama.cpp, it has no sign, and the NaN is 0.
    stored = blocks[:, :4]
    scales = ((stored & 127).short() << 7).view(torch.float16).float() * (stored != 127) * 256
    return _grouped(_levels(blocks[:, 4:], _FP4_LEVELS, 8), scales / 2)


def _unsigned(packed: Tensor, size: int) -> Tensor:
    """Returns little-endian numbers of `size` bytes."""
    places = 8 * torch.arange(size, device=packed.device)
    return (packed.reshape(len(packed), -1, size).long() << places).sum(-1)


def _four_fields(numbers: Tensor, bits: int) -> Tensor:
    return (numbers[..., None] >> bits * torch.arange(4, device=numbers.device) & (2**bits - 1)).flatten(1)


def _entries(name: str, numbers: Tensor) -> Tensor:
    return torch.from_numpy(codebook(name)).to(numbers.device)[numbers.long()].flatten(1)


def _signed(magnitudes: Tensor, signs: Tensor) -> Tensor:
    return torch.where(_fields(signs, 1, 1).bool(), -magnitudes, magnitudes)


def _eight_signs(sevens: Tensor) -> Tensor:
    return torch.from_numpy(sign_table()).to(sevens.device)[sevens]


def _with_odd_scales(codes: Tensor, stored: Tensor, unit: Tensor) -> Tensor:
    return _grouped(codes, (2 * stored + 1) * unit)


def _with_words(magnitudes: Tensor, words: Tensor, unit: Tensor) -> Tensor:
    """Applies the groups' signs and scales. Each group's word has four times seven signs, then its scale."""
    return _with_odd_scales(_signed(magnitudes, _eight_signs(_four_fields(words, 7))), words >> 28, unit)


def _iq2_xxs(blocks: Tensor) -> Tensor:
    numbers, words = blocks[:, 2:].reshape(-1, 8, 2, 4).unbind(2)
    return _with_words(_entries("IQ2_XXS", numbers), _unsigned(words, 4), _half(blocks, 0) / 8)


def _iq2_xs(blocks: Tensor) -> Tensor:
    stored = _unsigned(blocks[:, 2:66], 2)
    codes = _signed(_entries("IQ2_XS", stored & 511), _eight_signs(stored >> 9))
    return _with_odd_scales(codes, _fields(blocks[:, 66:], 4, 1), _half(blocks, 0) / 8)


def _iq2_s(blocks: Tensor) -> Tensor:
    numbers = blocks[:, 2:34] | _fields(blocks[:, 66:74], 2, 1).long() << 8
    codes = _signed(_entries("IQ2_S", numbers), blocks[:, 34:66])
    return _with_odd_scales(codes, _fields(blocks[:, 74:], 4, 1), _half(blocks, 0) / 8)


def _iq3_xxs(blocks: Tensor) -> Tensor:
    magnitudes = _entries("IQ3_XXS", blocks[:, 2:66])
    return _with_words(magnitudes, _unsigned(blocks[:, 66:], 4), _half(blocks, 0) / 4)


def _iq3_s(blocks: Tensor) -> Tensor:
    numbers = blocks[:, 2:66] | _fields(blocks[:, 66:74], 1, 1).long() << 8
    codes = _signed(_entries("IQ3_S", numbers), blocks[:, 74:106])
    return _with_odd_scales(codes, _fields(blocks[:, 106:], 4, 1), _half(blocks, 0))


def _moved_entries(name: str, numbers: Tensor, down: Tensor) -> Tensor:
    return _entries(name, numbers).reshape(*down.shape, -1) + (0.125 - 0.25 * down[..., None])


def _iq1_s(blocks: Tensor) -> Tensor:
    stored = _unsigned(blocks[:, 34:], 2)
    codes = _moved_entries("IQ1_S", blocks[:, 2:34] | _four_fields(stored, 3) << 8, stored >> 15)
    return _with_odd_scales(codes, stored >> 12 & 7, _half(blocks, 0))


def _iq1_m(blocks: Tensor) -> Tensor:
    tops = _fields(blocks[:, 32:48], 4, 1).long()
    codes = _moved_entries("IQ1_M", blocks[:, :32] | (tops & 7) << 8, tops >> 3)
    nibbles = blocks[:, 49::2] >> 4  # of the float16
    unit = _half(nibbles[:, ::2] | nibbles[:, 1::2] << 4, 0)
    return _with_odd_scales(codes, _four_fields(_unsigned(blocks[:, 48:], 2), 3), unit)


def _integers(blocks: Tensor, kind: IntegerType) -> Tensor:
    def float_at(offset: int) -> Tensor:
        return blocks[:, offset : offset + 4].flatten().clone().view(torch.float32)[:, None]

    if kind.bits == 8:
        codes = blocks[:, -kind.block_size :].view(torch.int8 if kind.signed else torch.uint8)
    else:
        planes = (
            _fields(blocks[:, start:end], bits, 1 if bits == 1 else 4) << shift
            for start, end, bits, shift in kind.planes
        )
        codes = reduce(torch.bitwise_or, planes).view(torch.int8) - kind.zero
    return codes * float_at(0) if kind.signed else torch.addcmul(float_at(4), codes.float(), float_at(0))


_TYPES: dict[str, Callable[[Tensor], Tensor]] = {
    "F32": lambda blocks: blocks.view(torch.float32),
    "F16": lambda blocks: blocks.view(torch.float16).float(),
    "BF16": lambda blocks: blocks.view(torch.bfloat16).float(),
    "I32": lambda blocks: blocks.view(torch.int32).float(),
    "F8_E4M3": lambda blocks: blocks.view(torch.float8_e4m3fn).float(),
    "Q2_0": lambda blocks: (_fields(blocks[:, 2:], 2, 1).float() - 1) * _half(blocks, 0),
    "Q8_0": lambda blocks: blocks[:, 2:].view(torch.int8) * _half(blocks, 0),
    "Q4_0": lambda blocks: (_fields(blocks[:, 2:], 4, 16).float() - 8) * _half(blocks, 0),
    "Q4_1": lambda blocks: _fields(blocks[:, 4:], 4, 16) * _half(blocks, 0) + _half(blocks, 2),
    "Q5_0": lambda blocks: (_five_bit_codes(blocks, 2).float() - 16) * _half(blocks, 0),
    "Q5_1": lambda blocks: _five_bit_codes(blocks, 4) * _half(blocks, 0) + _half(blocks, 2),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda blocks: _with_six_bit_scales(blocks, _fields(blocks[:, 16:], 4, 32)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda blocks: _levels(blocks[:, 2:], _IQ4_NL_LEVELS) * _half(blocks, 0),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
