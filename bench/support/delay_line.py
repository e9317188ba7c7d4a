"""This program joins two network devices by a simulated gigabit line, since not all kernels have netem.

python delay_line.py DEVICE DEVICE SECONDS_ONE_WAY
"""

import select
import socket
import sys
import time
from collections import deque

BYTES_PER_SECOND = 1e9 / 8
_ALL_PROTOCOLS = 3
_SOL_PACKET, _VNET_HEADER, _IGNORE_OUTGOING = 263, 15, 23


def _open(device: str) -> socket.socket:
    end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS))
    end.setsockopt(_SOL_PACKET, _VNET_HEADER, 1)  # passes on what was left to the device, such as checksums
    end.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
    end.bind((device, _ALL_PROTOCOLS))
    return end


def relay(one: socket.socket, other: socket.socket, delay: float) -> None:
    leaving = {one: deque[tuple[float, bytes]](), other: deque[tuple[float, bytes]]()}
    free_from = dict.fromkeys(leaving, 0.0)
    while True:
        due = [frames[0][0] for frames in leaving.values() if frames]
        timeout = max(min(due) - time.monotonic(), 0) if due else None
        for source in select.select(list(leaving), [], [], timeout)[0]:
            frame, target = source.recv(1 << 17), other if source is one else one
            free_from[target] = max(free_from[target], time.monotonic()) + len(frame) / BYTES_PER_SECOND
            leaving[target].append((free_from[target] + delay, frame))
        for target, frames in leaving.items():
            while frames and frames[0][0] <= time.monotonic():
                target.send(frames.popleft()[1])


if __name__ == "__main__":
    ends = _open(sys.argv[1]), _open(sys.argv[2])
    print(flush=True)
    relay(*ends, float(sys.argv[3]))
