"""A wheel of the code under test, zipped from what is already built."""

import importlib
import importlib.metadata
import zipfile
from pathlib import Path

from pipe.native.loader import instruction_sets

ROOT = Path(__file__).parents[2]


def zip_wheel(folder):
    """It has one module more than the installed pipe, so that their digests differ.

    It also brings a `ray` that cannot run, where pip would put the newest.
    """
    installed = importlib.metadata.distribution("pipe-llm")
    name = f"pipe_llm-{installed.version}"
    files = {
        str(path.relative_to(ROOT)): path.read_bytes()
        for package in ("pipe", "actors", "launch")
        for path in (ROOT / package).rglob("*")
        if path.is_file() and path.suffix not in (".pyc", ".so")
    }
    for kernels in {"portable", instruction_sets()[-1]}:
        built = Path(importlib.import_module(f"pipe.native._kernels_{kernels}").__file__)
        files[f"pipe/native/{built.name}"] = built.read_bytes()
    files["pipe/shipped.py"] = '"""Only in the wheel."""'
    files[f"{name}.data/data/sitecustomize.py"] = files["actors/cluster/shipped_site.py"]
    files[f"{name}.data/purelib/ray/__init__.py"] = "raise ImportError('this is not the Ray of this node')"
    files[f"{name}.dist-info/METADATA"] = installed.read_text("METADATA")
    files[f"{name}.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n"
    files[f"{name}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    with zipfile.ZipFile(wheel := folder / f"{name}-py3-none-any.whl", "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return wheel
