"""What the tests with real Ray nodes in namespaces share."""

import os
import re
from contextlib import closing
from pathlib import Path

import pytest

from bench.support import namespaces
from bench.support.namespaces import DASHBOARD, RAY
from tests.support.skips import skip_on_this_machine


def require_namespaces():
    if refusal := namespaces.refusal():
        forbidden = re.search("not permitted|Permission denied|No space left", refusal)  # by the kernel
        (skip_on_this_machine if forbidden else pytest.skip)(f"network namespaces cannot be made: {refusal}")


def new_cluster(folder, *arguments, **options):
    require_namespaces()
    return closing(namespaces.Cluster(folder, *arguments, **options))


def oldest_ray():
    if not (folder := os.environ.get("PIPE_RAY_OLD")):
        pytest.skip("PIPE_RAY_OLD names no folder from `pip install --no-deps --target FOLDER ray==2.53.0`")
    return Path(folder)


def job(cluster, verb, *arguments):
    done = cluster.head.run(*RAY, "job", verb, "--address", DASHBOARD, *arguments, RAY_ADDRESS="")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
