"""This sends mixed requests from many clients to `pipe launch` on loopback. A third of them leave early.

Other flags go to the server. It exits 1 if an answer is lost, a block leaks, or memory grows by 2% or more.
"""

import argparse
import asyncio
import json
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil

from bench.support.report import note, print_table
from bench.support.serving.http_client import Json, events_of, fetch, request
from launch.server.memory import IDLE_SECONDS

MOST_GROWTH = 0.02
PATIENCE_SECONDS = 600

_WORDS = ("one", "river", "été", "世界", "🌍", "stone", "and", "the", "42", "\n")
_SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}
_TOOLS = [{"type": "function", "function": {"name": "pick", "parameters": _SCHEMA}}]
_CHAT = "/v1/chat/completions"


def draw(generator: random.Random) -> tuple[str, Json]:
    """Returns a random path and body. Prompts share a few openings, so that the prefix cache is at work."""
    opening = f"Topic {generator.randrange(4)} is the topic. " * 3
    text = opening + " ".join(generator.choices(_WORDS, k=generator.randint(1, 20)))
    messages = [{"role": "user", "content": text}]
    counted = {"max_tokens": generator.randint(1, 16), "ignore_eos": True}
    kinds: list[tuple[str, Json]] = [
        (_CHAT, {"messages": messages} | counted),
        (_CHAT, {"messages": messages, "logprobs": True, "top_logprobs": 3, "n": 2} | counted),
        (_CHAT, {"messages": messages, "json_schema": _SCHEMA, "max_tokens": 8}),
        (_CHAT, {"messages": messages, "tools": _TOOLS, "tool_choice": "required", "max_tokens": 8}),
        ("/v1/completions", {"prompt": text, "cache_prompt": False} | counted),
        ("/v1/completions", {"prompt": text, "echo": True, "logprobs": 1} | counted),
        ("/v1/completions", {"prompt": text, "stop": ["e", " a"], "max_tokens": 16}),
    ]
    path, body = generator.choices(kinds, weights=(6, 2, 2, 1, 3, 1, 3))[0]
    return path, body | {"stream": generator.random() < 0.6, "stream_options": {"include_usage": True}}


async def stay(port: int, path: str, body: Json) -> str:
    text = await fetch(port, path, body)
    replies = events_of(text) if body["stream"] else [json.loads(text)]
    choices = body.get("n", 1)
    ended = sorted(
        choice["index"] for reply in replies for choice in reply["choices"] if choice["finish_reason"]
    )
    tokens = replies[-1]["usage"]["completion_tokens"]
    counted = tokens == choices * body["max_tokens"] if body.get("ignore_eos") else tokens > 0
    if ended != list(range(choices)) or not counted or (body["stream"] and "data: [DONE]" not in text):
        raise ValueError(f"an incomplete answer: {text[-200:]}")
    return "answered"


async def leave(port: int, path: str, body: Json, generator: random.Random) -> str:
    """Hangs up soon after asking, which is mostly while queued, or at the first token of a long stream."""
    midstream = generator.random() < 0.5
    body = body | {"max_tokens": 200, "stream": body["stream"] or midstream}
    async with request(port, path, body) as reader:
        if midstream:
            while (line := await reader.readline()) and (b"data:" not in line or b'"role"' in line):
                pass
        else:
            await asyncio.sleep(generator.random() * 0.2)
    return "left"


async def load(port: int, count: int, clients: int, seed: int) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    numbers = iter(range(count))

    async def client() -> None:
        for number in numbers:
            generator = random.Random(f"{seed} {number}")
            path, body = draw(generator)
            exchange = leave(port, path, body, generator) if number % 3 == 2 else stay(port, path, body)
            try:
                outcomes[await asyncio.wait_for(exchange, PATIENCE_SECONDS)] += 1
            except (OSError, ValueError, LookupError) as error:
                outcomes["lost"] += 1
                note(f"request {number} is lost: {error!r}")
            if outcomes.total() % 100 == 0:
                note(f"{outcomes.total()} of {count}")

    await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes


async def leaked_blocks(port: int) -> int:
    """Returns how many KV blocks are unaccounted for, once the last micro-batches have had time to return."""
    for _ in range(100):
        lines = (await fetch(port, "/metrics")).splitlines()
        gauges = {
            name: float(value) for name, value in (line.split() for line in lines if line[:5] == "pipe_")
        }
        idle = gauges["pipe_kv_blocks_free"] + gauges["pipe_kv_blocks_cached"]
        if not (leaked := max(gauges["pipe_blocks_held"], abs(gauges["pipe_kv_blocks"] - idle))):
            break
        await asyncio.sleep(0.2)
    return int(leaked)


def memory(server: psutil.Popen) -> int:
    """Returns the anonymous memory of the server's processes.

    The share of a library would depend on who else maps it.
    """
    time.sleep(2 * IDLE_SECONDS)  # an idle server gives freed memory back
    figures = [process.memory_info() for process in (server, *server.children(recursive=True))]
    return sum(figure.rss - figure.shared for figure in figures)


async def soak(server: psutil.Popen, port: int, args: argparse.Namespace) -> bool:
    while True:
        if server.poll() is not None:
            raise SystemExit("the server did not start")
        with suppress(OSError, ValueError):
            await fetch(port, "/health")
            break
        await asyncio.sleep(0.2)
    note("warming up")
    outcomes = await load(port, args.warm_up, args.clients, seed=0)
    await leaked_blocks(port)
    before, lost = memory(server), outcomes["lost"]
    outcomes = await load(port, args.requests, args.clients, seed=1)
    leaked, after, lost = await leaked_blocks(port), memory(server), lost + outcomes["lost"]
    growth = after / before - 1
    counts = [outcomes["answered"], outcomes["left"], lost, leaked]
    print_table(
        ["answered", "left early", "lost", "blocks leaked", "memory, MiB", "growth"],
        [[*map(str, counts), f"{before / 2**20:.1f} to {after / 2**20:.1f}", f"{growth:.2%}"]],
    )
    return not lost and not leaked and growth < MOST_GROWTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--warm-up", type=int, default=400, help="requests before memory is first read")
    parser.add_argument("--clients", type=int, default=64)
    args, flags = parser.parse_known_args()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # KV takes RAM as it is first used, so the warm-up must be able to fill the context.
    command = [sys.executable, "-m", "launch", "launch", args.model, "-c", "8192", *flags]
    server = psutil.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdin=subprocess.DEVNULL)
    try:
        passed = asyncio.run(soak(server, port, args))
    finally:
        with suppress(psutil.NoSuchProcess):
            server.terminate()
        server.wait()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
