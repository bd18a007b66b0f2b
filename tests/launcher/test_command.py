"""`python -m pyro_amp` runs a program as Python does."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from pyro_amp.launcher import command
from tests.helpers import environment, exhaustive

pytestmark = pytest.mark.slow
DESCRIBE = """
import atexit, os, pickle, sys
class Local: ...
atexit.register(lambda: print(pickle.dumps(Local())))
def main():
    print(sys.argv, sys.path[0], __name__, __file__, __spec__ and __spec__.name)
    return 3
if __name__ == "__main__":
    sys.exit(main())
"""
TRAIN = """
import multiprocessing, subprocess, sys

def train(steps):
    import pyro, torch
    def model():
        loc = pyro.param("loc", torch.zeros(()))
        pyro.sample("x", pyro.distributions.Normal(loc, 1.0), obs=torch.ones(()))
    svi = pyro.infer.SVI(model, lambda: None, pyro.optim.Adam({}), pyro.infer.Trace_ELBO())
    for _ in range(steps):
        svi.step()

if __name__ == "__main__":
    train(20)
    for method, steps in ("fork", 21), ("spawn", 22):
        if method in sys.argv:
            child = multiprocessing.get_context(method).Process(target=train, args=[steps])
            child.start(), child.join()
"""


def python(folder, *arguments, **settings):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment(**settings),
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    "program", [["app/__main__.py"], ["-m", "app"], exhaustive(["app"])], ids=" ".join
)
def test_arguments_main_and_exit_code_are_pythons(program, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").write_text(DESCRIBE)
    words = [*program, "--quiet", "-m", "--", "a b", "-h"]
    expected, found = python(tmp_path, *words), python(tmp_path, "-m", "pyro_amp", *words)
    assert (found.returncode, found.stdout, found.stderr) == (3, expected.stdout, "")


def test_an_installed_command(tmp_path):
    (tmp_path / "tool.py").write_text(DESCRIBE)
    (metadata := tmp_path / "tool-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: tool\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[console_scripts]\nfit-it = tool:main\n")
    found = python(tmp_path, "-m", "pyro_amp", "fit-it", "-x", first=str(tmp_path))
    assert found.returncode == 3 and found.stdout.startswith("['fit-it', '-x']")


def test_children_inherit_the_choice_and_each_reports(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    lines = python(tmp_path, "-m", "pyro_amp", "train.py", "fork", "spawn").stderr.splitlines()
    assert [re.search(r"model: \d\d of (\d+) steps compiled", line)[1] for line in lines] == [
        "21",
        "22",
        "20",
    ]


def test_the_report_names_a_missing_compiler(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    found = python(tmp_path, "-m", "pyro_amp", "train.py", CC="no-such-cc")
    assert "on the replay back end, because the C compiler 'no-such-cc' was not" in found.stderr


def test_a_shell_command_and_the_quiet_flag(tmp_path):
    (tmp_path / "train.py").write_text(
        f"import pyro_amp\n{TRAIN}\nprint(pyro_amp.launcher.report.lines(), sys.customized)"
    )
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = 'theirs ran too'")
    words = "-m", "pyro_amp", "-q", "env", sys.executable, "train.py"
    found = python(tmp_path, *words, first=str(tmp_path))
    assert "17 of 20 steps" in found.stdout and "theirs ran too" in found.stdout
    assert found.stderr == ""


def test_a_child_that_needs_no_pyro_does_not_import_it(tmp_path):
    code = """
        import importlib.util, sys
        print(bool(importlib.util.find_spec("pyro")), "torch" in sys.modules, sys.path)
    """
    startup = str(Path(command.__file__).with_name("startup"))
    words = "-c", textwrap.dedent(code)
    assert python(tmp_path, *words, first=startup).stdout == python(tmp_path, *words).stdout != ""


@pytest.mark.parametrize(
    "words, message",
    [([], "name a script"), (["--fast", "x.py"], "--fast"), (["no-such.py"], "'no-such.py' is")],
)
def test_mistakes_are_named(words, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pyro_amp", *words])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert message in capsys.readouterr().err


@pytest.mark.exhaustive
def test_the_notebook_extension(tmp_path):
    pytest.importorskip("IPython")
    cell = f"%load_ext pyro_amp\n{TRAIN}\n%unload_ext pyro_amp\ntrain(20)"
    found = python(tmp_path, "-m", "IPython", "-c", cell, IPYTHONDIR=os.fspath(tmp_path))
    assert "17 of 20 steps compiled" in found.stderr
