"""Programs written against a release keep working: its import paths and signatures hold.

`python tests/test_public_api.py` prints the record of whichever `pyro_amp` is on the path.
"""

import inspect
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

MODULES = [
    f"pyro_amp{part}" for part in ("", ".distributed", ".functional", ".lightning", ".optim")
]
RECORD = Path(__file__).parent / "data" / "public_api_0.1.0.txt"
# The changelog has each.
NEW_DEFAULTS = {"compile=False": "compile='auto'", "every=1000": "every=None"}


def parameters(value):
    """How `value` is called, by parameter name and without annotations; None if it is not."""
    is_exception = isinstance(value, type) and issubclass(value, BaseException)
    if is_exception or not callable(value):
        return None
    found = inspect.signature(value).parameters
    return {name: p.replace(annotation=p.empty) for name, p in found.items()}


def describe(value, released=None):
    """The signature as text, less optional keyword-only parameters that `released` lacks."""
    if (found := parameters(value)) is None:
        return "-"
    kept = [
        p
        for p in found.values()
        if released is None
        or p.kind is not p.KEYWORD_ONLY
        or p.default is p.empty
        or f" {p.name}=" in released
    ]
    return str(inspect.Signature(kept))


def public_names():
    for module in MODULES:
        for name in import_module(module).__all__:
            value = getattr(import_module(module), name)
            yield f"{module}:{name}", value
            ours = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("pyro_amp")]
            for member in sorted({member for kind in ours for member in vars(kind)}):
                if member == "__call__" or not member.startswith("_"):
                    yield f"{module}:{name}.{member}", getattr(value, member)


def test_released_names_and_signatures_hold():
    record = RECORD.read_text()
    for old, new in NEW_DEFAULTS.items():
        record = record.replace(old, new)
    released = dict(line.split(" ", 1) for line in record.splitlines())
    assert {path: describe(resolve_name(path), released[path]) for path in released} == released


@pytest.mark.parametrize(
    "changed, holds",
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, *, new=0, c=2: None, True),
        (lambda a, b=1, *, c=2, new: None, False),
        (lambda a, b=1, new=0, *, c=2: None, False),
        (lambda a, b=1, *, c=3: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_only_an_optional_keyword_may_be_added(changed, holds):
    released = describe(lambda a, b=1, *, c=2: None)
    assert (describe(changed, released) == released) is holds


if __name__ == "__main__":
    for path, value in public_names():
        print(path, describe(value))
