"""This module turns what the user typed as MODEL into an open checkpoint."""

import logging
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint, Preview
from pipe.formats.converted import (
    DEFAULT_QUANT,
    converted_commit,
    has_conversion,
    open_safetensors,
    update_conversion,
)
from pipe.formats.gguf.choice import (
    DEFAULT_QUANTS,
    Candidate,
    gguf_candidates,
    matching,
    only_one,
    refuse_parts,
)
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.hub import store
from pipe.formats.hub.choice import Check as Check
from pipe.formats.hub.choice import evident_choice
from pipe.formats.hub.headers import open_partial
from pipe.formats.hub.store import SAFETENSORS
from pipe.formats.sources import CONVERTIBLE, HUB_SCHEME, HubRepo, convertible_type, list_folder, parse_source

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MAX_SUBFOLDERS = 1024

log = logging.getLogger("pipe")


def open_model(
    model: str | os.PathLike[str], check: Check | None = None, shards: Collection[int] | None = None
) -> Checkpoint:
    """Opens a GGUF file, shard, folder or hub model, or a safetensors folder or hub model.

    `check` may refuse a hub's GGUF model by its header, before the weights are fetched. Of such a model,
    only the given `shards` are fetched, and the checkpoint's path opens that partial copy again.
    """
    if isinstance(model, Path) and store.is_partial(model):
        return open_partial(model)
    source, quant = parse_source(model)
    if isinstance(source, HubRepo):
        return _open_on_hub(source, quant, check, shards)
    return open_path(model, open_safetensors)


def open_path(
    model: str | os.PathLike[str], open_folder: Callable[[Path, str | None], Checkpoint]
) -> Checkpoint:
    """Opens a model on this machine. `open_folder` opens safetensors, as the type that is named."""
    source, quant = parse_source(model)
    assert isinstance(source, Path)
    if source.is_dir():
        named_safetensors = os.fspath(model).endswith(".safetensors")
        gguf_file = None if named_safetensors else _gguf_in(source, quant)
    elif quant:
        raise InputError(f"{source}: only folders and hub models take a :QUANT; a GGUF file runs as it is")
    else:
        gguf_file = source
    return open_gguf(gguf_file) if gguf_file else open_folder(source, quant and convertible_type(quant))


def update_model(model: str | None, check: Check | None = None) -> None:
    """Makes a hub name, or the default model's, stand for the hub's newest copy of the same file."""
    repo, choice = parse_source(DEFAULT_MODEL if model is None else model)
    if not isinstance(repo, HubRepo):
        raise InputError(f"{model}: only a hub model can be updated, and this is a path")
    store.repair(repo)
    file = known_model(repo, choice)
    if file != SAFETENSORS:
        from pipe.formats.hub.gguf import update_gguf  # slow to import

        file = update_gguf(repo, choice, file, check)
    if file == SAFETENSORS:
        update_conversion(repo, choice)
    store.remember(repo, choice, file)
    if copy := store.cached_copy(repo, file):
        log.info("%s is at its newest commit, %s", repo, copy.commit)


def pinned_name(model: str, checkpoint: Checkpoint) -> str:
    """Returns a name that gives any machine the commit and file that `model` has opened.

    A path stays as it is.
    """
    if isinstance(checkpoint, Preview):
        return checkpoint.name
    with suppress(InputError):  # a path that only other machines have
        repo, choice = parse_source(model)
        if not isinstance(repo, HubRepo):
            return model
        snapshots = store.storage_folder(repo) / "snapshots"
        if checkpoint.path.is_relative_to(snapshots):
            commit, _, file = str(checkpoint.path.relative_to(snapshots)).partition("/")
            return f"{HUB_SCHEME}{repo.name}@{commit}" + (
                f":{file}" if file.lower().endswith(".gguf") else ""
            )
        if source := converted_commit(repo, checkpoint.path):
            return f"{HUB_SCHEME}{repo.name}@{source}:{choice or DEFAULT_QUANT}"
    return model


def _open_on_hub(
    repo: HubRepo, choice: str | None, check: Check | None, shards: Collection[int] | None
) -> Checkpoint:
    """Opens a hub model. Only a name that stands for nothing cached asks the hub."""

    def copy_of(model: str) -> store.HubSnapshot | None:
        return store.cached_copy(repo, model) or (None if shards is None else store.partial_copy(repo, model))

    store.repair(repo)
    file = known_model(repo, choice)
    if not file or (file != SAFETENSORS and not copy_of(file)):
        from pipe.formats.hub.gguf import fetch_model  # slow to import

        file = fetch_model(repo, choice, file, check, whole=shards is None)
    if file == SAFETENSORS:
        checkpoint = open_safetensors(repo, choice)
        if (copy := store.cached_copy(repo, file)) and store.is_kept(copy, file):
            store.keep(copy, file)  # a pinned name may have got the branch's conversion
    else:
        if not (copy := copy_of(file)):
            raise InputError(f"{repo}: {file} has just been removed from the cache; run this again")
        store.keep(copy, file)
        if not (choice or matching([Candidate.of(file)], None)):
            log.warning(
                "%s: no type is named, and this runs %s, not %s", repo, file, " or ".join(DEFAULT_QUANTS)
            )
        checkpoint = _open_copy(copy, file, shards or ())
    store.remember(repo, choice, file)
    return checkpoint


def _open_copy(copy: store.HubSnapshot, model: str, shards: Collection[int]) -> Checkpoint:
    names = Candidate.of(model).files
    if absent := [names[number] for number in shards if not (copy.folder / names[number]).is_file()]:
        from pipe.formats.hub.gguf import fetch_shards  # slow to import

        fetch_shards(copy, absent)
    first = copy.folder / model
    return open_partial(first) if store.is_partial(first) else open_gguf(first)


def known_model(repo: HubRepo, choice: str | None) -> str | None:
    """Returns the first file of the model that the name stands for, if this machine can tell."""
    if file := store.remembered(repo, choice):
        return file
    quant = choice or DEFAULT_QUANT
    return (
        SAFETENSORS if quant in CONVERTIBLE and has_conversion(repo, quant) else evident_choice(repo, choice)
    )


def _gguf_in(folder: Path, quant: str | None) -> Path | None:
    """Returns the GGUF file that a folder stands for, or None if it is a safetensors checkpoint."""
    names = list_folder(folder)
    has_safetensors = any(name.endswith(".safetensors") for name in names)
    if has_safetensors and (quant in CONVERTIBLE or not gguf_candidates(names)):
        return None
    everything = {*names, *_one_level_down(folder, names)}
    if candidates := gguf_candidates(everything):
        # Any shard that is there will do: opening it names those that are not.
        files = only_one(folder, candidates, quant).files
        return folder / next((name for name in files if name in everything), files[0])
    refuse_parts(folder, everything, quant)
    if "model_index.json" in names:
        raise InputError(
            f"{folder}: this is a diffusion pipeline, and generating images is not supported; "
            "to inspect or convert a part, name its folder, such as transformer/"
        )
    raise InputError(f"{folder}: this folder holds no .gguf or .safetensors model")


def _one_level_down(folder: Path, names: list[str]) -> list[str]:
    """Returns the names of the files in a folder's own folders.

    Hub repositories keep each large quant in a folder of its own.
    """
    found: list[str] = []
    # Path.is_dir raises where access is denied.
    for name in [name for name in names if os.path.isdir(folder / name)][:MAX_SUBFOLDERS]:  # noqa: PTH112
        with suppress(InputError):
            found += (f"{name}/{inner}" for inner in list_folder(folder / name))
    return found
