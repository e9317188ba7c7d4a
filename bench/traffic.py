"""This samples the memory of `pipe launch --ram` from outside, under bursts of hostile and heavy requests.

    python -m bench.traffic MODEL --ram 450MiB [flags for the server]

It exits 1 if the peak passes the budget, or if a request gets anything but an answer or a clear refusal.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from bench.support.process_memory import sampling
from bench.support.report import note, print_table
from bench.support.serving.http_client import Json
from bench.support.serving.server import Server
from pipe.units import parse_size

_CHAT = "/v1/chat/completions"
_EXPECTED = {200, 400, 413, 429}
_WORDS = ("one", "river", "été", "世界", "stone", "and", "the", "42", "\n")


def _chat(text: str, **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 3} | fields


def _schema(name: str, fields: int = 3) -> Json:
    properties = {f"{name}{number}": {"type": "string"} for number in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def bursts() -> Iterator[tuple[str, str, list[Json]]]:
    """Yields each burst's name, its route, and its bodies."""
    words = " ".join(random.Random(0).choices(_WORDS, k=700_000))

    def text(size: int) -> str:
        return words.encode()[:size].decode(errors="ignore") + "🌍"

    tools = [
        {"type": "function", "function": {"name": f"t{n}", "parameters": _schema("p", 6)}} for n in range(8)
    ]
    exploding = {"type": "string", "pattern": r"^(\w{1,50}\s?){150,200}$"}
    yield "6 chats of 2 kB", _CHAT, [_chat(f"{n} {text(2000)}", max_tokens=32) for n in range(6)]
    yield "250 chats", _CHAT, [_chat(f"Count to {n}") for n in range(250)]
    yield "250 with one schema", _CHAT, [_chat(f"Count to {n}", json_schema=_schema("a")) for n in range(250)]
    yield "250 with a schema each", _CHAT, [_chat("Count", json_schema=_schema(f"a{n}")) for n in range(250)]
    yield "8 with 8 tools", _CHAT, [_chat("Count", tools=tools)] * 8
    yield "16 bodies of 3 MB", _CHAT, [_chat(text(3_000_000))] * 16
    yield "64 bodies of 1 MB", _CHAT, [_chat(text(1_000_000))] * 64
    yield "250 bodies of 200 kB", _CHAT, [_chat(text(200_000))] * 250
    yield "64 tokenizations of 100 kB", "/tokenize", [{"content": "1" * 100_000, "with_pieces": True}] * 64
    yield (
        "16 with log-probabilities",
        _CHAT,
        [_chat("Count", logprobs=True, top_logprobs=20, max_tokens=100)] * 16,
    )
    yield "4 patterns that explode", _CHAT, [_chat("Tell", json_schema=exploding, max_tokens=200)] * 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--ram", required=True)
    parser.add_argument("--only", default="", help="the bursts whose name has these words")
    args, flags = parser.parse_known_args()
    rows, passed = [], True
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Server([args.model, "--ram", args.ram, *flags], Path(folder, "log"))) as server,
    ):

        def send(path: str, body: Json) -> int:
            status, text = server.ask(path, body)
            # A grammar that outgrows its RAM can only fail once its answer has begun.
            return 400 if status == 500 and "constraint failed" in text else status

        for name, path, bodies in (burst for burst in bursts() if args.only in burst[0]):
            with sampling(server.child.pid) as peaks, ThreadPoolExecutor(len(bodies)) as clients:
                statuses = Counter(clients.map(send, [path] * len(bodies), bodies))
                time.sleep(0.1)
            passed &= max(peaks) <= parse_size(args.ram, "--ram") and statuses.keys() <= _EXPECTED
            counts = ", ".join(f"{count} x {status}" for status, count in sorted(statuses.items()))
            rows.append([name, counts, f"{max(peaks) / 2**20:.0f}"])
            note(": ".join(rows[-1]))
    print_table(["burst", "statuses", "peak, MiB"], rows)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
