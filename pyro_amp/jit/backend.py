"""Handing a graph to Inductor."""

import warnings
from collections.abc import Callable

import torch

from pyro_amp._internal._upstream import compile_graph, inductor_has_option
from pyro_amp.jit import scratch
from pyro_amp.jit.graphs import Graphs
from pyro_amp.jit.refusal import Refusal

_OPTIONS = {
    "size_asserts": False,  # Our guards have checked the inputs already.
    # Its patterns take seconds to load, and folding an addition into a product undoes fusion.
    "pattern_matcher": False,
    "cpp.enable_floating_point_contract_flag": "fast",  # Fused multiply-add, for polynomials.
}


def options() -> dict[str, object]:
    return {name: value for name, value in _OPTIONS.items() if inductor_has_option(name)}


def compile_main(graphs: Graphs) -> Callable:
    examples = [
        torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device=value.device)
        for value in graphs.main_inputs
    ]
    try:
        with torch.no_grad(), warnings.catch_warnings():
            # Inductor warns of its own deprecated calls, which is fatal where warnings are errors.
            for category in (DeprecationWarning, FutureWarning):
                warnings.simplefilter("ignore", category)
            allocator = scratch.allocator if graphs.has_large_buffers else None
            return compile_graph(graphs.main, examples, options(), allocator)
    except Exception as error:
        summary = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:300]}"
        if "C++ compiler" in str(error) or "InvalidCxxCompiler" in summary:
            raise Refusal(
                "no working C++ compiler was found", "Install g++, or point CXX at a compiler."
            ) from error
        raise Refusal(
            f"torch's compiler failed with {summary}", "A newer torch may compile it."
        ) from error
