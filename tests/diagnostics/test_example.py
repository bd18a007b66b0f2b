import re
import runpy
import sys

import pytest

from tests.helpers import ROOT

pytest.importorskip("nutpie")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_example_finds_the_better_guide(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["trust.py", "--plot", str(tmp_path / "plot.png")])
    runpy.run_path(str(ROOT / "examples" / "trust.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert re.findall("Do not trust|covers the posterior", output) == [
        "Do not trust",
        "covers the posterior",
    ]
    mean_field, full_rank, exact = map(float, re.findall(r"sds are ([\d.]+)", output))
    assert mean_field < exact / 2 and full_rank == pytest.approx(exact, rel=0.15)
    assert (tmp_path / "plot.png").stat().st_size
