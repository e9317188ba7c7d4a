import gc
import math

import pytest

import launch
from pipe.backends.cpu.backend import CpuBackend
from pipe.experts.cache import ExpertCache
from pipe.formats.gguf.reader import open_gguf
from tests.support.models.random_weights import random_moe

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4,"


@pytest.fixture(scope="module")
def pipeline(smol):
    with launch.start(smol, devices="cpu,cpu", runtime="local", context=256, parallel=2) as pipeline:
        yield pipeline


def test_chat(pipeline):
    answer = pipeline.chat(QUESTION, temperature=0)
    pieces = list(answer)
    assert len(pieces) > 1
    assert "".join(pieces) == answer.text and "Paris" in answer.text
    assert list(answer) == pieces
    assert (answer.finish_reason, answer.tokens[-1]) == ("stop", 2)
    assert len(answer.logprobs) == len(answer.tokens)
    assert all(-math.inf < logprob < 0 for logprob in answer.logprobs)
    assert len(pipeline.plan.stages) == 2


def test_a_begun_answer_goes_on(pipeline):
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": COUNTING}]
    assert pipeline.chat(messages, max_tokens=6, temperature=0).text == " 5, 6,"


def test_ids_continue_where_text_left_off(pipeline):
    whole = pipeline.generate([33, 28, 216, 34, 28], max_tokens=4, temperature=0)
    assert whole.text == pipeline.generate("1, 2,", max_tokens=4, temperature=0).text
    assert (len(whole.tokens), whole.finish_reason) == (4, "length")


def test_a_stop_string_ends_generation_unread(pipeline):
    answer = pipeline.generate(COUNTING, stop=", 7", temperature=0)
    assert (answer.text, answer.finish_reason, len(answer.tokens)) == (" 5, 6", "stop", 8)


def test_text_held_for_a_stop_string_comes_out_at_the_end(pipeline):
    assert pipeline.generate(COUNTING, stop=", 7", max_tokens=6, temperature=0).text == " 5, 6,"


def test_seeds(pipeline):
    first, again, other = (
        pipeline.generate("Once", max_tokens=8, temperature=2, seed=seed).tokens for seed in (1, 1, 2)
    )
    assert first == again != other


def test_cancel_keeps_the_text_so_far(pipeline):
    answer = pipeline.generate(COUNTING, temperature=0, ignore_eos=True)
    first = next(iter(answer))
    answer.cancel()
    assert answer.finish_reason == "cancelled" and answer.text.startswith(first)


def test_bad_input_raises_at_the_call(pipeline):
    with pytest.raises(launch.InputError, match="context of 256"):
        pipeline.generate("word " * 300)
    with pytest.raises(launch.InputError, match="token id"):
        pipeline.generate([49152])
    with pytest.raises(launch.InputError, match="no role"):
        pipeline.chat(["Hi"])
    with pytest.raises(TypeError, match="temprature"):
        pipeline.generate("Hi", temprature=0)
    with pytest.raises(launch.InputError, match="no such file"):
        launch.start("absent.gguf")


def test_closing_fails_what_is_under_way(smol):
    pipeline = launch.start(smol, context=1024, threads=1)
    answer = pipeline.generate(COUNTING, ignore_eos=True)
    pipeline.close()
    pipeline.close()
    with pytest.raises(launch.PipelineError, match="closed"):
        list(answer)
    with pytest.raises(launch.PipelineError, match="closed"):
        pipeline.generate(COUNTING)


def holders_of_weights():
    return {id(each) for each in gc.get_objects() if type(each) in (CpuBackend, ExpertCache)}


def test_closing_frees_the_weights_at_once(smol, tmp_path, request):
    """The next model's plan must find that memory free, though the pipeline and an answer are still held."""
    metadata, path = open_gguf(smol).metadata, tmp_path / "moe.gguf"
    vocabulary = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    random_moe(path, vocab=len(metadata["tokenizer.ggml.tokens"]), other_keys=vocabulary)
    gc.disable()
    request.addfinalizer(gc.enable)
    others = holders_of_weights()
    settings = {"devices": "cpu,cpu", "runtime": "local", "experts": "pool", "draft": str(path)}
    with launch.start(path, context=256, **settings) as pipeline:
        answer = pipeline.generate("Hi", max_tokens=4, ignore_eos=True)
        assert len(answer.tokens) == 4 and len(holders_of_weights() - others) >= 4
    assert not holders_of_weights() - others
