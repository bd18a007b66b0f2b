"""A dict's version changes whenever the dict does, whichever way it is read."""

from collections import OrderedDict
from types import SimpleNamespace

import pytest

from pyro_amp._internal import dict_versions

CHANGES = {
    "a value": lambda holder: vars(holder).__setitem__("rate", 2.0),
    "an attribute": lambda holder: setattr(holder, "rate", 2.0),
    "a new key": lambda holder: setattr(holder, "other", 1.0),
    "a deletion": lambda holder: delattr(holder, "rate"),
    "clearing": lambda holder: vars(holder).clear(),
}


class Settings:
    def __init__(self):
        self.rate = 1.0

    def count(self):
        self.rate += 1


@pytest.fixture(params=["as on this Python", "through torch"])
def versions_of(request, monkeypatch):
    if request.param == "through torch":
        monkeypatch.setattr(dict_versions, "_working_reader", lambda: dict_versions._through_torch)
    return dict_versions.versions_of


@pytest.mark.parametrize("make", [Settings, lambda: SimpleNamespace(rate=1.0)])
@pytest.mark.parametrize("change", CHANGES)
def test_only_the_changed_dict_has_a_new_version(change, make, versions_of):
    holder = make()
    versions = versions_of([OrderedDict(a=1), vars(holder), {}])
    before = versions()
    assert (versions() == before).all()
    CHANGES[change](holder)
    assert list(versions() != before) == [False, True, False]


def test_an_assignment_that_the_interpreter_has_specialised_counts(versions_of):
    holder = Settings()
    versions = versions_of([vars(holder)])
    for _ in range(200):
        before = versions()
        holder.count()
        assert versions() != before
