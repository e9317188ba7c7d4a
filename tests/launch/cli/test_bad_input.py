"""Bad input exits 2 with one message, before anything starts."""

import socket
import struct
import sys

import gguf
import numpy as np
import pytest

from launch.cli.parser import parse_arguments

HEADER_BYTES = 4 << 20


@pytest.fixture
def refused(pipe, monkeypatch):
    def must_not_start(plan):
        raise AssertionError("the pipeline was started")

    monkeypatch.setattr("launch.frontend.startup.run_locally", must_not_start)
    monkeypatch.setattr("actors.caller.runtime.run_on_ray", must_not_start)

    def run(*arguments):
        status, out, err = pipe(*arguments)
        assert (status, out) == (2, "")
        assert err.startswith("error: ") and err.count("\n") == 1
        return err

    return run


@pytest.fixture(scope="module")
def bad_files(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    with smol.open("rb") as file:
        header = file.read(HEADER_BYTES)
    (folder / "truncated.gguf").write_bytes(header)
    (folder / "page.gguf").write_text("<!DOCTYPE html><html>Sign in</html>")
    (folder / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n")

    entry = b"blk.0.ffn_down.weight" + struct.pack("<IQQ", 2, 1536, 576)
    types = gguf.GGMLQuantizationType
    for name, old, new in (
        ("mamba", b"llama", b"mamba"),
        ("ternary", entry + struct.pack("<I", types.Q8_0), entry + struct.pack("<I", types.TQ2_0)),
    ):
        assert old in header
        with (folder / f"{name}.gguf").open("wb") as file:
            file.write(header.replace(old, new, 1))
            file.truncate(smol.stat().st_size)

    writer = gguf.GGUFWriter(folder / "split.gguf", "llama", split_max_tensors=1)
    for name in "ab":
        writer.add_tensor(name, np.zeros(32, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second = sorted(folder.glob("split-*"))
    (folder / "joined.gguf").write_bytes(first.read_bytes() + second.read_bytes())
    second.unlink()
    return folder


@pytest.mark.parametrize("command", ["run -p Hi", "launch --port 0", "plan", "bench"])
@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("absent.gguf", ["no such file"]),
        ("truncated.gguf", ["truncated:"]),
        ("page.gguf", ["HTML page"]),
        ("pointer.gguf", ["LFS pointer"]),
        ("split-00001-of-00002.gguf", ["missing", "split-00002-of-00002.gguf"]),
        ("joined.gguf", ["`cat`"]),
        ("mamba.gguf", ["'mamba'", "granitemoe", "llama"]),
        ("ternary.gguf", ["TQ2_0", "Q4_K"]),
    ],
)
def test_bad_model(refused, bad_files, command, name, causes):
    message = refused(*command.split(), "--devices", "cpu,cpu", bad_files / name)
    assert all(cause in message for cause in causes), message


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run -p Hi --devices " + ",".join(["cpu"] * 31), "only 30 layers"),
        ("run -p Hi --devices cuda:99", "cuda:99 is not there"),
        ("run -p Hi --devices tpu", "'tpu' is not a device"),
        ("run -p Hi --devices cpu=1MiB", "does not fit"),
        ("run -p Hi -c 16 --devices cpu,cpu", "31 tokens, which leaves no room"),
        ("run -p Hi -n 0", "-n must be at least 1"),
        ("run -p Hi -n many", "invalid int value: 'many'"),
        ("run -p Hi --temp nan", "temperature must be"),
        ("run -p Hi --top-p 2", "top_p must be"),
        ("run -p Hi -t 0", "-t must be"),
        ("run -p Hi --runtime mpi", "auto, ray, local"),
        ("run -p Hi --rope-scaling cubic", "none, linear, yarn"),
        ("run -p Hi --chat-template vicuna", "chatml"),
        ("run -p Hi --raw --chat-template chatml", "--raw uses no chat template"),
        ("run -p Hi -m other.gguf", "two models"),
        ("run -p Hi -f prompt.txt", "not allowed with"),
        ("run --prompt=", "the prompt is empty"),
        ("run --raw --prompt=", "the prompt is empty"),
        ("run -p \udcff", "not valid Unicode"),
        ("run -p", "-p needs a value"),
        ("run -fx", "there is no flag -fx"),
        ("run -f absent.txt", "absent.txt: cannot be read"),
        ("run -f /dev/zero", "larger than the limit of 8.0 MiB"),
        ("launch --port 65536", "--port must be"),
        ("launch --port 0 -n 9999999999", "max_tokens must be"),
        ("bench -p 512 -c 256", "needs a context of 513"),
        ("bench -r 0", "-r must be"),
        ("bench -p 0 -n 0", "nothing to measure"),
        ("convert --outtype q3_k", "Q8_0 or Q4_0"),
        ("convert", "only a safetensors folder"),
    ],
)
def test_bad_flag(refused, smol, words, cause):
    command, *flags = words.split()
    assert cause in refused(command, smol, *flags)


def test_a_hopeless_prompt_is_refused_uncounted(refused, smol):
    assert "the prompt has at least" in refused("run", smol, "-c", 256, "-p", "ab" * 500_000)


def test_port_in_use(refused, smol):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert f"port {port}: Address already in use" in refused("launch", smol, "--port", port)


def test_missing_words(refused):
    assert "name a MODEL" in refused("inspect")
    assert "invalid choice" in refused("serve")


def test_other_platforms_get_directions(refused, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "wsl --install" in refused("run", "-p", "Hi")


def test_long_flags_may_have_underscores_as_in_llama_cpp():
    arguments = parse_arguments(["run", "--ctx_size", "64", "--system_prompt=a_b", "-p", "--c_d"])
    assert (arguments.context, arguments.system_prompt, arguments.prompt) == (64, "a_b", "--c_d")
