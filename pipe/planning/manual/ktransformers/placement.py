"""This turns the rule of each module into whole layers on stages, and warns wherever the two differ."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from pipe.errors import InputError
from pipe.models.model import Model
from pipe.planning.hardware.devices import Device, gpu_index
from pipe.planning.manual.ktransformers.matching import RuleMatcher
from pipe.planning.manual.ktransformers.review import review
from pipe.planning.manual.layers import HOST, ManualPlacement, describe_numbers, gpus_among, stages_from


class RulePlacement:
    """This places a model as a rule file says, as nearly as stages of whole layers allow."""

    def __init__(
        self, model: Model, path: Path, devices: Sequence[Device], free_bytes: Sequence[int]
    ) -> None:
        self._path, self._devices, self._free_bytes = path, devices, free_bytes
        self._layer_count = model.layer_count
        matcher = RuleMatcher(model, path)
        self._matches, self._warnings = matcher.matches(), matcher.warnings

    def resolve(self) -> ManualPlacement:
        homes = self._layer_homes()
        places = self._places(homes)
        stages = stages_from([places[home] for home in homes], self._devices, str(self._path))
        on_host = frozenset(
            layer
            for match in self._matches
            if match.module.kind == "experts"
            and (layer := match.module.layer) is not None
            and "cpu" in (match.device, homes[layer])
        )
        free = {home: self._free_bytes[place] for home, place in places.items() if place != HOST}
        return ManualPlacement(stages, on_host, (*self._warnings, *review(self._matches, homes, free)))

    def _layer_homes(self) -> list[str]:
        """Returns each layer's device: where most of its dense weights go, or else as transfer_map says."""
        votes: dict[int | None, Counter[str]] = defaultdict(Counter)
        for match in self._matches:
            if match.device and match.module.kind != "experts":
                votes[match.module.layer][match.device] += match.module.nbytes + 1
        mover = next(match.rule for match in self._matches if match.module.name == "model")
        transfers = mover.transfers if mover else {}
        homes, flow, home = list[str](), list[str](), "cuda:0"
        for layer in range(self._layer_count):
            home = votes[layer].most_common(1)[0][0] if votes[layer] else transfers.get(layer, home)
            homes.append(home)
            flow.append(transfers.get(layer, flow[-1] if flow else home))
        if unplaced := [layer for layer in range(self._layer_count) if not votes[layer]]:
            targets = ", ".join(dict.fromkeys(homes[layer] for layer in unplaced))
            self._warnings.append(f"no rule places {describe_numbers('layer', unplaced)}; put on {targets}")
        if astray := [layer for layer, home in enumerate(homes) if flow[layer] != home]:
            source = (
                f"rule {mover.number}'s transfer_map"
                if mover and transfers
                else "without a transfer_map, KTransformers"
            )
            self._warnings.append(
                f"{source} leaves the input of {describe_numbers('layer', astray)} on another device than "
                "the weights; pipe follows the weights"
            )
        if mover and (beyond := [layer for layer in transfers if layer >= self._layer_count]):
            self._warnings.append(
                f"rule {mover.number}'s transfer_map names {describe_numbers('layer', beyond)}, "
                f"but the model has {self._layer_count} layers"
            )
        return homes

    def _places(self, homes: Sequence[str]) -> dict[str, int]:
        """Maps the rules' GPUs to devices: by name if all are there, or else in order, even to CPU stages."""
        wanted = sorted(set(homes) - {"cpu"}, key=gpu_index)
        offered = gpus_among(self._devices) or list(range(len(self._devices)))
        by_name = {self._devices[place].name: place for place in reversed(offered)}
        if by_name.keys() >= set(wanted):
            places = {name: by_name[name] for name in wanted}
        elif len(offered) >= len(wanted):
            places = dict(zip(wanted, offered, strict=False))
            pairs = (
                f"{name} is stage {place} ({self._devices[place].name})" for name, place in places.items()
            )
            self._warnings.append(f"in the rules, {' and '.join(pairs)}")
        else:
            raise InputError(
                f"{self._path}: the rules use {len(wanted)} GPUs ({', '.join(wanted)}), but only "
                f"{len(offered)} device(s) can take them. --devices {','.join(['cpu'] * len(wanted))} runs "
                f"them on CPU stages; pipe plan takes imagined GPUs, as in --devices {wanted[0]}=10GiB,..."
            )
        if idle := [
            self._devices[place].name for place in offered if wanted and place not in places.values()
        ]:
            self._warnings.append(f"the rules put no layer on {', '.join(idle)}")
        return places | {"cpu": HOST}
