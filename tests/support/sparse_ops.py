"""Programs of the ops for sparse attention and residual streams, for any back end to run beside torch's."""

import numpy as np

from pipe.program.batch import FULL, RECURRENT, WINDOWED, Chunk, Window, blocks_for
from pipe.program.ops import KvCache
from tests.support.models.random_weights import random_tensor
from tests.support.op_inputs import normal

# The query heads, the cache, the tokens in a group, and whether there are a selection and compressed rows.
ATTENTIONS = {
    "grouped heads": (14, KvCache(0, 2, 72), 4, True, False),
    "latent, groups across blocks": (5, KvCache(0, 1, 96, 96), 3, True, False),
    "selected compressed rows": (3, KvCache(0, 1, 64, 64, Window(20, False)), 4, True, True),
    "groups longer than a block": (3, KvCache(0, 1, 64, 64, Window(20, False)), 48, False, True),
}


def attention(rng, case, groups):
    """Returns the arguments of `build`."""
    heads, cache, ratio, selects, compresses = ATTENTIONS[case]

    def body(record, queries, keys, values, index_queries, index_keys):
        selection = record.indexer(index_queries, index_keys, None, 0, ratio, groups) if selects else None
        inputs, sinks = (queries, keys, None if cache.latent_dim else values), record.vector("sinks", heads)
        return record.sparse_attention(
            inputs, cache, 0.2, ratio, selection, sinks, values if compresses else None
        )

    widths = [heads * cache.head_dim, *[cache.heads * cache.head_dim] * 2, 3 * 32, 32]
    return {"sinks": random_tensor(rng, "F32", (heads,))}, widths, body


def indexer(heads, ratio, groups):
    """With one head, half of all scores are zeros, so ties decide."""
    return {}, [heads * 64, 64, heads], lambda record, *inputs: record.indexer(*inputs, 0, ratio, groups)


def compressor(rng, ratio, halves):
    kind, width = ("Q8_0", 48) if halves == 2 else ("F16", 45)  # llama-quantize does not spare this bias
    tensors = {"pool_ape.weight": random_tensor(rng, kind, (ratio, halves * width))}
    return (
        tensors,
        [halves * width] * 2,
        lambda record, x, logits: record.compress(x, "pool", width, ratio, logits),
    )


def streams(rng, count):
    """Both kinds of hyper-connections, and the n-grams' gate, on streams of an odd width."""
    width, mixes = count * 37, count * (2 + count)
    shapes = {
        "hc_fn": (mixes, width),
        "hc_scale": (3,),
        "hc_base": (mixes,),
        "norm": (width,),
        "taps": (width, 3),
    }

    def body(record, x, gates):
        weights = record.stream_weights(x, "hc", count, 5, (1e-3, 1e-2))
        x = record.write_streams(x, record.read_streams(x, count, weights), weights)
        x = record.convolve(record.norm_streams(x, "norm", 1e-2, count), "taps", 3, dilation=2)
        y = record.add(record.read_streams(x, count, gates=gates), record.read_streams(x, count))
        return record.write_streams(x, y, record.root_dot(x, gates, count))

    tensors = {f"{name}.weight": random_tensor(rng, "F32", shape) for name, shape in shapes.items()}
    return tensors, [width, width], body


def two_sequences(rng, widths, batches):
    """Yields the chunks and the inputs of each batch, which has so many tokens of each sequence."""
    lengths = np.sum(batches, axis=0).tolist()
    first, second = np.split(rng.permutation(blocks_needed(batches)), [blocks_for(lengths[0])])
    tables = [
        {FULL: own.tolist(), WINDOWED: own[::-1].tolist(), RECURRENT: [state]}
        for own, state in ((first, 1), (second, 0))
    ]
    starts = [0, 0]
    for counts in batches:
        chunks = [
            Chunk([0] * count, *rest) for count, *rest in zip(counts, starts, tables, strict=True) if count
        ]
        yield chunks, [normal(rng, sum(counts), width) for width in widths]
        starts = np.add(starts, counts).tolist()


def blocks_needed(batches):
    return sum(map(blocks_for, np.sum(batches, axis=0).tolist()))
