"""This compiles every kernel for given GPU architectures, and needs no GPU."""

from typing import NamedTuple

from pipe.backends.cuda.device.autotune import LEAST_MMA_CAPABILITY
from pipe.backends.cuda.device.driver import DriverError, Source
from pipe.backends.cuda.device.nvidia.compiler import Usage, architectures, compile_source, compiler_version
from pipe.backends.cuda.jit.kernel_names import every_source, is_decode_matmul
from pipe.backends.cuda.jit.parallel import compiler_threads
from pipe.backends.cuda.jit.variants import STANDARD, THROTTLED, Variant
from pipe.errors import InputError
from pipe.progress import progress


class Build(NamedTuple):
    """A build is the outcome of compiling all kernels for one architecture and variant."""

    architecture: int
    variant: Variant
    usages: dict[str, Usage]  # by kernel
    failures: list[str]


def build_all(wanted: list[int]) -> list[Build]:
    """Compiles every kernel for each wanted architecture.

    The variant for throttled GPUs, which are old ones, is built only for the oldest.
    """
    known = architectures()
    if unknown := [each for each in wanted if each not in known]:
        names = ", ".join(f"sm_{each}" for each in known)
        raise InputError(
            "NVRTC {}.{} cannot compile for sm_{}. It knows {}".format(*compiler_version(), unknown[0], names)
        )
    builds = [
        Build(each, variant._replace(tensor_cores=divmod(each, 10) >= LEAST_MMA_CAPABILITY), {}, [])
        for variant, own in ((STANDARD, wanted), (THROTTLED, sorted(wanted)[:1]))
        for each in own
    ]
    jobs = [(build, source) for build in builds for source in every_source(build.variant)]
    compilers = compiler_threads()
    try:
        outcomes = [compilers.submit(_build, source, build.architecture) for build, source in jobs]
        with progress("Compiling", len(jobs)) as advance:
            for (build, _), outcome in zip(jobs, outcomes, strict=True):
                usages, failures = outcome.result()
                build.usages.update(usages)
                build.failures.extend(failures)
                advance(1)
    finally:
        compilers.shutdown(cancel_futures=True)
    return builds


def _build(source: Source, architecture: int) -> tuple[dict[str, Usage], list[str]]:
    try:
        usages = compile_source(source, architecture).usages
    except DriverError as error:
        return {}, [str(error)]
    failures = [
        f"the assembler did not report on {kernel}" for kernel in source.kernels if kernel not in usages
    ]
    failures += [
        f"{kernel} spills {usage.spilled_bytes} bytes of registers"
        for kernel, usage in usages.items()
        if usage.spilled_bytes and is_decode_matmul(kernel)
    ]
    return usages, failures
