"""A partial copy of a hub model has the headers of all its shards, and the weights of only some."""

from collections.abc import Mapping
from pathlib import Path

from pipe.formats.checkpoint import Checkpoint
from pipe.formats.gguf.header import parse_header
from pipe.formats.gguf.reader import from_shards, one_shard
from pipe.formats.hub.store import header_file
from pipe.formats.io.atomic import write_atomically
from pipe.formats.io.files import create_folder, read_small_file

_SIZE_BYTES = 8
_MOST_BYTES = 1 << 30


def keep_headers(snapshot_folder: Path, shards: Mapping[str, tuple[int, bytes]]) -> None:
    """Stores each shard's size and header. The first comes last, since it stands for all."""
    create_folder(snapshot_folder, "HF_HUB_CACHE")
    for name, (size, header) in reversed(list(shards.items())):
        path = header_file(snapshot_folder / name)
        assert path
        create_folder(path.parent, "HF_HUB_CACHE")
        write_atomically(path, size.to_bytes(_SIZE_BYTES) + header)


def open_partial(first: Path) -> Checkpoint:
    """Opens a model from its headers. Reading a tensor of an absent shard fails for want of its file."""
    return from_shards(first, _open_header, lambda _: True)


def _open_header(shard: Path) -> Checkpoint:
    path = header_file(shard)
    assert path
    content = read_small_file(path, _MOST_BYTES)
    size = int.from_bytes(content[:_SIZE_BYTES])
    return one_shard(shard, parse_header(shard, size, lambda start: content[_SIZE_BYTES + start :]), size)
