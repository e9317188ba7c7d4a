from contextlib import closing

import pytest

from tests.support.llama_cpp_source import find_source


@pytest.fixture(scope="session")
def llama_cpp_source():
    try:
        return find_source()
    except OSError as error:
        pytest.skip(f"PIPE_LLAMA_CPP_SOURCE is not set, and llama.cpp's source could not be fetched: {error}")


@pytest.fixture(scope="session")
def real_card():
    from pipe.backends.cuda.device.discovery import survey_cards
    from pipe.errors import InputError

    try:
        return survey_cards().card(0)
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module", params=["emulator", pytest.param("card", marks=pytest.mark.gpu)])
def driver(request):
    """The emulator, and the first real card if there is one."""
    if request.param == "emulator":
        from tests.support.emulator.driver import EmulatedDriver

        opened = EmulatedDriver()
    else:
        from pipe.backends.cuda.device.discovery import open_driver

        opened = open_driver(request.getfixturevalue("real_card").uuid)
    with closing(opened):
        yield opened
