"""This module decides which model of a hub repository a name stands for. Nothing here asks the hub."""

from collections.abc import Callable, Collection
from contextlib import suppress

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.gguf.choice import (
    Candidate,
    gguf_candidates,
    is_best_possible,
    matching,
    only_one,
    refuse_parts,
)
from pipe.formats.hub import store
from pipe.formats.hub.store import SAFETENSORS
from pipe.formats.sources import CONVERTIBLE, HubRepo, names_a_file

Check = Callable[[Checkpoint], object]  # raises for a model that is not worth fetching


def choose(repo: HubRepo, names: Collection[str], choice: str | None) -> str:
    """Returns the first file of a GGUF model among `names`, or SAFETENSORS.

    `choice` is a type or a file's name.
    """
    candidates = gguf_candidates(names)
    if choice and names_a_file(choice) and choice in names:
        return Candidate.of(choice).files[0]
    matches = matching(candidates, choice)
    converts = choice is None or choice in CONVERTIBLE
    if converts and not matches and any(name.endswith(".safetensors") for name in names):
        return SAFETENSORS
    if not matches and (choice or not candidates):
        refuse_parts(repo, names, choice)
    if not candidates:
        if converts:
            return SAFETENSORS
        raise InputError(
            f"{repo}: holds no GGUF model, so no {choice}; safetensors convert to f32, f16, Q8_0 or Q4_0"
        )
    return only_one(repo, matches or candidates, choice).files[0]


def cached_models(repo: HubRepo) -> set[str]:
    return {model for snapshot in store.cached_snapshots(repo) for model in snapshot.models}


def best_of(repo: HubRepo, models: set[str], choice: str | None) -> str | None:
    with suppress(InputError):
        if (model := choose(repo, models, choice)) in models:
            return model
    return None


def evident_choice(repo: HubRepo, choice: str | None) -> str | None:
    """Returns the cached model that a name without a record means, if the hub's list cannot change that."""
    cached = cached_models(repo)
    model = best_of(repo, cached & store.inherited(repo), choice)
    if model and not (choice and model == SAFETENSORS):  # the hub may have that type as GGUF
        return model
    model = best_of(repo, cached, choice)
    return model if model and is_best_possible(Candidate.of(model), choice) else None
