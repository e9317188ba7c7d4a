"""This module opens a GGUF model, single or split, without reading its weights."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint, Tensor
from pipe.formats.gguf.expert_layouts import with_expert_stacks
from pipe.formats.gguf.header import MAGIC, MAX_TENSORS, GgufHeader, read_header
from pipe.formats.gguf.ollama import in_usual_layout
from pipe.formats.gguf.scales import remarks_on_scales
from pipe.formats.io.files import check_extents, open_regular
from pipe.units import round_up

MAX_SHARDS = 9999
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.I)


def open_gguf(path: Path) -> Checkpoint:
    """Opens the model that `path` holds or is a shard of."""
    return from_shards(Path(path).absolute(), _open_file, lambda each: os.access(each, os.F_OK))


def from_shards(
    path: Path, open_file: Callable[[Path], Checkpoint], exists: Callable[[Path], bool]
) -> Checkpoint:
    """Returns the model of that shard, wherever its files are."""
    named = open_file(path)
    whole = _with_other_shards(named, open_file, exists) if named.integer("split.count", 0) > 1 else named
    usual = in_usual_layout(whole)
    tensors = with_expert_stacks(usual.tensors)
    return replace(usual, tensors=tensors, as_stored=whole.tensors, remarks=tuple(remarks_on_scales(tensors)))


def one_shard(path: Path, header: GgufHeader, file_size: int) -> Checkpoint:
    """Returns the checkpoint of one file, whose tensors must lie within it and apart."""
    check_extents(path, header.tensors, header.end, file_size)
    return Checkpoint(path, (path,), header.metadata, {tensor.name: tensor for tensor in header.tensors})


def _with_other_shards(
    named: Checkpoint, open_file: Callable[[Path], Checkpoint], exists: Callable[[Path], bool]
) -> Checkpoint:
    paths = _shard_paths(named)
    if missing := [each.name for each in paths if not exists(each)]:
        listed = ", ".join(missing[:3]) + (", ..." if len(missing) > 3 else "")
        raise InputError(f"{named.path}: missing {len(missing)} of {len(paths)} shards: {listed}")

    first = named if named.path == paths[0] else open_file(paths[0])
    expected = first.integer("split.tensors.count", None)
    tensors: dict[str, Tensor] = {}
    for index, each in enumerate(paths):
        shard = first if index == 0 else open_file(each)
        if (shard.integer("split.no"), shard.integer("split.count")) != (index, len(paths)):
            raise _misnamed(shard)
        if shard.integer("split.tensors.count", expected) != expected:
            raise InputError(f"{each}: this shard belongs to another model than {first.path.name}")
        for tensor in shard.tensors.values():
            _add(tensors, tensor)
    if expected not in (None, len(tensors)):
        raise InputError(
            f"{first.path}: the shards hold {len(tensors)} tensors instead of {expected}; "
            "they come from different splits"
        )
    return Checkpoint(first.path, paths, first.metadata, tensors)


def _open_file(path: Path) -> Checkpoint:
    with open_regular(path) as descriptor:
        header = read_header(path, descriptor)
        shard = one_shard(path, header, os.fstat(descriptor).st_size)
        _refuse_joined(path, descriptor, header)
    return shard


def _add(tensors: dict[str, Tensor], tensor: Tensor) -> None:
    if tensor.name in tensors:
        raise InputError(f"{tensor.path}: duplicate tensor {tensor.name!r}")
    if len(tensors) == MAX_TENSORS:
        raise InputError(f"{tensor.path}: the model has more tensors than the limit of {MAX_TENSORS:,}")
    tensors[tensor.name] = tensor


def _refuse_joined(path: Path, descriptor: int, header: GgufHeader) -> None:
    end = max((tensor.offset + tensor.nbytes for tensor in header.tensors), default=header.end)
    # Writers differ on whether they pad the end of a file.
    if any(os.pread(descriptor, len(MAGIC), at) == MAGIC for at in (end, round_up(end, header.alignment))):
        raise InputError(
            f"{path}: this is several GGUF files joined with `cat`; "
            "keep the shards as separate files in one folder and name any of them"
        )


def _shard_paths(shard: Checkpoint) -> tuple[Path, ...]:
    count = shard.integer("split.count")
    if count > MAX_SHARDS:
        raise InputError(f"{shard.path}: {count:,} shards, and the limit is {MAX_SHARDS:,}")
    name = SHARD_NAME.fullmatch(shard.path.name)
    if not name or (int(name["number"]), int(name["count"])) != (shard.integer("split.no") + 1, count):
        raise _misnamed(shard)
    return tuple(
        shard.path.with_name(f"{name['stem']}-{number:05}-of-{count:05}{name['suffix']}")
        for number in range(1, count + 1)
    )


def _misnamed(shard: Checkpoint) -> InputError:
    number, count = shard.integer("split.no") + 1, shard.integer("split.count")
    return InputError(
        f"{shard.path}: this is shard {number} of {count}, "
        f"so its name must end in -{number:05}-of-{count:05}.gguf, with the other shards beside it"
    )
