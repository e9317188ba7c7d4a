"""What every architecture provides, and how a range of its layers becomes a program."""

from abc import ABC, abstractmethod

from pipe.formats.checkpoint import Checkpoint
from pipe.models.header import Header
from pipe.models.rope import RopeOverrides
from pipe.program.ops import Value
from pipe.program.program import Program
from pipe.program.recorder import Recorder

MAX_LAYERS = 1024

Streams = tuple[Value, ...]


class Model(ABC):
    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        self.checkpoint = checkpoint
        self.header = Header(checkpoint)
        self.vocab_size = self.header.rows("token_embd.weight")
        self.layer_count = self.header.count("block_count", most=MAX_LAYERS)
        self.trained_context = self.header.count("context_length", most=1 << 31)
        self.width = self.header.count("embedding_length")
        self.epsilon = self.header.positive("attention.layer_norm_rms_epsilon")

    @property
    def stream_widths(self) -> tuple[int, ...]:
        """What passes from layer to layer, and so from stage to stage."""
        return (self.width,)

    def skips(self, tensor_name: str) -> bool:
        """Whether the tensor is known to play no part in the logits."""
        return False

    def embed(self, record: Recorder) -> Streams:
        return (record.embed("token_embd", self.vocab_size, self.width),)

    @abstractmethod
    def layer(self, record: Recorder, index: int, streams: Streams) -> Streams: ...

    def head(self, record: Recorder, streams: Streams) -> Value:
        x = record.norm(streams[0], "output_norm", self.epsilon)
        return record.linear(x, "output" if record.has("output") else "token_embd", self.vocab_size)

    def record(self, layers: range) -> Program:
        """The first layer brings the embedding with it, and the last one the head."""
        body = Recorder(self.checkpoint, self.stream_widths if layers.start else ())
        streams = body.inputs if layers.start else self.embed(body)
        for index in layers:
            streams = self.layer(body, index, streams)
        if layers.stop < self.layer_count:
            return Program(body.finish(streams), head=None)
        head = Recorder(self.checkpoint, self.stream_widths)
        return Program(body.finish(streams), head.finish([self.head(head, head.inputs)]))
