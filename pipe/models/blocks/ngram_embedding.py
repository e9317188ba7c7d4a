"""This module defines the per-layer embedding (PLE) of hashed n-grams."""

from pipe.models.blocks.delta import MAX_CONVOLUTION_TAPS
from pipe.models.header import ModelHeader
from pipe.program.batch import TOKENS_BEFORE
from pipe.program.ngrams import NgramHash
from pipe.program.ops import Value
from pipe.program.recorder import Recorder

MAX_NGRAM_HEADS = 256
_TABLE = "per_layer_token_embd"


class NgramEmbedding:
    """This adds rows of a huge table to each residual stream, as far as their keys match the stream."""

    def __init__(self, header: ModelHeader, layers: int, streams: int, epsilon: float) -> None:
        self.layer = header.count("ple.layers", least=0, most=layers - 1)
        if not header.has_tensor(f"{_TABLE}.weight"):
            raise header.error(
                f"it lacks {_TABLE}.weight, as after a conversion with --no-ple. pipe needs a model that "
                "includes its n-grams; they stay on disk anyway"
            )
        self.streams, self.epsilon = streams, epsilon
        self.taps = header.count("ple.conv_kernel", least=2, most=MAX_CONVOLUTION_TAPS)
        self.size = header.count("ple.ngram_size", least=2, most=TOKENS_BEFORE + 1)
        heads = (self.size - 1) * header.count("ple.heads_per_ngram", most=MAX_NGRAM_HEADS)
        self.shape = header.rows(f"{_TABLE}.weight"), header.count("embedding_length_per_layer_input")
        multipliers = header.integers("ple.layer_multipliers", self.size)
        sizes, offsets = (header.integers(f"ple.head_{key}", heads) for key in ("vocab_sizes", "offsets"))
        if not all(0 < size <= self.shape[0] - offset for size, offset in zip(sizes, offsets, strict=True)):
            raise header.error(
                f"ple.head_offsets and ple.head_vocab_sizes name rows that {_TABLE}.weight does not have"
            )
        eos = header.count("ple.eos_token_id", least=0)
        self.hash = NgramHash(tuple(multipliers), tuple(sizes), tuple(offsets), eos)

    def __call__(self, record: Recorder, streams: Value) -> Value:
        def norm(x: Value, part: str) -> Value:
            return record.norm_streams(x, f"{name}_norm_{part}", self.epsilon, self.streams)

        name, rows = f"blk.{self.layer}.ple", record.embed(_TABLE, *self.shape, self.hash)
        keys = record.linear(rows, f"{name}_key", streams.width)
        value = record.linear(rows, f"{name}_value", streams.width // self.streams)
        matches = record.root_dot(norm(keys, "key"), norm(streams, "query"), self.streams)
        gated = record.gate(record.repeat(value, self.streams), matches)
        local = record.convolve(norm(gated, "conv"), f"{name}_conv1d", self.taps, dilation=self.size)
        return record.add(streams, record.add(gated, local))
