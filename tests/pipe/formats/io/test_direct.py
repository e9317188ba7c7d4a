import os
import time
from pathlib import Path

import numpy as np
import pytest

from pipe.errors import InputError
from pipe.formats.check import check_tensors
from pipe.formats.io import checksums
from pipe.formats.io.direct import (
    FileStamp,
    OpenFile,
    ReadPolicy,
    aligned_bytes,
    block_bytes,
    cached_bytes,
    forget,
)
from pipe.formats.quants import RUNNABLE
from tests.support.models.gguf_packages import block_sizes, dequantize
from tests.support.models.random_weights import random_tensor, write_gguf
from tests.support.process_tree import wait_for
from tests.support.skips import skip_on_this_machine

CONTENT = np.random.default_rng(0).bytes(100_003)


@pytest.fixture
def path(tmp_path):
    with (tmp_path / os.fsdecode(b"odd \xff name")).open("wb") as file:
        file.write(CONTENT)
        file.flush()
        os.fsync(file.fileno())
    return Path(file.name)


@pytest.mark.parametrize("direct", [True, False])
def test_any_range_reads_whole_up_to_the_last_byte(path, direct):
    file = OpenFile(path, ReadPolicy(direct))
    for offset, size in ((0, 1), (4095, 2), (4096, 4096), (31, 70_000), (99_000, 1003), (0, len(CONTENT))):
        assert (
            file.read(offset, size, aligned_bytes(block_bytes(offset, size))).tobytes()
            == CONTENT[offset:][:size]
        )
    with pytest.raises(OSError, match="name could not be read"):
        file.read(99_000, 1004, aligned_bytes(8192))


@pytest.mark.parametrize("direct", [True, False])
def test_once_touched_a_file_gives_its_first_bytes_or_an_error(tmp_path, monkeypatch, direct):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path / "cache"))
    dice, path = np.random.default_rng(1), tmp_path / "model"
    path.write_bytes(content := dice.bytes(1_500_007))
    policy = ReadPolicy(direct, stamps=(FileStamp.of(path),))
    monkeypatch.setattr(checksums, "SECONDS_AT_LOAD", 0)  # one piece now, and the rest later
    checksums.record_at_load(policy)
    table = policy.stamps[0].checksums
    assert table.stat().st_size == 8 * 16
    with checksums.recording(policy, is_busy=lambda: True):
        wait_for(lambda: table.stat().st_size == 8 * 23, "the checksums")
    file = OpenFile(path, policy)
    with path.open("r+b") as changed:
        changed.seek(65536)
        changed.write(bytes([content[65536] ^ 1]))

    def read(offset, size):
        return file.read(offset, size, aligned_bytes(block_bytes(offset, size))).tobytes()

    ranges = [sorted(dice.integers(2 * 65536, len(content), 2).tolist()) for _ in range(100)]
    for start, end in (*ranges, (0, 65536), (len(content) - 1, len(content))):
        assert read(start, end - start) == content[start:end]
    with pytest.raises(OSError, match="model was changed while in use"):
        read(65535, 2)


def test_what_has_matched_is_not_checked_again_until_the_next_change(path, monkeypatch, tmp_path):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path / "cache"))
    checksums.record_at_load(policy := ReadPolicy(stamps=(FileStamp.of(path),)))
    file, table = OpenFile(path, policy), policy.stamps[0].checksums

    def read(offset):
        return file.read(offset, 9, aligned_bytes(8192)).tobytes()

    os.utime(path, (1, 1))
    time.sleep(2.1)  # until the stamp can be trusted
    read(0)
    table.unlink()
    assert read(5000) == CONTENT[5000:5009]
    with pytest.raises(OSError, match="before its checksums"):
        read(70_000)
    os.utime(path, (2, 2))
    with pytest.raises(OSError, match="before its checksums"):
        read(0)


def test_without_checksums_only_a_new_name_or_mode_passes(path):
    file = OpenFile(path, ReadPolicy())
    path = path.rename(path.with_name("other"))
    path.chmod(0o400)
    assert file.read(0, 9, aligned_bytes(4096)).tobytes() == CONTENT[:9]
    os.utime(path, (1, 1))
    with pytest.raises(OSError, match="before its checksums were recorded"):
        file.read(0, 9, aligned_bytes(4096))


def bytes_from_disk():
    return int(Path("/proc/thread-self/io").read_text().split("read_bytes:")[1].split()[0])


def test_what_the_page_cache_has_is_used_unless_memory_is_tight(path):
    def load(tight):
        file, before = OpenFile(path, ReadPolicy(tight=tight)), bytes_from_disk()
        file.load(0, len(CONTENT), aligned_bytes(block_bytes(0, len(CONTENT))))
        return bytes_from_disk() - before

    forget(path)
    if cached_bytes(path) or not load(tight=True):
        skip_on_this_machine("its temporary folder is not on a disk")
    assert load(tight=False) >= len(CONTENT)
    assert cached_bytes(path) == 0
    path.read_bytes()
    assert load(tight=False) == 0
    assert load(tight=True) >= len(CONTENT)


@pytest.mark.parametrize("kind", sorted(set(RUNNABLE) - {"IQ1_M", "MXFP4", "NVFP4", "F8_E4M3"}))
def test_check_tensors_agrees_with_the_gguf_package_on_which_bytes_matter(tmp_path, kind):
    data, ggml_type = random_tensor(np.random.default_rng(0), kind, (3, 2, 256))
    check_tensors(write_gguf(tmp_path / "clean.gguf", {"w": (data, ggml_type)}), ReadPolicy())
    block_words, found = block_sizes(kind)[1] // 2, 0
    for word in {*range(min(block_words, 3)), *range(max(block_words - 3, 0), block_words)}:
        broken = data.copy()
        broken.view(np.uint16)[2, 1, word] = 0x7FC0  # a NaN in all three float types
        checkpoint = write_gguf(tmp_path / f"{word}.gguf", {"w": (broken, ggml_type)})
        if np.isfinite(dequantize(broken, ggml_type)).all():
            check_tensors(checkpoint, ReadPolicy())
        else:
            found += 1
            with pytest.raises(InputError, match=r"tensor w has a NaN .* matrix 2 of the stack"):
                check_tensors(checkpoint, ReadPolicy())
    assert found
