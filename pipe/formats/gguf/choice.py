"""This module picks the GGUF files of a folder or a repository that make up the model that the user means."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipe.errors import InputError
from pipe.formats.gguf.reader import MAX_SHARDS, SHARD_NAME

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # as in llama.cpp

_MOST_LISTED = 40
_DRAFT_WORDS = "mtp|dflash|eagle3|dspark"
# Vision projectors, draft heads, and importance matrices, whose names hold no type.
_NO_MODEL = re.compile(rf".*mmproj.*|({_DRAFT_WORDS})-.*|(?!.*(q[0-9]|f16|f32)).*imatrix.*", re.I)
_IN_DRAFT_FOLDER = re.compile(rf"(^|/)({_DRAFT_WORDS}|drafts?)/", re.I)
# Whole models that include their head are also named like this, so the word alone does not decide.
_PERHAPS_DRAFT = re.compile(rf"(^|[-_./])({_DRAFT_WORDS}|draft)($|[-_./])", re.I)
_QUANT = re.compile(
    r"(?<![a-z0-9])(UD-)?([IT]?Q[1-8](_([0-9]|[a-z]{1,3})(?![a-z0-9])){1,3}|B?F16|F32|MXFP4(_MOE)?"
    r"|NVFP4|F8_E4M3)(?![a-z0-9])",
    re.I,
)
_PART = re.compile(r"(?P<whole>.*\.gguf)[-.](part[0-9]+(of[0-9]+)?|split-[a-z]+)", re.I)


@dataclass(frozen=True)
class Candidate:
    """A candidate is one model's files. Its names have / between folders."""

    stem: str  # without the shard's number and the suffix
    suffix: str
    shards: int = 0  # if it is split

    @classmethod
    def of(cls, name: str) -> "Candidate":
        shard = SHARD_NAME.fullmatch(name)
        if shard and 0 < int(shard["count"]) <= MAX_SHARDS:
            return cls(shard["stem"], shard["suffix"], int(shard["count"]))
        stem, dot, suffix = name.rpartition(".")
        return cls(stem, dot + suffix)

    @property
    def quant(self) -> str | None:
        """Returns the type that its name states, such as Q4_K_M."""
        return ([None, *(found[0].upper() for found in _QUANT.finditer(self.stem))])[-1]

    @property
    def files(self) -> list[str]:
        """Returns all the files that it should have, whether they exist or not."""
        numbers = [f"-{number:05}-of-{self.shards:05}" for number in range(1, self.shards + 1)]
        return [self.stem + number + self.suffix for number in numbers or [""]]


def gguf_candidates(names: Iterable[str]) -> list[Candidate]:
    """Returns the models among these files. Of one that is there both whole and split, the whole file."""
    files = (name for name in sorted(names) if name.lower().endswith(".gguf"))
    models = [
        Candidate.of(name)
        for name in files
        if not (_NO_MODEL.fullmatch(name.rpartition("/")[2]) or _IN_DRAFT_FOLDER.search(name))
    ]
    models = [each for each in models if not _PERHAPS_DRAFT.search(each.stem)] or models
    whole = {_base(each) for each in models if not each.shards}
    return list(dict.fromkeys(each for each in models if not (each.shards and _base(each) in whole)))


def matching(candidates: Sequence[Candidate], quant: str | None) -> list[Candidate]:
    """Returns the best matches. The type must be a whole word of the name, so F16 does not match BF16."""
    if quant is None:
        return next(filter(None, (matching(candidates, each) for each in DEFAULT_QUANTS)), [])
    for pattern in _patterns(quant):
        if found := [each for each in candidates if re.search(pattern, each.stem, re.I)]:
            return found
    return []


def is_best_possible(model: Candidate, quant: str | None) -> bool:
    """Says whether no other file, known or not, could match better."""
    exact = _patterns(quant or DEFAULT_QUANTS[0])[0]
    return bool(re.search(exact, model.stem, re.I)) and not _PERHAPS_DRAFT.search(model.stem)


def only_one(where: object, candidates: Sequence[Candidate], quant: str | None) -> Candidate:
    found = matching(candidates, quant) if quant else candidates
    if len(found) == 1:
        return found[0]
    cause = f"several {quant + ' ' if quant else ''}models" if found else f"no {quant} model"
    listed = listing([each.files[0] for each in found or candidates])
    raise InputError(f"{where}: holds {cause}; name one of {listed}")


def refuse_parts(where: object, names: Iterable[str], quant: str | None) -> None:
    """Refuses a model that was cut into plain pieces, which are no GGUF shards."""
    pieces = {part["whole"]: name for name in sorted(names, reverse=True) if (part := _PART.fullmatch(name))}
    candidates = gguf_candidates(pieces)
    if found := matching(candidates, quant) or (not quant and candidates):
        whole = found[0].files[0]
        raise InputError(
            f"{where}: holds {whole} only in pieces, such as {pieces.get(whole, whole)}; "
            "download them, join them with `cat`, and name that file"
        )


def listing(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")


def _patterns(quant: str) -> tuple[str, ...]:
    word = re.escape(quant)
    return (
        rf"(^|[-./])(?<!UD-){word}$",  # Unsloth's UD-Q4_K_M is another mix than Q4_K_M
        rf"(^|[-./]){word}($|[-./])",
        rf"_{word}$",
    )


def _base(model: Candidate) -> str:
    return model.stem.rpartition("/")[2].lower()
