import os
import pickle
import random
import struct

import gguf
import numpy as np
import pytest

from pipe.errors import InputError
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.io.reads import read_into
from pipe.formats.quants import RUNNABLE, quant_type
from tests.support.models.gguf_packages import block_sizes, type_named
from tests.support.tensors import read_float32

WORDS = [f"wörd{number}" * (number % 4) for number in range(3000)]


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def raw_gguf(keys=(), tensors=()):
    """For headers that no writer would produce. A tensor is (name, ggml sizes, type id, offset)."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join(keys)
    for name, sizes, type_id, offset in tensors:
        header += text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type_id, offset)
    return header + bytes(1024)


def add_every_value_type(writer):
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"):
        getattr(writer, f"add_{kind}")(kind, 100 if kind[0] == "u" else -100)
    writer.add_float32("float32", 0.5)
    writer.add_float64("float64", 0.1)
    writer.add_bool("bool", True)
    writer.add_string("string", "日本語")
    writer.add_array("numbers", [1, -2, 3])
    writer.add_array("strings", ["a", "", "ü"])


def test_types_match_the_gguf_package():
    for theirs, sizes in gguf.GGML_QUANT_SIZES.items():
        ours = quant_type(theirs.name)
        assert ours.id == theirs.value
        if theirs.name != "Q8_1":  # never stored in files, and releases disagree on its size
            assert (ours.block_size, ours.block_bytes) == sizes
    for ours in map(quant_type, RUNNABLE):
        assert (ours.id, ours.block_size, ours.block_bytes) == (
            type_named(ours.name),
            *block_sizes(ours.name),
        )


@pytest.mark.parametrize(("version", "alignment"), [(3, 32), (2, 32), (3, 4096)])
def test_reads_what_the_gguf_package_reads(write_gguf, version, alignment):
    def fill(writer):
        writer.add_custom_alignment(alignment)
        add_every_value_type(writer)
        for kind, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
            if kind.name != "Q8_1":
                blocks = np.random.default_rng(kind).integers(0, 255, (2, 3, block_bytes), "u1")
                writer.add_tensor(kind.name, blocks, raw_dtype=kind)

    (path,) = write_gguf(fill=fill)
    path.write_bytes(b"GGUF" + bytes([version]) + path.read_bytes()[5:])
    ours, theirs = open_gguf(path), gguf.GGUFReader(path)
    assert ours.metadata == {k: v.contents() for k, v in theirs.fields.items() if not k.startswith("GGUF.")}
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for expected in theirs.tensors:
        tensor = ours.tensors[expected.name]
        assert (tensor.shape[::-1], tensor.type.id) == (tuple(expected.shape), expected.tensor_type)
        content = bytearray(tensor.nbytes)
        read_into(tensor, memoryview(content))
        assert content == expected.data.tobytes()


def test_a_vocabulary_without_tensors_is_a_sequence(write_gguf, monkeypatch):
    monkeypatch.setattr("pipe.formats.gguf.header._READ_AHEAD", 100)
    (path,) = write_gguf(fill=lambda writer: writer.add_token_list(WORDS), count=0)
    tokens = pickle.loads(pickle.dumps(open_gguf(path))).metadata["tokenizer.ggml.tokens"]
    assert list(tokens) == WORDS
    assert (len(tokens), tokens[7], tokens[-1], tokens[5:50:3]) == (3000, WORDS[7], WORDS[-1], WORDS[5:50:3])
    with pytest.raises(IndexError):
        tokens[3000]


def test_getters_check_types(write_gguf):
    model = open_gguf(*write_gguf(fill=add_every_value_type))
    assert (model.architecture, model.integer("int8"), model.flag("bool")) == ("llama", -100, True)
    assert (model.real("absent", None), model.text("absent", "x"), model.real("uint8")) == (None, "x", 100)
    with pytest.raises(InputError, match=r"model\.gguf: the key absent is missing"):
        model.integer("absent")
    for getter, key in [(model.integer, "bool"), (model.real, "string"), (model.flag, "uint8")]:
        with pytest.raises(InputError, match=rf"model\.gguf: {key} should be"):
            getter(key, None)


@pytest.mark.parametrize("metadata_first", [False, True])
def test_any_shard_opens_the_whole_model(write_gguf, metadata_first):
    paths = write_gguf(split_max_tensors=1, small_first_shard=metadata_first)
    assert len(paths) == 3 + metadata_first
    for path in paths:
        model = open_gguf(path)
        assert (model.path, model.shards, model.architecture) == (paths[0], tuple(paths), "llama")
        assert [read_float32(tensor)[1, 0] for tensor in model.tensors.values()] == [32, 33, 34]


@pytest.mark.parametrize("metadata_first", [False, True])
def test_joined_shards_are_refused(write_gguf, tmp_path, metadata_first):
    paths = write_gguf(split_max_tensors=1, small_first_shard=metadata_first)
    (tmp_path / "joined.gguf").write_bytes(b"".join(path.read_bytes() for path in paths))
    with pytest.raises(InputError, match="joined with `cat`"):
        open_gguf(tmp_path / "joined.gguf")


def test_wrong_shards_are_named(write_gguf, tmp_path):
    first, second, third = write_gguf(split_max_tensors=1)
    moved = second.rename(tmp_path / "moved.gguf")
    with pytest.raises(InputError, match=f"missing 1 of 3 shards: {second.name}"):
        open_gguf(third)
    with pytest.raises(InputError, match="must end in -00002-of-00003"):
        open_gguf(moved)
    second.write_bytes(third.read_bytes())
    with pytest.raises(InputError, match=f"{second.name}: this is shard 3 of 3"):
        open_gguf(first)
    write_gguf("other.gguf", count=6, split_max_tensors=2)[1].replace(second)
    with pytest.raises(InputError, match="belongs to another model"):
        open_gguf(first)


BAD_FILES = {
    "empty": b"",
    "HTML page": b"\n<!DOCTYPE html><html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0",
    "unfinished download": bytes(4096),
    "zip archive": b"PK\x03\x04" + bytes(40),
    "pickle": pickle.dumps({}),
    "old GGML": b"tjgg\x03\0\0\0",
    "safetensors": struct.pack("<Q", 8) + b'{"a": 1}',
    "it starts with": b"hello",
    "version 1 is obsolete": b"GGUF\x01\0\0\0",
    "big-endian": b"GGUF\0\0\0\x03",
    "version 4": b"GGUF\x04\0\0\0",
    "tensors, and the limit": b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0),
    "keys, and the limit": b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 60),
    "items, and the limit": raw_gguf([text("k") + struct.pack("<IIQ", 9, 0, 1 << 40)]),
    "header, and the limit": raw_gguf([text("k") + struct.pack("<IIQQ", 9, 8, 2, (1 << 64) - 1)]),
    "bytes in 'k', and the limit": raw_gguf([text("k") + struct.pack("<IQ", 8, 200 << 20)]),
    "levels of arrays": raw_gguf([text("k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 2000]),
    "unknown value type 13": raw_gguf([text("k") + struct.pack("<I", 13)]),
    "appears twice": raw_gguf([text("k") + struct.pack("<II", 4, 1)] * 2),
    "power of two": raw_gguf([text("general.alignment") + struct.pack("<II", 4, 0)]),
    "duplicate tensor": raw_gguf(tensors=[("a", [8], 0, 0), ("a", [8], 0, 32)]),
    "'a' and 'b' overlap": raw_gguf(tensors=[("a", [9], 0, 0), ("b", [8], 0, 32)]),
    "not aligned": raw_gguf(tensors=[("a", [8], 0, 4)]),
    "unknown type id 99": raw_gguf(tensors=[("a", [8], 99, 0)]),
    "not a multiple of the Q8_0 block": raw_gguf(tensors=[("a", [16, 2], 8, 0)]),
    "5 dimensions": raw_gguf(tensors=[("a", [1] * 5, 0, 0)]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, cause):
    (tmp_path / "bad.gguf").write_bytes(BAD_FILES[cause])
    with pytest.raises(InputError, match=rf"bad\.gguf: .*{cause}"):
        open_gguf(tmp_path / "bad.gguf")


def test_what_is_no_readable_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "loop").symlink_to("loop")
    causes = {"fifo": "not a regular file", "absent": "no such file", ".": "folder", "loop": "cannot be read"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            open_gguf(tmp_path / name)


def test_every_truncation_is_noticed(write_gguf):
    (path,) = write_gguf(fill=add_every_value_type)
    size = path.stat().st_size
    for length in range(size - 1, 0, -1):
        os.truncate(path, length)
        in_data = length >= size - 3 * 256
        with pytest.raises(InputError, match=f"truncated: {size - length} of" if in_data else ": truncated"):
            open_gguf(path)


def test_a_damaged_count_of_tensors_is_refused_before_it_is_read_to_its_end(tmp_path):
    """Zeros read as entries of 24 bytes. This file has room for three, and promises far more."""
    (path := tmp_path / "model.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 200_000, 0) + bytes(72))
    with pytest.raises(InputError, match="duplicate tensor ''"):
        open_gguf(path)


def test_mutated_headers_open_soundly_or_raise_input_error(write_gguf):
    path, _ = write_gguf(fill=add_every_value_type, split_max_tensors=2)
    original, dice, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(1500):
        mutated = bytearray(original)
        for _ in range(dice.randint(1, 3)):
            patch = dice.choice([dice.randbytes(1), b"\xff" * 8, bytes(4), bytes([dice.randrange(13)])])
            at = dice.randrange(len(original) - 512)
            mutated[at : at + len(patch)] = patch
        path.write_bytes(mutated)
        try:
            tensors = open_gguf(path).tensors.values()
        except InputError:
            refused += 1
        else:
            assert all(each.offset + each.nbytes <= each.path.stat().st_size for each in tensors)
    assert 0 < refused < 1500


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_floats_read_as_the_gguf_package_decodes_them(write_gguf, name):
    kind = gguf.GGMLQuantizationType[name]
    stored = gguf.quantize(np.random.default_rng(0).standard_normal((3, 5), "f4"), kind)
    model = open_gguf(*write_gguf(fill=lambda writer: writer.add_tensor("x", stored, raw_dtype=kind)))
    np.testing.assert_array_equal(
        read_float32(model.tensors["x"]), gguf.dequantize(stored, kind), strict=True
    )


def test_reads_survive_short_counts_and_notice_a_shrunken_file(write_gguf, monkeypatch):
    tensor = open_gguf(*write_gguf()).tensors["tensor2"]
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, at: preadv(file, [buffers[0][:5]], at))
    values = np.empty((2, 2), "f4")
    read_into(tensor, values, start=40)
    assert values.tolist() == [[12, 13], [14, 15]]
    with pytest.raises(ValueError, match="outside tensor"):
        read_into(tensor, values, start=244)
    os.truncate(tensor.path, tensor.offset + 8)
    with pytest.raises(InputError, match="has shrunk"):
        read_into(tensor, values)
