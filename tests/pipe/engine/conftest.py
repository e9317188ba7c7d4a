import pytest

from tests.support.models.bailing import random_bailing, write_bailing
from tests.support.models.llama4 import random_llama4
from tests.support.models.tiny_flash import FLASH_KINDS, tiny_flash


@pytest.fixture(scope="session")
def hybrid():
    return random_bailing()


@pytest.fixture(scope="session")
def models(moe, hybrid, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    return {
        "full": moe,
        "windowed": random_llama4(folder / "llama4.gguf"),
        "recurrent": write_bailing(folder / "bailing.gguf", hybrid),
        **{kind: tiny_flash(kind, folder) for kind in FLASH_KINDS},
    }
