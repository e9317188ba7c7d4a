"""This is the main loop of the supervisor's process, which is Ray's driver.

It starts or joins an instance, and then passes the caller's calls to a `Supervisor`.
"""

import pickle
import socket
import threading

from actors.protocol import RayLost, ResourcesUnavailable
from actors.supervisor.version import require_ray
from pipe.errors import InputError, PipelineError


def serve(descriptor: int) -> None:
    """Answers the calls of a `SupervisorClient` until the reaper ends this process."""
    channel, sending = socket.socket(fileno=descriptor), threading.Lock()
    calls = channel.makefile("rb")

    def send(kind: str, value: object) -> None:
        with sending:
            channel.sendall(pickle.dumps((kind, value)))

    config = pickle.load(calls)
    try:
        require_ray()
        from actors.supervisor.joining import join
        from actors.supervisor.private_ray import start_ray
        from actors.supervisor.supervisor import Supervisor

        if config.address:
            join(config.address, lambda why: send("raised", ResourcesUnavailable(why, "the cluster")))
        else:
            start_ray(config.workers, lambda server: send("raised", RayLost(f"Ray's {server} died")))
    except InputError as error:
        send("raised", error)
        threading.Event().wait()
    supervisor = Supervisor(config, lambda text: send("printed", text))
    while True:
        method, arguments = pickle.load(calls)
        try:
            send("returned", getattr(supervisor, method)(*arguments))
        except (InputError, PipelineError) as error:
            send("raised", error)
