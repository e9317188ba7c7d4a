"""This module says what every architecture provides, and how a range of its layers becomes a program."""

from abc import ABC, abstractmethod
from functools import cached_property

from pipe.formats.checkpoint import Checkpoint
from pipe.models.header import ModelHeader
from pipe.models.rope import read_scaling, read_trained_context
from pipe.program.ops import Value
from pipe.program.program import Program
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides

MAX_LAYERS = 1024

Streams = tuple[Value, ...]


def is_mtp_block(checkpoint: Checkpoint, block: int) -> bool:
    return f"blk.{block}.nextn.eh_proj.weight" in checkpoint.tensors


class Model(ABC):
    """A model is one architecture with a checkpoint's settings. It records its layers as ops."""

    has_mtp = False  # whether the architecture's MTP head can be run

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        self.checkpoint, self.rope = checkpoint, rope
        self.header = ModelHeader(checkpoint)
        self.vocab_size = self.header.rows("token_embd.weight")
        blocks = self.header.count("block_count", most=MAX_LAYERS)
        # The last blocks may be MTP heads, which the logits do not depend on.
        self.layer_count = blocks - self.count_mtp_blocks(blocks)
        self._mtp_prefixes = tuple(f"blk.{block}." for block in range(self.layer_count, blocks))
        self.trained_context = read_trained_context(self.header, rope)
        self.rope_scaling = read_scaling(self.header, rope)
        self.width = self.header.count("embedding_length")
        self.epsilon = self.header.positive("attention.layer_norm_rms_epsilon")
        if not self.header.flag("attention.causal", True):
            raise self.header.error("its attention is not causal, so it embeds text and cannot continue it")
        if key := next((key for key in checkpoint.metadata if key.startswith("prism.hadamard.")), None):
            raise self.header.error(f"it has {key}: Prism's rotated weights are not supported")

    def count_mtp_blocks(self, blocks: int) -> int:
        return self.header.count("nextn_predict_layers", 0, least=0, most=blocks - 1)

    def widths_before(self, layer: int) -> tuple[int, ...]:
        """Returns the widths of the streams that a layer takes from the one before it.

        The head counts as one more layer.
        """
        return (self.width,)

    @cached_property
    def stream_widths(self) -> tuple[int, ...]:
        """Returns the widest streams that pass from stage to stage."""
        return max(map(self.widths_before, range(1, self.layer_count + 1)), key=sum)

    def skips(self, tensor_name: str) -> bool:
        """Says whether the tensor is known to play no part in the logits."""
        return tensor_name.startswith(self._mtp_prefixes)

    def embed(self, record: Recorder) -> Streams:
        """Returns the first streams. Where there are several residual ones, each starts as the embedding."""
        row = record.embed("token_embd", self.vocab_size, self.width)
        return (record.repeat(row, self.widths_before(0)[0] // self.width),)

    @abstractmethod
    def layer(self, record: Recorder, index: int, streams: Streams) -> Streams: ...

    def head(self, record: Recorder, streams: Streams) -> Value:
        return self.unembed(record, record.norm(streams[0], "output_norm", self.epsilon))

    def unembed(self, record: Recorder, x: Value) -> Value:
        return record.linear(x, "output" if record.has("output") else "token_embd", self.vocab_size)

    def mtp_input(self, record: Recorder, hidden: Value) -> Value:
        """Returns what the MTP head reads of the last layer's output."""
        return record.norm(hidden, "output_norm", self.epsilon)

    def mtp_layer(self, record: Recorder, index: int, x: Value) -> tuple[Value, Value]:
        """Returns what the MTP head reads for its next draft, and what goes into the output matrix."""
        (hidden,) = self.layer(record, index, (x,))
        return (hidden := self.mtp_norm(record, index, hidden)), hidden

    def mtp_norm(self, record: Recorder, index: int, x: Value) -> Value:
        names = f"blk.{index}.nextn.shared_head_norm", f"blk.{index}.layer_output_norm"
        return record.norm(x, next(filter(record.has, names), "output_norm"), self.epsilon)

    def record(self, layers: range) -> Program:
        """Returns the program of these layers.

        The first layer brings the embedding with it, and the last one the head.
        """
        body = Recorder(self.checkpoint, self.widths_before(layers.start) if layers.start else ())
        streams = body.inputs if layers.start else self.embed(body)
        for index in layers:
            streams = self.layer(body, index, streams)
        if layers.stop < self.layer_count:
            return Program(body.finish(streams), head=None)
        head = Recorder(self.checkpoint, self.widths_before(self.layer_count))
        return Program(body.finish(streams), head.finish([self.head(head, head.inputs)]))
