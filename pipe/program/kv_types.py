"""These are the types that keys and values are stored in."""

from pipe.program.batch import Capacity
from pipe.program.ops import KvCache, SparseCache
from pipe.units import ceil_div, round_up

GROUP_DIMS = 32  # in q8_0, so many dimensions of a head share a float16 scale; the last group may be shorter


def stored_types(cache: KvCache, capacity: Capacity) -> tuple[str, str]:
    """Returns the types of the keys and the values. A latent cache's values are its keys."""
    return capacity.key_type, capacity.key_type if cache.latent_dim else capacity.value_type


def row_bytes(kv_type: str, dims: int) -> int:
    return dims + 2 * ceil_div(dims, GROUP_DIMS) if kv_type == "q8_0" else 2 * dims


def sparse_row_bytes(cache: SparseCache, capacity: Capacity) -> int:
    """Returns the size of one head's key and any value, on the cpu and cuda back ends.

    Each is padded to whole groups. In q8_0, its codes are followed by float32 scales, up to whole 16 bytes.
    """
    dims = round_up(cache.head_dim, GROUP_DIMS)
    kinds = stored_types(cache, capacity)[: 1 if cache.latent_dim else 2]
    return sum(round_up(dims + 4 * dims // GROUP_DIMS, 16) if kind == "q8_0" else 2 * dims for kind in kinds)
