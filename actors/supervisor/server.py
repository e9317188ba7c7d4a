"""This is the main loop of the supervisor's process, which is Ray's driver.

It starts or joins an instance, and then passes the caller's calls to a `Supervisor`.
"""

import pickle
import socket
import threading

from actors.supervisor.private_ray import join, start_ray
from actors.supervisor.supervisor import Supervisor
from pipe.errors import InputError, PipelineError


def serve(descriptor: int) -> None:
    """Answers the calls of a `SupervisorClient` until the reaper ends this process."""
    channel, sending = socket.socket(fileno=descriptor), threading.Lock()
    calls = channel.makefile("rb")

    def send(kind: str, value: object) -> None:
        with sending:
            channel.sendall(pickle.dumps((kind, value)))

    config = pickle.load(calls)
    if config.address:
        join(config.address, lambda error: send("raised", error))
    else:
        start_ray(config.workers, lambda server: send("raised", PipelineError(f"Ray's {server} died")))
    supervisor = Supervisor(config, lambda text: send("printed", text))
    while True:
        method, arguments = pickle.load(calls)
        try:
            send("returned", getattr(supervisor, method)(*arguments))
        except (InputError, PipelineError) as error:
            send("raised", error)
