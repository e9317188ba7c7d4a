"""The server is Ray's driver: it starts or joins an instance, and then runs the caller's supervisor."""

import pickle
import socket
import threading

from actors.supervisor.private_ray import join, start_ray
from actors.supervisor.supervisor import Supervisor
from pipe.errors import InputError, PipelineError


def serve(descriptor: int) -> None:
    """Answers the calls of a `Driver` until the keeper ends this process."""
    channel, sending = socket.socket(fileno=descriptor), threading.Lock()
    calls = channel.makefile("rb")

    def send(kind: str, value: object) -> None:
        with sending:
            channel.sendall(pickle.dumps((kind, value)))

    orders = pickle.load(calls)
    if orders.address:
        join(orders.address, lambda error: send("raised", error))
    else:
        start_ray(orders.workers, lambda server: send("raised", PipelineError(f"Ray's {server} died")))
    supervisor = Supervisor(orders, lambda text: send("printed", text))
    while True:
        method, arguments = pickle.load(calls)
        try:
            send("returned", getattr(supervisor, method)(*arguments))
        except (InputError, PipelineError) as error:
            send("raised", error)
