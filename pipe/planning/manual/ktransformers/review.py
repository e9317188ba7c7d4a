"""This finds what is wrong with the placement that a rule file asks for."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from pipe.planning.manual.ktransformers.matching import RuleMatch
from pipe.planning.manual.layers import describe_numbers
from pipe.units import format_size

LOPSIDED = 1.25  # how much fuller one GPU may be than another
_MOST_NAMES_SHOWN = 3


def review(
    matches: Sequence[RuleMatch], homes: Sequence[str], free_bytes: Mapping[str, int]
) -> Iterator[str]:
    """Yields the warnings. `homes` has the device of each layer, under the rules' own name for it."""
    yield from _strays(matches, homes)
    yield from _left_out(matches, homes)
    yield from _lopsided(matches, homes, free_bytes)


def _home(match: RuleMatch, homes: Sequence[str]) -> str | None:
    """Returns where pipe puts the module, or None if it belongs to no one device."""
    module = match.module
    if module.layer is None:
        return {"model.embed_tokens": "cpu", "model.norm": homes[-1], "lm_head": homes[-1]}.get(module.name)
    return "cpu" if module.kind == "experts" and match.device == "cpu" else homes[module.layer]


def _strays(matches: Sequence[RuleMatch], homes: Sequence[str]) -> Iterator[str]:
    groups: dict[tuple[int, str], list[RuleMatch]] = defaultdict(list)
    for match in matches:
        rule, layer, home = match.rule, match.module.layer, _home(match, homes)
        if not rule or not home:
            continue
        if match.device not in (None, home):
            reason = (
                "embeddings stay on the host"
                if match.module.kind == "embedding"
                else f"pipe keeps that with {'the last' if layer is None else 'its'} layer, on {home}"
            )
            groups[rule.number, f"puts {{}} on {match.device}; {reason}"].append(match)
            continue
        own = home if layer is None else homes[layer]
        for key in ("prefill_device", "out_device"):
            if rule.devices.get(key, home) not in (home, own):
                groups[rule.number, f"gives {{}} the {key} {rule.devices[key]}; pipe uses {own}"].append(
                    match
                )
    for (number, complaint), strays in sorted(groups.items(), key=lambda group: group[0]):
        yield f"rule {number} {complaint.format(_describe(strays))}"


def _left_out(matches: Sequence[RuleMatch], homes: Sequence[str]) -> Iterator[str]:
    """Warns of modules that no rule places. Layers that have no rule at all are reported elsewhere."""
    placed = {None} | {
        match.module.layer for match in matches if match.device and match.module.kind != "experts"
    }
    groups: dict[str | None, list[RuleMatch]] = defaultdict(list)
    for match in matches:
        if match.module.nbytes and not match.device and match.module.layer in placed:
            groups[_home(match, homes)].append(match)
    for home, missed in groups.items():
        if home != "cuda:0":
            yield f"no rule places {_describe(missed)}; KTransformers would use cuda:0, and pipe uses {home}"


def _lopsided(
    matches: Sequence[RuleMatch], homes: Sequence[str], free_bytes: Mapping[str, int]
) -> Iterator[str]:
    gpus = [home for home in dict.fromkeys(homes) if home != "cpu"]
    if len(gpus) < 2 or not all(free_bytes[gpu] > 0 for gpu in gpus):
        return
    loads, sizes = Counter[str](), [0] * len(homes)
    on_gpus = [
        (match, home) for match in matches if match.module.nbytes and (home := _home(match, homes)) in gpus
    ]
    for match, home in on_gpus:
        loads[str(home)] += match.module.nbytes
        sizes[-1 if match.module.layer is None else match.module.layer] += match.module.nbytes
    fills = {gpu: loads[gpu] / free_bytes[gpu] for gpu in gpus}
    full, empty = max(gpus, key=fills.__getitem__), min(gpus, key=fills.__getitem__)
    even = _even_borders(sizes, [free_bytes[gpu] for gpu in gpus])
    if fills[full] <= LOPSIDED * fills[empty] or even == [homes.index(gpu) for gpu in gpus[1:]]:
        return
    rules = {
        match.rule.number
        for match, _ in on_gpus
        if match.rule and match.module.layer is not None and match.device == full
    }
    blame = f" ({describe_numbers('rule', rules)})" if rules else ""
    heavy, light = (
        f"{gpu} gets {homes.count(gpu)} layers, {format_size(loads[gpu])}" for gpu in (full, empty)
    )
    yield (
        f"the split is lopsided: {heavy} of weights{blame}, and {light}. "
        f"A split at {describe_numbers('layer', even)} would be even"
    )


def _even_borders(sizes: Sequence[int], rooms: Sequence[int]) -> list[int]:
    before = [0, *accumulate(sizes)]
    targets = [before[-1] * room / sum(rooms) for room in accumulate(rooms[:-1])]
    return [
        min((abs(before[layer] - target), layer) for layer in range(1, len(sizes)))[1] for target in targets
    ]


def _describe(matches: Sequence[RuleMatch]) -> str:
    """Returns a text such as "lm_head, and self_attn.rotary_emb of layers 17-47"."""
    outside = [match.module.name for match in matches if match.module.layer is None]
    inside = {match.module: layer for match in matches if (layer := match.module.layer) is not None}
    if not inside:
        return ", ".join(outside)
    names = list(dict.fromkeys(".".join(module.name.split(".")[3:]) or "the whole" for module in inside))
    if len(names) > _MOST_NAMES_SHOWN:
        names[_MOST_NAMES_SHOWN - 1 :] = [f"{len(names) - _MOST_NAMES_SHOWN + 1} more modules"]
    return ", and ".join([*outside, f"{', '.join(names)} of {describe_numbers('layer', inside.values())}"])
