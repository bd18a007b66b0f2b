"""What is known of devices other than the CPU. Nothing here starts one."""

from functools import cache
from types import ModuleType

import torch


@cache
def _built_for() -> tuple[str, ModuleType] | None:
    if (device := torch.accelerator.current_accelerator()) is None:
        return None
    module = torch.get_device_module(device)
    return (
        (device.type, module)
        if hasattr(module, "is_initialized") or module.is_available()
        else None
    )


def in_use() -> tuple[str, ModuleType] | None:
    """The accelerator's type and torch's module for it, if it may hold tensors by now."""
    found = _built_for()
    return found if found and getattr(found[1], "is_initialized", lambda: True)() else None


@cache
def has_float64(device: torch.device) -> bool:
    """Whether the device can hold float64, as Apple's GPUs cannot."""
    try:
        torch.empty((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True
