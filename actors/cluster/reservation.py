"""The supervisor's process reserves a cluster's resources in placement groups, which Ray frees when it ends.

A host's cores and RAM are one group. Each GPU is a group of its own, because Ray chooses which GPU a group
gets: a certain one is had by taking GPUs until it comes, and giving the others back.
"""

import os
import textwrap
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.cluster.nodes import Node, living_nodes
from actors.protocol import ResourcesUnavailable
from actors.supervisor.actor_group import START_SECONDS_ON_A_CLUSTER
from pipe.planning.plan import Plan
from pipe.units import format_size

_GRANT_SECONDS = 4.0
_CAUSE_CHARACTERS = 500  # of the last line of Ray's error
# Without this, some versions of Ray hide all GPUs from a task that has asked for none.
_SEES_ALL_GPUS = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}


class _Held(NamedTuple):
    group: PlacementGroup
    bundle: dict[str, float]


class Reservation:
    """A reservation is the cores, RAM and GPUs that one launch holds."""

    def __init__(self, still_busy: Callable[[], None]) -> None:
        self._still_busy = still_busy
        self._held: dict[tuple[str, str], _Held] = {}  # by node and device
        self._gpu_names: dict[str, list[str]] = {}  # by node

    def free(self) -> dict[str, Counter[str]]:
        """Returns each node's resources that no other job holds."""
        free: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for node, available in _available().items():
            free[node].update(available)
        for (node, _), held in self._held.items():
            free[node].update(held.bundle)
        return free

    def free_gpus(self, node: Node, count: int) -> dict[int, str]:
        """Returns the indices of a node's free GPUs, each with its name in CUDA_VISIBLE_DEVICES.

        Ray tells only how many are free, so unless all are, they are taken for a moment.
        """
        names = self._names(node) if count else []
        if count in (0, len(names)):
            return dict(enumerate(names))
        before = self._gpus(node)
        try:
            while len(self._gpus(node)) < count and self._take_a_gpu(node):
                pass
            found = self._gpus(node)
        finally:
            self._release([(node.id, gpu) for gpu in self._gpus(node) - before])
        return {index: name for index, name in enumerate(names) if f"cuda:{index}" in found}

    def take(self, plan: Plan, nodes: Sequence[Node]) -> None:
        """Reserves what the plan needs, keeping what is held already. `nodes` go with the plan's hosts."""
        needed = {(nodes[stage.host].id, device) for stage in plan.stages for device in ("cpu", stage.device)}
        self._release(self._held.keys() - needed)
        for host, node in enumerate(nodes):
            gpus = {device for id_, device in needed if id_ == node.id and device != "cpu"}
            try:
                while missing := gpus - self._gpus(node):
                    if len(self._gpus(node)) >= node.resources.get("GPU", 0) or not self._take_a_gpu(node):
                        raise ResourcesUnavailable(f"node {node} did not grant {', '.join(sorted(missing))}")
            finally:
                self._release(self._held.keys() - needed)
            if (node.id, "cpu") in needed:
                self._take_host(node, _bundle(plan, host, node))

    def strategy(self, node: Node) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self._held[node.id, "cpu"].group)

    def close(self) -> None:
        self._release(list(self._held))

    def _gpus(self, node: Node) -> set[str]:
        return {device for id_, device in self._held if id_ == node.id and device != "cpu"}

    def _take_host(self, node: Node, bundle: dict[str, float]) -> None:
        if (held := self._held.get((node.id, "cpu"))) and held.bundle == bundle:
            return
        self._release([(node.id, "cpu")] if held else [])
        if not (group := _ask(node, bundle)):
            asked = f"{bundle['CPU']:g} core(s) and {format_size(int(bundle['memory']))} of RAM"
            raise ResourcesUnavailable(f"node {node} did not grant {asked}")
        self._held[node.id, "cpu"] = _Held(group, bundle)

    def _take_a_gpu(self, node: Node) -> bool:
        names = self._names(node)
        if not (group := _ask(node, bundle := {"GPU": 1.0})):
            return False
        options = {"num_gpus": 1, "scheduling_strategy": PlacementGroupSchedulingStrategy(group)}
        try:
            (granted,) = self._run(node, lambda: ray.get_gpu_ids(), max_calls=0, **options)
        except BaseException:
            remove_placement_group(group)
            raise
        self._held[node.id, f"cuda:{names.index(str(granted))}"] = _Held(group, bundle)
        return True

    def _names(self, node: Node) -> list[str]:
        """Returns what CUDA calls each GPU that the node offers."""
        if node.id not in self._gpu_names:
            run = partial(self._run, node, scheduling_strategy=node.affinity)
            # This waits for the job's runtime environment, which Ray installs by itself. A second one that
            # unpacked the same wheel meanwhile would delete it from the node for good.
            run(lambda: None)
            visible = run(lambda: os.environ.get("CUDA_VISIBLE_DEVICES", ""), runtime_env=_SEES_ALL_GPUS)
            count = int(node.resources.get("GPU", 0))
            self._gpu_names[node.id] = visible.split(",")[:count] if visible else list(map(str, range(count)))
        return self._gpu_names[node.id]

    def _run(self, node: Node, function: Callable[[], Any], **options: Any) -> Any:
        """Returns what a task returns. A lambda travels by value, and needs no pipe."""
        remote: Any = ray.remote
        task = remote(num_cpus=0, max_retries=0, **options)(function).remote()
        deadline = time.monotonic() + START_SECONDS_ON_A_CLUSTER
        while not ray.wait([task], timeout=1)[0]:
            self._still_busy()
            if time.monotonic() > deadline:
                raise ResourcesUnavailable(f"Ray started no task on node {node} in time", f"node {node}")
        try:
            return ray.get(task)
        except RayError as error:
            cause = textwrap.shorten(str(error).strip().rpartition("\n")[2], _CAUSE_CHARACTERS)
            raise ResourcesUnavailable(
                f"Ray could not ask node {node} for its GPUs: {cause}", f"node {node}"
            ) from None

    def _release(self, keys: Collection[tuple[str, str]]) -> None:
        for key in keys:
            remove_placement_group(self._held.pop(key).group)


def _available() -> Mapping[str, Mapping[str, float]]:
    """Returns what each node has left. Ray's public API tells only of placement groups, not of tasks."""
    with suppress(ImportError):
        from ray._private.state import available_resources_per_node

        return available_resources_per_node()
    left = {node.id: Counter(node.resources) for node in living_nodes()}
    for group in placement_group_table().values():
        for index, node in group["bundles_to_node_id"].items():
            if group["state"] == "CREATED" and node in left:
                left[node] -= Counter(group["bundles"][index])
    return left


def _bundle(plan: Plan, host: int, node: Node) -> dict[str, float]:
    threads = sum(stage.threads for stage in plan.stages if (stage.host, stage.device) == (host, "cpu"))
    threads += pool.threads if (pool := plan.pool_on(host)) else 0
    return {"CPU": min(threads, node.resources.get("CPU", 0)), "memory": plan.most_ram(host)}


def _ask(node: Node, bundle: dict[str, float]) -> PlacementGroup | None:
    group = placement_group([bundle], bundle_label_selector=[{"ray.io/node-id": node.id}])
    if group.wait(_GRANT_SECONDS):
        return group
    remove_placement_group(group)  # or it would stay pending, and take them later
    return None
