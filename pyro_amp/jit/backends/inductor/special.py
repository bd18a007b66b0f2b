"""float32 `lgamma` and `digamma` as plain arithmetic, which vectorises where torch's do not.

Below 4 each is a rational function fitted for least maximum relative error (3e-8 and 5e-9), with
its zeros and pole factored out; from 4 on, the Stirling series. Both ranges need only `log(x)`.
They take tensors or fx proxies.
"""

import math

from torch import Tensor

_SWITCH = 4.0
# lgamma(1 + x) / (x (x - 1)), lowest power first.
_LGAMMA_ABOVE = (0.5772156485, 0.6501272367, 0.174761967, 0.008685990192)
_LGAMMA_BELOW = (1.0, 1.551200716, 0.6925956411, 0.09096898202, 0.002138946487)
# digamma(x) x / (x - root), with the root in two float32 parts.
_DIGAMMA_ABOVE = (0.6841666749, 1.96946156, 1.342108083, 0.2577270086, 0.00966520516)
_DIGAMMA_BELOW = (1.0, 1.617246478, 0.7036323709, 0.08670962236, 0.001877489177)
_ROOT_HIGH = 1.4616321325302124
_ROOT_LOW = 1.4616321449683623 - _ROOT_HIGH


def _polynomial(x: Tensor, coefficients: tuple[float, ...]) -> Tensor:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def lgamma_positive(x: Tensor) -> Tensor:
    """`lgamma(x)` for `x >= 0`, and NaN elsewhere."""
    is_small, log = x < _SWITCH, x.log()
    # One division serves both ranges.
    above = (x * (x - 1.0) * _polynomial(x, _LGAMMA_ABOVE)).where(is_small, 1.0)
    ratio = above / _polynomial(x, _LGAMMA_BELOW).where(is_small, x)
    tail = ratio * _polynomial(ratio * ratio, (1 / 12, -1 / 360, 1 / 1260))
    large = (x - 0.5) * (log - 1.0) + (tail + (0.5 * math.log(2 * math.pi) - 0.5))
    return (ratio - log).where(is_small, large)


def digamma_positive(x: Tensor) -> Tensor:
    """`digamma(x)` for `x >= 0`, and NaN elsewhere."""
    is_small = (x >= 0.0) & (x < _SWITCH)
    above = (((x - _ROOT_HIGH) - _ROOT_LOW) * _polynomial(x, _DIGAMMA_ABOVE)).where(is_small, 1.0)
    ratio = above / (x * _polynomial(x, _DIGAMMA_BELOW)).where(is_small, x)
    tail = ratio * (ratio * _polynomial(ratio * ratio, (1 / 12, -1 / 120, 1 / 252, -1 / 240)) + 0.5)
    return ratio.where(is_small, x.log() - tail)


def lgamma(x: Tensor) -> Tensor:
    size = x.abs()
    direct = lgamma_positive(size)
    # The distance to the nearest integer is exact, where pi * x would not be.
    offset = (x - x.round()).abs()
    sine = (offset * math.pi).sin() / math.pi
    reflected = -(sine.log() + size.log()) - direct
    return reflected.where((x < 0.0) & (size < math.inf), direct)


def digamma(x: Tensor) -> Tensor:
    is_negative = x < 0.0
    direct = digamma_positive((1.0 - x).where(is_negative, x))
    offset = x - x.round()
    reflected = (direct - math.pi / (offset * math.pi).tan()).where(offset != 0.0, math.nan)
    return reflected.where(is_negative, direct)
