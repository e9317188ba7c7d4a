"""This module opens an SDNQ folder as a checkpoint with GGUF's names.

No weight is read, and nothing is written.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipe.errors import InputError
from pipe.formats.cache import digest
from pipe.formats.checkpoint import Checkpoint, Tensor
from pipe.formats.conversion.describe import describe_weights, folder_metadata
from pipe.formats.conversion.layout import Piece, Weight
from pipe.formats.io.direct import FileStamp
from pipe.formats.io.json_files import read_settings
from pipe.formats.io.virtual import mount
from pipe.formats.sdnq.config import CONFIG_FILE, NEWEST_VERSION, folder_config
from pipe.formats.sdnq.folder import SdnqFolder, read_folder
from pipe.formats.sdnq.forms import Form, forms_of
from pipe.formats.sdnq.image import Image
from pipe.formats.sdnq.matrix import Matrix
from pipe.units import format_size

_ROTATION_KEY = "pipe.rotation."  # as the recorder reads it


@dataclass(frozen=True, eq=False)
class UnrunnableCheckpoint(Checkpoint):
    """This is an SDNQ checkpoint that pipe cannot run.

    Its tensors keep their own names, and can be listed and read.
    """

    refusal: str = ""

    @property
    def architecture(self) -> str:
        raise InputError(self.refusal)


def opens_directly(folder: Path) -> bool:
    """Says whether a folder opens without a conversion.

    A diffusion model has no conversion, so it is shown as it is too.
    """
    return folder_config(folder) is not None or _is_diffusion(folder)


def open_sdnq(folder: Path, name: str | None = None) -> Checkpoint:
    folder = folder.absolute()
    stored = read_folder(folder)
    if _is_diffusion(folder):
        refusal = (
            f"{folder}: this is a diffusion model, and generating images is not supported; "
            "pipe inspect and pipe convert --to sdnq work on it"
        )
        return _unrunnable(folder, stored, refusal)
    try:
        metadata = folder_metadata(folder, name)
    except InputError as error:
        return _unrunnable(folder, stored, str(error))
    weights = describe_weights(folder, stored.parameters)
    forms = [form for weight in weights for form in forms_of(weight, stored.parameters)]
    shards, tensors = _mounted(folder, stored, forms)
    metadata |= _sdnq_keys(stored, forms)
    return Checkpoint(shards[0], shards, metadata, tensors, stored.tensors, tuple(_remarks(forms, tensors)))


def _is_diffusion(folder: Path) -> bool:
    """Says whether diffusers wrote its config."""
    config = read_settings(folder / "config.json", optional=True).metadata
    return "_diffusers_version" in config or "_class_name" in config


def _unrunnable(folder: Path, stored: SdnqFolder, refusal: str) -> Checkpoint:
    forms, plain = [], {}
    for name, each in stored.parameters.items():
        if isinstance(each, Matrix):
            forms += forms_of(Weight(name, each.shape, (Piece.whole(name, each.shape),)), stored.parameters)
        else:
            plain[name] = each
    shards, tensors = _mounted(folder, stored, forms)
    settings = read_settings(folder / "config.json", optional=True).metadata
    metadata = {key: value for key, value in settings.items() if isinstance(value, str | int | float)}
    metadata |= _sdnq_keys(stored, forms)
    listed = dict(sorted((plain | tensors).items()))
    return UnrunnableCheckpoint(shards[0], shards, metadata, listed, stored.tensors, refusal=refusal)


def _mounted(
    folder: Path, stored: SdnqFolder, forms: Sequence[Form]
) -> tuple[tuple[Path, ...], dict[str, Tensor]]:
    """Returns the shards and tensors of a folder's virtual file.

    The configs count as shards, since a change to them changes the weights.
    """
    configs = [path for name in ("config.json", CONFIG_FILE) if (path := folder / name).exists()]
    shards = (*sorted({tensor.path for tensor in stored.tensors.values()}), *configs)
    stamps = [FileStamp.of(path) for path in shards]
    path = folder / f".sdnq-{digest(ascii((stamps, [form.name for form in forms])))}"
    image = Image(folder, path, forms, stamps)
    mount(path, image)
    return shards, image.tensors


def _sdnq_keys(stored: SdnqFolder, forms: Sequence[Form]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if stored.config:
        keys["sdnq.version"] = stored.config.settings.text("sdnq_version", NEWEST_VERSION)
    for form in forms:
        if rotation := form.rotation:
            key = _ROTATION_KEY + form.name.removesuffix(".weight")
            keys[key] = -rotation.span if rotation.by_fours else rotation.span
    return keys


def _remarks(forms: Sequence[Form], tensors: dict[str, Tensor]) -> Iterator[str]:
    expanded = defaultdict(list)
    for form in forms:
        if form.expanded_for:
            expanded[form.expanded_for].append(tensors[form.name])
    for cause, found in expanded.items():
        others = f" and {len(found) - 1} more" if len(found) > 1 else ""
        size = format_size(sum(tensor.nbytes for tensor in found))
        yield f"{found[0].name}{others}: expanded to {size} of float32, which is slower, for {cause}"
