"""Inputs and weights for tests of single ops."""

import numpy as np

from pipe.program.batch import Chunk
from tests.support.models.random_weights import random_tensor


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def exact_in_int8(rng, tokens, width):
    """Activations that rounding to int8 or float16 leaves as they are, so no tolerance hides a fault."""
    codes = rng.integers(-127, 128, (tokens, -(-width // 32), 32))
    codes[..., ::16] = 127
    scaled = codes * 2.0 ** rng.integers(-9, -5, (*codes.shape[:2], 1))
    return scaled.reshape(tokens, -1)[:, :width].astype(np.float32)


def rounded_to_int8(x, block):
    """With a scale for each `block` values."""
    blocks = x.reshape(-1, block).astype(float)
    scales = abs(blocks).max(1, keepdims=True) / 127
    return (np.round(blocks / scales) * scales).reshape(x.shape)


def stateless(pair, *inputs):
    return pair.both([Chunk([0] * len(inputs[0]), 0, {})], inputs)


def assert_close(got, expected, tolerance):
    """Every value, to a share of the typical size."""
    assert np.isfinite(expected).all()
    typical = np.sqrt(np.mean(expected.astype(np.float64) ** 2))
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * typical)


def random_scales(stack, seed):
    """One for each matrix, none of them near 1."""
    return np.random.default_rng(seed).uniform(0.5, 0.8, stack or 1).astype(np.float32), None


def mlp_tensors(rng, kinds, stack, width, hidden, biased=("gate", "up", "down")):
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    tensors = {}
    for (name, shape), kind in zip(shapes.items(), kinds, strict=True):
        tensors[f"{name}.weight"] = random_tensor(rng, kind, (*stack, *shape))
        if name in biased:
            tensors[f"{name}.bias"] = random_tensor(rng, "BF16", (*stack, shape[0]))
            tensors[f"{name}.scale"] = random_scales(stack, len(tensors))
    return tensors
