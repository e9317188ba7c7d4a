"""This makes a real Ray cluster on this machine: each node is a `ray start` in namespaces of its own.

A node has its own network, host name, mounts and process ids, and no route but to the other nodes. All
of it ends with the node's first process, which ends with this program.
"""

import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

HEAD_ADDRESS = "10.77.0.1"
GCS_ADDRESS = f"{HEAD_ADDRESS}:6379"
DASHBOARD = "http://127.0.0.1:8265"
RAY = (sys.executable, "-m", "ray.scripts.scripts")

_OWN_SPACES = ("--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child")
_FIRST_PROCESS = """
import signal, socket, sys
socket.sethostname(sys.argv[1])
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
channel = socket.socket(fileno=0)
channel.send(b"!")
while channel.recv(1):
    with socket.socket() as new:
        socket.send_fds(channel, [b"!"], [new.fileno()])
"""
# Ray learns its own address by aiming a socket at a public one. This tells it instead.
_SITECUSTOMIZE = """
import os, sys

class Finder:
    def find_spec(self, name, path, target=None):
        if name == "ray._private.services":
            import ray._common.network_utils as network
            network.node_ip_address_from_perspective = lambda address=None: os.environ["NODE_ADDRESS"]

sys.meta_path.insert(0, Finder())
"""


def refusal() -> str | None:
    """Returns why namespaces cannot be made here, or None if they can."""
    trial = "ip link add one type veth peer name other && ip link add wire type bridge && nsenter --version"
    try:
        command = ["unshare", "--user", "--map-root-user", *_OWN_SPACES, "sh", "-c", trial]
        done = subprocess.run(command, capture_output=True, text=True, env=_environment())
    except OSError as error:
        return str(error)
    return done.stderr.strip() or "unshare failed" if done.returncode else None


class NamespaceNode:
    """This is one node's set of namespaces, in which commands can be run."""

    def __init__(
        self, name: str, address: str, environment: Mapping[str, str], head: "NamespaceNode | None"
    ) -> None:
        self.name, self.address = name, address
        self.environment = {**environment, "NODE_ADDRESS": address}
        # Only within one user namespace may two nodes be wired together.
        user = [*head.enter("--user"), "unshare"] if head else ["unshare", "--user", "--map-root-user"]
        command = [*user, *_OWN_SPACES, sys.executable, "-S", "-c", _FIRST_PROCESS, name]
        self._channel, theirs = socket.socketpair()
        self._asking, self.ray_start = threading.Lock(), list[str]()
        with theirs:
            self._holder = subprocess.Popen(command, stdin=theirs.fileno(), env=_environment())
        if not self._channel.recv(1):
            raise RuntimeError(f"the namespaces of {name} could not be made")
        self.pid: int = psutil.Process(self._holder.pid).children()[0].pid
        self._space = Path(f"/proc/{self.pid}/ns/pid").readlink()
        self.shell("ip link set lo up")

    def enter(self, *spaces: str) -> list[str]:
        return ["nsenter", "--preserve-credentials", f"--target={self.pid}", *spaces]

    def command(self, arguments: Sequence[str | Path]) -> list[str]:
        spaces = ("--user", "--net", "--uts", "--mount", "--pid")
        return [*self.enter(*spaces), "env", f"--chdir={Path.cwd()}", *map(str, arguments)]

    def run(self, *arguments: str | Path, **environment: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            self.command(arguments),
            env=self.environment | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )

    def shell(self, script: str, *arguments: str | Path) -> None:
        if (done := self.run("sh", "-ec", script, "sh", *arguments)).returncode:
            raise RuntimeError(f"{script} failed on {self.name}: {done.stdout}{done.stderr}")

    def processes(self, title: str = "") -> list[psutil.Process]:
        """Returns the node's processes whose command line starts with the title."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                inside = Path(f"/proc/{process.pid}/ns/pid").readlink() == self._space
                if inside and " ".join(process.cmdline()).startswith(title):
                    found.append(process)
        return found

    def new_socket(self) -> socket.socket:
        """Returns a TCP socket in the node's network."""
        with self._asking:
            self._channel.send(b"?")
            return socket.socket(fileno=socket.recv_fds(self._channel, 1, 1)[1][0])

    def start_ray(self) -> None:
        self.shell('"$@" > /mnt/start.log 2>&1 || { cat /mnt/start.log; false; }', *self.ray_start)

    @property
    def raylets(self) -> list[psutil.Process]:
        return [each for each in self.processes() if _name(each) == "raylet"]

    def set_cable(self, plugged: bool) -> None:
        self.shell(f"ip link set wire {'up' if plugged else 'down'}")

    def unplug(self) -> None:
        """Ends the node as a power cut would: the other nodes are told nothing."""
        self.set_cable(False)
        self.close()

    def close(self) -> None:
        self._channel.close()
        self._holder.wait()  # the kernel kills the rest once the first process ends


class Cluster:
    """A cluster is a set of such nodes on one bridge. Token authentication is on, as by default."""

    def __init__(
        self, folder: Path, environment: Mapping[str, str] = {}, site: str = "", packages: Sequence[Path] = ()
    ) -> None:
        """Writes the nodes' shared files.

        `site` is code that runs at the start of each Python process. `packages` are folders that come before
        the installed ones, as for another version of Ray.
        """
        self._folder, self.nodes = folder, list[NamespaceNode]()
        self._delay_lines: list[subprocess.Popen[bytes]] = []
        for name in ("site", "home", "ray"):
            (folder / name).mkdir()
        (folder / "site" / "sitecustomize.py").write_text(_SITECUSTOMIZE + site)
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")  # no name server
        # Without this file, Ray asks the clouds' metadata addresses where it runs, even with statistics off.
        (folder / "home" / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        self._environment = _environment() | {
            "HOME": str(folder / "home"),
            "PYTHONPATH": os.pathsep.join(map(str, [folder / "site", *packages])),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_raylet_start_wait_time_s": "300",
            "RAY_enable_metrics_collection": "0",
            "RAY_worker_niceness": "0",
            "RAY_memory_monitor_refresh_ms": "0",  # all nodes see the whole machine's memory
            "TMPDIR": "/mnt",
            **environment,
        }

    @property
    def head(self) -> NamespaceNode:
        return self.nodes[0]

    def add(self, name: str, gpus: int = 0, round_trip: float = 0, **environment: str) -> NamespaceNode:
        """Starts a node with a /mnt of its own, `round_trip` seconds away. The first is Ray's head node."""
        number, head = len(self.nodes) + 1, self.head if self.nodes else None
        node = NamespaceNode(name, f"10.77.0.{number}", self._environment | environment, head)
        self.nodes.append(node)
        if head:
            pair = f"ip link add to{number} master wire up type veth peer name wire netns {node.pid}"
            subprocess.run([*head.enter("--user", "--net"), *pair.split()], check=True, env=_environment())
            if round_trip:
                self._delay(number, round_trip / 2)
        else:
            node.shell("ip link add wire address 02:00:00:00:00:01 type bridge")
        (own := self._folder / "ray" / str(number)).mkdir()
        node.shell(
            f'ip address add {node.address}/24 dev wire; ip link set wire up; mount --bind "$1" /mnt', own
        )
        node.shell(
            '[ ! -e /etc/nsswitch.conf ] || mount --bind "$1" /etc/nsswitch.conf',
            self._folder / "nsswitch.conf",
        )
        role = ["--address", GCS_ADDRESS] if head else ["--head", "--dashboard-host", "127.0.0.1"]
        sizes = ["--num-cpus", "2", "--num-gpus", str(gpus), "--object-store-memory", str(80 << 20)]
        others = ["--resources", '{"TPU": 0}', "--plasma-directory", "/mnt", "--disable-usage-stats"]
        node.ray_start = [*RAY, "start", *role, "--node-ip-address", node.address, *sizes, *others]
        node.start_ray()
        return node

    def close(self) -> None:
        for node in reversed(self.nodes):
            node.close()
        for line in self._delay_lines:
            line.communicate()

    def _delay(self, number: int, seconds: float) -> None:
        """Puts a delay line between a node's cable and the bridge."""
        pair = f"ip link add near{number} master wire up type veth peer name far{number}"
        self.head.shell(f"ip link set to{number} nomaster; {pair}; ip link set far{number} up")
        script = Path(__file__).with_name("delay_line.py")
        command = self.head.command(
            [sys.executable, "-I", script, f"to{number}", f"far{number}", str(seconds)]
        )
        self._delay_lines.append(
            line := subprocess.Popen(command, stdout=subprocess.PIPE, env=_environment())
        )
        assert line.stdout
        line.stdout.readline()


def _name(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return process.name()
    return ""


def _environment() -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("RAY_") and not name.lower().endswith("_proxy")
    }
    return kept | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path(), "/usr/sbin"])
    }
