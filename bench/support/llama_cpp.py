"""This runs llama.cpp's own tools, from a folder of binaries that the user has built."""

import json
import os
import re
import socket
import struct
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from bench.support.logits import log_softmax
from pipe.backends.backend import Rows

# Its best setting differs from one kind of work to the next, so all are tried.
SETTINGS = list(product((False, True), ("off", "on")))  # repacking, flash attention
LOWEST_LOGPROB = -16.0  # llama-perplexity leaves rarer tokens out of the divergence


def setting_name(repack: bool, flash: str) -> str:
    return f"repack {'on' if repack else 'off'}, fa {flash}"


def bench(folder: Path, model: Path, flags: str) -> tuple[float, ...]:
    """Returns the tokens/s of each test of llama-bench."""
    return tuple(row["avg_ts"] for row in bench_rows(folder, model, f"{flags} -r 1"))


def bench_rows(folder: Path, model: Path, flags: str, gpus: str | None = None) -> list[dict[str, Any]]:
    """Returns all that llama-bench says of each test. It sees only the `gpus`, if those are given."""
    environment = None if gpus is None else os.environ | {"CUDA_VISIBLE_DEVICES": gpus}
    return json.loads(
        _run(folder / "llama-bench", "-m", model, *flags.split(), "-o", "json", environment=environment)
    )


def batched_bench(folder: Path, model: Path, flags: str) -> tuple[float, float]:
    """Returns llama-batched-bench's prefill and decode speeds, in tokens/s."""
    output = _run(folder / "llama-batched-bench", "-m", model, *flags.split(), "--output-format", "jsonl")
    result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    return result["speed_pp"], result["speed_tg"]


def batched_speeds(
    folder: Path, model: Path, servers: str, chunk: int, prompt: int, steps: int, sequences: int
) -> tuple[float, float]:
    """Returns prefill and decode in tokens/s, on one thread here, or else on the RPC servers."""
    flags = f"-t 1 -c 4096 -b 2048 -ub {chunk} -npp {prompt} -ntg {max(steps, 1)} -npl {sequences}"
    where = f"--rpc {servers} -ngl all" if servers else "--no-repack"
    return batched_bench(folder, model, f"{flags} {where}")


@contextmanager
def rpc_servers(folder: Path, count: int) -> Iterator[str]:
    """Starts RPC servers on loopback, with one thread each. Yields their addresses, as --rpc takes them."""
    with ExitStack() as running:
        addresses = []
        for _ in range(count):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                host, port = probe.getsockname()
            command = [str(folder / "ggml-rpc-server"), "-t", "1", "-H", host, "-p", str(port)]
            server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            running.enter_context(server)
            running.callback(server.terminate)
            addresses.append(f"{host}:{port}")
        yield ",".join(addresses)


def scored_rows(context: int) -> slice:
    """Returns the positions of each text that llama-perplexity scores."""
    return slice(context // 2, context - 1)


def write_reference(path: Path, texts: Sequence[Sequence[int]], logits: Sequence[Rows]) -> None:
    """Writes what --kl-divergence-base reads: tokens, then the scored rows' 16-bit log-probabilities."""
    vocab_size = logits[0].shape[1]
    row = np.dtype([("step", "<f4"), ("floor", "<f4"), ("codes", "<u2", vocab_size + vocab_size % 2)])
    with path.open("wb") as file:
        file.write(b"_logits_" + struct.pack("<3i", len(texts[0]), vocab_size, len(texts)))
        file.write(np.array(texts, "<i4").tobytes())
        for logprobs in map(log_softmax, logits):
            rows = np.zeros(len(logprobs), row)
            rows["floor"], rows["step"] = LOWEST_LOGPROB, -LOWEST_LOGPROB / 65535
            steps = (logprobs - LOWEST_LOGPROB).clip(0) / rows["step"][:, None]
            rows["codes"][:, :vocab_size] = steps.round()
            file.write(rows.tobytes())


def divergences(folder: Path, model: Path, reference: Path, context: int) -> Iterator[tuple[str, float]]:
    """Yields each setting's name with its mean KL divergence from the reference."""
    for repack, flash in SETTINGS:
        flags = f"-c {context} -b {context} -fa {flash} --kl-divergence {'' if repack else '--no-repack'}"
        output = _run(
            folder / "llama-perplexity", "-m", model, "--kl-divergence-base", reference, *flags.split()
        )
        found = re.search(r"Mean +KLD: +(\S+)", output)
        if not found:
            raise SystemExit(f"llama-perplexity printed no mean divergence:\n{output[-2000:]}")
        yield setting_name(repack, flash), float(found[1])


def perplexity(folder: Path, model: Path, flags: str) -> float:
    """Returns the last of the running figures that llama-perplexity prints, one for each chunk."""
    output = _run(folder / "llama-perplexity", "-m", model, *flags.split())
    return float(re.findall(r"\[\d+\]([\d.]+)", output)[-1])


def _run(*command: str | Path, environment: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SystemExit(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout
