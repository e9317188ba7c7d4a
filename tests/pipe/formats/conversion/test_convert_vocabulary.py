import base64
import io
import json
import random

import pytest
import sentencepiece
import transformers
from gguf import TokenType
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.conversion.describe import folder_metadata
from pipe.formats.conversion.pretokenizers import pretokenizer_name
from pipe.formats.locate import open_model
from pipe.text.tokenizer.tokenizer import load_tokenizer
from tests.support.models.checkpoints import any_model


def ggml_keys(folder):
    metadata = open_model(folder).metadata
    return {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}


def edit_tokenizer(folder, change):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    change(tokenizer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def train_sentencepiece(folder, **options):
    dice, model = random.Random(0), io.BytesIO()
    lines = [" ".join("".join(dice.choices("abcde", k=4)) for _ in range(8)) for _ in range(100)]
    options = {"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "minloglevel": 2} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **options)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_byte_level_vocabulary(folder):
    tokenizer = edit_tokenizer(folder, lambda tokenizer: tokenizer.add_tokens(["<think>", "<|end|>"]))
    keys = ggml_keys(folder)
    assert (keys["model"], keys["pre"], len(keys["tokens"])) == ("gpt2", "gpt-2", 400)
    assert keys["tokens"][:272] == [tokenizer.id_to_token(token_id) for token_id in range(272)]
    assert [merge.split(" ") for merge in keys["merges"]] == json.loads(tokenizer.to_str())["model"]["merges"]
    kinds = [TokenType(keys["token_type"][token_id]).name for token_id in (1, 2, 270, 271, 272)]
    assert kinds == ["CONTROL", "NORMAL", "USER_DEFINED", "CONTROL", "UNUSED"]
    assert (keys["bos_token_id"], keys["eos_token_id"], keys["add_bos_token"]) == (0, 1, False)


def test_llama3_is_recognised_and_adds_bos(folder):
    def change(tokenizer):
        words = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        tokenizer.model.ignore_merges = True
        with_bos = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), with_bos])

    edit_tokenizer(folder, change)
    keys = ggml_keys(folder)
    assert (keys["pre"], keys["add_bos_token"], keys["add_eos_token"]) == ("llama-bpe", True, False)


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "unknown pre-tokenizer"),
        ("pre_tokenizer", pre_tokenizers.Whitespace(), "unknown pre-tokenizer"),
        ("normalizer", normalizers.Lowercase(), "normalizer Lowercase"),
        ("model", models.WordLevel({"a": 0}, "a"), "WordLevel tokenizer"),
    ],
)
def test_other_tokenizers_are_refused(folder, part, value, cause):
    edit_tokenizer(folder, lambda tokenizer: setattr(tokenizer, part, value))
    with pytest.raises(InputError, match=cause):
        open_model(folder)


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_model(folder, edit_json, prefix):
    pieces = train_sentencepiece(folder, add_dummy_prefix=prefix)
    edit_json(folder / "added_tokens.json", **{"[TOOL]": 300, "<pad>": 400})
    keys = ggml_keys(folder)
    assert (keys["model"], keys["add_space_prefix"], keys["add_bos_token"]) == ("llama", prefix, True)
    assert keys["tokens"][:301] == [*pieces.id_to_piece(list(range(300))), "[TOOL]"]
    assert keys["scores"][:300] == pieces.get_score(list(range(300)))
    kinds = [TokenType(keys["token_type"][token_id]).name for token_id in (0, 1, 3, 299, 300)]
    assert kinds == ["UNKNOWN", "CONTROL", "BYTE", "NORMAL", "USER_DEFINED"]
    assert (keys["bos_token_id"], keys["eos_token_id"]) == (pieces.bos_id(), pieces.eos_id())


def test_unusable_sentencepiece_models_are_refused(folder):
    train_sentencepiece(folder, model_type="unigram")
    with pytest.raises(InputError, match="Unigram"):
        open_model(folder)
    for content in (b"", b"version https://git-lfs.github.com/spec/v1"):
        (folder / "tokenizer.model").write_bytes(content)
        with pytest.raises(InputError, match="not a SentencePiece model"):
            open_model(folder)


def test_sentencepiece_scores_follow_the_merges_of_tokenizer_json(folder):
    vocabulary = {text: n for n, text in enumerate(["<unk>", "<0x0A>", "▁", "a", "b", "▁a", "ab"])}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, [("a", "b"), ("▁", "a")], unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    keys = ggml_keys(folder)
    assert (keys["model"], keys["add_space_prefix"]) == ("llama", True)
    assert keys["token_type"][:3] == [TokenType.UNKNOWN, TokenType.BYTE, TokenType.NORMAL]
    assert tokenizer.encode("ab").tokens == ["▁", "ab"]
    assert keys["scores"][vocabulary["ab"]] > keys["scores"][vocabulary["▁a"]]


def test_a_folder_without_a_tokenizer_warns(folder, capsys):
    (folder / "tokenizer.json").unlink()
    assert ggml_keys(folder)["model"] == "none"
    assert "no tokenizer.json" in capsys.readouterr().err


def test_templates_and_sampling_defaults(folder, edit_json):
    named = [{"name": "default", "template": "plain"}, {"name": "tool use", "template": "tools"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    edit_json(folder / "generation_config.json", temperature=1, top_k=20, top_p=None, repetition_penalty=1.5)
    keys = ggml_keys(folder)
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == ("plain", "tools")
    sampling = {key.rpartition(".")[2]: value for key, value in keys.items() if ".sampling." in key}
    assert sampling == {"temp": 1, "top_k": 20, "penalty_repeat": 1.5}
    (folder / "chat_template.jinja").write_bytes("é\r\nb".encode("utf-8-sig"))
    assert ggml_keys(folder)["tokenizer.chat_template"] == "é\nb"


def as_family(folder, case):
    """The keys of the folder's tokenizer beside another family's config.json."""
    config = json.loads(any_model(case).config.to_json_string()) | {"vocab_size": 400}
    (folder / "config.json").write_text(json.dumps(config))
    return {key.removeprefix("tokenizer.ggml."): value for key, value in folder_metadata(folder).items()}


@pytest.mark.parametrize(("kind", "name"), [("Qwen2Tokenizer", "qwen2"), ("Qwen3_5Tokenizer", "qwen35")])
def test_transformers_pre_tokenizers_are_recognised(tmp_path, kind, name):
    tokenizer = json.loads(getattr(transformers, kind)().backend_tokenizer.to_str())
    assert pretokenizer_name(tmp_path, tokenizer) == name


def test_glm_gets_its_own_name_and_stop_tokens(folder):
    def change(tokenizer):
        words = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        tokenizer.model.ignore_merges = True
        tokenizer.add_special_tokens(["<|user|>", "<|observation|>"])

    edit_tokenizer(folder, change)
    keys = as_family(folder, "glm4moe")
    assert (keys["pre"], keys["add_bos_token"]) == ("glm4", False)
    assert (keys["eos_token_id"], keys["eot_token_id"], keys["eom_token_id"]) == (1, 270, 271)


def test_gemma_vocabulary_gives_transformers_ids(folder):
    texts = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    texts += ["▁", "a", "b", "\n", "▁a", "ab", "\n\n", "▁▁"]
    merges = [("a", "b"), ("▁", "a"), ("\n", "\n"), ("▁", "▁")]
    theirs = transformers.GemmaTokenizer({text: n for n, text in enumerate(texts)}, merges)
    theirs.add_special_tokens({"extra_special_tokens": ["<turn|>", "<|channel>"]})
    theirs.save_pretrained(folder)
    keys = as_family(folder, "gemma4")
    assert (keys["model"], keys["add_space_prefix"], keys["add_bos_token"]) == ("gemma4", False, True)
    kinds = [TokenType(keys["token_type"][token_id]).name for token_id in (2, 5, 268, 269, 270)]
    assert kinds == ["CONTROL", "BYTE", "NORMAL", "CONTROL", "USER_DEFINED"]
    ours, text = load_tokenizer(Checkpoint(folder, (), folder_metadata(folder), {})), "ab a  b\n\n é ab"
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)


def test_tiktoken_ranks_give_back_the_merges_that_made_them(folder, edit_json):
    trained = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    texts = [text for text in trained["vocab"] if text not in ("<s>", "</s>")]
    lines = [
        f"{base64.b64encode(bytes(map(byte_of.get, text))).decode()} {n}" for n, text in enumerate(texts)
    ]
    (folder / "tiktoken.model").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    added = {"300": {"content": "[EOS]", "special": True}}
    edit_json(folder / "tokenizer_config.json", eos_token="[EOS]", added_tokens_decoder=added)
    keys = as_family(folder, "kimi-k2")
    assert (keys["pre"], keys["eos_token_id"], keys["add_bos_token"]) == ("kimi-k2", 300, False)
    assert keys["tokens"][: len(texts)] == texts
    assert [merge.split(" ") for merge in keys["merges"]] == trained["merges"]

    with pytest.raises(InputError, match="only Kimi's"):
        as_family(folder, "qwen2")
    (folder / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="line 1 should be a token"):
        as_family(folder, "kimi-k2")
