"""This keeps a node's own Ray in use where pipe's wheel is shipped in a job's `py_modules`.

Ray installs such a wheel with all its dependencies, the newest Ray among them, into a folder that comes first
on the search path. The wheel has this file as data, which pip puts into that folder as sitecustomize.py.
Anywhere else, Python does not import it.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def _find_elsewhere(name: str) -> ModuleSpec | None:
    here = Path(__file__).parent
    return PathFinder.find_spec(name, [folder for folder in sys.path if Path(folder) != here])


class _NodesRayFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return _find_elsewhere(name) if name == "ray" else None


if __name__ == "sitecustomize":
    if "py_modules_files" in Path(__file__).parts:
        sys.meta_path.insert(0, _NodesRayFinder)
    if (hidden := _find_elsewhere("sitecustomize")) and hidden.loader:
        hidden.loader.exec_module(module_from_spec(hidden))
