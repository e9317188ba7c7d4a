"""The product's real machine, with `Library` behind cuda-bindings in place of NVIDIA's driver.

Importing this changes the process for good, so only children do, through `stand_in_gpus`.
"""

import ctypes

from pipe.backends.cuda.device import autotune
from pipe.backends.cuda.device import measure as rates_module
from pipe.backends.cuda.device.nvidia import compiler, cublas, driver, machine, support
from pipe.backends.cuda.device.nvidia.libraries import TorchBuild
from tests.support.emulator import machine as emulated
from tests.support.nvidia_stand_in.build import stand_in_library
from tests.support.nvidia_stand_in.library import Library

library = Library([emulated.open_gpu(*each) for each in enumerate(emulated.identities())])
exports = ctypes.CDLL(str(stand_in_library()))  # from now on, the system's answer to libcuda.so.1
look_up = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)(library.look_up)
ctypes.c_void_p.in_dll(exports, "look_up").value = ctypes.cast(look_up, ctypes.c_void_p).value


def compile_and_note(source, architecture):
    compiled = compiler.compile_source(source, architecture)
    library.sources[compiled.cubin] = source, compiled.symbols
    return compiled


driver.compile_source = compile_and_note
cublas.load_library = lambda name: exports
support.torch_build = lambda: TorchBuild("2.0+stand.in", f"{compiler.BINDINGS_MAJOR}.0")
support._torch_architectures = lambda: ["sm_75"]
rates_module.READ_BYTES = rates_module.UPLOAD_BYTES = 1 << 16
autotune.FLOAT_MMA_MUST_REACH = autotune.INTEGER_MMA_MUST_REACH = 0  # the emulator's timings mean nothing
autotune.ROUNDS = autotune.MOST_REPEATS = 1

identities, obstacle, open_gpu = machine.identities, machine.obstacle, machine.open_gpu
context_bytes, rates, torch_device = machine.context_bytes, machine.rates, emulated.torch_device
arithmetic, pin_limit, simulation = machine.arithmetic, machine.pin_limit, emulated.simulation
