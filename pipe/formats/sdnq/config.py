"""This module reads an SDNQ quantization config, whose lists pick out parameters by name."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import regex

from pipe.errors import InputError
from pipe.formats.io.files import read_small_file
from pipe.formats.io.json_files import MAX_JSON_BYTES, JsonSettings, parse_settings, read_settings
from pipe.formats.sdnq.hadamard import MAX_SPAN
from pipe.formats.sdnq.recipe import ROTATES_BY_FOURS, Recipe, Version

MAX_ENTRIES = 1 << 20
MAX_SCANNED = 1024  # prefixes and patterns, which are tried one by one on every name
MAX_ENTRY_LENGTH = 1024
MATCH_SECONDS = 0.25

CONFIG_FILE = "quantization_config.json"
NEWEST_VERSION = "0.3.0"  # also stands for a config that names none
MAX_SVD_RANK = 4096
MAX_SVD_STEPS = 256
MAX_DTYPES = 256

_ROUNDS_HADAMARD_UP = (0, 3, 0)  # 0.1.9 takes another block size, which no tensor shows
_INTEGERS = re.compile(r"(u?)int([2-8])")
_MINIMUM = re.compile(r"(?:minimum)?[-_]*(u?)(?:int)?([0-9]{1,2})[-_]*(?:bits?)?")
_INTEGER_MATMULS = ("int8", "uint8")
_FLOAT_MATMULS = ("fp8", "float8_e4m3fn", "float8_e5m2", "fp16", "float16")
# All that the package writes, up to NEWEST_VERSION.
_KEYS = (
    *(
        "quant_method",
        "sdnq_version",
        "weights_dtype",
        "weights_dtype_order",
        "scale_dtype",
        "zero_point_dtype",
    ),
    *(
        "group_size",
        "dequantize_fp32",
        "use_hadamard",
        "hadamard_group_size",
        "use_svd",
        "svd_rank",
        "svd_steps",
    ),
    *("use_quantized_matmul", "use_quantized_matmul_conv", "quantized_matmul_dtype", "quant_conv"),
    *("quant_embedding", "use_codebook", "use_codebook_scale", "codebook_steps", "use_stochastic_rounding"),
    *("use_static_quantization", "use_dynamic_quantization", "dynamic_loss_threshold"),
    *(f"dynamic_loss_{error}_error_weight" for error in ("average", "max_row", "max")),
    *("add_skip_keys", "minimum_allowed_numel", "minimum_allowed_channel_size", "modules_to_not_convert"),
    *("modules_to_not_use_matmul", "modules_dtype_dict", "modules_quant_config", "quantization_device"),
    *("return_device", "non_blocking", "use_grad_ckpt", "is_integer", "is_unsigned", "is_training"),
)
_MOST_UNKNOWN_KEYS = 64


class NameList:
    """This list picks out parameters by name.

    An entry is a whole name or one of its components, `.prefix`, or a pattern with `*`.
    """

    def __init__(self, path: Path, key: str, entries: Any) -> None:
        self._where = f"{path}: {key}"
        self.entries: Sequence[str] = [entries] if isinstance(entries, str) else entries
        if not isinstance(self.entries, list) or not all(isinstance(each, str) for each in self.entries):
            raise InputError(f"{self._where} should be a list of names")
        if len(self.entries) > MAX_ENTRIES or max(map(len, self.entries), default=0) > MAX_ENTRY_LENGTH:
            raise InputError(
                f"{self._where} may hold {MAX_ENTRIES:,} names of {MAX_ENTRY_LENGTH:,} characters at most"
            )
        self._places: dict[str, int] = {}
        for place, entry in enumerate(self.entries):
            self._places.setdefault(entry, place)
        self._prefixes = [entry for entry in self._places if entry.startswith(".")]
        starred = [entry for entry in self._places if "*" in entry and not entry.startswith(".")]
        self.scanned = len(self._prefixes) + len(starred)
        if self.scanned > MAX_SCANNED:
            raise InputError(f"{self._where} has more than {MAX_SCANNED:,} prefixes and patterns")
        self._patterns = {entry: self._compile(entry) for entry in starred}

    def find(self, name: str) -> str | None:
        """Returns the first entry that picks this parameter, whose name ends in `.weight`."""
        hits = [each for each in (name, *name.split(".")) if each in self._places]
        hits += [entry for entry in self._prefixes if name.startswith(entry[1:])]
        hits += [entry for entry in self._patterns if self._matches(entry, name)]
        return min(hits, key=self._places.__getitem__, default=None)

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    def _compile(self, entry: str) -> regex.Pattern[str]:
        """Returns an entry's pattern.

        A star is any text, and a dot before one is a real dot. The rest is a regular expression.
        """
        if "{" in entry or regex.search(r"\(\?[^:=!<]", entry):  # these can take any amount of memory
            raise InputError(f"{self._where}: {entry!r} has a counted repeat, a flag or a recursion")
        try:
            return regex.compile(regex.sub(r"(\.?)\*", lambda star: r"\..*" if star[1] else ".*", entry))
        except (regex.error, RecursionError, ValueError, KeyError) as error:
            raise InputError(f"{self._where}: {entry!r} is not a valid pattern: {error}") from None

    def _matches(self, entry: str, name: str) -> bool:
        try:
            return bool(self._patterns[entry].match(name, timeout=MATCH_SECONDS))
        except (TimeoutError, MemoryError):
            raise InputError(f"{self._where}: the pattern {entry!r} takes too long on {name!r}") from None


class SdnqConfig:
    """This is a checked quantization config.

    Storage that pipe lacks is refused only where a tensor has it, by `recipe`.
    """

    def __init__(self, settings: JsonSettings) -> None:
        self.path, self.settings = settings.path, settings
        if (method := settings.text("quant_method", "sdnq")).lower() != "sdnq":
            raise InputError(f"{self.path}: quant_method is {method[:80]!r}, and only sdnq is supported")
        self.version = _version(settings)
        self.not_converted = self._names("modules_to_not_convert")
        self._without_matmul = self._names("modules_to_not_use_matmul")
        self._overrides = settings.section("modules_quant_config")
        self._overridden = NameList(self.path, "modules_quant_config", list(self._overrides.metadata))
        self._dtypes: dict[str, NameList] = {}
        for dtype, entries in settings.section("modules_dtype_dict").metadata.items():
            self._dtypes[dtype] = NameList(self.path, f"modules_dtype_dict[{dtype[:80]!r}]", entries)
            if len(self._dtypes) > MAX_DTYPES or sum(n.scanned for n in self._dtypes.values()) > MAX_SCANNED:
                raise InputError(
                    f"{self.path}: modules_dtype_dict may have {MAX_DTYPES} types, "
                    f"and {MAX_SCANNED:,} prefixes and patterns"
                )

    def singles_out(self, name: str) -> bool:
        """Says whether the parameter has a type or settings of its own."""
        return any(name in names for names in (self._overridden, *self._dtypes.values()))

    def recipe(self, name: str) -> Recipe:
        """Returns the recipe for the parameter of this full name, supposing that it is quantized."""
        own = self.settings
        if (entry := self._overridden.find(name)) is not None:
            own = JsonSettings(self.path, {**own.metadata, **self._overrides.section(entry).metadata})
        dtype = self._dtype(name, own.text("weights_dtype", "int8").lower())
        if not (integers := _INTEGERS.fullmatch(dtype)):
            raise self._unsupported(name, f"the type {dtype[:80]!r}")
        self._refuse_other_storage(name, own)
        matmul = own.text("quantized_matmul_dtype", "int8")
        if matmul not in _INTEGER_MATMULS + _FLOAT_MATMULS:
            raise InputError(f"{self.path}: there is no quantized_matmul_dtype {matmul[:80]!r}")
        return Recipe(
            version=self.version,
            bits=int(integers[2]),
            signed=not integers[1],
            group_size=own.integer("group_size", 0),
            use_matmul=own.flag("use_quantized_matmul", False) and name not in self._without_matmul,
            integer_matmul=matmul in _INTEGER_MATMULS,
            hadamard_size=own.flag("use_hadamard", False) and self.hadamard_size(own),
            svd_rank=own.flag("use_svd", False) and own.count("svd_rank", 32, MAX_SVD_RANK),
            svd_steps=min(max(own.integer("svd_steps", 8), 0), MAX_SVD_STEPS),
            float32_scales=own.flag("dequantize_fp32", True),
        )

    def hadamard_size(self, own: JsonSettings) -> int:
        size = own.count("hadamard_group_size", 256 if self.version >= ROTATES_BY_FOURS else 128, MAX_SPAN)
        if size.bit_count() > 1 and self.version < _ROUNDS_HADAMARD_UP:
            raise InputError(
                f"{self.path}: hadamard_group_size is {size}, but must be a power of 2 before sdnq 0.3.0"
            )
        return size

    def unknown_keys(self) -> list[str]:
        """Returns the keys that sdnq does not have, also in a layer's own settings.

        A misspelt one is refused.
        """
        sections = [self.settings, *map(self._overrides.section, self._overrides.metadata)]
        unknown = sorted({key for section in sections for key in section.metadata}.difference(_KEYS))
        if len(unknown) > _MOST_UNKNOWN_KEYS:
            raise InputError(f"{self.path}: has more than {_MOST_UNKNOWN_KEYS} keys that sdnq does not know")
        _refuse_misspelt(self.path, unknown)
        return unknown

    def _names(self, key: str) -> NameList:
        return NameList(self.path, key, self.settings.metadata.get(key, []))

    def _dtype(self, name: str, usual: str) -> str:
        for key in (key.lower() for key, names in self._dtypes.items() if name in names):
            if not (key.startswith("minimum") or key.endswith(("bit", "bits"))):
                return key
            if not (minimum := _MINIMUM.fullmatch(key)):
                raise InputError(f"{self.path}: {key[:80]!r} in modules_dtype_dict names no number of bits")
            bits, width = int(minimum[2]), re.search(r"[0-9]{1,2}", usual)
            if (int(width[0]) if width else 1) < bits:
                return f"uint{bits}" if minimum[1] or bits <= 4 else f"int{bits}"
        return usual

    def _refuse_other_storage(self, name: str, own: JsonSettings) -> None:
        if own.flag("use_codebook", False):
            raise self._unsupported(name, "a code book (use_codebook)")
        for key in ("scale_dtype", "zero_point_dtype"):
            if own.text(key, "none") != "none":
                raise self._unsupported(name, f"quantized scales ({key})")
        if (size := own.integer("group_size", 0)) < -1:
            raise self._unsupported(name, f"one scale for the whole tensor (group_size {size})")

    def _unsupported(self, name: str, storage: str) -> InputError:
        return InputError(
            f"{self.path}: {name} has {storage}, which is not supported; "
            "pipe takes int2 to int8 and uint2 to uint8, with float scales for rows or groups"
        )


def parse_config(path: Path, content: bytes) -> SdnqConfig:
    """Returns the config in a quantization_config.json, or in a config.json that holds one."""
    settings = parse_settings(path, content)
    if "quantization_config" in settings.metadata:
        settings = settings.section("quantization_config")
    if not settings.metadata.keys() & {"quant_method", "weights_dtype"}:
        _refuse_misspelt(path, list(settings.metadata)[:_MOST_UNKNOWN_KEYS])
        raise InputError(f"{path}: not an SDNQ config: it has neither quant_method nor weights_dtype")
    return SdnqConfig(settings)


def read_config(path: Path) -> SdnqConfig:
    return parse_config(path, read_small_file(path, MAX_JSON_BYTES))


def folder_config(folder: Path) -> SdnqConfig | None:
    """Returns a folder's config, or None if the checkpoint is not SDNQ's.

    As in sdnq, the separate file wins.
    """
    settings = read_settings(folder / CONFIG_FILE, optional=True)
    if not settings.metadata:
        settings = read_settings(folder / "config.json", optional=True).section("quantization_config")
    method: Any = settings.metadata.get(
        "quant_method", "sdnq" if "weights_dtype" in settings.metadata else ""
    )
    return SdnqConfig(settings) if str(method).lower().startswith("sdnq") else None


def _refuse_misspelt(path: Path, keys: list[str]) -> None:
    for key in keys:
        if key not in _KEYS and (meant := difflib.get_close_matches(key[:80].lower(), _KEYS, 1, cutoff=0.8)):
            raise InputError(f"{path}: sdnq has no key {key[:80]!r}; write {meant[0]!r}, or remove it")


def _version(settings: JsonSettings) -> Version:
    text = settings.text("sdnq_version", NEWEST_VERSION)
    if not (numbers := re.match(r"\s*v?([0-9]{1,6})\.([0-9]{1,6})(?:\.([0-9]{1,6}))?", text)):
        raise InputError(f"{settings.path}: sdnq_version should be like {NEWEST_VERSION}, not {text[:80]!r}")
    return tuple(int(number or 0) for number in numbers.groups())
