"""The commands that load no weights."""

import json
from pathlib import Path

import gguf
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from pipe.formats.locate import open_model

HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_metadata(path, architecture, fill):
    writer = gguf.GGUFWriter(path, architecture)
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def reference():
    return tokenizers.Tokenizer.from_file(hf_hub_download(HUB_NAME, "tokenizer.json"))


def test_plan(pipe, smol):
    flags = ["--devices", "cpu,cpu", "-t", 1, "-c", 16384, "-np", 3, "-ub", 40, "--rope-freq-scale", 0.5]
    status, out, err = pipe("plan", "-m", smol, *flags, "--json")
    plan = json.loads(out)
    assert status == 0 and plan["fits"] and plan["runtime"] == "ray"
    assert (plan["context"], plan["parallel"], plan["capacity"]["micro_batch_tokens"]) == (16384, 3, 40)
    assert plan["rope"]["freq_scale"] == 0.5
    assert "past the trained length" not in err  # which the RoPE flag doubles
    assert "warning: -c 16384 is past the trained length of 8192" in pipe("plan", smol, *flags[:-2]).err
    table = pipe("plan", smol, *flags).out
    first, second = (stage["layers"] for stage in plan["stages"])
    assert f" 0-{first[1]} " in table and f" {second[0]}-29 " in table


def test_a_plan_that_does_not_fit_is_still_printed(pipe, smol):
    status, out, err = pipe("plan", smol, "--devices", "cpu=200MiB", "-c", 8192, "--json")
    assert (status, json.loads(out)["fits"]) == (2, False)
    assert "It fits with -c" in err


def test_tokenize_takes_the_exact_bytes(pipe, smol, reference, tmp_path):
    text = " Grüße,\r\n世界 1234\n"
    (tmp_path / "text").write_bytes(text.encode())
    assert json.loads(pipe("tokenize", smol, "-f", tmp_path / "text").out) == reference.encode(text).ids


@pytest.mark.parametrize("text", ["-n", "--help", "a=b", ""])
def test_any_word_can_be_a_prompt(pipe, smol, reference, text):
    assert json.loads(pipe("tokenize", "-p", text, smol).out) == reference.encode(text).ids


def test_tokenize_adds_nothing_unless_asked(pipe, tmp_path):
    def vocabulary(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["<unk>", "<s>", "</s>", "<", "/", "s", ">"])
        writer.add_token_scores([0.0] * 7)
        writer.add_token_types([2, 3, 3, 1, 1, 1, 1])
        writer.add_add_space_prefix(False)

    command = ("tokenize", write_metadata(tmp_path / "vocabulary.gguf", "llama", vocabulary), "-p", "</s>")
    assert pipe(*command).out == "[3, 4, 5, 6]\n"
    assert pipe(*command, "--add-bos", "--parse-special").out == "[1, 2]\n"


def test_inspect(pipe, smol):
    assert "134,515,008" in pipe("inspect", smol).out  # what transformers counts
    assert "49152 x 576" in pipe("inspect", smol, "--tensors").out
    report = json.loads(pipe("inspect", smol, "--json").out)
    assert report["metadata"]["tokenizer.ggml.tokens"] == {"length": 49152}
    assert len(report["tensors"]) == 30 * 9 + 2


def test_a_file_cannot_drive_the_terminal(pipe, tmp_path):
    def hostile(writer):
        writer.add_string("key\x1b[2J", "[red]\x1b]0;title\x07\x9b\u202e\n")
        writer.add_float32("odd", float("nan"))

    path = write_metadata(tmp_path / "\x1b[1m.gguf", "other", hostile)
    out = pipe("inspect", path).out
    assert r"key\x1b[2J" in out and r"[red]\x1b]0;title\x07\x9b\u202e\n" in out
    assert (out + pipe("plan", path).err).replace("\n", "").isprintable()
    assert json.loads(pipe("inspect", path, "--json").out)["metadata"]["odd"] == "nan"


@pytest.mark.parametrize(
    ("words", "output", "quant"),
    [
        ([], "SmolLM2-135M-Instruct-Q8_0.gguf", "Q8_0"),
        (["a.gguf", "--type", "q4_0"], "a.gguf", "Q4_0"),
        (["--outtype", "F16", "--outfile", "a.gguf"], "a.gguf", "F16"),
        (["--outtype", "F16", "a.gguf"], "a.gguf", "F16"),
    ],
)
def test_convert_spellings(pipe, monkeypatch, tmp_path, words, output, quant):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("launch.cli.commands.convert.convert", lambda _, path, quant: path.write_text(quant))
    assert pipe("convert", HUB_NAME, *words).status == 0
    assert Path(output).read_text() == quant


def test_convert(pipe, tmp_path):
    assert pipe("convert", HUB_NAME, "-o", tmp_path / "a.gguf", "--outtype", "f16")[:2] == (0, "")
    assert open_model(tmp_path / "a.gguf").tensors["token_embd.weight"].type.name == "F16"
    (tmp_path / "a.gguf").unlink()
