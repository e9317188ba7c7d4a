"""Messages survive their encoding, malformed ones are refused, and the largest fit their links."""

import random
from typing import get_args

import numpy as np
import pytest
from msgspec import msgpack

from pipe.program.batch import FULL, RECURRENT, TOKENS_BEFORE, WINDOWED, Capacity, Chunk, StateCopy
from pipe.protocol import parking, sizes
from pipe.protocol.messages import (
    BatchFailed,
    BatchResult,
    BatchSkipped,
    DraftChain,
    Message,
    MicroBatch,
    PipelineFailed,
    PromptLogprobRequest,
    Sample,
    SampleRequest,
    StageTimes,
    decode,
    encode,
    fit_cause,
    pack_sampling,
    unpack_sampling,
)
from pipe.protocol.parking import BlockTransfer, TransferReport, Transfers
from pipe.protocol.request import PromptToken
from pipe.settings.sampling import SamplingParams
from pipe.transport.link import MalformedMessage

ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)
TIMES = StageTimes(0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
LARGE = 2**31 - 1
PAIR = (LARGE, -0.1)
SAMPLING = pack_sampling(SamplingParams(top_k=LARGE, repeat_last_n=-1, seed=2**64 - 1))
KEY = bytes(parking.MAX_KEY_BYTES)
MOVE = BlockTransfer(KEY, LARGE)
MOST_TRANSFERS = Transfers(
    [MOVE] * parking.MAX_PARKS,
    [MOVE] * parking.MAX_SAVES,
    *[[each] * parking.MAX_RESTORES for each in (MOVE, KEY)],
)
LONGEST_REPORT = TransferReport(
    LARGE,
    LARGE,
    [KEY] * parking.MAX_RESTORES,
    True,
    [KEY] * parking.MAX_LISTED,
    fit_cause("\U0001f600" * 1000),
)
EXAMPLES = [
    MicroBatch(
        [Chunk([1, 2], 3, {FULL: [4], WINDOWED: [-1, 5]}, [7, 8, 9]), Chunk([6], 0, {FULL: [7]}, [])],
        [StateCopy(RECURRENT, 0, 1)],
        [
            SampleRequest(1, 5, SAMPLING, [1], [2], 3, [(4, -np.inf), (5, 1.0)], b"\xff"),
            SampleRequest(2, 1, SAMPLING, [], [], None, [], None),
        ],
        [PromptLogprobRequest(0, [2], 1)],
        True,
        2,
        False,
        Transfers([MOVE], [MOVE], [MOVE], [KEY], True, False),
        [3, 0],
        TransferReport(1, 2, [KEY], True, [KEY], "full"),
        [TIMES],
        [ROWS, -ROWS],
    ),
    BatchResult(
        [Sample(1, -0.5, [PAIR, PAIR]), None, Sample(2, None, [])],
        [[None], [PromptToken(-1.0, [PAIR]), None]],
        [1],
        [TIMES, TIMES],
        None,
        [DraftChain(1, 7, [4, 5], [0.5, 0.25])],
        0.125,
    ),
    BatchResult([None], [], [], [], chains=[]),
    BatchResult([Sample(1, -0.5, [PAIR] * 2), Sample(2, None, [])] * 3, [], [], [TIMES] * 5, chains=[]),
    BatchSkipped([TIMES]),
    BatchFailed("bad sector"),
    PipelineFailed("stage 0 died"),
]
each_example = pytest.mark.parametrize("message", EXAMPLES, ids=lambda message: type(message).__name__)


def test_every_kind_has_an_example():
    assert {type(message) for message in EXAMPLES} == set(get_args(Message))


@each_example
def test_a_message_comes_back_with_the_same_values_and_types(message):
    assert repr(decode(*encode(message))) == repr(message)


def with_one_value_replaced(plain, other):
    yield other
    if isinstance(plain, list | dict):
        for key in range(len(plain)) if isinstance(plain, list) else plain:
            for replaced in with_one_value_replaced(plain[key], other):
                changed = plain.copy()
                changed[key] = replaced
                yield changed


@each_example
@pytest.mark.parametrize("other", [msgpack.Ext(1, b""), [[[[["deep"]]]]], {"a": "b"}])
def test_a_value_of_another_type_is_refused_wherever_it_stands(message, other):
    header, matrices = encode(message)
    for changed in with_one_value_replaced(msgpack.decode(header[1:]), other):
        with pytest.raises(MalformedMessage):
            decode(header[:1] + msgpack.encode(changed), matrices)


@each_example
def test_damaged_bytes_give_a_message_or_its_own_error(message):
    rng, (header, matrices), refused = random.Random(0), encode(message), 0
    for _ in range(500):
        damaged = bytearray(header)
        damaged[rng.randrange(len(header))] = rng.randrange(256)
        try:
            assert type(decode(bytes(damaged), matrices)) is type(message) or damaged[0] != header[0]
        except MalformedMessage:
            refused += 1
    assert refused > 50


def test_numpy_numbers_cross_as_plain_ones():
    sent = BatchResult([Sample(np.int64(3), np.float32(-0.5), [(np.int32(3), np.float64(-0.5))])], [], [], [])
    assert repr(decode(*encode(sent)).samples) == repr([Sample(3, -0.5, [(3, -0.5)])])


def tag(message):
    return encode(message)[0][:1]


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b"\xc1", "no known kind"),
        (b"", "no known kind"),
        (tag(BatchFailed("")), "BatchFailed: .*truncated"),
        (tag(BatchFailed("")) + msgpack.encode([]), "BatchFailed: .*length 1"),
        (encode(BatchSkipped([[0.5]]))[0], "BatchSkipped: .*length 6"),
        (encode(MicroBatch([Chunk(["a"], 0, {})]))[0], "MicroBatch: Expected `int`, got `str`"),
    ],
)
def test_a_refusal_names_its_cause(header, cause):
    with pytest.raises(MalformedMessage, match=cause):
        decode(header, [])


def test_matrices_are_refused_beside_a_message_that_has_none():
    with pytest.raises(MalformedMessage, match="BatchFailed has 1 matrices, not 0"):
        decode(encode(BatchFailed(""))[0], [ROWS])


@pytest.mark.parametrize("packed", [b"\xc1", *map(msgpack.encode, [[], {"top_k": "a"}, {"colour": 1}])])
def test_wrong_sampling_settings_are_refused(packed):
    with pytest.raises(MalformedMessage):
        unpack_sampling(packed)


def random_shape(rng):
    stages, parallel = rng.choice([1, 2, 64]), rng.choice([1, 3, 64])
    capacity = Capacity(rng.choice([1, 16, 512]), 16, rng.choice([1, 40, 600]), parallel)
    vocab_size = rng.choice([10, 250_000])
    links = sizes.size_links(stages, stages, [1], capacity, parallel, vocab_size)
    return stages, capacity, vocab_size, links


@pytest.mark.parametrize("seed", range(30))
def test_a_micro_batch_is_no_larger_than_the_scheduler_counts(seed):
    rng = random.Random(seed)
    stages, capacity, vocab_size, links = random_shape(rng)
    count = min(capacity.sequences, capacity.micro_batch_tokens)
    tokens, table = [LARGE] * (capacity.micro_batch_tokens // count), [LARGE] * capacity.kv_blocks
    recent = [LARGE] * rng.choice([0, 64, sizes.MAX_PENALTY_WINDOW])
    banned = [LARGE] * rng.choice([0, sizes.MAX_BANNED_TOKENS])
    biases = [PAIR] * rng.choice([0, sizes.MAX_BIASES])
    mask = bytes(rng.choice([0, sizes.mask_bytes(vocab_size)]))
    before = [LARGE] * TOKENS_BEFORE
    batch = MicroBatch(
        [Chunk(tokens, LARGE, {FULL: table, WINDOWED: table, RECURRENT: [LARGE]}, before)] * count,
        [StateCopy(group, LARGE, LARGE) for group in (FULL, WINDOWED, RECURRENT, RECURRENT)] * count,
        [SampleRequest(LARGE, LARGE, SAMPLING, recent, banned, LARGE, biases, mask)] * count,
        [PromptLogprobRequest(LARGE, tokens, LARGE)] * count,
        rejected_before=LARGE,
        transfers=MOST_TRANSFERS,
        report=LONGEST_REPORT._replace(listed=[]),
        times=[TIMES] * stages,
    )
    each = sizes.sample_request_bytes(len(recent) + len(banned), len(biases), len(mask))
    each += len(table) * sizes.TABLE_BYTES_PER_BLOCK
    common = links[0].header_bytes - sizes.room_for_sequences(links[0], capacity)
    assert len(encode(batch)[0]) <= common + count * each


@pytest.mark.parametrize("seed", range(15))
def test_the_largest_result_fits_its_link(seed):
    stages, capacity, _, links = random_shape(random.Random(seed))
    count = min(capacity.sequences, capacity.micro_batch_tokens)
    result = BatchResult(
        [Sample(*PAIR, [PAIR] * sizes.MAX_TOP_LOGPROBS)] * count,
        [[PromptToken(-0.1, [PAIR] * sizes.MAX_PROMPT_LOGPROBS)] * (capacity.micro_batch_tokens // count)]
        * count,
        list(range(count)),
        [TIMES] * stages,
        LONGEST_REPORT,
        [DraftChain(count, LARGE, [LARGE] * sizes.MAX_CHAIN, [0.1] * sizes.MAX_CHAIN)] * count,
    )
    assert 0.9 * links[-1].header_bytes - 8192 < len(encode(result)[0]) <= links[-1].header_bytes


def test_any_cause_fits_the_smallest_link():
    cause = fit_cause("\udcff" + "\U0001f600" * 10_000)
    assert cause.startswith("\\udcff")
    assert len(encode(PipelineFailed(cause))[0]) <= min(
        link.header_bytes for link in sizes.size_links(1, 1, [1], Capacity(1, 1, 1), 1, 1)
    )
