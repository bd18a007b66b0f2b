"""Prints the tables of docs/benchmarks.md."""

import argparse
import os
import warnings

import torch

from benchmarks import (
    backends,
    checkpoints,
    chunked,
    compiled,
    convergence,
    default,
    functional,
    gpu,
    losses,
    minibatches,
    nuts,
    optimizers,
    posterior,
    precision,
    row_wise,
    sharded,
    waiting,
)
from benchmarks.measure import describe_machine

SECTIONS = {
    "own-loop": default.own_loop,
    "warm-step": default.warm_step,
    "inside-fit": default.inside_fit,
    "many-fits": default.many_fits,
    "waiting": waiting.speed,
    "cell2location-waiting": waiting.cell2location,
    "precision": precision.speed,
    "memory": precision.memory,
    "compiled": compiled.speed,
    "programs": losses.programs,
    "changing-shapes": losses.changing_shapes,
    "callers": losses.callers,
    "cell2location": compiled.cell2location,
    "scaling": compiled.scaling,
    "backends": backends.speed,
    "float64": backends.float64,
    "baseline": backends.against_baseline,
    "limits": backends.limits,
    "optimizers": optimizers.speed,
    "compiled-optimizer": optimizers.against_torch_compile,
    "functional": functional.overhead,
    "posterior": posterior.speed,
    "nuts": nuts.speed,
    "row-wise": row_wise.speed,
    "row-wise-epochs": row_wise.epochs,
    "minibatches": minibatches.speed,
    "checkpoints": checkpoints.overhead,
    "chunked": chunked.memory,
    "sharded": sharded.speed,
    "gpu-wide-vae": gpu.wide_vae,
    "gpu-cell2location": gpu.cell2location,
    "gpu-eight-schools": gpu.eight_schools,
    "convergence": convergence.regressions,
    "cell2location-convergence": convergence.cell2location,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all but gpu-*"
    )
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(unknown)}")
    if options.device != "cpu":
        torch.set_default_device(options.device)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log into the tables.
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
    print(describe_machine())
    for name in options.sections or [name for name in SECTIONS if not name.startswith("gpu-")]:
        SECTIONS[name]()


if __name__ == "__main__":
    main()
