"""These are the types that keys and values are stored in."""

from pipe.program.batch import Capacity
from pipe.program.ops import KvCache
from pipe.units import ceil_div

GROUP_DIMS = 32  # in q8_0, so many dimensions of a head share a float16 scale; the last group may be shorter


def stored_types(cache: KvCache, capacity: Capacity) -> tuple[str, str]:
    """Returns the types of the keys and the values. A latent cache's values are its keys."""
    return capacity.key_type, capacity.key_type if cache.latent_dim else capacity.value_type


def row_bytes(kv_type: str, dims: int) -> int:
    return dims + 2 * ceil_div(dims, GROUP_DIMS) if kv_type == "q8_0" else 2 * dims
