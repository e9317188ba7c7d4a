"""An input is a GGUF header. Zeros stand for its weights."""

import math
import os
import struct
from contextlib import suppress

import gguf
from tokenizers.pre_tokenizers import ByteLevel

from pipe.errors import InputError
from pipe.formats.gguf.header import read_header
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.io.reads import read_into
from pipe.models.mtp import has_mtp_head, record_mtp
from pipe.models.registry import load_model
from pipe.text.tokenizer.tokenizer import load_tokenizer
from pipe.units import round_up
from tests.fuzz.mutations import words_in, written

WORDS = words_in("models", "text") + [f"tokenizer.ggml.{word}" for word in words_in("text") if "_" in word]
_FIXED_SIZE = {bool: (7, "?"), int: (11, "q"), float: (12, "d")}
_BYTE_PAIRS = {
    "model": "gpt2",
    "pre": "llama-bpe",
    "tokens": [*sorted(ByteLevel.alphabet()), "he", "Ġt", "Ġthe", "<|im_end|>"],
    "merges": ["h e", "Ġ t", "Ġt he"],
    "eos_token_id": 259,
}
_SENTENCEPIECE = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "t", "h", "e", "he", "▁t", "▁the"],
    "scores": [-float(rank) for rank in range(11)],
    "token_type": [2, 3, 3, 6] + [1] * 7,
    "add_bos_token": True,
}


def seeds(folder, thorough):
    from tests.support.gpu.stages import random_small
    from tests.support.models.expert_layouts import write_layouts
    from tests.support.models.llama4 import random_llama4

    models = [random_small(folder / f"{name}.gguf", name) for name in ("llama", "granitemoe")]
    models += [random_llama4(folder / "llama4.gguf", layers=1), *write_layouts(folder).values()]
    for number, model in enumerate([*models, *(_every_architecture(folder) if thorough else ())]):
        vocabulary = _SENTENCEPIECE if number else _BYTE_PAIRS
        metadata = {key: value for key, value in model.metadata.items() if not key.startswith("split.")}
        metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        yield encode(_tree(metadata, model.stored.values()))


def _every_architecture(folder):
    from pipe.formats.conversion.convert import convert
    from tests.support.models.architectures import CASES, CONVERTIBLE, save_model
    from tests.support.models.converted import from_llama_cpp
    from tests.support.models.mtp import MTP_CASES, SEPARATE, model_and_head

    yield from (model_and_head(case)[0] for case in MTP_CASES if case not in SEPARATE)
    yield from (from_llama_cpp(case) for case in CASES if case not in CONVERTIBLE)
    for case in CONVERTIBLE:
        save_model(case, folder / case)
        convert(folder / case, folder / f"{case}.gguf")
        yield open_gguf(folder / f"{case}.gguf")


def read(data, folder):
    path = written(folder / "input.gguf", data)
    if len(data) % 16:  # the others end with their header
        os.truncate(path, 1 << 26)
    checkpoint = open_gguf(path)
    for tensor in checkpoint.tensors.values():
        if tensor.apart and tensor.nbytes:
            read_into(tensor, memoryview(bytearray(1)), tensor.nbytes - 1)
    with suppress(InputError):
        tokenizer = load_tokenizer(checkpoint)
        tokenizer.decode(tokenizer.encode("the 12\n</s><|im_end|> é", add_bos=True, parse_special=True))
    load_with_head(checkpoint)


def load_with_head(checkpoint):
    model = load_model(checkpoint)
    if has_mtp_head(checkpoint):
        with suppress(InputError):  # as a plan goes on without it
            record_mtp(model, checkpoint, 1)


def decode(data, folder):
    path = written(folder / "decoded.gguf", data)
    with path.open("rb") as file:
        header = read_header(path, file.fileno())
    return _tree(header.metadata, header.tensors)


def _tree(metadata, tensors):
    return {"metadata": metadata, "tensors": {each.name: [each.type.id, *each.shape] for each in tensors}}


def encode(tree):
    parts, offset = [b"GGUF", struct.pack("<IQQ", 3, len(tree["tensors"]), len(tree["metadata"]))], 0
    for key, value in tree["metadata"].items():
        kind, encoded = _value(value)
        parts += [_value(key)[1], struct.pack("<I", kind), encoded]
    for name, (kind, *shape) in tree["tensors"].items():
        entry = struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, offset)
        parts += [_value(name)[1], entry]
        values, size = gguf.GGML_QUANT_SIZES.get(kind, (1, 1))
        offset += round_up(math.prod(shape) // values * size, 32)
    header = b"".join(parts)
    return header + bytes(len(header) % 16 == 0)


def _value(value):
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if type(value) in _FIXED_SIZE:
        kind, code = _FIXED_SIZE[type(value)]
        return kind, struct.pack(f"<{code}", value)
    items = [_value(each) for each in value]
    kind = items[0][0] if items else 0
    alike = [encoded for own, encoded in items if own == kind]
    return 9, struct.pack("<IQ", kind, len(alike)) + b"".join(alike)
