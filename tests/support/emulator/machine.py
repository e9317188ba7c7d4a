"""Emulated GPUs for a whole process tree: the `pipe` command, its Ray actors and their children.

`emulated_gpus` gives the environment. In each process, this module then stands in for the real machine.
"""

import hashlib
import json
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipe.backends.cuda.device.autotune import Arithmetic
from pipe.backends.cuda.device.discovery import MACHINE_OVERRIDE
from pipe.backends.cuda.device.driver import Identity
from pipe.backends.cuda.device.measure import Rates
from pipe.backends.cuda.device.pinning import probe_pin_limit

SETTINGS = "PIPE_EMULATED_CARDS"
ROOT = Path(__file__).parents[3]


class EmulatedGpu(NamedTuple):
    total_bytes: int = 2 << 30
    uuid: str = ""  # by default, `uuid_of` its position
    pin_limit: int | None = None  # in bytes
    context_bytes: int = 0
    rates: tuple = (400e9, 12e9, 6e9)  # made up: see Rates
    arithmetic: tuple = (40e12, 50e12, 12e12)  # likewise
    obstacle: str = ""
    seed: int = 0
    clocked: bool = False  # it computes nothing, and takes the time that its rates give
    routes: str = ""  # a .npy file for a clocked GPU to replay: see DryDriver
    hangs_in: str = ""  # a method of the driver, which spins while the file `hang_switch` exists
    hang_switch: str = ""
    is_checked: bool = True  # or its kernels pass the check at load unseen, which spares a test its time
    has_flags: bool = True  # whether a stream can wait for one; not so under WSL2


# Assumed, from the data sheet of an RTX 3090.
CLOCKED = EmulatedGpu(24 << 30, rates=(900e9, 24e9, 8e9), arithmetic=(70e12, 70e12, 35e12), clocked=True)


def uuid_of(position):
    return f"GPU-{0xE0000000 + position:08x}-0000-0000-0000-000000000000"


def emulated_gpus(*gpus, log=None, timeline=None):
    """Variables to add to an environment. Each GPU is a size or an EmulatedGpu. `read_log` reads `log`.

    Clocked GPUs note in the file `timeline` when they work, for `pipe bench --trace`.
    """
    gpus = [gpu if isinstance(gpu, EmulatedGpu) else EmulatedGpu(gpu) for gpu in gpus]
    gpus = [gpu._replace(uuid=gpu.uuid or uuid_of(position)) for position, gpu in enumerate(gpus)]
    return {
        MACHINE_OVERRIDE: __name__,
        SETTINGS: json.dumps(
            {"cards": gpus, "log": log and str(log), "timeline": timeline and str(timeline)}
        ),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }


def read_log(path):
    """A dict for each driver's "open", first "launch" and "close". See `_note`."""
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def _settings():
    return json.loads(os.environ[SETTINGS])


def _gpus():
    return [EmulatedGpu(*gpu) for gpu in _settings()["cards"]]


def _gpu(identity):
    return next(gpu for gpu in _gpus() if gpu.uuid == identity.uuid)


def _visible(gpus):
    """As NVIDIA documents it: indices or unique starts of UUIDs, up to the first that names no GPU."""
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    visible = []
    for name in map(str.strip, names.split(",")):
        if re.fullmatch(r"\d+", name):
            named = gpus[int(name) : int(name) + 1]
        else:
            named = [gpu for gpu in gpus if name.startswith("GPU-") and gpu.uuid.startswith(name)]
        if len(named) != 1:
            break
        visible += named
    return visible


def _note(event, driver):
    if path := _settings()["log"]:
        entry = {
            "event": event,
            "pid": os.getpid(),
            "program": Path(sys.argv[0]).name,
            "uuid": driver.identity.uuid,
            "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "used_bytes": driver.identity.total_bytes - driver.memory.free_bytes,
        }
        with Path(path).open("a") as log:
            log.write(json.dumps(entry) + "\n")


def identities():
    return [
        Identity(
            "Simulated GPU" if gpu.clocked else "Emulated GPU",
            gpu.uuid,
            (7, 5),
            4,
            gpu.total_bytes,
            13000,
        )
        for gpu in _visible(_gpus())
    ]


def obstacle(identity):
    return _gpu(identity).obstacle


def open_gpu(index, identity):
    from pipe.backends.cuda.selfcheck import at_load

    gpu = _gpu(identity)
    if sys.argv[0] == at_load.__file__ and (gpu.clocked or not gpu.is_checked):
        sys.exit()
    driver = _open_clocked(gpu, identity) if gpu.clocked else _open_computing(gpu, identity)
    if gpu.hangs_in:
        setattr(driver, gpu.hangs_in, partial(_hang, Path(gpu.hang_switch), getattr(driver, gpu.hangs_in)))
    return driver


def _hang(switch, method, *arguments):
    """Like a wait for a real GPU, it spins without the GIL."""
    while switch.exists():
        hashlib.sha256(bytes(1 << 20))
    return method(*arguments)


def _open_clocked(gpu, identity):
    from tests.support.emulator.clock import ClockedDriver
    from tests.support.emulator.dry import DryDriver

    def note_spans(spans):
        if spans and path:
            with Path(path).open("a") as timeline:
                timeline.write(json.dumps([position, spans]) + "\n")
        spans.clear()

    position, path = _gpus().index(gpu), _settings()["timeline"]
    dry = DryDriver(identity, gpu.pin_limit, gpu.has_flags, np.load(gpu.routes) if gpu.routes else None)
    return ClockedDriver(dry, Rates(*gpu.rates), Arithmetic(*gpu.arithmetic), on_wait=note_spans)


def _open_computing(gpu, identity):
    from tests.support.emulator.driver import EmulatedDriver

    class LoggedDriver(EmulatedDriver):
        def launch(self, *arguments, **named):
            if not self.calls["launch"]:
                _note("launch", self)
            super().launch(*arguments, **named)

        def close(self):
            _note("close", self)
            super().close()

    driver = LoggedDriver(identity=identity, pin_limit=gpu.pin_limit, seed=gpu.seed, has_flags=gpu.has_flags)
    driver.memory.free_bytes -= gpu.context_bytes
    _note("open", driver)
    return driver


def context_bytes(index, driver):
    return _gpu(driver.identity).context_bytes


def rates(driver):
    return Rates(*_gpu(driver.identity).rates)


def arithmetic(driver):
    return Arithmetic(*_gpu(driver.identity).arithmetic)


def pin_limit(driver, free_ram):
    return probe_pin_limit(driver, free_ram)


class _Simulation:
    @property
    def label(self):
        if all(gpu.clocked for gpu in _gpus()):
            return "Simulation: the GPUs compute nothing, and take modelled times. The host's time is real."
        return "Simulation: the GPUs are emulated on the CPU, so these figures say nothing about a GPU."

    def busy(self, start, end):
        path = _settings()["timeline"]
        lines = Path(path).read_text().splitlines() if path and Path(path).exists() else []
        return [
            (f"simulated GPU {position}: {engine}", began, ended)
            for position, engines in map(json.loads, lines)
            for engine, spans in engines.items()
            for began, ended in spans
            if start <= began < end
        ]


simulation = _Simulation


def torch_device(index):
    return "cpu"
