"""A survey actor lives briefly: it surveys its node, measures its links, or fetches its shards."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from actors.protocol import Fetched, FetchRequest
from actors.worker.runner import Role
from pipe.backends.cuda.device.discovery import GpuSurvey
from pipe.formats.fingerprint import sampled_digest
from pipe.formats.hub.store import cache_root
from pipe.formats.io.direct import FileStamp
from pipe.formats.locate import open_model
from pipe.planning.hardware.disk import disk_kind
from pipe.planning.hardware.host import Host, ModelFiles, probe_files, probe_host
from pipe.transport.speed import answer_measurements, measure


class Findings(NamedTuple):
    """This is what a survey actor found on its node."""

    host: Host
    address: tuple[str, int] | None  # against which other nodes measure their links


def survey_node(
    model: str, stamps: Sequence[FileStamp], gpus: Mapping[int, str], peers: tuple[str, bytes] | None
) -> Role:
    """Surveys a node for the planner. Without a `model`, that is to come from the hub.

    It opens only the given GPUs, since others may be using the rest. They map an index to CUDA's name.
    """
    indices = list(gpus)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.values())
    if model:
        checkpoint = open_model(model)
        files = probe_files(checkpoint.shards).as_before(_checksummed(stamps))
        files = replace(files, digest=sampled_digest(checkpoint))
    else:
        files = ModelFiles((), disk=disk_kind(cache_root()))
    host = probe_host(gpus=range(len(gpus)))
    found = host.survey
    numbered = GpuSurvey(
        [replace(gpu, index=indices[gpu.index]) for gpu in found.gpus],
        {indices[index]: why for index, why in found.obstacles.items()},
        found.absence if gpus and not (found.gpus or found.obstacles) else "Ray has no such GPU free",
    )
    address = answer_measurements(*peers) if peers else None
    return Role(Findings(replace(host, files=files, survey=numbered), address))


def measure_links(addresses: Mapping[str, tuple[str, int]], secret: bytes) -> Role:
    links = {}
    for node, address in addresses.items():
        try:
            links[node] = measure(address, secret)
        except OSError as error:
            print(f"warning: the link to {address[0]} could not be measured: {error}", file=sys.stderr)
    return Role(links)


def fetch_here(request: FetchRequest) -> Role:
    return Role(fetch(request))


def fetch(request: FetchRequest) -> Fetched:
    checkpoint = open_model(request.model, shards=request.shards)
    present = [path for path in checkpoint.shards if path.exists()]
    files = probe_files(present).as_before(_checksummed(request.stamps)) if present else ModelFiles(())
    # A download is checked against the hub's hash, but each node makes its own conversion.
    is_converted = not checkpoint.path.is_relative_to(cache_root())
    return Fetched(
        str(checkpoint.path), replace(files, digest=sampled_digest(checkpoint) if is_converted else "")
    )


def _checksummed(stamps: Sequence[FileStamp]) -> list[FileStamp]:
    """Returns the stamps that are this machine's. A node that has been replaced may have kept its name."""
    return [stamp for stamp in stamps if stamp.checksums.exists()]
