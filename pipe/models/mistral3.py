"""This module defines the architecture `mistral3`, for text only."""

from pipe.formats.checkpoint import Checkpoint
from pipe.models.llama import Llama
from pipe.program.ops import Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class Mistral3(Llama):
    """Mistral 3 is Llama, with attention that may sharpen at each multiple of the length it first learned."""

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header = self.header
        self.temperature_gain = header.positive_or_zero("attention.temperature_scale")
        original = header.count("rope.scaling.original_context_length", 0, least=0)
        self.temperature_step = original or header.count("context_length")

    def attend(self, record: Recorder, index: int, x: Value) -> Value:
        attention = self.attention
        queries, keys, values = attention.project(record, index, x)
        queries, keys = attention.rotate(record, queries), attention.rotate(record, keys)
        if self.temperature_gain:
            queries = record.position_scale(queries, self.temperature_gain, self.temperature_step, offset=0)
        return attention.attend(record, index, queries, keys, values)
