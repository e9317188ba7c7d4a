"""How a survey learns a node's GPUs, with scripted tasks in place of Ray's."""

from collections import Counter
from types import SimpleNamespace

import pytest
from ray.exceptions import RuntimeEnvSetupError

from actors.cluster import reservation, survey
from actors.cluster.nodes import Node
from actors.cluster.reservation import Reservation
from actors.protocol import ResourcesUnavailable, SurveyRequest

ALPHA = Node("a", "alpha", "192.0.2.1", 1, {}, is_home=True)
BETA = Node("b", "beta", "192.0.2.2", 1, {"GPU": 2}, is_home=False)


@pytest.fixture(autouse=True)
def _every_node_answers(monkeypatch):
    monkeypatch.setattr(Node, "probe", lambda _: "answered")
    monkeypatch.setattr(Node, "affinity", None)


def script_ray(monkeypatch, is_broken=False):
    """As in Ray, another runtime environment breaks the node's wheel while the job's is being installed."""
    node = SimpleNamespace(is_installed=False, is_broken=is_broken)

    def get(environment):
        node.is_broken |= environment is not None and not node.is_installed
        if node.is_broken:
            raise RuntimeEnvSetupError("Traceback:\nthe wheel was not unpacked")
        node.is_installed = True
        return "3,5"

    def remote(runtime_env=None, **_):
        return lambda _: SimpleNamespace(remote=lambda: runtime_env)

    scripted = SimpleNamespace(remote=remote, get=get, wait=lambda tasks, timeout: (tasks, []))
    monkeypatch.setattr(reservation, "ray", scripted)


def test_the_jobs_environment_is_awaited_before_another_is_asked_for(monkeypatch):
    script_ray(monkeypatch)
    assert Reservation(lambda: None).free_gpus(BETA, 2) == {0: "3", 1: "5"}


def run_survey(monkeypatch, lenient):
    """No survey actor runs, so the result has no hosts."""
    monkeypatch.setattr(survey, "living_nodes", lambda: [ALPHA, BETA])
    monkeypatch.setattr(Reservation, "free", lambda _: {"a": Counter(), "b": Counter(GPU=2)})
    monkeypatch.setattr(survey, "_with_the_same_model", lambda members, _: dict.fromkeys(members))
    monkeypatch.setattr(survey, "_measure_links", lambda *_: {})
    asked = []
    group = SimpleNamespace(
        add=lambda _kind, _name, node, *_: node,
        load=lambda node, *_: asked.append(node),
        until=lambda _: None,
    )
    request = SurveyRequest("model", "model", None, gpus=True, lenient=lenient)
    return survey.survey(request, group, Reservation(lambda: None)), asked


def test_a_node_that_never_tells_its_gpus_is_refused_with_rays_reason(monkeypatch):
    script_ray(monkeypatch, is_broken=True)
    with pytest.raises(ResourcesUnavailable, match=r"node beta .* GPUs: the wheel was not unpacked"):
        run_survey(monkeypatch, lenient=False)


def test_in_a_recovery_such_a_node_is_only_left_out(monkeypatch):
    script_ray(monkeypatch, is_broken=True)
    found, asked = run_survey(monkeypatch, lenient=True)
    assert asked == [ALPHA] and "the wheel was not unpacked" in found.left_out["beta"]
