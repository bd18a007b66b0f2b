from collections.abc import Callable
from typing import Any, NamedTuple

from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO

from pyro_amp import AmpLoss, AmpTraceELBO, AmpTraceEnumELBO, AmpTraceMeanFieldELBO

_OUR_CLASSES = {
    Trace_ELBO: AmpTraceELBO,
    TraceEnum_ELBO: AmpTraceEnumELBO,
    TraceMeanField_ELBO: AmpTraceMeanFieldELBO,
}


class Program(NamedTuple):
    model: Callable
    guide: Callable
    args: tuple
    loss: Callable[[], Any] = Trace_ELBO  # Makes what stock Pyro's `SVI` is given.

    def our_loss(self, **options: Any) -> Any:
        """What docs/losses.md says to write in its place."""
        if kind := _OUR_CLASSES.get(type(stock := self.loss())):
            return kind(**getattr(self.loss, "keywords", {}), **options)
        return AmpLoss(stock, **options)
