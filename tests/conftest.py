import logging
import os
from contextlib import closing

import pytest

from tests.support.llama_cpp_source import source_or_skip
from tests.support.skips import skip_on_this_machine

os.environ["PIPE_MEASURE"] = "0"  # so that no plan depends on this machine's speed, or on its load


@pytest.fixture(autouse=True)
def restored_log():
    """The command's main() points the log at a stream that ends with the test."""
    log = logging.getLogger("pipe")
    handlers, propagates, level = log.handlers.copy(), log.propagate, log.level
    yield
    log.handlers, log.propagate = handlers, propagates
    log.setLevel(level)


@pytest.fixture(scope="session")
def llama_cpp_source():
    return source_or_skip()


@pytest.fixture(scope="session")
def real_gpu():
    from pipe.backends.cuda.device.discovery import survey_gpus
    from pipe.errors import InputError

    try:
        return survey_gpus().gpu(0)
    except InputError as error:
        skip_on_this_machine(str(error))


@pytest.fixture(scope="module", params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def driver(request):
    """The emulator, and the first real GPU if there is one."""
    if request.param == "emulator":
        from tests.support.emulator.driver import EmulatedDriver

        opened = EmulatedDriver()
    else:
        from pipe.backends.cuda.device.discovery import open_driver

        opened = open_driver(request.getfixturevalue("real_gpu").uuid)
    with closing(opened):
        yield opened
