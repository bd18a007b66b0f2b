import shutil
import subprocess
import sys
from pathlib import Path

import pyro
import pytest

from tests.helpers import ROOT, run_python

SERIES = (ROOT / "patches" / "series").read_text().split()
pytestmark = pytest.mark.skipif(pyro.__version__ != "1.9.2", reason="the series is for Pyro 1.9.2")


def copy_pyro(tree):
    shutil.copytree(Path(pyro.__file__).parent, tree / "pyro")
    return tree


def apply(tree, *options):
    command = [sys.executable, ROOT / "patches" / "apply.py", tree, *options]
    return subprocess.run(command, capture_output=True, text=True)


def reproduce(trials):
    """Whether the reproducer of each patch passes on the tree that it is paired with."""
    pairs = [
        f"{tree}:{patch[3:].removesuffix('.patch').replace('-', '_')}" for tree, patch in trials
    ]
    return run_python(ROOT / "tests" / "patch_reproducers.py", *pairs).split()


@pytest.mark.slow
def test_every_reproducer_passes_on_the_patched_copy(tmp_path):
    assert apply(copy_pyro(tmp_path)).returncode == 0
    assert reproduce((tmp_path, patch) for patch in SERIES) == ["True"] * len(SERIES)


@pytest.mark.exhaustive
def test_each_reproducer_fails_just_before_its_patch_and_passes_with_it(tmp_path):
    trees = [copy_pyro(tmp_path / str(count)) for count in range(len(SERIES) + 1)]
    for count, tree in enumerate(trees):
        assert apply(tree, "--first", str(count)).returncode == 0
    assert reproduce(zip(trees, SERIES)) == ["False"] * len(SERIES)
    assert reproduce(zip(trees[1:], SERIES)) == ["True"] * len(SERIES)


def test_each_patch_opens_with_its_reason_and_stands_alone():
    assert sorted(path.name for path in (ROOT / "patches").glob("*.patch")) == SERIES
    for name in SERIES:
        text = (ROOT / "patches" / name).read_text()
        assert len(text.partition("diff --git")[0].split()) > 20 and "pyro_amp" not in text


def test_a_tree_that_does_not_fit_is_left_alone(tmp_path):
    module = copy_pyro(tmp_path) / "pyro" / "nn" / "module.py"
    module.write_text(module.read_text().replace("super().__getattr__(name)", "lookup(name)"))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.py")}
    result = apply(tmp_path)
    assert result.returncode == 1 and f"{SERIES[-1]} does not fit" in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.py")} == before
    assert "holds `pyro/`" in apply(tmp_path / "pyro").stderr


@pytest.mark.exhaustive
def test_our_tests_pass_on_the_patched_copy(tmp_path):
    assert apply(copy_pyro(tmp_path)).returncode == 0
    first = str(tmp_path)
    assert first in run_python("-c", "import pyro; print(pyro.__file__)", first=first)
    files = [ROOT / "tests" / "optim", ROOT / "tests" / "functional"]
    assert " passed" in run_python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, first=first
    )
