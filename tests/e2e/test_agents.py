"""Real clients against a real model, in a network namespace that has loopback alone."""

import json
import os
import re
import subprocess
import sys
import urllib.request
from contextlib import closing

from bench.support.namespaces import NamespaceNode
from bench.support.serving.server import Server
from pipe.formats.locate import open_model
from tests.support.clusters import require_namespaces
from tests.support.process_tree import DEADLINE_SECONDS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} "


def test_tool_loops_whole_and_streamed_and_again_after_a_restart(tmp_path):
    require_namespaces()
    flags = [
        "-c",
        "1024",
        "--api-key",
        "sesame",
        "--cache-dir",
        tmp_path / "kv",
        "--log-file",
        tmp_path / "file",
    ]
    runs = []
    with closing(NamespaceNode("agent", "127.0.0.1", os.environ, None)) as node:
        for _ in range(2):
            with closing(Server([open_model(MODEL).path, *flags], tmp_path / "log", node)) as server:
                done = node.run(
                    sys.executable, "-m", "tests.support.tool_loops", f"http://127.0.0.1:{server.port}"
                )
            assert done.returncode == 0, done.stderr
            runs += json.loads(done.stdout)
    name, arguments, cached, computed, _ = runs[0]
    assert name == "weather" and arguments["city"] in ("Oslo", "Rome") and cached > computed
    assert {(each[0], str(each[1]), each[2] + each[3]) for each in runs} == {
        (name, str(arguments), cached + computed)
    }
    requests = re.findall(
        rf"^{STAMP}#\d+ POST /v1/\w+ 200: prompt (\d+) \((\d+) cached\)", server.log, re.MULTILINE
    )
    assert len(requests) == 8 and int(requests[0][0]) - int(requests[0][1]) <= 32
    logged = (tmp_path / "file").read_text()
    assert all(re.match(STAMP, line) for line in logged.splitlines()) and logged.count(" 200: ") == 16
    assert not any(word in logged for word in ("Oslo", "sesame", "Traceback"))


def test_a_log_that_nobody_reads_does_not_stop_the_server():
    command = [sys.executable, "-m", "launch", "launch", MODEL, "-c", "256", "--port", "0", "-v"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, pipesize=4096) as server:
        try:
            url = next(line for line in server.stderr if "listening on" in line).split()[-1]
            for _ in range(200):
                urllib.request.urlopen(f"{url}/health", timeout=DEADLINE_SECONDS).close()
        finally:
            server.terminate()
        assert server.wait(DEADLINE_SECONDS) == 0 and "GET /health 200" in server.stderr.read()
