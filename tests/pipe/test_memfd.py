import os
from pathlib import Path

from pipe.memfd import create_memfd

ROOT = Path(__file__).parents[2]


def test_a_memfd_holds_bytes_and_is_not_inherited():
    with os.fdopen(create_memfd("pipe-test"), "r+b", buffering=0) as file:
        file.write(b"rows")
        assert os.pread(file.fileno(), 4, 0) == b"rows" and not os.get_inheritable(file.fileno())


def test_nothing_needs_what_some_builds_of_python_lack():
    for package in ("pipe", "actors", "launch", "bench"):
        for path in (ROOT / package).rglob("*.py"):
            text = path.read_text()
            assert not [
                name for name in ("memfd_create", "pidfd_open", "copy_file_range") if f"os.{name}(" in text
            ], path
