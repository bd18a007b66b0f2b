import sys
import sysconfig
from types import ModuleType

from pyro_amp._internal.modules import find_modules

PACKAGE = """
from torch import nn
NET, TABLE = nn.BatchNorm1d(1), {"head": nn.ReLU()}
def helper(x): return TABLE["head"](x)
def model(x): return helper(NET(x))
"""


def test_finds_the_global_networks_of_an_installed_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "installed", package := ModuleType("installed"))
    exec(compile(PACKAGE, f"{sysconfig.get_path('purelib')}/installed.py", "exec"), vars(package))
    found = find_modules({"model": package.model})
    assert found == {"model.NET": package.NET, "model.helper.TABLE.head": package.TABLE["head"]}
