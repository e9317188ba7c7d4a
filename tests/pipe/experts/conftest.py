import pytest

from tests.support.models.random_weights import random_mixed_moe


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    return random_mixed_moe(tmp_path_factory.mktemp("mixed") / "random.gguf")
