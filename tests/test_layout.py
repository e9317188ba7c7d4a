"""The rules that keep the repository easy to find one's way in."""

import ast
import re
import tomllib
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("pipe", "actors", "launch", "bench")
MODULES = sorted(path.relative_to(ROOT) for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
PAGES = [Path("README.md"), *sorted(path.relative_to(ROOT) for path in (ROOT / "docs").rglob("*.md"))]
MOST_MODULES = 15
ONE_FILE_EACH = {Path("pipe/models"), Path("bench")}  # for architectures, and for commands


@cache
def parsed(module):
    return ast.parse((ROOT / module).read_text())


def test_no_folder_is_crowded():
    counts = Counter(module.parent for module in MODULES if module.name != "__init__.py")
    assert {folder for folder, count in counts.items() if count > MOST_MODULES} <= ONE_FILE_EACH


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module in MODULES:
        for node in parsed(module).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(module))
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}


def test_every_module_has_a_docstring():
    assert [str(module) for module in MODULES if not ast.get_docstring(parsed(module))] == []


def test_the_tests_mirror_the_source():
    """The tests of the CUDA back end are many, and are split further."""
    extra = {"e2e", "stored", "pipe/backends/cuda/ops", "pipe/backends/cuda/stages"}
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert {str(folder) for folder in folders if not (ROOT / folder).is_dir()} == extra


def test_the_wheel_leaves_out_all_cpp_and_no_other_source():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]["wheel"]
    assert wheel["packages"] == [package for package in PACKAGES if package != "bench"]
    files = {path for package in wheel["packages"] for path in (ROOT / package).rglob("*.*")}
    excluded = {path for pattern in wheel["exclude"] for path in ROOT.glob(pattern)}
    assert files & excluded == {path for path in files if path.suffix in (".cpp", ".h")}


def test_the_sanitized_tests_exist():
    prefix, names = re.search(
        r"SANITIZED_TESTS \?= \$\(addprefix (.*?),(.*?)\)", (ROOT / "Makefile").read_text(), re.DOTALL
    ).groups()
    assert [name for name in names.replace("\\", "").split() if not (ROOT / prefix / name).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_relative_links_lead_somewhere(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", (ROOT / page).read_text()):
        target = ROOT / (page.parent / name if name else page)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((name, anchor))
    assert broken == []


@cache
def path_endings():
    paths = [path for top in (*PACKAGES, "tests") for path in (ROOT / top).rglob("*")]
    return {
        "/".join(path.parts[start:]) for path in paths for start in range(len(ROOT.parts), len(path.parts))
    }


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_the_source_paths_that_a_page_names_exist(page):
    """A page may leave out the first folders of a file's path."""
    text = re.sub(r"\]\(.*?\)", "", (ROOT / page).read_text())
    whole = re.findall(rf"(?<![\w/.-])(?:{'|'.join(PACKAGES)}|tests)/[\w/.]*", text)
    files = re.findall(r"`([\w/]+\.(?:py|cpp|h|cu|cuh))[`:]", text)
    assert [name for name in whole if not (ROOT / name.rstrip(".")).exists()] == []
    assert [name for name in files if name not in path_endings()] == []
