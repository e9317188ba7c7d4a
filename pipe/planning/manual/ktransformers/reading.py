"""This reads a rule file's rules, and names every fault by rule and line. Its YAML constructs nothing."""

import difflib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import yaml

from pipe.errors import InputError
from pipe.formats.io.files import SNIFF_BYTES, decode_text, failed_download, read_small_file
from pipe.planning.hardware.devices import device_name
from pipe.planning.manual.ktransformers.repair import repair
from pipe.planning.manual.patterns import quoted

MAX_FILE_BYTES = 256 << 10
MAX_NODES = 50_000  # with every alias written out
MAX_DEPTH = 16

MAX_RULES = 512
_DEVICE_KEYS = ("generate_device", "prefill_device", "out_device")
_KEYS = {
    "rule": ("match", "replace", "recursive"),
    "match": ("name", "class"),
    "replace": ("class", "kwargs"),
    "kwargs": (*_DEVICE_KEYS, "generate_op", "prefill_op", "transfer_map"),
}
_HOMES = {
    "rule": "in the rule itself",
    "match": "under match",
    "replace": "under replace",
    "kwargs": "under kwargs",
}
_TAG = "tag:yaml.org,2002:"


def read_text(path: Path) -> str:
    content = read_small_file(path, MAX_FILE_BYTES)
    if content and (mistake := failed_download(content[:SNIFF_BYTES])):
        raise InputError(f"{path}: {mistake}")
    return decode_text(path, content).rstrip("\x1a")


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


@dataclass(frozen=True, eq=False)
class Rule:
    """A rule is one entry of the file: which modules it matches, and where it puts them."""

    number: int
    line: int
    pattern: str | None
    matched_class: str | None
    replaces: bool  # with an operator, rather than keeping the module
    recursive: bool
    devices: dict[str, str] = field(default_factory=dict)  # by key; each "cpu" or "cuda:N"
    transfers: dict[int, str] = field(default_factory=dict)


class RuleFile(NamedTuple):
    """This holds a file's rules, and what reading and repairing it found."""

    rules: list[Rule]
    warnings: list[str]
    from_markdown: bool


class _Entry(NamedTuple):
    key: yaml.ScalarNode
    value: yaml.Node


def read_rules(path: Path) -> RuleFile:
    text, repairs, from_markdown = repair(read_text(path))
    root = compose(text, path)
    if not isinstance(root, yaml.SequenceNode) or not root.value:
        raise InputError(
            f"{path}: holds no rules. It should be a YAML list, each entry with match and replace"
        )
    if len(root.value) > MAX_RULES:
        raise InputError(f"{path}: has {len(root.value):,} rules; the limit is {MAX_RULES}")
    warnings = [f"repaired the rule file: {each}" for each in repairs]
    rules = [_RuleReader(path, number, warnings).read(node) for number, node in enumerate(root.value, 1)]
    return RuleFile(rules, warnings, from_markdown)


class _RuleReader:
    def __init__(self, path: Path, number: int, warnings: list[str]) -> None:
        self._path, self._number, self._warnings = path, number, warnings

    def read(self, node: yaml.Node) -> Rule:
        rule = self._section(node, "rule")
        match, replacement = (self._section(rule.get(key), key) for key in ("match", "replace"))
        kwargs = self._section(replacement.get("kwargs"), "kwargs")
        pattern, matched_class = (self._text(match.get(key), key) for key in _KEYS["match"])
        for key, text in zip(_KEYS["match"], (pattern, matched_class), strict=True):
            if key in match and text is None:
                raise self._error(match[key], f"{key} has no value")
        if pattern is None and matched_class is None:
            raise self._error(node, "it needs match, with a name or a class under it")
        if "replace" not in rule:
            raise self._error(node, "it needs replace")
        return Rule(
            self._number,
            node.start_mark.line + 1,
            pattern,
            matched_class,
            replaces=self._text(replacement.get("class"), "class") not in (None, "default"),
            recursive=self._recursive(rule.get("recursive")),
            devices={key: device for key in _DEVICE_KEYS if (device := self._device(kwargs.get(key), key))},
            transfers=self._transfers(kwargs.get("transfer_map")),
        )

    def _section(self, node: yaml.Node | None, section: str) -> dict[str, yaml.Node]:
        entries = self._entries(node, "a rule" if section == "rule" else section)
        for name, (key, _) in entries.items():
            if name in _KEYS[section]:
                continue
            if homes := [_HOMES[other] for other, keys in _KEYS.items() if name in keys]:
                raise self._error(key, f"{name} stands {_HOMES[section]}, but belongs {' or '.join(homes)}")
            close = difflib.get_close_matches(name[:80], _KEYS[section], 1, cutoff=0.8)
            complaint = f"{quoted(name)} is no known key{f'; is it {close[0]}?' if close else ''}"
            if section in ("rule", "match"):
                raise self._error(key, complaint)
            if close or section == "replace":  # operators have many more kwargs, which place nothing
                self._warn(key, complaint)
        return {name: entry.value for name, entry in entries.items()}

    def _entries(self, node: yaml.Node | None, what: str, depth: int = 0) -> dict[str, _Entry]:
        if node is None or node.tag == f"{_TAG}null":
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"{what} should hold keys with values")
        if depth > MAX_DEPTH:
            raise self._error(node, f"it has more than {MAX_DEPTH} levels of merges (<<)")
        own: dict[str, _Entry] = {}
        merged: dict[str, _Entry] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key should be a plain word")
            if key.tag == f"{_TAG}merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(source, "what << merges", depth + 1) | merged
            elif key.value in own:
                raise self._error(key, f"{quoted(key.value)} is there twice; check the indentation")
            else:
                own[key.value] = _Entry(key, value)
        return merged | own

    def _text(self, node: yaml.Node | None, key: str) -> str | None:
        if node is None or node.tag == f"{_TAG}null":
            return None
        if not isinstance(node, yaml.ScalarNode) or not node.tag.startswith(_TAG) or "python" in node.tag:
            raise self._error(node, f"{key} should be plain text")
        return str(node.value)

    def _device(self, node: yaml.Node | None, key: str) -> str | None:
        text = (self._text(node, key) or "none").strip().lower()
        if node is None or text == "none":
            return None
        if not (name := device_name(text)):
            raise self._error(node, f"{key} is {quoted(text)}, but should be cpu, cuda or cuda:N")
        return name

    def _recursive(self, node: yaml.Node | None) -> bool:
        if node is None:
            return True
        text = self._text(node, "recursive")
        says_no = not text or text.lower() in ("false", "no", "off", "0")
        if says_no and text and node.tag == f"{_TAG}str":
            self._warn(node, f"recursive is the text {quoted(text)}, which counts as true; remove the quotes")
            return True
        return not says_no

    def _transfers(self, node: yaml.Node | None) -> dict[int, str]:
        transfers = {}
        for layer, (key, value) in self._entries(node, "transfer_map").items():
            if not re.fullmatch(r"[0-9]{1,9}", layer):
                raise self._error(
                    key, f"transfer_map has the key {quoted(layer)}, but its keys are layer numbers"
                )
            if key.tag != f"{_TAG}int":
                self._warn(key, f"the quoted layer {layer} in transfer_map never matches; remove the quotes")
            elif device := self._device(value, f"transfer_map's {layer}"):
                transfers[int(layer)] = device
        return transfers

    def _warn(self, node: yaml.Node, complaint: str) -> None:
        self._warnings.append(f"rule {self._number}, line {node.start_mark.line + 1}: {complaint}")

    def _error(self, node: yaml.Node, complaint: str) -> InputError:
        return InputError(f"{self._path}: rule {self._number}, line {node.start_mark.line + 1}: {complaint}")
