from math import prod

from pipe.formats.io.reads import read_values


def read_float32(tensor):
    return read_values(tensor, 0, prod(tensor.shape)).reshape(tensor.shape)
