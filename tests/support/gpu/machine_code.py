"""Reads what NVRTC made of a source that has one kernel, with NVIDIA's disassembler."""

import re
import subprocess
from collections import Counter
from importlib import metadata
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from pipe.backends.cuda.device.nvidia.compiler import compile_source
from pipe.backends.cuda.jit.cache import remembered
from pipe.backends.cuda.jit.kernel_names import WARP
from pipe.units import round_up

# These are a multiprocessor's. From Ampere on, each block takes 1 KiB more than its kernel declares.
REGISTERS = 64 << 10
SHARED_BYTES = {75: 64 << 10, 86: 100 << 10, 90: 228 << 10, 120: 100 << 10}
REGISTER_UNIT, SHARED_UNIT, RESERVED_BYTES = 8, 256, 1 << 10
INSTRUCTION = re.compile(r"^\s+/\*\w+\*/\s+(?:@\S+\s+)?([A-Z]\w*)", re.MULTILINE)


class MachineCode(NamedTuple):
    architecture: int
    instructions: Counter  # by opcode
    registers: int
    spilled_bytes: int
    threads: int  # by the launch bounds
    shared_bytes: int  # static

    @property
    def blocks_by_registers(self):
        return REGISTERS // (round_up(self.registers, REGISTER_UNIT) * round_up(self.threads, WARP))

    @property
    def blocks_by_shared_memory(self):
        shared = round_up(self.shared_bytes + RESERVED_BYTES * (self.architecture >= 80), SHARED_UNIT)
        return SHARED_BYTES[self.architecture] // shared


def machine_code(source, architecture):
    compiled = compile_source(source, architecture)
    (usage,) = compiled.usages.values()
    opcodes, threads, shared_bytes = remembered("disassembly", compiled.cubin, lambda: _read(compiled.cubin))
    return MachineCode(
        architecture, Counter(opcodes), usage.registers, usage.spilled_bytes, threads, shared_bytes
    )


def _read(cubin):
    (program,) = (file for file in metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    with NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([program.locate(), "--no-dataflow", file.name], text=True)
    threads = re.search(r"EIATTR_MAX_THREADS.*?\.word\s+(0x\w+)", text, re.DOTALL)[1]
    shared = re.search(r"^\.nv\.shared\._Z\w+:(.*?)^$", text, re.DOTALL | re.MULTILINE)[1]
    sizes = map(int, re.findall(r"\.zero\s+(\d+)", shared))
    return Counter(INSTRUCTION.findall(text)), int(threads, 16), sum(sizes)
