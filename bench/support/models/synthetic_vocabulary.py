"""This makes a byte-level BPE vocabulary of made-up words, as large as a real one."""

import random
from dataclasses import dataclass

import gguf

LONGEST_TOKEN_BYTES = 15
CHAT_TEMPLATE = (
    "{% for message in messages %}<role>{{ message.role | upper }}</role>{{ message.content }}<|role_end|>"
    "{% endfor %}{% if add_generation_prompt %}<role>ASSISTANT</role>{% endif %}"
)


@dataclass(frozen=True)
class SyntheticVocabulary:
    """This gives a made-up vocabulary's size, its pre-tokenizer, and where its control tokens start."""

    size: int
    pretokenizer: str
    first_control: int  # the tokens from here on are no words


def synthetic_merges(count: int) -> list[tuple[bytes, bytes]]:
    """Returns merges that join earlier tokens into made-up Latin and Han words, the short ones first."""
    rng = random.Random(0)
    merges: dict[bytes, tuple[bytes, bytes]] = {}
    latin = [bytes([letter]) for letter in b"etaoinshrdlcumwfgypbvkjxqz"]
    for left in [b" ", *latin]:
        merges |= {left + right: (left, right) for right in latin}
    latin += merges
    han = [chr(0x4E00 + index).encode() for index in range(5000)]
    for character in han:
        merges[character[:2]] = character[:1], character[1:2]
        merges[character] = character[:2], character[2:]
    while len(merges) < count:
        words = han if rng.random() < 0.25 else latin
        left, right = (words[int(len(words) * rng.random() ** 6)] for _ in range(2))
        word = left + right
        if len(word) <= LONGEST_TOKEN_BYTES and not right.startswith(b" ") and word not in merges:
            merges[word] = left, right
            words.append(word)
    return list(merges.values())


def add_vocabulary(writer: gguf.GGUFWriter, vocabulary: SyntheticVocabulary) -> None:
    hidden_bytes = [*range(33), *range(127, 161), 173]
    stand_ins = {byte: 256 + index for index, byte in enumerate(hidden_bytes)}

    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(stand_ins)

    begin, size = vocabulary.first_control, vocabulary.size
    padding, end = begin + 1, begin + 4
    named = {begin: "<|startoftext|>", padding: "<|endoftext|>", end: "<|role_end|>"}
    named |= {size - 33: "<role>", size - 32: "</role>"}
    merges = synthetic_merges(begin - 256)
    words = [bytes([byte]) for byte in range(256)] + [left + right for left, right in merges]
    controls = [named.get(token, f"<|reserved_{token}|>") for token in range(begin, size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(vocabulary.pretokenizer)
    writer.add_token_list([*map(spell, words), *controls])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(words) + [gguf.TokenType.CONTROL] * len(controls))
    writer.add_token_merges([f"{spell(left)} {spell(right)}" for left, right in merges])
    writer.add_bos_token_id(begin)
    writer.add_eos_token_id(end)
    writer.add_pad_token_id(padding)
    writer.add_add_bos_token(False)
    writer.add_add_eos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)
