"""This module defines the architecture `qwen4exp`."""

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.indexer import MAX_RATIO, IndexerSizes, select_by_mean_keys
from pipe.models.blocks.ngram_embedding import NgramEmbedding
from pipe.models.blocks.streams import GatedStreams
from pipe.models.model import Streams
from pipe.models.qwen35 import Qwen35
from pipe.program.ops import Activation, Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class Qwen4Exp(Qwen35):
    """Qwen3.8-Flash-Next adds sparse attention and n-grams to Qwen 3.5, with gated streams for its norms."""

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header, layers = self.header, self.layer_count
        self.delta_net.output_gate = Activation.SIGMOID
        self.streams = GatedStreams(header, self.epsilon)
        self.ngrams = None
        if header.has("ple.layers"):
            self.ngrams = NgramEmbedding(header, layers, self.streams.count, self.epsilon)
        key = "attention.compress_ratios"
        self.ratios = header.integers(key, layers, most=MAX_RATIO) if header.has(key) else [0] * layers
        if dense := [layer for layer in range(layers) if not (self.recurrent[layer] or self.ratios[layer])]:
            raise header.error(
                f"its converter left out the sparse attention: qwen4exp.{key} is 0 for layer {dense[0]}, so "
                "long texts would come out wrong. Give the indexer_compress_ratio of its config.json, "
                f"as in --override-kv qwen4exp.{key}=int:4"
            )

    def widths_before(self, layer: int) -> tuple[int, ...]:
        return (self.streams.count * self.width,)

    def layer(self, record: Recorder, index: int, streams: Streams) -> Streams:
        (hidden,) = streams
        if self.ngrams and self.ngrams.layer == index:
            hidden = self.ngrams(record, hidden)
        for name, block in (("attn", self.attend), ("ffn", self.feed_forward)):
            x, weights = self.streams.read(record, f"blk.{index}.hc_{name}", hidden)
            hidden = record.write_streams(hidden, block(record, index, x), weights)
        return (hidden,)

    def attend(self, record: Recorder, index: int, x: Value) -> Value:
        if self.recurrent[index]:
            return self.delta_net(record, index, x)
        ratio, rotation = self.ratios[index], self.attention.rotation
        assert rotation
        sizes = IndexerSizes.read(self.header, ratio, 2 * len(rotation.frequencies), ratio)
        selection = select_by_mean_keys(record, index, x, sizes, rotation, self.epsilon)
        return self.attention(record, index, x, (ratio, selection))

    def head(self, record: Recorder, streams: Streams) -> Value:
        return self.unembed(record, self.streams.read_last(record, "output_hc", streams[0]))

    def mtp_input(self, record: Recorder, hidden: Value) -> Value:
        return hidden

    def mtp_layer(self, record: Recorder, index: int, x: Value) -> tuple[Value, Value]:
        (hidden,) = self.layer(record, index, (x,))
        return hidden, self.streams.read_last(record, f"blk.{index}.nextn.hc_head", hidden)
