import numpy as np
import pytest

from pipe.errors import InputError
from pipe.formats.check import check_tensors
from pipe.formats.io.direct import ReadPolicy
from pipe.formats.quants import RUNNABLE
from tests.support.models.gguf_packages import block_sizes, dequantize, type_named
from tests.support.models.random_weights import write_gguf


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_block_is_refused_if_the_gguf_package_finds_its_scale_not_finite(tmp_path, name):
    kind = type_named(name)
    blocks = np.random.default_rng(0).integers(0, 256, (2000, block_sizes(name)[1]), np.uint8)
    with np.errstate(all="ignore"):
        sound = np.isfinite(dequantize(blocks, kind)).all(1)
    if name == "MXFP4":  # large scales overflow in the product, and the package reads the NaN as one of them
        sound = blocks[:, 0] != 255
    if name == "NVFP4":  # and this NaN as 0
        sound = (blocks[:, :4] & 127 != 127).all(1)
    check_tensors(write_gguf(tmp_path / "sound.gguf", {"x": (blocks[sound], kind)}), ReadPolicy())
    for number, bad in enumerate(blocks[~sound][:4]):
        damaged = write_gguf(tmp_path / "bad.gguf", {"x": (np.insert(blocks[sound], number, bad, 0), kind)})
        with pytest.raises(InputError, match=f"tensor x has a NaN .* in block {number};"):
            check_tensors(damaged, ReadPolicy())
    assert not sound.all()
