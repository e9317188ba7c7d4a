"""This measures the peak memory bandwidth of each stage's device."""

from functools import cache

from pipe.backends.cpu.rates import READ_BYTES, memory_bandwidth
from pipe.backends.cuda.device.discovery import survey_gpus
from pipe.planning.plan import Plan, StagePlan

_memory_bandwidth = cache(memory_bandwidth)


def peak_bandwidths(plan: Plan) -> list[float | None]:
    """Returns the bytes per second of each stage alone, or None where they cannot be measured from here."""
    own = [
        int(stage.device.removeprefix("cuda:")) for stage in plan.stages if stage.gpu_uuid and not stage.host
    ]
    gpus = survey_gpus(own).gpus if own else []
    measured = {gpu.uuid: gpu.memory_bytes_per_second for gpu in gpus if not gpu.untimed}
    room = plan.home.ram_bytes - plan.home.process_bytes

    def peak(stage: StagePlan) -> float | None:
        if stage.host or stage.gpu_uuid:
            return measured.get(stage.gpu_uuid)
        return _memory_bandwidth(stage.threads, READ_BYTES) if room >= READ_BYTES else None

    return [peak(stage) for stage in plan.stages]
