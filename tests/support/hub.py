"""A mock of the Hugging Face hub on loopback, for the real client. Every name is the same repository."""

import hashlib
import json
import re
import socket
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api, scan_cache_dir

from pipe.formats.hub import failures
from pipe.formats.locate import open_model

SHARDS = [f"UD-Q2_K_XL/m-UD-Q2_K_XL-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@dataclass
class Hub:
    url: str = ""
    files: dict = field(default_factory=dict)  # a content of None is listed, but absent
    commit: str = "a" * 40
    earlier: dict = field(default_factory=dict)  # the files of each earlier commit
    tags: dict = field(default_factory=dict)
    busy: dict = field(default_factory=dict)  # for a part of a request's line: the next statuses and headers
    requests: list = field(default_factory=list)
    status: int = 200  # of every answer, if it is another
    token: str | None = None  # gates the files
    cut_after: int | None = None  # bytes of one answer
    cut_at: int | None = None  # no byte of a file from here on arrives
    honours_ranges: bool = True
    damages: bool = False
    on_range: Callable = lambda start: None  # before its answer
    sent: list = field(default_factory=list)  # the name, first byte and length of each answer with content
    tokens_at_storage: list = field(default_factory=list)

    @property
    def downloaded(self):
        return {name for name, _, _ in self.sent}

    def push(self, commit, **changes):
        """A new commit on the main branch. A content of None removes the file."""
        self.earlier[self.commit] = self.files
        self.commit = commit
        self.files = {name: each for name, each in (self.files | changes).items() if each is not None}

    def revision(self, name):
        """Its commit and files, or None twice."""
        commits = self.earlier | {self.commit: self.files}
        start = (self.tags | {"main": self.commit}).get(name or "main", name)
        return next((each for each in commits.items() if each[0].startswith(start)), (None, None))


class _Handler(BaseHTTPRequestHandler):
    """As on the real hub, a file's address redirects to another server, which stores it."""

    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(line := f"{self.command} {path}")
        listing = re.fullmatch(r"/api/models/[^/]+/[^/]+(?:/revision/(?P<revision>[^/]+))?", path)
        resolve = re.fullmatch(r"/(?:stored|[^/]+/[^/]+/resolve)/(?P<revision>[^/]+)/(?P<name>.+)", path)
        route = listing or resolve
        commit, files = hub.revision(unquote(route["revision"] or "") if route else "")
        name = resolve and unquote(resolve["name"])
        if answers := next((each for part, each in hub.busy.items() if part in line and each), None):
            status, headers = answers.pop(0)
            self._answer(status, headers=headers)
        elif hub.status != 200:
            self._answer(hub.status, headers={"X-Error-Code": "RepoNotFound"} if hub.status == 404 else {})
        elif commit is None:
            self._answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/stored/"):
            self._send_file(hub, name, files[name])
        elif listing:
            siblings = [{"rfilename": name} for name in files]
            self._answer(200, json.dumps({"id": "org/repo", "sha": commit, "siblings": siblings}).encode())
        elif hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            self._answer(401, headers={"X-Error-Code": "GatedRepo"})
        elif (content := files.get(name)) is None:
            self._answer(404, headers={"X-Error-Code": "EntryNotFound"})
        else:
            headers = {
                "Location": f"{self.server.storage_url}/stored/{commit}/{resolve['name']}",
                "X-Repo-Commit": commit,
                "X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"',
                "X-Linked-Size": len(content),
            }
            self._answer(302, headers=headers)

    do_HEAD = do_GET

    def _send_file(self, hub, name, content):
        content = content[:-1] + bytes([content[-1] ^ 1]) if hub.damages else content
        asked = hub.honours_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(asked[1]), int(asked[2] or len(content) - 1) + 1) if asked else (0, len(content))
        hub.on_range(start)
        body = content[: hub.cut_at][start:end][: hub.cut_after]
        hub.tokens_at_storage.append(self.headers.get("Authorization"))
        if self.command == "GET":
            hub.sent.append((name, start, len(body)))
        span = {"Content-Range": f"bytes {start}-{end - 1}/{len(content)}"} if asked else {}
        self._answer(206 if asked else 200, body, span | {"Content-Length": end - start})

    def _answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def contents(model):
    return [path.read_bytes() for path in open_model(model).shards]


def prune():
    """Runs the client's own `hf cache prune` on the mock's cache."""
    from huggingface_hub.cli import cache

    cache.prune(cache_dir=constants.HF_HUB_CACHE, yes=True)
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


@contextmanager
def serving_hub(hub, listeners):
    """Serves on two listening sockets: one for the hub, and one for its storage."""
    servers = [ThreadingHTTPServer(None, _Handler, bind_and_activate=False) for _ in range(2)]
    for server, listener in zip(servers, listeners, strict=True):
        server.socket.close()
        server.socket = listener
    for server in servers:
        server.hub, server.storage_url = hub, f"http://localhost:{servers[1].socket.getsockname()[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield
    finally:
        for server in servers:
            server.shutdown()
            server.server_close()


@contextmanager
def mock_hub(home, monkeypatch):
    """Points this process and its children at the mock, with an empty cache in `home`."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    hub = Hub(f"http://127.0.0.1:{listeners[0].getsockname()[1]}")
    settings = {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_TOKEN_PATH": home / "token"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, name, str(value))  # the client reads its settings on import
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr(failures, "PAUSES_SECONDS", (0, 0))
    with serving_hub(hub, listeners):
        yield hub
