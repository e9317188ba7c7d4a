"""This module describes a model from its headers and configs alone, so that it can be planned.

No weight is downloaded or converted, and nothing is written to a cache.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pipe.errors import InputError
from pipe.formats.cache import entry_folder
from pipe.formats.checkpoint import Checkpoint, Preview
from pipe.formats.converted import DEFAULT_QUANT, has_sound_conversion, open_safetensors
from pipe.formats.gguf.choice import Candidate, gguf_candidates, matching
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.hub import store
from pipe.formats.hub.store import SAFETENSORS, HubSnapshot
from pipe.formats.locate import known_model, open_model, open_path
from pipe.formats.sources import HUB_SCHEME, HubRepo, convertible_type, parse_source

COMPARED_TYPES = ("Q4_0", "Q8_0", "F16")  # of a safetensors checkpoint
MOST_COMPARED = 64


class Quant(NamedTuple):
    """This is one of the models in a hub repository."""

    name: str  # what follows the colon in MODEL
    open: Callable[[], Checkpoint]


def preview_model(model: str | os.PathLike[str]) -> Checkpoint:
    """Opens a model that is ready to run, and returns a `Preview` of any other."""
    source, choice = parse_source(model)
    if isinstance(source, Path):
        return open_path(model, _preview_folder)
    store.repair(source)
    file, latest = known_model(source, choice), None
    if not (file and (store.cached_copy(source, file) or _is_converted(source, file, choice))):
        from pipe.formats.hub.gguf import resolve  # slow to import

        latest, file = resolve(source, choice, file)
    if _is_converted(source, file, choice) or (file != SAFETENSORS and store.cached_copy(source, file)):
        return open_model(model)
    if file != SAFETENSORS:
        assert latest
        return _preview_gguf(latest, file)
    from pipe.formats.conversion.download import headers_of  # slow to import

    if not latest:
        copy = store.cached_copy(source, file)
        assert copy
        return _preview_copy(copy, copy.folder, choice)
    with headers_of(latest) as folder:
        return _preview_copy(latest, folder, choice)


@contextmanager
def quants_on_hub(repo: HubRepo) -> Iterator[list[Quant]]:
    """Yields the GGUF models of a repository, or else the types that its safetensors convert to."""
    from pipe.formats.hub.failures import explained_failures  # slow to import
    from pipe.formats.hub.listing import latest_snapshot

    with explained_failures(repo, "only the hub knows its files"):
        latest = latest_snapshot(repo, retry=False)
    if candidates := gguf_candidates(latest.names):
        if len(candidates) > MOST_COMPARED:
            raise InputError(f"{repo}: holds {len(candidates)} models; at most {MOST_COMPARED} are compared")
        yield [
            Quant(_quant_name(each, candidates), partial(_preview_gguf, latest, each.files[0]))
            for each in candidates
        ]
        return
    from pipe.formats.conversion.download import headers_of
    from pipe.formats.sdnq.opening import opens_directly

    with headers_of(latest) as folder:
        preview = partial(_preview_copy, latest, folder)
        yield [] if opens_directly(folder) else [Quant(q, partial(preview, q)) for q in COMPARED_TYPES]


def _quant_name(model: Candidate, all_models: list[Candidate]) -> str:
    return model.quant if model.quant and matching(all_models, model.quant) == [model] else model.files[0]


def _is_converted(repo: HubRepo, file: str, quant: str | None) -> bool:
    return file == SAFETENSORS and has_sound_conversion(repo, quant or DEFAULT_QUANT)


def _pinned(snapshot: HubSnapshot, choice: str | None) -> str:
    return f"{HUB_SCHEME}{snapshot.repo.name}@{snapshot.commit}" + (f":{choice}" if choice else "")


def _preview_gguf(snapshot: HubSnapshot, model: str) -> Checkpoint:
    from pipe.formats.hub.gguf import open_remote

    if store.has_all_shards(snapshot.folder / model):
        return open_gguf(snapshot.folder / model)
    return Preview.of(open_remote(snapshot, model).header, _pinned(snapshot, model), store.cache_root())


def _preview_folder(folder: Path, quant: str | None) -> Checkpoint:
    from pipe.formats.sdnq.opening import opens_directly

    if has_sound_conversion(folder, quant or DEFAULT_QUANT) or opens_directly(folder):
        return open_safetensors(folder, quant)
    return _preview_conversion(folder, folder, f"{folder}:{quant or DEFAULT_QUANT}", quant)


def _preview_copy(snapshot: HubSnapshot, folder: Path, quant: str | None) -> Checkpoint:
    """Describes a hub repository's safetensors, of which `folder` has at least the headers."""
    from pipe.formats.sdnq.opening import open_sdnq, opens_directly

    if not opens_directly(folder):
        return _preview_conversion(snapshot.repo, folder, _pinned(snapshot, quant or DEFAULT_QUANT), quant)
    if quant:
        raise InputError(f"{snapshot.repo}: this checkpoint opens as it is, and takes no :{quant}")
    opened = open_sdnq(folder, snapshot.repo.name.partition("/")[2])
    return Preview.of(opened, _pinned(snapshot, None), store.cache_root())


def _preview_conversion(source: Path | HubRepo, folder: Path, name: str, quant: str | None) -> Checkpoint:
    from pipe.formats.conversion.convert import converted_header
    from pipe.formats.sdnq.folder import refuse_unscaled

    refuse_unscaled(folder)
    header = converted_header(source, folder, convertible_type(quant or DEFAULT_QUANT))
    return Preview.of(header, name, entry_folder(source))
