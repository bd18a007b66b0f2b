"""Pickling a model with its guide, which Pyro's own pickling would tear apart."""

import copyreg
import io
import pickle
import weakref
from types import NotImplementedType

from pyro.infer.autoguide import AutoGuide

from pyro_amp._internal._upstream import HandlerWrapper


def _dead_reference() -> None:
    return None


def _set_fields(instance: AutoGuide, fields: dict[str, object]) -> None:
    vars(instance).update(fields)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> tuple | NotImplementedType:
        if isinstance(value, AutoGuide):  # Its own __getstate__ erases its model, in the original.
            new = copyreg.__newobj__  # type: ignore[attr-defined]
            return new, (type(value),), dict(vars(value)), None, None, _set_fields
        if isinstance(value, HandlerWrapper):
            return HandlerWrapper, (value.func,)
        if isinstance(value, weakref.ref):
            # Only a guide's link to its master matters; Pyro renews those on tensors.
            return (
                (weakref.ref, (value(),))
                if isinstance(value(), AutoGuide)
                else (_dead_reference, ())
            )
        return NotImplemented


def dumps(value: object) -> bytes:
    """Pickle `value`, keeping the links between its models, guides and handlers."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise pickle.PicklingError(
            f"The model, guide and optimizer cannot be sent to another process: {error}. Define "
            "their functions at the top of a module, or use the 'ddp' or 'ddp_notebook' strategy."
        ) from error
    return buffer.getvalue()
