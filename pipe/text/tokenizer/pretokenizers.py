"""This module cuts text into words as each family of byte-level BPE vocabularies does.

No token spans two words.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain

import regex  # type: ignore[import-untyped, unused-ignore]


@dataclass(frozen=True)
class PreTokenizer:
    """A pre-tokenizer is one family's way to cut text into words."""

    # Each pattern cuts the previous one's words further; text between matches is a word too.
    patterns: tuple[str, ...]
    # A word that is in the vocabulary is one token, whether or not the merges lead there.
    whole_words: bool = False
    # What holds when the file has no add_bos_token.
    adds_bos: bool = False

    def split(self, text: str) -> Iterable[str]:
        """Returns the words lazily, so that a text that is too long costs no more than its start."""
        words: Iterable[str] = [text]
        for pattern in self.patterns:
            # Giving up the GIL for each match would mean waiting for it once per word.
            cut = partial(regex.compile(f"({pattern})", regex.VERSION1).splititer, concurrent=False)
            words = filter(None, chain.from_iterable(map(cut, words)))
        return words


# Spelled out because case-insensitive matching would also accept the long s.
_CONTRACTION = r"'(?:[dmstDMST]|[lL][lL]|[rvRV][eE])"
_WORD_LEAD = r"[^\p{L}\p{N}\r\n]?"
# A run of white space ends at its last line break, or else leaves one space to the next word.
_SPACES = r"\s*[\r\n]|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
# Counted from the right. The look-behind keeps a long number from being scanned once per group.
_THOUSANDS = r"(?<!\p{N})\p{N}{1,3}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{3}"
_GPT2 = r"'(?:[dmst]|ll|[rv]e)| ?(?:\p{L}+|\p{N}+|[^\p{L}\p{N}\s]+)|\s+(?!\S)|\s+"


def _gpt4_style(number: str, letters: str = r"\p{L}", after_symbols: str = r"[\r\n]*", word: str = "") -> str:
    symbols = rf" ?[^{letters}\p{{N}}\s]+{after_symbols}"
    return "|".join([_CONTRACTION, _WORD_LEAD + (word or f"[{letters}]+"), number, symbols, _SPACES])


def _cut_at_capitals(number: str, ending: str = "", *, after_symbols: str = r"\r\n/", less: str = "") -> str:
    """Returns a pattern that starts a new word at a capital.

    A letter without case counts as both. `less` is a class of letters that is left out.
    """
    upper, lower = (rf"[[\p{{L}}\p{{M}}]--[{other}{less}]]" for other in (r"\p{Ll}", r"\p{Lu}\p{Lt}"))
    words = [f"{_WORD_LEAD}{body}{ending}" for body in (f"{upper}*{lower}+", f"{upper}+{lower}*")]
    return "|".join([*words, number, rf" ?[^\p{{L}}\p{{N}}\s]+[{after_symbols}]*", _SPACES])


_ENDING = f"(?:{_CONTRACTION})?"
_KIMI = r"\p{Han}+|" + _cut_at_capitals(_THREE_DIGITS, _ENDING, after_symbols=r"\r\n", less=r"\p{Han}")
_GPT4 = (_gpt4_style(_THREE_DIGITS),)
_GPT4O = (_cut_at_capitals(_THREE_DIGITS, _ENDING),)
_ASIAN_SCRIPTS = r"[[\u0800-\u9fa5\uac00-\ud7ff]--\s]+"
# DeepSeek LLM's alphabet: the cased letters, less some blocks.
_DEEPSEEK_LETTER = (
    r"[[\p{Lu}\p{Ll}\p{Lt}\u0295]--[\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua78f-\ua7ff"
    r"\uab30-\uab6f\U00010570-\U000105bf\U00010d40-\U00010d8f\U00016e40-\U0001dfff]]"
)
_DEEPSEEK_PUNCTUATION = r"[!-/:-~\u2018-\u201f\u3001\u3002\uff01-\uff0f\uff1a-\uff5e]"
# The look-behind keeps a long run of spaces in mid-text from being scanned once per space.
_TRAILING_SPACES = r"(?<!\s)\s++\Z"
_DEEPSEEK_V3_WORD = (
    r"[[!-~]--[0-9A-Za-z]][A-Za-z]+|[^\p{L}\p{P}\p{S}\r\n]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)
_HAN_AND_KANA = r"[\u3040-\u30ff\u4e00-\u9fa5]+"
# Hangul, punctuation and Bopomofo.
_YOUTU_SCRIPTS = (
    r"[\u3131-\u318e\uac00-\ud7a3]+|"
    r"[\u2014\u2018\u2019\u201c\u201d\u2026\u3001-\u303f\ufe30-\ufe4f\uff01\uff0c\uff1a\uff1b]+|"
    r"[\u3105-\u312f]+|" + _HAN_AND_KANA
)
_BLOOM_WORD = r" ?[^\s()|.,!?\u060c\u06d4\u0964\u2026\u3001\u3002\uff0c]+"

_FAMILIES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^|~]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^`|~]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": PreTokenizer(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        _GPT4, whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_GPT4),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _gpt4_style(r"\p{N}+")), whole_words=True),
    "k2-horizon": PreTokenizer((_gpt4_style(_THREE_DIGITS, word=r"[\p{L}\p{M}\u200c\u200d]+"),)),
    "glm4 glm5": PreTokenizer(_GPT4, whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_gpt4_style(_DIGIT),)),
    "seed-coder": PreTokenizer((_gpt4_style(_DIGIT, after_symbols=""),)),
    "ufakzeka": PreTokenizer((_gpt4_style(_DIGIT).removeprefix(f"{_CONTRACTION}|"),)),
    "laguna": PreTokenizer((r"\n+", _gpt4_style(_DIGIT))),
    "exaone-moe": PreTokenizer(
        (_gpt4_style(_DIGIT, after_symbols=r"[\r\n/]?", word=r"\p{L}(?:[\p{L}\p{M}]++| \p{L})*+"),)
    ),
    "qwen35": PreTokenizer((_gpt4_style(_DIGIT, letters=r"\p{L}\p{M}"),)),
    "tekken pixtral": PreTokenizer((_cut_at_capitals(_DIGIT),), whole_words=True, adds_bos=True),
    "tekken-num3": PreTokenizer((_cut_at_capitals(_THOUSANDS),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer(_GPT4O),
    "inkling2": PreTokenizer(_GPT4O, whole_words=True),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _cut_at_capitals(_DIGIT, _ENDING)), whole_words=True),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM_WORD,)),
    "viking": PreTokenizer((_BLOOM_WORD, _DIGIT)),
    "kimi-k2": PreTokenizer((_KIMI,), whole_words=True),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_SCRIPTS, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTER}+",
            rf"\s?{_DEEPSEEK_PUNCTUATION}+",
            _TRAILING_SPACES,
            _ASIAN_SCRIPTS,
            r"\p{N}+",
        )
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(
        (_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3_WORD)
    ),
}

PRETOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}

# A token and its id, by which a well-known vocabulary tells its pre-tokenizer where the file names none.
IDENTIFYING_TOKENS = (
    ("llama-bpe", ("<|eot_id|>", 128009)),
    ("llama4", ("<|eot|>", 200008)),
    ("gpt-4o", ("<|return|>", 200002)),
    ("qwen2", ("<|im_end|>", 151645)),
    ("qwen35", ("<|im_end|>", 248046)),
    ("tekken", ("[AVAILABLE_TOOLS]", 5)),
)
