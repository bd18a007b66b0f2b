"""Python numbers that change between calls."""

from typing import Any

import numpy as np
import torch


def is_number(value: Any) -> bool:
    return isinstance(value, float | int | np.floating | np.integer) and not isinstance(value, bool)


def is_float(value: Any) -> bool:
    return isinstance(value, float | np.floating)


def as_input(value: Any) -> torch.Tensor:
    dtype = torch.get_default_dtype() if is_float(value) else torch.int64
    return torch.full((), value, dtype=dtype)
