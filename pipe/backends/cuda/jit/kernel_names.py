"""This names the kernels, and says which of them are compiled together."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pipe.backends.cuda.device.driver import Source
from pipe.backends.cuda.jit.sources import TYPES_WITH_CODEBOOK
from pipe.backends.cuda.jit.variants import Variant
from pipe.backends.cuda.launches.shapes import cache_dim, fits_float16, flash_shape
from pipe.formats.quants import RUNNABLE, IntegerType, QuantType, quant_type
from pipe.program import ops
from pipe.program.batch import Capacity
from pipe.program.kv_types import stored_types
from pipe.settings import KV_TYPES
from pipe.units import ceil_div, round_up

WARP = 32
TOKEN_TILE = 8  # tokens that share one reading of the weights
# Integer types are compiled for the groups that a model has. These take every branch of their kernels.
EVERY_TYPE = (*RUNNABLE, "INT8_G256", "UINT8_G64", "UINT4_G64", "INT7_G48")


class _Unit(NamedTuple):
    file: str
    kernels: tuple[str, ...]
    codebooks: tuple[str, ...] = ()


_ROWWISE = _Unit(
    "rowwise.cu",
    (
        *("scale_and_add", "soft_cap", "scale_by_position", "gate", "splice_heads", "make_angles", "rope"),
        *("quantize", "hadamard", "normalize", "layer_norm", "root_dot"),
    ),
)
_MATMUL_SUPPORT = _Unit(
    "matmul_support.cu", ("sort_pairs", "round_rows", "narrow", "mix_pairs", "finish_gate", "finish")
)
_ROUTING = _Unit("routing.cu", ("route", "mask_route"))
_STREAMS = _Unit("streams.cu", ("stream_weights", "read_streams", "write_streams"))
MAILBOX = _Unit("mailbox.cu", ("ask_pool", "take_reply", "fetch_words"))
_ON_TENSOR_CORES = ("matmul.cu", "flash_attention.cu")  # GPUs before Turing cannot build these
_KV_TYPES = {"f16": "F16", "q8_0": "Q8"}
_VALUE_DIMS = (64, 128, 256, 512, 640)


def named(kernel: str, *arguments: str | int | QuantType) -> str:
    return f"{kernel}<{', '.join(map(_argument, arguments))}>"


def _argument(argument: str | int | QuantType) -> str:
    if isinstance(argument, IntegerType):
        return named("Integers", argument.bits, int(argument.signed), argument.block_size)
    return argument.name if isinstance(argument, QuantType) else str(argument)


def is_decode_matmul(kernel: str) -> bool:
    return kernel.startswith(("project<", "gate_and_up<", "mix_experts<"))


def query_tiles(cache: ops.KvCache) -> tuple[int, ...]:
    """Returns how many queries a warp may attend for.

    Wide heads leave neither registers nor shared memory for 8, and no two tokens share a list of rows.
    """
    return (4, 8) if cache.head_dim <= 256 and not isinstance(cache, ops.SparseCache) else (4,)


def store_kernel(cache: ops.KvCache, capacity: Capacity) -> str:
    return named(
        "store_rows" if isinstance(cache, ops.SparseCache) else "store_tokens", *_tile_types(cache, capacity)
    )


def attend_kernel(cache: ops.KvCache, capacity: Capacity, queries: int) -> str:
    value_dims = min(dims for dims in _VALUE_DIMS if dims >= cache.value_dim)
    kernel = "attend_list" if isinstance(cache, ops.SparseCache) else "attend"
    return named(kernel, *_tile_types(cache, capacity), queries, value_dims)


def score_kernel(cache: ops.SparseCache, capacity: Capacity) -> str:
    return named("score_groups", _tile_types(cache, capacity)[0])


def flash_kernel(cache: ops.KvCache, capacity: Capacity) -> str:
    dims = cache_dim(cache), round_up(cache.value_dim, 16) if cache.latent_dim else 0
    return named("flash_attend", *_tile_types(cache, capacity), *dims, *flash_shape(cache))


def convolve_kernel(taps: int, dilation: int = 1) -> str:
    return named("convolve", (taps - 1) * dilation, dilation)


def compress_kernel(op: ops.Compress) -> str:
    return named("compress", op.x.width // op.out.width)


def delta_rule_kernel(op: ops.DeltaRule) -> str:
    head_dim = op.out.width // op.strengths.width
    return named("delta_rule", ceil_div(head_dim, WARP), int(op.lowest_log_decay is not None))


def sources(all_ops: Iterable[ops.Op], capacity: Capacity, variant: Variant) -> list[Source]:
    """Returns the sources that these ops need.

    Each holds one weight type or one shape of KV cache, so models share compiled code.
    """
    units = dict.fromkeys([_ROWWISE, *(unit for op in all_ops for unit in _units(op, capacity))])
    return _built(units, variant)


def every_source(variant: Variant) -> list[Source]:
    """Returns sources for every kernel, every type of weights and of KV cache, and the usual head sizes."""
    units = [
        _ROWWISE,
        _MATMUL_SUPPORT,
        _ROUTING,
        _STREAMS,
        MAILBOX,
        *(unit for kind in EVERY_TYPE for unit in _matmuls(quant_type(kind))),
    ]
    units.append(_gate_and_up(quant_type("Q4_K"), quant_type("F16")))
    recurrent = convolve_kernel(4), named("compress", 2), named("delta_rule", 4, 0), named("delta_rule", 4, 1)
    units += [_Unit("recurrent.cu", (kernel,)) for kernel in (*recurrent, "log_rows")]
    shapes = [(ops.KvCache(0, 1, 128), kind) for kind in KV_TYPES]
    shapes += [(ops.KvCache(0, 1, *dims), "f16") for dims in ((64,), (256,), (576, 512))]
    shapes += [(ops.SparseCache(0, 1, 256), "q8_0"), (ops.SparseCache(0, 1, 512, 512), "f16")]
    for cache, kind in shapes:
        units += _attention(cache, Capacity(1, 1, 1, key_type=kind, value_type=kind))
    units.append(_indexer(ops.SparseCache(0, 1, 128, 128), Capacity(1, 1, 1)))
    return _built(units, variant)


def _built(units: Iterable[_Unit], variant: Variant) -> list[Source]:
    usable = (unit for unit in units if variant.tensor_cores or unit.file not in _ON_TENSOR_CORES)
    return [variant.source(*unit) for unit in usable]


def _units(op: ops.Op, capacity: Capacity) -> Iterator[_Unit]:
    for projection in ops.parts(op, ops.Projection):
        yield from (_MATMUL_SUPPORT, *_matmuls(projection.weight.type))
    match op:
        case ops.HeadLinear():
            yield from (_MATMUL_SUPPORT, *_matmuls(op.stack.type))
        case ops.FeedForward() | ops.Experts() if op.mlp.gate.weight.type != op.mlp.up.weight.type:
            yield _gate_and_up(op.mlp.gate.weight.type, op.mlp.up.weight.type)
        case ops.Route() | ops.MaskRoute():
            yield _ROUTING
        case ops.SendToPool():
            yield MAILBOX
        case ops.Attention() | ops.SparseAttention():
            yield from _attention(op.cache, capacity)
        case ops.Indexer():
            yield _indexer(op.cache, capacity)
        case ops.StreamWeights() | ops.ReadStreams() | ops.WriteStreams():
            yield _STREAMS
        case ops.Compress():
            yield _Unit("recurrent.cu", (compress_kernel(op),))
        case ops.Convolve():
            yield _Unit("recurrent.cu", (convolve_kernel(op.taps.shape[1], op.dilation),))
        case ops.DeltaRule():
            yield _Unit("recurrent.cu", (delta_rule_kernel(op), "log_rows"))


def _matmuls(kind: QuantType) -> Iterator[_Unit]:
    projections = [named("project", kind, tokens) for tokens in (1, TOKEN_TILE)]
    others = [named("gate_and_up", kind, kind), named("mix_experts", kind)]
    others += [named("expand", kind)] if fits_float16(kind) else []
    yield _Unit("gemv.cu", (*projections, *others), _codebooks(kind))
    yield _Unit("matmul.cu", (named("matmul", kind),), _codebooks(kind))


def _gate_and_up(gate: QuantType, up: QuantType) -> _Unit:
    return _Unit("gemv.cu", (named("gate_and_up", gate, up),), _codebooks(gate, up))


def _codebooks(*kinds: QuantType) -> tuple[str, ...]:
    return tuple(kind.name for kind in kinds if kind.name in TYPES_WITH_CODEBOOK)


def _attention(cache: ops.KvCache, capacity: Capacity) -> Iterator[_Unit]:
    attend = [attend_kernel(cache, capacity, queries) for queries in query_tiles(cache)]
    if isinstance(cache, ops.SparseCache):
        yield _Unit("sparse_attention.cu", (store_kernel(cache, capacity), *attend))
        yield _Unit("attention.cu", ("merge_splits",))
    else:
        yield _Unit("attention.cu", (store_kernel(cache, capacity), *attend, "merge_splits"))
        yield _Unit("flash_attention.cu", (flash_kernel(cache, capacity),))


def _indexer(cache: ops.SparseCache, capacity: Capacity) -> _Unit:
    kernels = store_kernel(cache, capacity), score_kernel(cache, capacity), "select_groups"
    return _Unit("sparse_attention.cu", kernels)


def _tile_types(cache: ops.KvCache, capacity: Capacity) -> list[str]:
    layout = "Rows" if isinstance(cache, ops.SparseCache) else "Tiles"
    return [_KV_TYPES[kind] + layout for kind in stored_types(cache, capacity)]
