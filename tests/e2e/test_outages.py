"""Real Ray nodes in namespaces lose their cable, leave and come, under streams that must keep every bit.

The tests share the cluster, and run in order. The model has random weights.
"""

import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import gguf
import pytest

from bench.support.namespaces import GCS_ADDRESS
from bench.support.serving.faults import BACK, Faults
from bench.support.serving.load import Load
from bench.support.serving.server import Server
from pipe.formats.gguf.reader import open_gguf
from tests.support.clusters import new_cluster
from tests.support.hub import Hub, serving_hub
from tests.support.models.tiny import write_tiny
from tests.support.process_tree import wait_for

HUB_PORTS = (8001, 8002)  # on each node's own loopback
PROMPTS = ("Once upon a time", "Twice")

# While the file exists that this variable names, a node passes the survey, but no stage loads on it.
CANNOT_LOAD = """
def refuse(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".gguf") and os.path.exists(os.environ["BROKEN_WHILE"]):
        if sys._getframe(1).f_code.co_qualname == "OpenFile._open":
            raise OSError("a made-up fault")

if "BROKEN_WHILE" in os.environ:
    sys.addaudithook(refuse)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), layers=4)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    hub = {
        "HF_ENDPOINT": f"http://127.0.0.1:{HUB_PORTS[0]}",
        "HF_HOME": "/mnt/hf",
        "PIPE_CACHE": "/mnt/cache",
    }
    with new_cluster(tmp_path_factory.mktemp("cluster"), hub, CANNOT_LOAD) as cluster:
        cluster.add("alpha")
        cluster.add("beta")
        yield cluster


@pytest.fixture
def serve(cluster, tmp_path):
    def start(model, devices, *flags):
        words = [model, "--address", GCS_ADDRESS, "--devices", devices, "-t", "1", "-c", "256", *flags]
        return closing(Server(words, tmp_path / "log", cluster.head))

    return start


def write_shards(model, folder):
    """One for the metadata and the embedding, one for each layer, and one for the head."""
    reader = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(folder / "m-Q8_0.gguf", "llama")
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0], *field.types[1:2])
    groups = {}
    for tensor in reader.tensors:
        place = (
            int(tensor.name.split(".")[1]) if "blk" in tensor.name else -1 if "embd" in tensor.name else 99
        )
        groups.setdefault(place, []).append(tensor)
    for number, place in enumerate(sorted(groups)):
        writer.tensors += [{}] * bool(number)
        for tensor in groups[place]:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    paths = writer.format_shard_names(folder / "m-Q8_0.gguf")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return paths


def listening_on(node):
    for port in HUB_PORTS:
        listener = node.new_socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen()
        yield listener


def shards_on(node):
    return [
        int(name.split("-")[-3])
        for name in node.run("sh", "-c", "ls /mnt/hf/hub/*/snapshots/*").stdout.split()
    ]


def test_each_node_fetches_its_shards_of_one_commit_and_a_node_that_left_is_used_again(
    cluster, serve, model, tmp_path
):
    (alpha, beta), shards = cluster.nodes, write_shards(model, tmp_path)
    assert len(shards) == 6 and "output.weight" in open_gguf(shards[0]).tensors
    hub = Hub(files={path.name: path.read_bytes() for path in shards})
    with (
        serving_hub(hub, listening_on(alpha)),
        serving_hub(hub, listening_on(beta)),
        serve("org/repo", "alpha/cpu,beta/cpu", "-ts", "1,1") as server,
    ):
        assert "link between alpha and beta: " in server.log
        first_of_beta = int(server.await_log(r"beta/cpu, layers (\d)-3")[1]) + 2
        assert shards_on(alpha) == list(range(1, first_of_beta))
        assert shards_on(beta) == list(range(first_of_beta, 7))
        hub.push("b" * 40, **{path.name: b"another model" for path in shards})
        with closing(Load(server, PROMPTS, 100)) as load:
            load.await_progress()
            beta.raylets[0].kill()
            server.await_log(rf"(?s)beta \(10.77.0.2\) is gone.*\(cpu, layers 0-3\).*{BACK}")
            assert shards_on(alpha) == list(range(1, 7))
            load.await_progress()
            logged = len(server.log)
            beta.start_ray()
            server.await_log("gives a better plan", logged)
            with load.paused():
                server.await_log(f"(?s)beta/cpu.*{BACK}", logged)
            load.await_progress()
            assert beta.processes("ray::StageActor")
        assert load.exact and not load.wrong


def test_a_model_that_needs_both_hosts_outlasts_drops_of_3_and_60_seconds(cluster, serve, tmp_path):
    beta, model = cluster.nodes[1], write_tiny(tmp_path, layers=4, hidden=1024)
    cap = f"{model.stat().st_size * 9 // 10}B"
    flags = ("-ub", "16", "-np", "2", "--recovery-timeout", "150")
    with serve(model, f"alpha/cpu={cap},beta/cpu={cap}", *flags) as server, ThreadPoolExecutor(1) as beside:
        faults = Faults(server, model, cluster.nodes, random.Random(0))
        with closing(Load(server, PROMPTS, 200)) as load:
            load.await_progress()
            stages, logged = faults.processes("ray::StageActor"), server.log
            faults.pull_the_cable(3)
            load.await_progress()
            assert (faults.processes("ray::StageActor"), server.log) == (stages, logged)

            back = beside.submit(faults.pull_the_cable, 60)
            wait_for(lambda: "waiting for node beta (10.77.0.2)" in server.ask("/health")[1], "the wait")
            assert server.ask("/health")[0] == 503
            held = list(server.stream("A new request", 5))
            back.result()
            assert held == list(server.stream("A new request", 5))
        assert load.exact >= 2 and not load.wrong
        assert server.log.count("waiting up to") <= 3

    with serve(model, f"alpha/cpu={cap},beta/cpu={cap}", *flags, "--recovery-timeout", "2") as server:
        beta.raylets[0].kill()
        assert server.child.wait(120) == 1
        assert "after a wait of 2 s for node beta (10.77.0.2)" in server.log.split("error: ")[1]


def test_under_auto_a_new_node_is_used_once_it_can_serve(cluster, serve, tmp_path):
    model = write_tiny(tmp_path, layers=4, experts=96, used=2, hidden=2048, expert_hidden=2048)
    for raylet in cluster.nodes[1].raylets:
        raylet.kill()
    with serve(model, "auto", "--ram", "388MiB") as server:
        assert "experts of 4 layer(s) paged from disk" in server.log
        expected, logged = list(server.stream("Once", 20)), len(server.log)
        (tmp_path.parent / "gamma is broken").touch()
        gamma = cluster.add("gamma", BROKEN_WHILE=str(tmp_path.parent / "gamma is broken"))
        server.await_log(f"(?s)gamma/cpu.*a made-up fault.*{BACK}", logged)
        assert list(server.stream("Once", 20)) == expected and not gamma.processes("ray::StageActor")
        logged = len(server.log)
        (tmp_path.parent / "gamma is broken").unlink()
        server.await_log(f"(?s)gamma/cpu.*{BACK}", logged)
        assert gamma.processes("ray::StageActor")
        assert list(server.stream("Once", 20)) == expected
