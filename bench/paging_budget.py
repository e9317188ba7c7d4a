"""This samples the memory of `pipe run` and `pipe launch` under --ram from outside, and times the start."""

import argparse
import json
import random
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bench.support.process_memory import sampling
from bench.support.report import median_and_range, note, print_table
from pipe.formats.io.direct import cached_bytes, forget
from pipe.formats.locate import open_model
from pipe.text.tokenizer.tokenizer import load_tokenizer

PROMPT_TOKENS, NEW_TOKENS = 2000, 256
_LONGEST_WAIT = 1800


@contextmanager
def watched(model: Path, words: list[str], peaks: list[int]) -> Iterator[subprocess.Popen[bytes]]:
    """Runs pipe from a cold file. `peaks` gets samples of the memory of all of its processes."""
    forget(model)
    with subprocess.Popen([sys.executable, "-m", "launch", *words], stdout=subprocess.PIPE) as process:
        try:
            with sampling(process.pid) as samples:
                yield process
            peaks += samples
        finally:
            process.terminate()


def run(model: Path, flags: list[str], text: str, new: int, peaks: list[int]) -> dict[str, Any]:
    words = ["run", str(model), *flags, "-p", text, "-n", str(new), "--ignore-eos", "--json"]
    words += ["--speculation", "off"]  # its speed is that of plain decoding
    with watched(model, words, peaks) as process:
        assert process.stdout
        return json.loads(process.stdout.readline())


def seconds_to_ready(model: Path, flags: list[str]) -> float:
    """Returns the time from starting the command to where it submits its prompt."""
    forget(model)
    started = time.perf_counter()
    command = [sys.executable, "-m", "launch", "run", str(model), *flags, "-p", "Hi", "-n", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        answer = json.loads(process.stdout.readline())
        elapsed = time.perf_counter() - started
    return elapsed - len(answer["prompt_tokens"]) / answer["timings"]["prompt_per_second"]


def serve(
    model: Path, flags: list[str], text: str, peaks: list[int], new: int = NEW_TOKENS
) -> tuple[int, int]:
    """Sends one request to `pipe launch`, and returns the numbers of prompt and answer tokens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": new, "ignore_eos": True}
    with watched(model, ["launch", str(model), *flags, "--port", str(port)], peaks) as process:
        for _ in range(_LONGEST_WAIT):
            with suppress(OSError):
                client.open(f"http://127.0.0.1:{port}/health").close()
                break
            if process.poll() is not None:
                raise SystemExit("pipe launch ended before it was ready")
            time.sleep(1)
        url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
        with client.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
            usage = json.load(reply)["usage"]
    return usage["prompt_tokens"], usage["completion_tokens"]


def long_text(model: Path, tokens: int = PROMPT_TOKENS) -> str:
    tokenizer = load_tokenizer(open_model(model))
    text = tokenizer.decode(random.Random(0).choices(range(tokenizer.size), k=2 * tokens))
    return tokenizer.decode(tokenizer.encode(text.replace("\0", ""))[:tokens])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file of one shard, such as bench.ling_shaped writes")
    parser.add_argument("--ram", default="1GiB")
    args = parser.parse_args()
    flags, text = ["--ram", args.ram, "-c", "4096"], long_text(args.model)

    rows = []
    for command in ("run", "launch"):
        note(f"pipe {command}")
        peaks: list[int] = []
        if command == "run":
            answer = run(args.model, flags, text, NEW_TOKENS, peaks)
            counts = len(answer["prompt_tokens"]), len(answer["tokens"])
        else:
            counts = serve(args.model, flags, text, peaks)
        sizes = (max(peaks), cached := cached_bytes(args.model), max(peaks) + cached)
        rows.append([f"pipe {command}", *map(str, counts), *(f"{size / 2**20:.1f}" for size in sizes)])
    print_table(["command", "prompt", "new tokens", "peak, MiB", "left in the page cache", "together"], rows)
    ready = [1000 * seconds_to_ready(args.model, flags) for _ in range(5)]
    print(f"\npipe run is ready after {median_and_range(ready)} ms")


if __name__ == "__main__":
    main()
