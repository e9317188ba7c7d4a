"""Made-up hosts and GPUs to plan for, and real models' headers."""

from dataclasses import replace

from bench.support.models.ling_shaped import ling_tiny
from bench.support.models.random_files import write_shaped
from bench.support.models.shaped import MODELS
from pipe.backends.cuda.device.discovery import Gpu, GpuSurvey
from pipe.formats.gguf.reader import open_gguf
from pipe.planning.hardware.host import Host

MIB, GIB = 1 << 20, 1 << 30


def gpu(index, size, bandwidth=900e9, pcie=20e9, context=300 * MIB, **more):
    rates = bandwidth, pcie, pcie / 3, 80 * bandwidth, 80 * bandwidth, 40 * bandwidth
    return Gpu(index, "test GPU", f"GPU-{index}", (8, 6), size, size, context, *rates, **more)


def host(*gpus, ram=64 * GIB, cores=8, name="", **more):
    """A GPU may be given by its size alone."""
    gpus = [gpu(index, each) if isinstance(each, int) else each for index, each in enumerate(gpus)]
    return Host(cores, ram, "avx2", survey=GpuSurvey(gpus, {}, "no more GPUs"), name=name, node=name, **more)


def header_of(name, folder):
    """A sparse file, without the vocabulary, which planning does not read."""
    shape = ling_tiny() if name == "ling" else MODELS[name].shape()
    write_shaped(folder / f"{name}.gguf", replace(shape, vocabulary=None), sparse=True)
    return open_gguf(folder / f"{name}.gguf")
