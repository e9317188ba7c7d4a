"""This HTTP client is as light as can be, since it shares its cores with the server. It is for loopback."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

Json = dict[str, Any]


@asynccontextmanager
async def request(port: int, path: str, body: Json | None = None) -> AsyncIterator[asyncio.StreamReader]:
    """Sends a request, and yields the reply's reader. Leaving the block hangs up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = b"" if body is None else json.dumps(body).encode()
    head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
    try:
        yield reader
    finally:
        writer.close()


async def fetch(port: int, path: str, body: Json | None = None) -> str:
    async with request(port, path, body) as reader:
        head, _, content = (await reader.read()).decode().partition("\r\n\r\n")
    if not head.startswith("HTTP/1.1 200"):
        raise ValueError(f"{head[:12]}: {content[:200]}")
    return content


def events_of(stream: str) -> list[Json]:
    """Returns a stream's events.

    The server never cuts an event between chunks, so the chunks' sizes are just other lines.
    """
    return [json.loads(line[6:]) for line in stream.split("\n") if line.startswith("data: {")]
