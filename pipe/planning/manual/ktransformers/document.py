"""A rule file as YAML nodes, which know their lines and construct nothing."""

import codecs
from pathlib import Path

import yaml

from pipe.errors import InputError
from pipe.formats.io.files import SNIFF_BYTES, failed_download, read_small_file

MAX_FILE_BYTES = 256 << 10
MAX_NODES = 50_000  # with every alias written out
MAX_DEPTH = 16


def read_text(path: Path) -> str:
    content = read_small_file(path, MAX_FILE_BYTES)
    if content and (mistake := failed_download(content[:SNIFF_BYTES])):
        raise InputError(f"{path}: {mistake}")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Notepad's "ANSI" has bullets and curly quotes of its own.
    for encoding in ("utf-16",) if wide else ("utf-8-sig", "cp1252"):
        try:
            return content.decode(encoding).rstrip("\x1a")
        except UnicodeDecodeError:
            continue
    raise InputError(f"{path}: is not text in UTF-8 or UTF-16")


def compose(text: str, path: Path) -> yaml.Node | None:
    try:
        _check_size(text, path)
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {number}: not valid YAML: it holds a control character") from None
    except InputError:
        raise
    except (ValueError, OverflowError) as error:  # an escape that names no character
        raise InputError(f"{path}: not valid YAML: {error}") from None
    return root


def _check_size(text: str, path: Path) -> None:
    nodes, sizes = 0, dict[str | None, int]()
    unclosed: list[tuple[str | None, int]] = []  # each anchor, and the nodes before it
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            inside_itself = any(anchor == event.anchor for anchor, _ in unclosed)
            nodes += MAX_NODES if inside_itself else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = nodes - before
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.CollectionStartEvent):
                unclosed.append((event.anchor, nodes))
            nodes += 1
        if nodes > MAX_NODES or len(unclosed) > MAX_DEPTH:
            excess = (
                f"more than {MAX_NODES:,} values, with its aliases written out"
                if nodes > MAX_NODES
                else f"more than {MAX_DEPTH} levels of nesting"
            )
            assert event.start_mark
            raise InputError(f"{path}, line {event.start_mark.line + 1}: the file has {excess}")
