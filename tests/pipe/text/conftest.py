import io
import json
import random
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from transformers import PreTrainedTokenizerFast

from pipe.formats.checkpoint import Checkpoint
from pipe.text.tokenizer.tokenizer import load_tokenizer

# By the pre-tokenizer that each model's tokenizer.json describes.
HUB_MODELS = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt-2": "ibm-granite/granite-3.1-1b-a400m-instruct",
}

ODD_PARTS = [
    *[
        "'s",
        "'S",
        "'ll",
        "'Re",
        "'ſ",
        "'",
        "1",
        "23",
        "4567",
        "²",
        "٣",
        "/",
        "`",
        "~",
        "$",
        ".",
        "_",
        "<",
        ">",
    ],
    *[" ", " ", " ", "  ", "\n", "\r\n", "\t", "\v", "\x85", "\xa0", "\u3000", "\u2028", "\ufeff"],
    *["the", "World", "HTTP", "camelCase", "É", "e\u0301", "Привет", "中文", "かな", "한글", "ไทย้", "हिन्दी"],
    *["😀", "👩\u200d👧", "\0", "。", "！", "“", "\u0378", "\U0010ffff"],
]


def checkpoint_of(chat_template=None, name="test", **fields):
    """A checkpoint with the given `tokenizer.ggml.*` keys, less those that are None."""
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    metadata |= {"tokenizer.chat_template": chat_template, "general.name": name}
    present = {key: value for key, value in metadata.items() if value is not None}
    return Checkpoint(Path("test.gguf"), (), present, {})


@pytest.fixture(scope="session")
def make_checkpoint():
    return checkpoint_of


@pytest.fixture(scope="session")
def odd_texts():
    def generate(count, extra_parts=()):
        generator = random.Random(0)
        parts = [*ODD_PARTS, *extra_parts]
        return ["".join(generator.choices(parts, k=generator.randrange(24))) for _ in range(count)]

    return generate


@pytest.fixture(scope="session", params=HUB_MODELS)
def hub_model(request):
    """A real model's checkpoint, pipe's tokenizer for it, and transformers' own."""
    path = hf_hub_download(HUB_MODELS[request.param], "tokenizer.json")
    stored = json.loads(Path(path).read_bytes())
    config = json.loads(
        Path(hf_hub_download(HUB_MODELS[request.param], "tokenizer_config.json")).read_bytes()
    )
    reference = PreTrainedTokenizerFast(
        tokenizer_file=path, **{key: config[key] for key in ("bos_token", "eos_token", "chat_template")}
    )
    kinds = {added["id"]: 3 if added["special"] else 4 for added in stored["added_tokens"]}
    checkpoint = checkpoint_of(
        config["chat_template"],
        model="gpt2",
        pre=request.param,
        tokens=reference.convert_ids_to_tokens(range(len(reference))),
        token_type=[kinds.get(token, 1) for token in range(len(reference))],
        merges=[pair if isinstance(pair, str) else " ".join(pair) for pair in stored["model"]["merges"]],
        bos_token_id=reference.bos_token_id,
        eos_token_id=reference.eos_token_id,
    )
    return checkpoint, load_tokenizer(checkpoint), reference


def train_sentencepiece(**options):
    """A small model from Python's help text: its `tokenizer.ggml.*` fields, and the trainer's own encoder."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["specialnames"].splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=800,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
        **{"byte_fallback": True, **options},
    )
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(reference.vocab_size())
    kinds = {2: reference.is_unknown, 3: reference.is_control, 6: reference.is_byte}
    fields = {
        "model": "llama",
        "tokens": [reference.id_to_piece(token) for token in ids],
        "scores": [reference.get_score(token) for token in ids],
        "token_type": [next((kind for kind, test in kinds.items() if test(token)), 1) for token in ids],
        "add_space_prefix": options.get("add_dummy_prefix", True),
    }
    return fields, reference


@pytest.fixture(scope="session")
def sentencepiece_trainer():
    return train_sentencepiece


@pytest.fixture(scope="session")
def spm_fields():
    return train_sentencepiece()[0]


@pytest.fixture(scope="session")
def spm(spm_fields):
    return load_tokenizer(checkpoint_of(**spm_fields))


@pytest.fixture(scope="session")
def llama_cpp_models(llama_cpp_source):
    return llama_cpp_source / "models"
