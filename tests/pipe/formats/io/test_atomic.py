import pytest

from pipe.errors import InputError
from pipe.formats.io.atomic import atomic_folder, write_atomically


def test_a_write_removes_abandoned_files_and_folders_but_not_a_living_writers(tmp_path):
    with atomic_folder(tmp_path / "folder", 0) as create:
        (tmp_path / ".pipe-1.partial").write_bytes(b"left")
        (tmp_path / ".pipe-2.partial").mkdir()
        create("inner").write(b"one")
        write_atomically(tmp_path / "file", b"two")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "folder"]
    assert [(tmp_path / name).read_bytes() for name in ("folder/inner", "file")] == [b"one", b"two"]


def test_a_failed_folder_leaves_nothing_and_its_error_names_the_output(tmp_path):
    with pytest.raises(InputError) as refusal, atomic_folder(tmp_path / "folder", 0) as create:
        create("first").write(b"one")
        create("absent/second")
    assert str(refusal.value).startswith(f"{tmp_path}/folder/absent/second: cannot be written")
    assert not list(tmp_path.iterdir())
