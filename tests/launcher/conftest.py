import pytest

import pyro_amp
from pyro_amp.launcher import report


@pytest.fixture(autouse=True)
def leave_nothing_installed():
    yield
    pyro_amp.uninstall()
    report.tallies.clear()
