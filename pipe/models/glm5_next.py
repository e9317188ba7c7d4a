"""This module defines the architecture `glm5-next`."""

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.attention import MAX_HEAD_DIM
from pipe.models.blocks.delta import Kda
from pipe.models.blocks.indexer import MAX_RATIO, IndexerSizes, select_by_weighted_keys
from pipe.models.blocks.mlp import SIGMOID, DenseThenMoe
from pipe.models.blocks.streams import SinkhornStreams
from pipe.models.model import Model, Streams, is_mtp_block
from pipe.program.ops import Activation, KvCache, Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class Glm5Next(Model):
    """GLM-5.3-Flash has mostly KDA layers, some of sparse latent attention without RoPE, and mHC.

    The streams are the residual ones, and any selection that a later layer reuses.
    """

    has_mtp = True

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header, layers = self.header, self.layer_count
        self.streams = SinkhornStreams(header, self.epsilon)
        self.mlp = DenseThenMoe(header, layers, SIGMOID, Activation.CAPPED_SILU)
        self.kda = Kda(header, self.epsilon, low_rank=True)
        self.attends = [bool(heads) for heads in header.integers("attention.head_count_kv", layers)]
        header.count("rope.dimension_count", 0, least=0, most=0)
        self.query_rank = header.count("attention.q_lora_rank")
        self.rank = header.count("attention.kv_lora_rank", most=MAX_HEAD_DIM)
        self.key_dim, self.value_dim = (
            header.count(f"attention.{part}_length_mla") for part in ("key", "value")
        )

        ratio = header.count("attention.indexer.kpool", most=MAX_RATIO)
        self.indexer = IndexerSizes.read(header, ratio, 0, ratio)
        self.indexer_epsilon = header.positive("attention.layer_norm_epsilon", 1e-6)
        if not header.flag("attention.indexer.kpool_select_tail", True):
            raise header.error(
                "attention.indexer.kpool_select_tail is false, so its first tokens see nothing"
            )
        key = "attention.indexer.types"
        listed = layers - is_mtp_block(checkpoint, layers - 1)
        self.selects = [*(header.flags(key, listed) if header.has(key) else ()), *[True] * layers][:layers]
        if self._reuses_selection(0):
            raise header.error(f"by {key}, its first attention reuses a selection that no layer has made")

    def widths_before(self, layer: int) -> tuple[int, ...]:
        selection = (self.indexer.groups,) if self._reuses_selection(layer) else ()
        return (self.streams.count * self.width, *selection)

    def skips(self, tensor_name: str) -> bool:
        spare = tuple(f"blk.{layer}.indexer" for layer, selects in enumerate(self.selects) if not selects)
        return super().skips(tensor_name) or tensor_name.startswith(spare)

    def layer(self, record: Recorder, index: int, streams: Streams) -> Streams:
        hidden, *selection = streams
        x, weights = self.streams.read(record, index, "attn", hidden)
        if self.attends[index]:
            mixed, *selection = self._attend(record, index, x, *selection)
        else:
            mixed = self.kda(record, index, x)
        mixed = record.linear(mixed, f"blk.{index}.attn_output", self.width)
        hidden = record.write_streams(hidden, mixed, weights)
        x, weights = self.streams.read(record, index, "ffn", hidden)
        hidden = record.write_streams(hidden, self.mlp(record, index, x), weights)
        return (hidden, *selection) if self._reuses_selection(index + 1) else (hidden,)

    def head(self, record: Recorder, streams: Streams) -> Value:
        return self.unembed(record, self.mtp_input(record, streams[0]))

    def mtp_input(self, record: Recorder, hidden: Value) -> Value:
        return super().mtp_input(record, record.read_streams(hidden, self.streams.count))

    def mtp_layer(self, record: Recorder, index: int, x: Value) -> tuple[Value, Value]:
        """The head has a single residual stream, and always an indexer of its own."""
        name = f"blk.{index}"
        mixed, _ = self._attend(record, index, record.norm(x, f"{name}.attn_norm", self.epsilon))
        x = record.add(x, record.linear(mixed, f"{name}.attn_output", self.width))
        x = record.add(x, self.mlp(record, index, record.norm(x, f"{name}.ffn_norm", self.epsilon)))
        return (hidden := self.mtp_norm(record, index, x)), hidden

    def _reuses_selection(self, first: int) -> bool:
        """Says whether the next layer with attention, from `first` on, has no indexer of its own."""
        return next((not self.selects[i] for i in range(first, self.layer_count) if self.attends[i]), False)

    def _attend(
        self, record: Recorder, index: int, x: Value, reused: Value | None = None
    ) -> tuple[Value, Value]:
        """Returns the heads, and the selection."""
        name, heads = f"blk.{index}.attn", self.kda.heads
        narrow = record.linear(x, f"{name}_q_a", self.query_rank)
        latent = record.norm(
            record.linear(x, f"{name}_kv_a_mqa", self.rank), f"{name}_kv_a_norm", self.epsilon
        )
        narrow = record.norm(narrow, f"{name}_q_a_norm", self.epsilon)
        selection = reused or select_by_weighted_keys(
            record, index, x, narrow, self.indexer, self.indexer_epsilon
        )
        queries = record.linear(narrow, f"{name}_q_b", heads * self.key_dim)
        queries = record.head_linear(queries, f"{name}_k_b", heads, self.rank)
        cache, scale = KvCache(index, 1, self.rank, self.rank), self.key_dim**-0.5
        mixed = record.sparse_attention((queries, latent, None), cache, scale, self.indexer.ratio, selection)
        return record.head_linear(mixed, f"{name}_v_b", heads, self.value_dim), selection
