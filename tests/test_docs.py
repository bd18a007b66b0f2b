"""The snippets of the docs, the examples, and the installed package all run."""

import re
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest

import pyro_amp
from tests.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    """The Python blocks, and the new side of each diff."""
    for kind, code in re.findall(r"^```(python|diff)\n(.*?)^```", page.read_text(), re.M | re.S):
        if kind == "diff":
            code = "\n".join(line[1:] for line in code.splitlines() if not line.startswith("-"))
        yield code


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("page", [p for p in PAGES if any(snippets(p))], ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    """Each page is one script, which may use the README's model, guide and data."""
    if page.name == "cell2location.md":
        example = (ROOT / "examples" / "cell2location_recipe.py").read_text()
        lines = {line.strip() for line in example.splitlines()}
        assert {line.strip() for code in snippets(page) for line in code.splitlines()} <= lines
        return
    monkeypatch.chdir(tmp_path)
    first, second, *rest = snippets(PAGES[0])
    script = [second, first, *rest] if page == PAGES[0] else [second, *snippets(page)]
    scope = {"__name__": "snippets"}
    for code in script:
        exec(compile(code, page.name, "exec"), scope)
    assert callable(scope["model"])


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"^::: pyro_amp\.(\w+)", (ROOT / "docs" / "api.md").read_text(), re.M))
    assert listed >= set(pyro_amp.__all__)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize(
    "command, expected",
    [
        (["regression.py", "--steps", "20"], "times as fast"),
        (["float16_loop.py"], "late parameter"),
        (["per_sample_gradients.py"], "agree with a loop"),
        (["sharded.py"], "1 rank"),
        (["lightning_training.py"], "intercept"),
        pytest.param(
            ["mnist_vae.py", "--epochs", "1"],
            "compiled",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_examples(command, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command)
    runpy.run_path(str(ROOT / "examples" / command[0]), run_name="__main__")
    assert expected in capsys.readouterr().out


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_sharded_example_under_torchrun(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meet = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    output = run_python(
        *launch, *meet, ROOT / "examples" / "sharded.py", cwd=tmp_path, GLOO_SOCKET_IFNAME="lo"
    )
    assert "2 rank" in output


@pytest.mark.slow
def test_a_built_wheel_trains_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "pyro_amp", source / "pyro_amp")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run_python(
        "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "pyro_amp/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    first, second, *_ = snippets(PAGES[0])
    script = f"{second}\n{first}\nimport pyro_amp; print(pyro_amp.__file__, svi.step(x, y))"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path / "site", capture_output=True, text=True
    )
    assert str(tmp_path / "site") in result.stdout, result.stderr
