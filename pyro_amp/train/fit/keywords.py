"""What a callback has changed in `kwargs`, carried across a resume."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from pyro_amp._internal.warnings import warn
from pyro_amp.train.fit.digest import digest


class Keywords:
    def __init__(self, kwargs: Mapping[str, Any]) -> None:
        self._kwargs, self._began = kwargs, digest(kwargs)
        self._given = self._simple().items()

    def _simple(self) -> dict[str, Any]:
        kinds = (bool, int, float, str, type(None))
        return {name: value for name, value in self._kwargs.items() if type(value) in kinds}

    def state_dict(self) -> dict[str, Any]:
        changed = dict(self._simple().items() - self._given)
        return {"began": self._began, "now": digest(self._kwargs), "changed": changed}

    def resume(self, saved: dict[str, Any]) -> bool:
        """False if these keywords are not the run's, as it began or as it was saved."""
        if self._began not in (saved["began"], saved["now"]):
            return False
        self._began, changed = saved["began"], saved["changed"]
        self._given = {name: value for name, value in self._given if name not in changed}.items()
        if isinstance(self._kwargs, MutableMapping):
            self._kwargs.update(changed)
        if digest(self._kwargs) != saved["now"]:
            warn(
                "kwargs had changed during the run, and fit can put back only Python numbers and "
                "strings, so this resume is not exact. Pass the changed values, or use schedules."
            )
        return True
