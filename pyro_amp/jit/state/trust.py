"""Which code and which values the compiler can account for. Whatever is not named here is unknown.

Python code is either trusted, or watched instruction by instruction. Code written in C cannot be
watched, so it is trusted or unknown.
"""

import builtins
import sys
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)

# Their results depend on their arguments, on torch's random state, and on settings that we guard.
LIBRARIES = frozenset({"numpy", "opt_einsum", "pyro", "pyro_amp", "torch"})
# Their parts that reach further, or that hold models.
_EXCEPT_MODULES = (
    "numpy.ctypeslib",
    "numpy.lib._npyio_impl",
    "numpy.lib.npyio",
    "numpy.random",
    "pyro.contrib",
    "torch.distributed",
    "torch.hub",
    "torch.multiprocessing",
    "torch.serialization",
    "torch.utils.data",
    "torch.utils.tensorboard",
)
EXCEPT_NAMES = frozenset(
    "ScriptMethod ScriptModule ScriptObject datetime64 from_file fromfile initial_seed "
    "manual_seed set_rng_seed tofile".split()
)
# The parts of the standard library that only compute.
PURE_MODULES = frozenset(
    "_abc _bisect _collections _contextvars _functools _heapq _operator _sre _weakref "
    "_weakrefset abc array bisect cmath collections contextlib contextvars copy copyreg "
    "dataclasses enum functools heapq itertools math numbers operator re string types "
    "typing weakref".split()
)
_PURE_BUILTINS = frozenset(
    "__build_class__ abs all any ascii bin callable chr delattr dir divmod format getattr "
    "hasattr hash hex id isinstance issubclass iter len max min next oct ord pow repr "
    "round setattr sorted sum vars".split()
)
_PURE_TYPES = frozenset({"_thread._local", "_thread.lock", "_thread.RLock"})
_WRITTEN_IN_C = GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType


@cache
def is_trusted(module_name: str | None) -> bool:
    """Whether the code of this module may run unwatched."""
    name = module_name or ""
    package = name.partition(".")[0]
    if package in LIBRARIES:
        return not f"{name}.".startswith(tuple(f"{part}." for part in _EXCEPT_MODULES))
    return package in PURE_MODULES or name in ("builtins", "importlib._bootstrap")


def is_standard_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in sys.stdlib_module_names


def is_trusted_class(kind: type) -> bool:
    module = getattr(kind, "__module__", None)
    return isinstance(module, str) and is_trusted(module)


def unknown_part(value: object) -> str | None:
    """The name of what cannot be accounted for in using `value`, or None if all can."""
    if isinstance(value, MethodType):
        return unknown_part(value.__func__)
    if isinstance(value, partial):
        return unknown_part(value.func)
    if isinstance(value, FunctionType):  # If it is not trusted, it is watched.
        is_excepted = value.__name__ in EXCEPT_NAMES and is_trusted(value.__module__)
        return f"{value.__module__}.{value.__name__}" if is_excepted else None
    if isinstance(value, BuiltinFunctionType | MethodWrapperType):
        return _unknown_builtin(value)
    if isinstance(value, _WRITTEN_IN_C):
        return _unknown_base(value.__objclass__)
    name = _unknown_base(value if isinstance(value, type) else type(value))
    if name and name.endswith(("cython_function_or_method", "fused_cython_function")):
        return f"{value.__module__}.{value.__name__}"  # type: ignore[attr-defined]
    return name


def _unknown_builtin(function: BuiltinFunctionType | MethodWrapperType) -> str | None:
    owner, name = function.__self__, function.__name__
    module = getattr(function, "__module__", None)
    if isinstance(owner, ModuleType):
        module = owner.__name__
    if name in EXCEPT_NAMES:
        return name
    if owner is builtins:
        return None if name in _PURE_BUILTINS else name
    if isinstance(module, str):
        return None if is_trusted(module) else f"{module}.{name}"
    return unknown_part(owner)


def _unknown_base(kind: type) -> str | None:
    """The first class among it and its bases that is written in C, and not trusted."""
    inherited: set[type] = set()
    for base in kind.__mro__:
        name = f"{base.__module__}.{base.__name__}"
        if is_trusted_class(base) or name in _PURE_TYPES:
            if base.__name__ in EXCEPT_NAMES:
                return name
            inherited.update(base.__mro__)
        elif base not in inherited and _has_c_code(base) and not issubclass(base, tuple):
            return name
    return None


def _has_c_code(kind: type) -> bool:
    return any(
        isinstance(member, _WRITTEN_IN_C)
        and member.__objclass__ is kind
        and name not in ("__dict__", "__weakref__")
        or isinstance(member, BuiltinFunctionType)
        and member.__self__ is kind
        for name, member in vars(kind).items()
    )
