"""An input is a safetensors file, and also serves as the index of a sharded checkpoint."""

import json
import math
import struct
from contextlib import suppress

import numpy as np
import safetensors.numpy

from pipe.errors import InputError
from pipe.formats.io.reads import read_values
from pipe.formats.safetensors import INDEX_FILE, SINGLE_FILE, index_safetensors
from tests.fuzz.mutations import words_in, written

WORDS = [*words_in("formats"), "../a.safetensors", "a.safetensors"]


def seeds(folder, thorough):
    tensors = {kind: np.ones(shape, kind) for kind, shape in (("f4", (2, 3)), ("f2", ()), ("i1", (4, 0, 2)))}
    yield safetensors.numpy.save(tensors, {"format": "pt"})
    yield safetensors.numpy.save({"weight": np.ones((8, 4), "u1"), "scale": np.ones((8, 1), "f4")})
    yield encode({"metadata": {"total_size": 8}, "weight_map": {"weight": "a.safetensors"}})


def read(data, folder):
    for name in ("sharded", "single"):
        (folder / name).mkdir(exist_ok=True)
    written(folder / "sharded" / INDEX_FILE, data[8:].rstrip(b"\0"))
    with suppress(InputError):
        index_safetensors(folder / "sharded")
    written(folder / "single" / SINGLE_FILE, data)
    for tensor in index_safetensors(folder / "single").values():
        assert tensor.offset + tensor.nbytes <= len(data)
        with suppress(InputError):
            read_values(tensor, 0, math.prod(tensor.shape))


def decode(data, folder):
    return json.loads(data[8:][: int.from_bytes(data[:8], "little")])


def encode(tree):
    text = json.dumps(tree).encode()
    return struct.pack("<Q", len(text)) + text + bytes(128)
