"""Which low-precision type is fast on a device."""

import sys
from functools import cache

import torch

from pyro_amp._internal._upstream import cpu_has_bfloat16

LOW_DTYPES = (torch.bfloat16, torch.float16)


@cache
def fast_dtype(device: torch.device) -> torch.dtype:
    """float32 where low precision would be emulated, and so slower."""
    if device.type == "cpu":
        arm_has_it = sys.platform == "linux" and torch.cpu.get_capabilities().get("bf16")
        return torch.bfloat16 if cpu_has_bfloat16() or arm_has_it else torch.float32
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        if torch.version.hip is None:  # Tensor cores came with 7.0, and took bfloat16 from 8.0.
            return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
    return torch.float32


def float16_is_possible() -> bool:
    """Whether `dtype=None` could mean float16 here. Asking a GPU would start CUDA."""
    return torch.cuda.is_initialized() and _a_gpu_wants_float16()


@cache
def _a_gpu_wants_float16() -> bool:
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return any(fast_dtype(device) is torch.float16 for device in devices)
