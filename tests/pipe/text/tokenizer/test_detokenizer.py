import random

import pytest

from pipe.errors import InputError
from pipe.text.tokenizer.detokenizer import TextStream


def byte_tokens(data):
    return [3 + byte for byte in data]


def run(stream, tokens):
    return [*map(stream.push, tokens), stream.flush()]


def test_a_character_comes_whole(spm):
    assert run(TextStream(spm), byte_tokens("a😀".encode())) == ["a", "", "", "", "😀", ""]


def test_broken_characters_are_replaced(spm):
    assert run(TextStream(spm), byte_tokens(b"\xffa\xe4\xb8")) == ["\ufffd", "a", "", "", "\ufffd"]


def test_a_partial_stop_string_is_held_no_longer_than_needed(spm):
    stream = TextStream(spm, ["aab", ""])
    assert run(stream, byte_tokens(b"xaaacaa")) == ["x", "", "", "a", "aac", "", "", "aa"]
    assert not stream.stopped


def test_nothing_follows_a_stop_string(spm):
    stream = TextStream(spm, ["é!"])
    assert "".join(run(stream, byte_tokens("éaé!more".encode()))) == "éa"
    assert stream.stopped


def test_one_string_is_one_stop_string(spm):
    assert "".join(run(TextStream(spm, "bc"), byte_tokens(b"acbc"))) == "ac"


def test_random_streams_add_up_to_the_text(spm):
    generator = random.Random(0)
    choices = [*spm.encode("the at tea heat é"), *byte_tokens(b"the a"), spm.bos]
    outcomes = set()
    for _ in range(1000):
        tokens = generator.choices(choices, k=generator.randrange(16))
        stops = ["".join(generator.choices("the aé", k=generator.randint(1, 4))) for _ in range(2)]
        for count in range(len(tokens) + 1):
            text = spm.decode(tokens[:count])
            if starts := [text.index(stop) for stop in stops if stop in text]:
                text = text[: min(starts)]
                break
        stream = TextStream(spm, stops)
        assert ("".join(run(stream, tokens)), bool(stream.stopped)) == (text, bool(starts))
        outcomes.add(bool(stream.stopped))
    assert outcomes == {True, False}


def test_only_the_space_prefix_is_stripped(spm, hub_model):
    tokens = spm.encode(" the end", add_bos=True)
    assert "".join(run(TextStream(spm), tokens)) == "  the end"
    assert "".join(run(TextStream(spm, strip_space_prefix=True), tokens)) == " the end"
    _, bpe, _ = hub_model
    assert "".join(run(TextStream(bpe, strip_space_prefix=True), bpe.encode(" the"))) == " the"


@pytest.mark.parametrize(("stops", "message"), [(["a"] * 65, "limit is 64"), (["a" * 257], "limit is 256")])
def test_limits(spm, stops, message):
    with pytest.raises(InputError, match=message):
        TextStream(spm, stops)
