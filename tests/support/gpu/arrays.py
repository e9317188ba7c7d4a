"""Moving arrays to a GPU and back, for tests that use the `driver` fixture."""

import numpy as np


def on_gpu(driver, stream, values):
    buffer = driver.allocate(values.nbytes)
    driver.upload(stream, buffer, np.ascontiguousarray(values))
    return buffer


def from_gpu(driver, stream, buffer, dtype=np.float32):
    values = np.empty(buffer.size // np.dtype(dtype).itemsize, dtype)
    driver.download(stream, values, buffer)
    driver.await_stream(stream)
    return values
