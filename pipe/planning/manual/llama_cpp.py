"""llama.cpp's flags place layers (-ts, -ngl, -sm, -mg) and tensors (-ot, --cpu-moe, --n-cpu-moe)."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.models.model import Model
from pipe.planning.hardware.devices import MAX_STAGES, Device
from pipe.planning.manual.layers import (
    HOST,
    ManualPlacement,
    gpus_among,
    is_routed,
    place_name,
    stages_from,
    tensors_by_layer,
)
from pipe.planning.manual.patterns import Patterns, quoted
from pipe.settings.manual import CpuMoe, Manual

MAX_SHARE = 1e30  # float32 holds their sum
_ALL_LAYERS = 1 << 31
_ONLY_ZEROS = "-ts gives every GPU a share of zero; at least one must be larger"

MAX_OVERRIDES = 1024
_ROUTED = r"\.ffn_\w+_exps\."
_TABLES = ("token_embd", "per_layer_token_embd")


def read_shares(text: str) -> list[float]:
    entries = [entry for entry in re.split(r"[,/;\s]+", text) if entry]
    try:
        shares = [float(entry) for entry in entries]
    except ValueError:
        shares = []
    if not shares or not all(0 <= share <= MAX_SHARE for share in shares):
        raise InputError(f"-ts {quoted(text)}: write a number from 0 up for each GPU, as in 18,17")
    if len(shares) > MAX_STAGES:
        raise InputError(f"-ts has {len(shares)} shares; the limit is {MAX_STAGES}")
    if not any(shares):
        raise InputError(_ONLY_ZEROS)
    return shares


def read_gpu_layers(given: str | int | None) -> int | None:
    """Reads -ngl. None leaves the number to the planner."""
    text = str(given).strip().lower()
    if given is None or text in ("auto", "-1"):
        return None
    if text != "all" and not re.fullmatch(r"[+-]?[0-9]{1,10}", text):
        raise InputError(f"-ngl must be a whole number, all or auto, not {quoted(text)}")
    return _ALL_LAYERS if text == "all" or int(text) < 0 else int(text)


def uses_one_gpu(manual: Manual) -> bool:
    mode = (manual.split_mode or "layer").strip().lower()
    if mode in ("row", "tensor"):
        raise InputError(
            f"-sm {mode} cuts every matrix across the GPUs, but a stage holds whole layers. "
            "Use -sm layer, which is the default"
        )
    if mode not in ("layer", "none"):
        raise InputError(f"-sm must be layer or none, not {quoted(mode)}")
    return mode == "none"


def spread(blocks: int, gpu_layers: int | None, gpus: Sequence[int], shares: Sequence[float]) -> list[int]:
    """Returns the place of each block, then of the output. float32 makes the borders those of llama.cpp."""
    offloaded = min(_ALL_LAYERS if gpu_layers is None else gpu_layers, blocks + 1) if gpus else 0
    if not offloaded:
        return [HOST] * (blocks + 1)
    totals = np.cumsum(shares, dtype=np.float32)
    if not totals[-1]:
        raise InputError(_ONLY_ZEROS)
    progress = np.arange(offloaded, dtype=np.float32) / np.float32(offloaded)
    owners = np.searchsorted(totals / totals[-1], progress, side="right")
    return [HOST] * (blocks + 1 - offloaded) + [gpus[owner] for owner in owners]


class Override(NamedTuple):
    """An override sends the tensors that match its pattern to one place."""

    source: str  # for messages
    pattern: str
    place: int


def read_overrides(
    given: Sequence[str | CpuMoe], devices: Sequence[Device], layer_count: int
) -> list[Override]:
    overrides = [override for flag in given for override in _read(flag, devices, layer_count)]
    if len(overrides) > MAX_OVERRIDES:
        raise InputError(f"-ot has {len(overrides):,} patterns; the limit is {MAX_OVERRIDES:,}")
    return overrides


def match_overrides(overrides: Sequence[Override], tensors: Collection[Tensor]) -> dict[str, Override]:
    """Returns the first override that matches, for each tensor that has one.

    A stack of experts also goes by its names in the file.
    """
    patterns, matched = Patterns(), dict[str, Override]()

    def matches(pattern: str, tensor: Tensor) -> bool:
        spellings = {(tensor.name,), tensor.stored_names}
        return any(all(patterns.found(pattern, name, "-ot") for name in names) for names in spellings)

    for override in overrides:
        patterns.check(override.pattern, "-ot")
        for tensor in tensors:
            if tensor.name not in matched and matches(override.pattern, tensor):
                matched[tensor.name] = override
    return matched


def _read(flag: str | CpuMoe, devices: Sequence[Device], layer_count: int) -> Iterator[Override]:
    if isinstance(flag, str):
        # A comma inside braces is part of a count, as in \d{1,2}.
        entries = [entry.strip() for entry in re.split(r",(?!\d{0,9}\})", flag)]
        for entry in [entry for entry in entries if entry] or [""]:
            pattern, separator, device = entry.rpartition("=")
            if not separator:
                raise InputError(f"-ot {quoted(entry)}: write PATTERN=DEVICE, as in exps=CPU")
            yield Override(f"-ot {quoted(entry)}", pattern.strip(), _place(device.strip(), devices))
    elif flag.layers is None or flag.layers >= layer_count:
        yield Override("--cpu-moe" if flag.layers is None else f"--n-cpu-moe {flag.layers}", _ROUTED, HOST)
    elif flag.layers < 0:
        raise InputError(f"--n-cpu-moe must be 0 or more, not {flag.layers}")
    elif flag.layers:
        yield Override(
            f"--n-cpu-moe {flag.layers}", rf"^blk\.({'|'.join(map(str, range(flag.layers)))}){_ROUTED}", HOST
        )


def _place(name: str, devices: Sequence[Device]) -> int:
    places = {"CPU": HOST, "CUDA_HOST": HOST}
    for gpu in reversed(gpus_among(devices)):
        places[devices[gpu].name.upper().replace(":", "")] = gpu
    if (place := places.get(name.upper().replace(":", ""))) is None:
        known = ", ".join(sorted(places.keys() - {"CUDA_HOST"}))
        raise InputError(f"-ot: {quoted(name)} is not one of the devices in use: {known}")
    return place


def _is_table(name: str) -> bool:
    return name.partition(".")[0] in _TABLES


class FlagPlacement:
    """This places a model as llama.cpp's flags say, and refuses what stages of whole layers cannot do."""

    def __init__(
        self, model: Model, manual: Manual, devices: Sequence[Device], free_bytes: Sequence[int]
    ) -> None:
        self._model, self._manual, self._devices, self._free_bytes = model, manual, devices, free_bytes
        self._gpus = gpus_among(devices)
        self._gpu_layers, self._one_gpu = read_gpu_layers(manual.gpu_layers), uses_one_gpu(manual)
        self._shares = None if manual.tensor_split is None else read_shares(manual.tensor_split)
        self._layers = tensors_by_layer(model)
        overrides = read_overrides(manual.overrides, devices, model.layer_count)
        self._matched = match_overrides(overrides, model.checkpoint.tensors.values())
        winners = {override.source for override in self._matched.values()}
        idle = dict.fromkeys(override.source for override in overrides if override.source not in winners)
        self._warnings = [f"{source} changes nothing: no tensor is left for it to match" for source in idle]

    def resolve(self) -> ManualPlacement:
        if not self._gpus:
            return self._without_gpus()
        if self._manual.main_gpu is not None and not self._one_gpu:
            self._warnings.append("-mg changes nothing without -sm none")
        for table in _TABLES:
            if (override := self._matched.get(f"{table}.weight")) and override.place != HOST:
                self._warnings.append(f"{override.source} matches {table}, but embeddings stay on the host")
        if not self._fixes_layers():
            return ManualPlacement(None, self._host_experts(None), tuple(self._warnings))
        *blocks, output = spread(self._blocks, self._gpu_layers, *self._gpus_in_use())
        places = [self._layer_place(layer, blocks[layer]) for layer in range(self._model.layer_count)]
        self._check_output(output, places[-1])
        stages = stages_from(places, self._devices, "-ot")
        if (idle := len(self._devices) - len(self._gpus) - (HOST in places)) > 0:
            self._warnings.append(f"the flags put no layer on {idle} CPU stage(s) of --devices")
        return ManualPlacement(stages, self._host_experts(places), tuple(self._warnings))

    def _without_gpus(self) -> ManualPlacement:
        """Returns the placement on CPUs alone, where -ts still divides the layers among the stages."""
        manual, stages = self._manual, None
        given = {"-ngl": manual.gpu_layers, "-sm": manual.split_mode, "-mg": manual.main_gpu}
        everyone = range(len(self._devices))
        if self._shares and len(everyone) > 1:
            places = spread(self._blocks, None, everyone, self._shares_of(everyone))
            stages = stages_from(places[: self._model.layer_count], self._devices, "-ts")
        else:
            given["-ts"] = manual.tensor_split
        self._warnings += [
            f"{flag} changes nothing: no GPU is in use" for flag, value in given.items() if value is not None
        ]
        return ManualPlacement(stages, None, tuple(self._warnings))

    @property
    def _blocks(self) -> int:
        """Returns the number of blocks as llama.cpp counts them, with the draft layers."""
        return self._model.header.count("block_count")

    def _fixes_layers(self) -> bool:
        moved = any(
            override.place != HOST or not is_routed(self._model.checkpoint.tensors[name])
            for name, override in self._matched.items()
            if not _is_table(name)
        )
        return moved or self._one_gpu or self._shares is not None or self._gpu_layers is not None

    def _gpus_in_use(self) -> tuple[list[int], list[float]]:
        if not self._one_gpu:
            return self._gpus, self._shares_of(self._gpus)
        main = self._manual.main_gpu or 0
        if main >= len(self._gpus):
            raise InputError(f"-mg {main}: there are {len(self._gpus)} GPU(s), counted from 0")
        if self._shares:
            self._warnings.append("-ts changes nothing with -sm none")
        return ([self._gpus[main]], [1]) if main >= 0 else ([], [])

    def _shares_of(self, places: Sequence[int]) -> list[float]:
        if self._shares is None:
            return [max(self._free_bytes[place], 1) for place in places]
        if any(self._shares[len(places) :]):
            self._warnings.append(
                f"-ts has {len(self._shares)} shares for {len(places)} device(s); the rest are left out"
            )
        return (self._shares + [0] * len(places))[: len(places)]

    def _layer_place(self, layer: int, default: int) -> int:
        dense = [tensor for tensor in self._layers[layer] if not is_routed(tensor)]
        reason = "A stage holds whole layers: only routed experts can live apart, on the CPU"
        return self._common_place(dense, default, reason)

    def _host_experts(self, places: Sequence[int] | None) -> frozenset[int] | None:
        """Returns the layers whose experts are offloaded, or None if no flag says where experts go."""
        on_host = set()
        for layer, tensors in enumerate(self._layers):
            if not (routed := list(filter(is_routed, tensors))):
                continue
            own = places[layer] if places else self._gpus[0]
            reason = "An expert's matrices stay together: match all of them, or use --n-cpu-moe"
            place = self._common_place(routed, own, reason)
            if place == HOST:
                on_host.add(layer)
            elif place != own:
                raise InputError(
                    f"{self._matched[routed[0].name].source} puts the experts of layer {layer} on "
                    f"{self._name(place)}, but the layer is on {self._name(own)}. "
                    "Experts live with their layer or on the CPU; -ts moves layers"
                )
        only_tables = self._matched and all(map(_is_table, self._matched))
        said = on_host or self._gpu_layers is not None or (self._manual.overrides and not only_tables)
        return frozenset(on_host) if said else None

    def _common_place(self, tensors: Sequence[Tensor], default: int, reason: str) -> int:
        examples: dict[int, str] = {}
        for tensor in tensors:
            override = self._matched.get(tensor.name)
            examples.setdefault(override.place if override else default, tensor.name)
        if len(examples) == 1:
            return next(iter(examples))
        moved = next(place for place in examples if place != default)
        other = next(name for place, name in examples.items() if place != moved)
        source = self._matched[examples[moved]].source
        raise InputError(
            f"{source} puts {examples[moved]} on {self._name(moved)}, apart from {other}. {reason}"
        )

    def _check_output(self, place: int, last: int) -> None:
        override = self._matched.get("output.weight")
        if override and override.place != last:
            raise InputError(
                f"{override.source} puts output.weight on {self._name(override.place)}, "
                f"but the output runs with the last layer, on {self._name(last)}"
            )
        if not override and place != last:
            self._warnings.append(
                f"the output runs with the last layer, on {self._name(last)}; "
                f"llama.cpp would put it alone on {self._name(place)}"
            )

    def _name(self, place: int) -> str:
        return place_name(place, self._devices)
