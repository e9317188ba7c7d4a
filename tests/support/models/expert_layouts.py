"""One small random mixture, in each layout that files have for their experts."""

import gguf
import numpy as np

from pipe.formats.gguf.reader import open_gguf
from tests.support.models.random_weights import random_moe, random_tensor

LAYOUTS = ("one_by_one", "fused")
LAYERS, EXPERTS, HIDDEN, WIDTH = 2, 6, 96, 256


def write_layouts(folder):
    """By name, with "stacked" for the usual one. The others are split, with no tensor in the first shard."""
    rng, changes = np.random.default_rng(2), {}
    for layer in range(LAYERS):
        changes[f"blk.{layer}.ffn_up_exps.weight"] = random_tensor(rng, "Q4_K", (EXPERTS, HIDDEN, WIDTH))
    for part, rows in (("gate", HIDDEN), ("up", HIDDEN), ("down", WIDTH)):
        changes[f"blk.1.ffn_{part}_exps.bias"] = random_tensor(rng, "F32", (EXPERTS, rows))
    stacked = random_moe(folder / "stacked.gguf", layers=LAYERS, tensors=changes)
    reader = gguf.GGUFReader(stacked.path)
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    return {"stacked": stacked} | {
        name: _write_split(folder / f"{name}.gguf", reader, dict(lay_out(tensors)))
        for name, lay_out in zip(LAYOUTS, (_one_by_one, _fused), strict=True)
    }


def _one_by_one(tensors):
    for name, (data, kind) in tensors.items():
        if "_exps" in name:
            yield from ((name.replace("_exps", f".{n}"), (data[n], kind)) for n in reversed(range(EXPERTS)))
        else:
            yield name, (data, kind)


def _fused(tensors):
    for name, (data, kind) in tensors.items():
        if "gate_exps" in name:
            up, _ = tensors[name.replace("gate", "up")]
            yield name.replace("gate", "gate_up"), (np.concatenate([data, up], axis=1), kind)
        elif "up_exps" not in name:
            yield name, (data, kind)


def _write_split(path, reader, tensors):
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=10, small_first_shard=True)
    for name, field in reader.fields.items():
        if name.startswith("llama."):
            writer.add_key_value(name, field.contents(), field.types[0])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    first, *_ = writer.format_shard_names(path)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert not gguf.GGUFReader(first).tensors
    return open_gguf(first)
