"""This compiles several sources at once, which fills the cache on disk before they are needed one by one."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed

from pipe.backends.cuda.device.driver import Driver, DriverError, Source
from pipe.progress import progress

_MOST_COMPILERS = 8  # each takes a few hundred MiB


def compiler_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS))


def compile_all(driver: Driver, sources: Iterable[Source]) -> None:
    compilers = compiler_threads()
    try:
        jobs = {compilers.submit(driver.load, source): source for source in dict.fromkeys(sources)}
        with progress("Compiling the kernels", len(jobs)) as advance:
            for job in as_completed(jobs):
                try:
                    job.result()
                except DriverError as error:
                    raise DriverError(f"{', '.join(jobs[job].kernels)}: {error}") from error
                advance(1)
    finally:
        compilers.shutdown(cancel_futures=True)
