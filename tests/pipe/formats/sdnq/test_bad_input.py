import errno
import json
import os
import shutil
import signal
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pipe.errors import InputError
from pipe.formats.io.reads import read_into
from pipe.formats.locate import open_model
from pipe.formats.sdnq import image, quantize
from pipe.formats.sdnq.config import NameList, parse_config
from pipe.formats.sdnq.convert import Shard
from pipe.formats.sdnq.folder import read_folder
from tests.support.models.sdnq_models import convert, named_release

Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def quantized(folder, tmp_path):
    return convert(
        folder, tmp_path / "sdnq", use_quantized_matmul=True, modules_dtype_dict={"uint4": ["k_proj"]}
    )


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file(
        {name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors"
    )


def listing(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.scale": None}, f"{Q}.weight is I8, but {Q}.scale is missing"),
        ({f"{Q}.scale": np.ones((1, 63), "f4")}, f"{Q}.weight is I8 of shape"),
        ({f"{Q}.scale": np.ones((1, 64), "i1")}, f"{Q}.scale is I8"),
        ({f"{Q}.scale": np.ones((64, 1, 1, 1), "f4")}, "quantized convolutions"),
        ({f"{Q}.scale_2": np.ones(1, "f4")}, f"{Q}.scale_2 belongs to quantized scales"),
        ({f"{Q}.zero_point": np.ones((1, 64), "f4")}, f"{Q}.weight has a zero_point"),
        ({f"{Q.replace('q_', 'k_')}.zero_point": None}, "k_proj.weight lacks its zero_point"),
        ({f"{Q}.svd_up": np.ones((4, 64), "f4")}, f"{Q}.weight lacks its svd_down"),
        ({f"{Q}.svd_up": np.ones((4, 64), "f4"), f"{Q}.svd_down": np.ones((64, 5), "f4")}, "SVD factors"),
        ({f"{Q}.weight": np.ones((64, 64), "f2")}, f"{Q}.weight is F16"),
        ({f"{Q}.weight": np.ones((32, 64), "i1")}, "config.json implies"),
    ],
)
def test_tensors_that_do_not_fit_are_named(quantized, changes, message):
    edit_tensors(quantized, changes)
    with pytest.raises(InputError, match=message):
        open_model(quantized)


def test_codes_without_a_config_are_named(quantized, edit_json):
    (quantized / "quantization_config.json").unlink()
    assert open_model(quantized).architecture == "llama"
    edit_json(quantized / "config.json", quantization_config=None)
    with pytest.raises(InputError, match=r"_proj\.weight holds I8 codes, but neither"):
        open_model(quantized)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights_dtype": "float8_e4m3fn"}, "_proj.weight has the type 'float8_e4m3fn'"),
        ({"weights_dtype": "int12"}, "int12"),
        ({"weights_dtype": "uint1"}, "uint1"),
        ({"use_codebook": True}, "use_codebook"),
        ({"scale_dtype": "int8"}, "scale_dtype"),
        ({"group_size": -2}, "group_size -2"),
        ({"quant_method": "sdnq_training"}, "sdnq_training"),
        ({"sdnq_version": "new"}, "sdnq_version should be like"),
        ({"use_hadamard": True, "hadamard_group_size": 1 << 20}, "from 1 to 4,096"),
        ({"use_hadamard": True, "hadamard_group_size": 48, "sdnq_version": "0.1.9"}, "a power of 2"),
        ({"modules_to_not_use_matmul": ["*("]}, "not a valid pattern"),
        ({"modules_to_not_use_matmul": ["*(a{9999}){9999}"]}, "counted repeat"),
        ({"modules_dtype_dict": {"minimum": ["weight"]}}, "names no number of bits"),
        ({"modules_to_not_convert": [1]}, "should be a list of names"),
    ],
)
def test_other_storage_is_refused_by_name(folder, quantized, tmp_path, edit_json, settings, message):
    with pytest.raises(InputError, match=message):
        convert(folder, tmp_path / "refused", **settings)
    edit_json(quantized / "quantization_config.json", **settings)
    with pytest.raises(InputError, match=message):
        open_model(quantized)


def test_a_config_reads_however_it_was_saved():
    clean = {"weights_dtype": "uint4", "group_size": 32, "modules_dtype_dict": {"int6": ["q_proj"]}}
    messy = clean | {
        "group_size": 32.0,
        "modules_dtype_dict": {"INT6": "q_proj"},
        "new": [{}],
        "use_svd": None,
    }
    text = json.dumps(messy, indent=1).replace("\n", "\r\n")
    expected = parse_config(Path("clean"), json.dumps(clean).encode()).recipe(f"{Q}.weight")
    assert (expected.dtype, expected.group_size) == ("int6", 32)
    for content in (
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        b'{"quantization_config": %b}' % text.encode(),
    ):
        assert parse_config(Path("messy"), content).recipe(f"{Q}.weight") == expected


@pytest.mark.parametrize(
    ("settings", "meant"),
    [
        ({"groupsize": 32}, "group_size"),
        ({"Use-SVD": True}, "use_svd"),
        ({"modules_quant_config": {"q_proj": {"weight_dtype": "int4"}}}, "weights_dtype"),
    ],
)
def test_a_misspelt_key_is_refused(folder, tmp_path, settings, meant):
    with pytest.raises(InputError, match=f"sdnq has no key .*; write '{meant}'"):
        convert(folder, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_only_a_key_that_the_package_lacks_gets_a_note(folder, tmp_path, capsys):
    theirs = named_release("newest").package.SDNQConfig().to_dict()
    assert parse_config(Path("theirs"), json.dumps(theirs).encode()).unknown_keys() == []
    convert(folder, tmp_path / "out", comment="mine")
    assert "are left out: 'comment'" in capsys.readouterr().err


def test_a_config_of_too_many_values_is_refused_unparsed():
    with pytest.raises(InputError, match="too large: about 18,000,002 values"):
        parse_config(Path("huge"), b'{"a": [' + b"{}," * 9_000_000)


def test_names_match_as_in_the_package():
    random, pieces = np.random.default_rng(0), ["a", "b", "ab", "0", ".", ".", "*", ".*", "weight"]
    theirs, hits = named_release("newest").package.utils.check_param_name_in, 0
    for _ in range(300):
        name = ".".join(random.choice(pieces[:4], random.integers(1, 4))) + ".weight"
        entries = ["".join(random.choice(pieces, random.integers(1, 4))) for _ in range(3)]
        found = NameList(Path(), "key", entries).find(name)
        assert found == theirs(name, entries), (name, entries)
        hits += found is not None
    assert 50 < hits < 250


def test_any_mangled_config_is_read_or_refused(quantized):
    random, path = np.random.default_rng(0), quantized / "quantization_config.json"
    clean, outcomes = json.loads(path.read_text()), set()
    keys = [*clean, "use_svd", "use_hadamard", "group_size", "svd_rank", "quantized_matmul_dtype"]
    values = [None, True, 0, -1, 3, 1e30, "", "*", "uint4", [], [[]], {}, {"*": 1}, {"*": {"group_size": []}}]
    for _ in range(150):
        changes = {keys[random.integers(len(keys))]: values[random.integers(len(values))] for _ in range(2)}
        path.write_text(json.dumps(clean | changes))
        outcome = "refused"
        with suppress(InputError):
            outcome = read_folder(quantized).read(f"{Q}.weight").shape
        outcomes.add(outcome)
    assert outcomes == {"refused", (64, 64)}


def test_the_output_never_replaces_anything(folder, quantized, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    before = listing(tmp_path)
    for output in (folder, folder / "config.json", tmp_path / "link", tmp_path):
        with pytest.raises(InputError, match="will not be overwritten"):
            convert(folder, output)
    with pytest.raises(InputError, match="already quantized"):
        convert(quantized, tmp_path / "twice")
    assert listing(tmp_path) == before
    (tmp_path / "empty").mkdir()
    assert (convert(folder, tmp_path / "empty") / "tokenizer.json").read_bytes() == before[
        folder / "tokenizer.json"
    ]


def test_an_empty_folder_that_cannot_be_replaced_is_refused_first(folder, tmp_path, monkeypatch):
    (empty := tmp_path / "empty").mkdir()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="a mount point"):
        patch.setattr(Path, "is_mount", lambda path: path == empty)
        convert(folder, empty)
    monkeypatch.chdir(empty)
    with pytest.raises(InputError, match="the current folder"):
        convert(folder, empty)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_leaves_nothing(folder, tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure

    before = listing(tmp_path)
    monkeypatch.setattr(Shard, "write", fail)
    with pytest.raises((KeyboardInterrupt, InputError)) as raised:
        convert(folder, tmp_path / "out")
    assert raised.value is failure or str(raised.value).startswith(
        f"{tmp_path}/out/model.safetensors: cannot"
    )
    assert listing(tmp_path) == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_kill_9_leaves_no_data(folder, tmp_path):
    before = listing(tmp_path)
    if not (child := os.fork()):
        try:
            Shard.write_header = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            convert(folder, tmp_path / "out")
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert not (tmp_path / "out").exists()
    shutil.rmtree(convert(folder, tmp_path / "out"))
    assert listing(tmp_path) == before


def test_a_full_disk_and_broken_weights_are_refused(folder, tmp_path, monkeypatch):
    edit_tensors(folder, {f"{Q}.weight": np.full((64, 64), np.nan, "f4")})
    with pytest.raises(InputError, match=f"{Q}.weight holds a NaN"):
        convert(folder, tmp_path / "out")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
    with pytest.raises(InputError, match="not enough disk space"):
        convert(folder, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("dtype", ["int8", "uint4"])
def test_constant_rows_stay_exact(folder, tmp_path, dtype):
    edit_tensors(folder, {f"{Q}.weight": np.zeros((64, 64), "f4")})
    assert not read_folder(convert(folder, tmp_path / "out", weights_dtype=dtype)).read(f"{Q}.weight").any()


def test_memory_does_not_grow_with_a_tensor(tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    weight = np.random.default_rng(0).standard_normal((1024, 2048), "f4")
    save_file({"layers.0.up.weight": weight}, source / "model.safetensors")
    monkeypatch.setattr(quantize, "BAND_VALUES", 1 << 16)
    monkeypatch.setattr(image, "STEP_VALUES", 1 << 16)
    monkeypatch.setattr("pipe.formats.sdnq.grids.STEP_VALUES", 1 << 16)
    data = np.empty(1024 * (2048 + 4), np.uint8)
    tracemalloc.start()
    try:
        output = convert(
            source, tmp_path / "out", use_quantized_matmul=True, use_svd=True, svd_rank=4, svd_steps=1
        )
        read_into(open_model(output).tensors["layers.0.up.weight"], data)
        assert tracemalloc.get_traced_memory()[1] < weight.nbytes / 3
    finally:
        tracemalloc.stop()
