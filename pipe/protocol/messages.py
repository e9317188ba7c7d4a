"""These are all the messages that cross a link, and their encoding.

    coordinator -> first stage     MicroBatch
    stage -> next stage            MicroBatch, BatchFailed, PipelineFailed
    last stage -> coordinator      BatchResult, BatchSkipped, BatchFailed, PipelineFailed

A header is one byte for the message's kind, and then its fields as a MessagePack list. A field that holds
matrices comes last, and travels beside the header. Instants are time.monotonic() on the host that took them.
"""

from collections.abc import Sequence
from functools import lru_cache
from types import GenericAlias
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec
import numpy as np

from pipe.errors import InputError
from pipe.program.batch import Chunk, StateCopy
from pipe.protocol.parking import TransferReport, Transfers
from pipe.protocol.request import PromptToken
from pipe.settings.sampling import SamplingParams
from pipe.transport.link import MalformedMessage, Matrix, Receiver, Sender

NO_TOKEN = -1  # sampled when every token is ruled out
MAX_CAUSE_CHARACTERS = 900


class StageTimes(NamedTuple):
    """These are the times of one micro-batch in one stage."""

    arrived: float
    started: float
    ended: float
    busy: float  # seconds in the back end and the sampler
    pool_busy: float  # seconds that the pool computed for it
    stalled: float  # seconds that the host's workers waited for the disk meanwhile


class BatchTiming(NamedTuple):
    """The coordinator makes this record of a micro-batch's round trip from the times that come back."""

    sent: float
    returned: float
    prompt_tokens: int
    decode_tokens: int  # drafts included
    stages: Sequence[StageTimes]


class SampleRequest(NamedTuple):
    """This asks the last stage for the token that follows one row of a micro-batch."""

    row: int
    position: int  # of the new token
    sampling: bytes  # from `pack_sampling`
    recent: list[int]  # the tokens that penalties apply to
    banned: list[int]  # unless the mask allows nothing else
    logprobs: int | None
    biases: Sequence[tuple[int, float]] = ()
    mask: bytes | None = None  # one bit for each token that is allowed


class Sample(NamedTuple):
    """A sample is the token that the last stage chose for a `SampleRequest`."""

    token: int
    logprob: float | None
    top_logprobs: list[tuple[int, float]]


class PromptLogprobRequest(NamedTuple):
    """This asks the last stage how likely some tokens of a prompt were."""

    first_row: int
    tokens: list[int]  # the one that follows each row
    logprobs: int
    distributions: bool = False


class MicroBatch(NamedTuple):
    """A micro-batch is the work that passes from the coordinator through every stage."""

    chunks: Sequence[Chunk]
    copies: Sequence[StateCopy] = ()  # to be made first, in this order
    sample_requests: Sequence[SampleRequest] = ()
    prompt_logprob_requests: Sequence[PromptLogprobRequest] = ()
    follows: bool = False  # this and the one before it hold one chunk each, and this goes on from that
    rejected_before: int = 0  # so many micro-batches just before this one hold only rejected drafts
    skipped: bool = False  # a stage found that its drafts are rejected, so only its copies are made
    transfers: Transfers | None = None  # made before the copies, and perhaps all that there is to do
    drafts_wanted: Sequence[int] = ()  # from the MTP head, at most so many after each chunk
    report: TransferReport | None = None  # of the stages so far
    times: Sequence[StageTimes] = ()  # of the stages so far
    streams: Sequence[Matrix] = ()  # the hidden states from the stage before


class DraftChain(NamedTuple):
    """This holds the MTP head's guesses of what follows the last token that a chunk has led to."""

    chunk: int
    position: int  # of the first
    tokens: list[int]
    confidences: list[float]  # for each, the head's probability of its likeliest token


class BatchResult(NamedTuple):
    """This answers a micro-batch's requests, in their order. None stands for logits that are not numbers."""

    samples: Sequence[Sample | None]
    prompt_logprobs: Sequence[Sequence[PromptToken | None]] = ()
    non_finite_chunks: Sequence[int] = ()  # whose hidden states are not numbers
    times: Sequence[StageTimes] = ()
    report: TransferReport | None = None
    chains: Sequence[DraftChain] = ()
    draft_seconds: float = 0.0  # that the last stage spent on those


class BatchSkipped(NamedTuple):
    """This stands for the result of a micro-batch that has no chunk, or whose drafts were rejected."""

    times: Sequence[StageTimes]
    report: TransferReport | None = None


class BatchFailed(NamedTuple):
    """This takes the place of a micro-batch whose weights could not be read. Only its requests fail."""

    cause: str  # from `fit_cause`


class PipelineFailed(NamedTuple):
    """This is a worker's last message, which each stage passes on before it stops too."""

    cause: str  # from `fit_cause`


BatchOutcome = BatchResult | BatchSkipped | BatchFailed
Message = MicroBatch | BatchOutcome | PipelineFailed


class _Layout:
    """This says which fields of one kind of message go into its header, and how they are read back."""

    def __init__(self, kind: Any) -> None:
        hints = list(get_type_hints(kind).values())
        fields = [hint for hint in hints if hint != Sequence[Matrix]]
        self.kind, self.fields, self.has_matrices = kind, len(fields), len(fields) < len(hints)
        self.decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(GenericAlias(tuple, (*fields,)))


_LAYOUTS = {bytes([number]): _Layout(kind) for number, kind in enumerate(get_args(Message))}
_TAGS = {layout.kind: tag for tag, layout in _LAYOUTS.items()}
_pack = msgspec.msgpack.Encoder(enc_hook=np.generic.item).encode


def encode(message: Message) -> tuple[bytes, Sequence[Matrix]]:
    """Returns a message's header and its matrices."""
    layout = _LAYOUTS[tag := _TAGS[type(message)]]
    matrices: Any = message[-1] if layout.has_matrices else ()
    return tag + _pack(message[: layout.fields]), matrices


def decode(header: bytes, matrices: Sequence[Matrix]) -> Message:
    """Returns the message that `encode` was given. Raises MalformedMessage unless each field has its type."""
    if not (layout := _LAYOUTS.get(header[:1])):
        raise MalformedMessage(f"it is of no known kind: {header[:16]!r}")
    name = layout.kind.__name__
    if matrices and not layout.has_matrices:
        raise MalformedMessage(f"{name} has {len(matrices)} matrices, not 0")
    try:
        fields = layout.decoder.decode(header[1:])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise MalformedMessage(f"{name}: {error}") from error
    return layout.kind(*fields, *([matrices] if layout.has_matrices else ()))


def send(link: Sender, message: Message) -> None:
    link.send(*encode(message))


def receive(link: Receiver) -> Message:
    return decode(*link.receive())


def unexpected(message: Message) -> MalformedMessage:
    """Returns the error for a message of a kind that its link does not carry."""
    return MalformedMessage(f"this link carries no {type(message).__name__}")


def fit_cause(text: str) -> str:
    """Returns the cause of a failure as text that fits any slot. A path may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()[:MAX_CAUSE_CHARACTERS]


def pack_sampling(sampling: SamplingParams) -> bytes:
    """Encodes a request's settings once, as every stage passes them on with every token. It needs a seed."""
    return _pack(vars(sampling))


@lru_cache(maxsize=1024)
def unpack_sampling(packed: bytes) -> SamplingParams:
    try:
        return SamplingParams(**msgspec.msgpack.decode(packed))
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError, InputError) as error:
        raise MalformedMessage(f"its sampling settings are wrong: {error}") from error
