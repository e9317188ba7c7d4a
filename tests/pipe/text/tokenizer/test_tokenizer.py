import json
import random
from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import tokenizers
from transformers import GemmaTokenizer

from pipe.errors import InputError
from pipe.formats.gguf.reader import open_gguf
from pipe.text.tokenizer import bpe
from pipe.text.tokenizer.bpe import merge
from pipe.text.tokenizer.pretokenizers import PRETOKENIZERS
from pipe.text.tokenizer.tokenizer import MAX_TEXT_BYTES, TooManyTokens, load_tokenizer

NORMAL, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 3, 4, 5, 6


@pytest.fixture
def tiny(make_checkpoint):
    """Loads a BPE vocabulary: a, b, c, space, ab and bc, then the tokens of `extra` from id 6."""

    def load(extra=None, **changes):
        kinds = dict.fromkeys(["a", "b", "c", "Ġ", "ab", "bc"], NORMAL) | (extra or {})
        fields = {"model": "gpt2", "pre": "gpt-2", "merges": ["b c", "a b"]}
        fields |= {"tokens": list(kinds), "token_type": list(kinds.values())}
        return load_tokenizer(make_checkpoint(**fields | changes))

    return load


def test_bpe_matches_transformers(hub_model, odd_texts):
    _, tokenizer, reference = hub_model
    markers = list(reference.get_added_vocab())
    texts = odd_texts(500, [*markers[:4], markers[-1], markers[0][:-1]])
    for text in [*texts, topics["types"]]:
        expected = reference.encode(text, add_special_tokens=False)
        assert tokenizer.encode(text, parse_special=True) == expected, ascii(text)


def test_bpe_decodes_like_transformers(hub_model):
    _, tokenizer, reference = hub_model
    backend = reference.backend_tokenizer
    for first in range(0, tokenizer.size, 7):
        tokens = list(range(first, min(first + 7, tokenizer.size)))
        assert tokenizer.decode(tokens, special=True) == backend.decode(tokens, skip_special_tokens=False)
        assert tokenizer.decode(tokens) == backend.decode(tokens, skip_special_tokens=True)


def test_one_very_long_word(hub_model):
    _, tokenizer, reference = hub_model
    word = "".join(random.Random(0).choices("etaoin", k=50_000)) + "a" * 50_000
    assert tokenizer.encode(word) == reference.backend_tokenizer.encode(word).ids


@pytest.mark.parametrize("options", [{}, {"add_dummy_prefix": False}, {"split_by_whitespace": False}])
def test_sentencepiece_matches_its_trainer(options, sentencepiece_trainer, make_checkpoint, odd_texts):
    fields, reference = sentencepiece_trainer(**options)
    tokenizer = load_tokenizer(make_checkpoint(**fields))
    for text in [*odd_texts(300, ["<s>", "of the", "object"]), topics["types"][:5000]]:
        tokens = tokenizer.encode(text)
        assert tokens == reference.encode(text), ascii(text)
        assert tokenizer.decode(tokens) == (" " if text and fields["add_space_prefix"] else "") + text


def test_gemma4_matches_transformers(make_checkpoint, odd_texts):
    """On a small trained vocabulary, in which some tokens span a space, as one of Gemma 4's does."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex("\n+|▁*[^▁\n]*(?:(?<=e)▁[^▁\n]*)*"), "isolated"
    )
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, special_tokens=specials, show_progress=False)
    trained.train_from_iterator([topics["specialnames"].replace(" ", "▁")], trainer)
    model = json.loads(trained.to_str())["model"]
    reference = GemmaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    assert any("e▁" in token for token in tokens)
    checkpoint = make_checkpoint(
        model="gemma4",
        tokens=tokens,
        token_type=[CONTROL] * 5 + [BYTE] * 256 + [NORMAL] * (len(tokens) - 261),
        merges=list(map(" ".join, model["merges"])),
        bos_token_id=2,
        add_bos_token=False,
    )
    tokenizer = load_tokenizer(checkpoint)
    for text in [*odd_texts(200, ["the object", "e "]), topics["types"][:5000]]:
        ids = tokenizer.encode(text, add_bos=True)
        assert ids == [2, *reference.encode(text, add_special_tokens=False)], ascii(text)
        assert tokenizer.decode(ids) == text


def test_sentencepiece_without_byte_tokens(sentencepiece_trainer, make_checkpoint):
    fields, reference = sentencepiece_trainer(byte_fallback=False)
    assert load_tokenizer(make_checkpoint(**fields)).encode("a 中 b") == reference.encode("a 中 b")
    with pytest.raises(InputError, match="cannot spell '中'"):
        load_tokenizer(make_checkpoint(**fields | {"token_type": None})).encode("中")


def test_sentencepiece_puts_a_space_after_special_tokens(spm):
    assert spm.encode("the</s>the", parse_special=True) == [*spm.encode("the"), 2, *spm.encode("the")]


def test_phi3_markers_take_the_space_after_them(spm_fields, make_checkpoint, spm):
    phi3 = load_tokenizer(make_checkpoint(name="Phi-3-mini", **spm_fields))
    assert phi3.encode("</s>\n the", parse_special=True) == [2, *spm.encode("the")]
    assert phi3.encode("<s>\n the", parse_special=True) == [1, *spm.encode("\n the")]


def test_bos_is_added_once_and_only_where_wanted(spm, spm_fields, make_checkpoint):
    word = spm.encode("the")
    assert spm.encode("the", add_bos=True) == [1, *word]
    assert spm.encode("<s>the", add_bos=True, parse_special=True) == [1, *word]
    assert spm.encode("", add_bos=True) == [1]
    unwanted = load_tokenizer(make_checkpoint(add_bos_token=False, **spm_fields))
    assert unwanted.encode("the", add_bos=True) == word


def test_the_pretokenizer_sets_defaults(tiny):
    extra = {"<s>": CONTROL, "cab": NORMAL}
    assert tiny(extra, bos_token_id=6).encode("cab", add_bos=True) == [2, 4]
    assert tiny(extra, bos_token_id=6, pre="llama-bpe").encode("cab", add_bos=True) == [6, 7]


def test_merges_go_by_first_rank(tiny):
    assert tiny().encode("abc") == [0, 5]
    assert tiny(merges=["a b", "b c", "a b"]).encode("abc") == [4, 2]


def test_a_byte_without_a_token_is_skipped_but_still_separates(tiny):
    assert tiny().encode("a\x04b") == [0, 1]


def test_user_defined_tokens_are_always_found_and_control_tokens_on_request(tiny):
    tokenizer = tiny({"cc": CONTROL, "aa": USER_DEFINED, "[PAD8]": UNUSED})
    assert tokenizer.encode("aaacc") == [7, 0, 2, 2]
    assert tokenizer.encode("aaacc", parse_special=True) == [7, 0, 6]
    assert tokenizer.decode([6, 7, 8, 3]) == "aa "
    assert tokenizer.decode([6, 7, 8, 3], special=True) == "ccaa "


def test_the_longer_of_overlapping_special_tokens_wins(tiny):
    tokenizer = tiny({"ca": USER_DEFINED, "abb": USER_DEFINED})
    assert tokenizer.encode("cabbca") == [2, 7, 6]
    assert tokenizer.encode("cabb") == [2, 7]


def test_stop_tokens(tiny):
    extra = {"<|im_end|>": NORMAL, "<|end|>": CONTROL, "<fim_pad>": CONTROL, "<|im_start|>": CONTROL}
    tokenizer = tiny(extra, eos_token_id=0, eot_token_id=1)
    assert tokenizer.stop_tokens == {0, 1, 6, 7, 8}
    assert tokenizer.piece(6) == b""
    harmony = tiny(dict.fromkeys(["<|end|>", "<|return|>", "<|call|>", "<|channel|>"], CONTROL))
    assert harmony.stop_tokens == {7, 8}
    assert harmony.decode([6, 7, 8, 9]) == "<|end|><|channel|>"
    assert tiny(dict.fromkeys(["<|user|>", "<|observation|>", "<|assistant|>"], CONTROL)).stop_tokens == {
        6,
        7,
    }
    assert tiny({"<|user|>": CONTROL}).stop_tokens == set()
    gemma = tiny({"<turn|>": CONTROL, "<|tool_response>": USER_DEFINED, "</s>": USER_DEFINED})
    assert gemma.stop_tokens == {6, 7}
    gemma3 = tiny({"<end_of_turn>": USER_DEFINED, "<eos>": CONTROL, "</s>": USER_DEFINED})
    assert (gemma3.stop_tokens, gemma3.encode("</s>"), gemma3.decode([8])) == ({6, 7}, [8], "</s>")
    assert tiny({"]~b]": CONTROL, "[e~[": CONTROL, "</minimax:tool_call>": USER_DEFINED}).stop_tokens == {7}


def test_tekken_is_recognized_where_ollama_names_no_pre_tokenizer(make_checkpoint, caplog):
    tokens = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "a", "B", "aB"]
    checkpoint = make_checkpoint(model="gpt2", pre="default", tokens=tokens, merges=["a B"], bos_token_id=1)
    assert load_tokenizer(checkpoint).encode("aB", add_bos=True) == [1, 6, 7] and not caplog.text


def test_llama4_and_listed_stop_tokens(tiny):
    assert tiny({"<|eom|>": CONTROL, "<|eot|>": CONTROL, "<|header_end|>": CONTROL}).stop_tokens == {6, 7}
    assert tiny(eos_token_id=0, eos_token_ids=[0, 2, 99]).stop_tokens == {0, 2}


@pytest.mark.parametrize("role", ["bos", "eos", "eot", "fim_pre", "fim_pad"])
@pytest.mark.parametrize("token", [6, -1])
def test_a_special_id_outside_the_vocabulary_is_ignored(tiny, caplog, role, token):
    tokenizer = tiny(**{f"{role}_token_id": token})
    assert (tokenizer.bos, tokenizer.eos, tokenizer.stop_tokens) == (None, None, set())
    assert f"{role}_token_id is {token}" in caplog.text


def test_suppressed_tokens(tiny):
    assert tiny(suppress_tokens=[2, 99]).suppressed == [2]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", ["I", "'", "LL", " ", " payUp", " 12345", "!", "\n", "\n", "e", "\u0301", "中"]),
        ("smollm", ["I", "'", "LL", " ", " payUp", " ", *"12345", "!", "\n", "\n", "e", "\u0301", "中"]),
        ("falcon", ["I", "'", "LL", " ", " payUp", " ", "123", "45", "!", "\n", "\n", "e", "\u0301", "中"]),
        ("llama-bpe", ["I", "'LL", " ", " payUp", " ", "123", "45", "!\n\n", "e", "\u0301中"]),
        ("bailingmoe2", ["I", "'LL", " ", " payUp", " ", *"12345", "!\n\n", "e", "\u0301中"]),
        ("qwen35", ["I", "'LL", " ", " payUp", " ", *"12345", "!\n\n", "e\u0301中"]),
        ("tekken", ["I", "'LL", " ", " pay", "Up", " ", *"12345", "!\n\n", "e\u0301中"]),
        ("llama4", ["I'LL", " ", " pay", "Up", " ", "123", "45", "!\n\n", "e\u0301中"]),
        ("deepseek-v3", ["I", "'LL", " ", " payUp", " ", "123", "45", "!\n\n", "e\u0301", "中"]),
        ("deepseek-llm", ["I", "'", "LL", " ", " payUp", " ", "12345", "!", "\n", "\n", "e", "\u0301", "中"]),
        (
            "deepseek-coder",
            ["I", "'", "LL", " ", " payUp", " ", *"12345", "!", "\n", "\n", "e", "\u0301", "中"],
        ),
    ],
)
def test_pretokenizer_cuts(name, words):
    assert list(PRETOKENIZERS[name].split("I'LL  payUp 12345!\n\ne\u0301中")) == words


CONTRACTION, LEAD, SPACES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
    r"[^\r\n\p{L}\p{N}]?",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
)
LLAMA3 = CONTRACTION + "|" + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = (
    f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?|"
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + SPACES
)
# As the models' makers give them, in tokenizer.json or for tiktoken.
PUBLISHED = {
    "glm4": [LLAMA3],
    "dbrx": [LLAMA3],
    "qwen2": [LLAMA3.replace("{1,3}", "")],
    "deepseek-r1-qwen": [LLAMA3.replace("{1,3}", "")],
    "qwen35": [CONTRACTION + "|" + LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES],
    "gpt-4o": [O200K],
    "tekken": [O200K.replace(CONTRACTION + "?", "").replace("{1,3}", "")],
    "seed-coder": [CONTRACTION + "|" + LEAD + r"\p{L}+|\p{N}{1}| ?[^\s\p{L}\p{N}\r\n]+|" + SPACES],
    "minicpm5": [r"\p{N}{1,3}", LLAMA3.replace("{1,3}", "+")],
    "tekken-num3": [
        O200K.replace(CONTRACTION + "?", "").replace("{1,3}", r"{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}")
    ],
    "viking": [r" ?[^(\s|.,!?…。，、।۔،)]+", r"\p{N}"],
    "youtu": [
        "[가-힣ㄱ-ㆎ]+|[！…“”‘’—：；，、-〿︰-﹏]+|[ㄅ-ㄯ]+|[\u4e00-\u9fa5\u3040-\u30ff]+",
        O200K.replace("{1,3}", ""),
    ],
    "kimi-k2": [r"[\p{Han}]+|" + O200K.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/]", "]")],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
        r" ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
    ],
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_pretokenizers_cut_as_their_published_patterns(name, odd_texts):
    splits = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(text), "isolated") for text in PUBLISHED[name]]
    reference = tokenizers.pre_tokenizers.Sequence(splits)
    for text in odd_texts(1000, ["ǅ", "ʰ", "々", "〇", "⺀", "𠮷", "МИР", "éÉ"]):
        text = text.replace("ſ", "s")  # see docs/internals/compatibility.md
        expected = [word for word, _ in reference.pre_tokenize_str(text)]
        assert list(PRETOKENIZERS[name].split(text)) == expected, ascii(text)


def test_pretokenizers_lose_nothing(odd_texts):
    for pretokenizer in set(PRETOKENIZERS.values()):
        for text in odd_texts(100):
            assert "".join(pretokenizer.split(text)) == text


@pytest.mark.parametrize("pre", [None, "default"])
def test_a_missing_pretokenizer_is_announced(tiny, caplog, pre):
    assert tiny(pre=pre).encode("ab") == [4]
    assert "names no pre-tokenizer" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel'; supported: .*qwen2"),
        ({"model": "bert"}, "'bert'; supported: gpt2 .*llama"),
        ({"model": None}, "has no tokenizer"),
        ({"tokens": None}, "has no tokenizer.ggml.tokens"),
        ({"tokens": []}, "has 0 tokens"),
        ({"tokens": "abcdef"}, "tokens to be an array of str"),
        ({"tokens": [1, 2, 3, 4, 5, 6]}, "tokens to be an array of str"),
        ({"tokens": list("abcdea")}, "'a' twice"),
        ({"token_type": [1]}, "6 tokens but 1 entries"),
        ({"token_type": [1.0] * 6}, "token_type to be an array of int"),
        ({"token_type": [-1] * 6}, "unknown token type -1"),
        ({"merges": None}, "has no tokenizer.ggml.merges"),
        ({"merges": 3}, "merges to be an array"),
        ({"merges": ["ab"]}, "'ab', which is not a pair"),
        ({"suppress_tokens": [0] * 257}, "257 entries in tokenizer.ggml.suppress_tokens; the limit is 256"),
        ({"eos_token_ids": 2}, "eos_token_ids to be an array of int"),
        ({"eos_token_id": "2"}, "should be an integer"),
        ({"add_bos_token": True}, "has no tokenizer.ggml.bos_token_id"),
        ({"model": "llama", "scores": [0.0]}, "1 entries in tokenizer.ggml.scores"),
        ({"model": "llama", "scores": [float("nan")] * 6}, "not a number"),
    ],
)
def test_bad_metadata(tiny, changes, message):
    with pytest.raises(InputError, match=message):
        tiny(**changes)


@pytest.mark.parametrize("letters", ["a", " ", "=", "etaoin", "世界和平"])
def test_a_long_word_that_just_fits_is_encoded_exactly(hub_model, letters):
    tokenizer, word = hub_model[1], "".join(random.Random(0).choices(letters, k=20_000))
    tokens = tokenizer.encode(word)
    assert tokenizer.encode(word, at_most=len(tokens)) == tokens


@pytest.mark.parametrize("letters", ["a", "abc", "abc    "])
def test_a_hopeless_text_is_mostly_left_unmerged(tiny, monkeypatch, letters):
    merged = []
    monkeypatch.setattr(bpe, "merge", lambda word, *rest: merged.append(word) or merge(word, *rest))
    with pytest.raises(TooManyTokens) as refusal:
        tiny().encode("".join(random.Random(0).choices(letters, k=600_000)), at_most=10_000)
    assert 10_000 < refusal.value.counted < 200_000
    assert sum(map(len, merged)) < 60_000


def test_bad_text_and_ids(spm):
    with pytest.raises(InputError, match=r"character 1 is the lone surrogate U\+D800"):
        spm.encode("a\ud800")
    with pytest.raises(InputError, match=r"limit of 8\.0 MiB"):
        spm.encode("é" * (MAX_TEXT_BYTES // 2 + 1))
    for token in (-1, spm.size):
        with pytest.raises(InputError, match="outside the vocabulary"):
            spm.piece(token)


def llama_cpp_cases(path):
    """The texts that come with one of its vocabularies, and their ids."""
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    return texts if texts[-1] else texts[:-1], [list(map(int, line.split())) for line in lines]


@pytest.mark.parametrize(
    "name",
    [
        *["command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"],
        *["llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"],
    ],
)
def test_llama_cpp_vocabularies(name, llama_cpp_models):
    path = llama_cpp_models / f"ggml-vocab-{name}.gguf"
    tokenizer, (texts, expected) = load_tokenizer(open_gguf(path)), llama_cpp_cases(path)
    assert [tokenizer.encode(text) for text in texts] == expected


@pytest.mark.parametrize("name", ["llama-bpe", "gemma-4"])
def test_vocabularies_as_ollama_writes_them(name, llama_cpp_models, caplog):
    checkpoint = open_gguf(llama_cpp_models / f"ggml-vocab-{name}.gguf")
    keys = {"pre": "default", "add_bos_token": None}
    if name == "gemma-4":
        plain = {BYTE: NORMAL, USER_DEFINED: CONTROL}
        kinds = [plain.get(kind, kind) for kind in checkpoint.metadata["tokenizer.ggml.token_type"]]
        keys = {"model": "llama", "pre": "gemma4", "token_type": kinds}
    changed = {**checkpoint.metadata, **{f"tokenizer.ggml.{key}": keys[key] for key in keys}}
    metadata = {key: value for key, value in changed.items() if value is not None}
    tokenizer = load_tokenizer(replace(checkpoint, metadata=metadata))

    texts, expected = llama_cpp_cases(checkpoint.path)
    assert [tokenizer.encode(text, add_bos=True) for text in texts] == [
        [tokenizer.bos, *ids] for ids in expected
    ]
    text = '<|channel>\U0010ffff<channel|><|tool_call><|"|>'
    assert tokenizer.decode(tokenizer.encode(text, parse_special=True)) == text
    assert not caplog.text
