"""This predicts the RAM that the processes themselves take. bench/memory.py measures it."""

from collections.abc import Sequence

_MIB = 1 << 20
# A little above what was measured. The coordinator's process has the interpreter, the server and the
# template's sandbox, and for each token of the vocabulary its share of the header, tokenizer and sampler.
_COORDINATOR_BYTES, _BYTES_PER_TOKEN = 85 * _MIB, 360
_BYTES_PER_MERGE = 290  # beyond one for each token
# The supervisor's process, with Ray's libraries; a Ray instance of our own; and each worker.
_SUPERVISOR_BYTES, _PRIVATE_RAY_BYTES, _ACTOR_BYTES = 152 * _MIB, 80 * _MIB, 66 * _MIB
_GRAMMAR_BYTES, _GRAMMAR_BYTES_PER_TOKEN = 9 * _MIB, 170
# Each process that opens an SDNQ folder parses its tokenizer.json, and repacks weights through buffers.
_SDNQ_BYTES, _SDNQ_BYTES_PER_TOKEN = 32 * _MIB, 1100
# The prefix cache's tree and the block pools. Those of the first tokens are part of the figures above.
_BYTES_PER_CACHED_TOKEN, _TOKENS_INCLUDED = 80, 8192
# The least for requests: enough to prepare a prompt that fills the context, or to hold an answer that does.
_REQUEST_BYTES, _REQUEST_BYTES_PER_TOKEN = 4 * _MIB, 512
# Beyond that, a plan leaves some of what it could spare to a full queue and agents' tools.
QUEUE_BYTES, MOST_QUEUE_BYTES, _QUEUE_SHARE = 32 * _MIB, 256 * _MIB, 1 / 24
SANDBOX_BYTES = 16 * _MIB  # of the coordinator's
_LIBRARY_BYTES = {"cpu": 0, "torch": 250 * _MIB, "cuda": 500 * _MIB}  # assumed


def coordinator_bytes(vocab_size: int, merges: int, runtime: str, on_cluster: bool) -> int:
    ray = (
        0
        if runtime == "local"
        else _SUPERVISOR_BYTES
        if on_cluster
        else _SUPERVISOR_BYTES + _PRIVATE_RAY_BYTES
    )
    return (
        _COORDINATOR_BYTES
        + _BYTES_PER_TOKEN * vocab_size
        + _BYTES_PER_MERGE * max(merges - vocab_size, 0)
        + ray
    )


def prefix_cache_bytes(context: int) -> int:
    """Returns what the coordinator holds besides, once a long context is full."""
    return _BYTES_PER_CACHED_TOKEN * max(context - _TOKENS_INCLUDED, 0)


def request_bytes(context: int) -> int:
    return _REQUEST_BYTES + _REQUEST_BYTES_PER_TOKEN * context


def queue_bytes(spare: int) -> int:
    return min(int(_QUEUE_SHARE * spare), MOST_QUEUE_BYTES)


def grammar_bytes(vocab_size: int) -> int:
    """Returns the peak of llguidance and its index of the vocabulary.

    Few runs need them, so no plan has them.
    """
    return _GRAMMAR_BYTES + _GRAMMAR_BYTES_PER_TOKEN * vocab_size


def sdnq_bytes(vocab_size: int) -> int:
    return _SDNQ_BYTES + _SDNQ_BYTES_PER_TOKEN * vocab_size


def worker_bytes(runtime: str, backends: Sequence[str], helpers: int) -> int:
    """Returns the RAM of the processes of one host's stages, and of its `helpers`: the cache and the pool."""
    if runtime == "local":
        return sum(_LIBRARY_BYTES[backend] for backend in set(backends))
    return _ACTOR_BYTES * (len(backends) + helpers) + sum(_LIBRARY_BYTES[backend] for backend in backends)
