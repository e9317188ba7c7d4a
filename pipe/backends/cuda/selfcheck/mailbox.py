"""This checks the kernels that ask the pool against NumPy, on a mailbox in VRAM.

Whether the GPU can reach the host's memory and wait for it is found out in device/flags.py.
"""

from contextlib import ExitStack

import numpy as np

from pipe.backends.cuda.device.driver import Argument, Buffer, Driver, HostMemory
from pipe.backends.cuda.jit.kernel_names import MAILBOX
from pipe.backends.cuda.jit.variants import Variant
from pipe.backends.cuda.launches.launcher import THREADS
from pipe.experts.mailbox import LAYER, REPLIED, REQUESTED, ROWS

_WIDTH, _LAYER = THREADS + 44, 7
_PRESENT = (1, 1, 0, 0, 1)
_CHOSEN = ((0, 3), (1, 4), (2, 3), (-1, -1))  # some misses, none, only misses, and padding
_MISSED = ((-1, 3), (-1, -1), (2, 3), (-1, -1))


def mailbox_error(driver: Driver, variant: Variant) -> float:
    """Returns the largest difference in what is sent, in the header, and in the reply that is taken."""
    kernels, stream, rows = driver.load(variant.source(*MAILBOX)), driver.new_stream(), len(_CHOSEN)
    random = np.random.default_rng(0)
    x, reply, addend = random.standard_normal((3, rows, _WIDTH), np.float32)
    shares = random.random((rows, 2), np.float32)
    route = np.hstack([_CHOSEN, shares], dtype=np.float32)
    header, sent_route = np.zeros(REPLIED + 1, np.uint32), np.zeros_like(route)
    sent_x, out, header[REPLIED] = np.zeros_like(x), np.zeros_like(x), 1
    with ExitStack() as allocated:

        def on_gpu(array: HostMemory) -> Buffer:
            allocated.callback(driver.free, buffer := driver.allocate(array.nbytes))
            driver.upload(stream, buffer, array)
            return buffer

        results, missed = (header, sent_x, sent_route, out), on_gpu(np.zeros(rows, np.int32))
        *mailbox, taken = places = [on_gpu(each) for each in results]
        pointers = np.repeat(np.array(_PRESENT, np.uint64), 3)
        table = on_gpu(np.zeros_like(pointers))
        fetching = table, on_gpu(pointers), pointers.nbytes // 4
        driver.launch(stream, kernels["fetch_words"], (1, 1, 1), (THREADS, 1, 1), fetching)
        asking: list[Argument] = [
            *mailbox,
            missed,
            on_gpu(x),
            _WIDTH,
            on_gpu(route),
            2,
            table,
            len(_PRESENT),
            _LAYER,
            rows,
        ]
        driver.launch(stream, kernels["ask_pool"], (1, 1, 1), (THREADS, 1, 1), asking)
        taking = taken, _WIDTH, on_gpu(reply), missed, on_gpu(addend), 1.0
        driver.launch(stream, kernels["take_reply"], (rows, 2, 1), (THREADS, 1, 1), taking)
        for result, place in zip(results, places, strict=True):
            driver.download(stream, result, place)
        driver.await_stream(stream)
    misses = np.max(_MISSED, axis=1, keepdims=True) >= 0
    differences = (
        header[[REQUESTED, LAYER, ROWS, REPLIED]] - np.array([1, _LAYER, 3, 0]),
        sent_x - misses * x,
        sent_route - np.hstack([_MISSED, shares]),
        out - (addend + misses * reply),
    )
    return float(np.max([np.abs(each).max() for each in differences]))
