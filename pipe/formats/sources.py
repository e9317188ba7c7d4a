"""This module parses a MODEL argument: a path on this machine or a hub repository, and perhaps a type."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from pipe.errors import InputError

CONVERTIBLE = ("F32", "F16", "Q8_0", "Q4_0")
HUB_SCHEME = "hf://"  # before a name, so that no path of that name can win
MAIN = "main"

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_HUB_SITE = re.compile(r"(https?://)?(www\.)?(hf|huggingface)\.co/", re.I)
_HUB_PAGE = re.compile(
    r"(?P<name>[^/]+/[^/]+)/(tree|blob|resolve)/(?P<revision>refs/pr/[0-9]+|[^/]+)(/(?P<file>.+))?"
)
# As the hub's own client spells a file after hf://.
_HUB_FILE = re.compile(r"(?P<repo>[^/:@]+/[^/:@]+(@refs/pr/[0-9]+|@[^/:]+)?)/(?P<file>[^:]+\.gguf)", re.I)
_REVISION = re.compile(r"(?=.{1,80}$)\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)
_MOST_CHOICE_CHARACTERS = 1024
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pt", ".pth", ".json")


@dataclass(frozen=True)
class HubRepo:
    """This is a repository on the hub, at one revision."""

    name: str
    revision: str = MAIN  # a branch, tag or commit

    def __str__(self) -> str:
        return self.name if self.revision == MAIN else f"{self.name}@{self.revision}"


def parse_source(model: str | os.PathLike[str]) -> tuple[Path | HubRepo, str | None]:
    """Returns an existing path or a hub repository, and the :QUANT that followed it, in upper case.

    A .safetensors file stands for its folder. A repository may also be followed by the name of a GGUF file.
    """
    text = os.fspath(model)
    if not text or "\0" in text:
        raise InputError(f"{text!r} is not a model: name a file, a folder or a hub repository (org/repo)")
    if text.startswith(HUB_SCHEME):
        return _on_hub(text.removeprefix(HUB_SCHEME))
    if text.lower().startswith(("http://", "https://")):
        if _HUB_SITE.match(text):
            return _on_hub(text)
        raise InputError(f"{text}: is a URL; download the file, or name a hub repository as org/repo")
    name, quant = text, None
    if ":" in text and not _exists(text):
        name, _, quant = text.rpartition(":")
    if _exists(name):
        source = _path(name)
        if source.suffix == ".safetensors" and not source.is_dir():
            source = source.parent
        return source, None if quant is None else _choice(quant)
    could_be_repo = _HUB_NAME.fullmatch(name.partition("@")[0]) and not name.lower().endswith(_FILE_SUFFIXES)
    if isinstance(model, str) and (could_be_repo or _HUB_SITE.match(name)):
        return _on_hub(text)
    raise InputError(f"{text}: no such file or folder")


def _on_hub(text: str) -> tuple[HubRepo, str | None]:
    """Reads org/repo[@REVISION][:QUANT], or the address of a repository's page or of one of its files."""
    if site := _HUB_SITE.match(text):
        text = re.split(r"[?#]", text[site.end() :])[0].rstrip("/")
        if page := _HUB_PAGE.fullmatch(text):
            text = unquote(f"{page['name']}@{page['revision']}")
            if (file := unquote(page["file"] or "")) and not file.endswith(".safetensors"):
                text += f":{file}"
    if within := _HUB_FILE.fullmatch(text):
        text = f"{unquote(within['repo'])}:{within['file']}"
    repo, colon, choice = text.partition(":")
    name, at, revision = repo.partition("@")
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"{name[:200]!r} is not the name of a hub repository (org/repo[@REVISION][:QUANT])")
    if "@" in choice and not names_a_file(choice):
        raise InputError(f"{text[:200]}: the revision comes before the type, as in {name}@REVISION:QUANT")
    if at and not _REVISION.fullmatch(revision):
        raise InputError(
            f"{name}: after the @ comes a branch, tag or commit of up to 80 characters, not {revision[:90]!r}"
        )
    if re.fullmatch(r"[0-9A-F]{40}", revision):
        revision = revision.lower()
    is_default = not colon or choice.lower() == "latest"  # Ollama's name for it
    return HubRepo(name, revision or MAIN), None if is_default else _choice(choice)


def names_a_file(choice: str) -> bool:
    return choice.lower().endswith(".gguf")


def _choice(text: str) -> str:
    if not 0 < len(text) <= _MOST_CHOICE_CHARACTERS:
        raise InputError(f"after the colon comes a type, such as Q4_K_M, not {text[:40]!r}")
    return text if names_a_file(text) else text.upper()


def convertible_type(quant: str) -> str:
    if quant.upper() not in CONVERTIBLE:
        raise InputError(f"cannot convert to {quant!r}; choose f32, f16, Q8_0 or Q4_0")
    return quant.upper()


def list_folder(folder: Path) -> list[str]:
    """Returns sorted names, without hidden files such as the ._ twins that macOS leaves on shared disks."""
    try:
        return sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {error.strerror}") from None


def _path(name: str) -> Path:
    # Path.expanduser raises for an unknown user, where a file may simply start with a tilde.
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111


def _exists(name: str) -> bool:
    try:
        _path(name).lstat()
    except PermissionError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}") from None
    except OSError:
        return False
    return bool(name)
