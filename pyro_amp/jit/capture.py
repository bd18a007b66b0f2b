"""Making a `Program` for a problem whose lazy parameters exist."""

import logging
import sys
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import stored_params
from pyro_amp._internal.reach import Link
from pyro_amp.jit import arguments, backend, graphs
from pyro_amp.jit.guards import write_binder
from pyro_amp.jit.observer import Observer
from pyro_amp.jit.program import Program, same_graph
from pyro_amp.jit.recording import Recording, Variables, record
from pyro_amp.jit.refusal import Refusal
from pyro_amp.jit.scratch import Scratch
from pyro_amp.jit.snapshot import Snapshot, address, host_randomness, same_value
from pyro_amp.jit.verify import verify
from pyro_amp.objectives.ordinary import OrdinaryStep, Problem

MOST_COMPILATIONS = 8
logger = logging.getLogger("pyro_amp")


class TooManyVariants(Refusal):
    """This step runs uncompiled, but the variants compiled so far still serve."""


def _tell(message: str) -> None:
    """Through logging where that would be seen; a silent minute looks like a hang."""
    if logger.level or logger.isEnabledFor(logging.INFO):
        logger.info(message)
    else:
        print(f"pyro_amp: {message}", file=sys.stderr, flush=True)


class Capturer:
    """Remembers compiled graphs, and which Python numbers change."""

    def __init__(self) -> None:
        self.compiled: dict[str, Callable] = {}
        self.scratch = Scratch()
        self._built: dict[str, tuple[Callable, Callable]] = {}
        self._varying: set[Hashable] = set()
        self._must_bake: set[Hashable] = set()

    def note_changes(self, problem: Problem, programs: Iterable[Program]) -> None:
        given = arguments.leaves(problem.args, problem.kwargs)
        for program in programs:
            for path, value in program.baked_arguments.items():
                if not same_value(value, given.get(path, value)):
                    self._varying.add(path)
            for link in program.baked_links:
                try:
                    if not same_value(link.value, link.read()):
                        self._varying.add(address(link))
                except (LookupError, AttributeError, ValueError):  # It is gone.
                    pass

    def capture(
        self, problem: Problem, ordinary: OrdinaryStep, observer: Observer, plate: str | None
    ) -> tuple[Program, list[torch.Tensor]]:
        """The program and its inputs. Changes no tensor and no random state."""
        given = arguments.leaves(problem.args, problem.kwargs)
        roots = [problem.model, problem.guide, problem.elbo, *given.values()]
        roots = [root for root in roots if not hasattr(root, "__array__")]
        before = Snapshot(roots, observer)
        scratch: set[Hashable] = set()

        def attempt(variables: Variables) -> Recording:
            with random_state.preserved() as state:
                try:
                    recording = record(problem, ordinary, variables, plate)
                finally:
                    refusal, replaced = before.undo_side_effects()
                    scratch.update(replaced)
                if random_state.host_state() != state["host"]:
                    raise host_randomness(observer.draws_at or observer.line_naming("random"))
            if refusal is not None:
                raise refusal
            return recording

        variables, recording = self._record(attempt, self._variables(given, before.links))
        if not same_graph(recording, recording.sources, attempt(variables)):
            raise Refusal(
                "two runs of the model on the same input did different things",
                "Pass what differs, such as a batch, a clock or a random draw, as an argument.",
                observer.draws_at,
            )
        snapshot = Snapshot(roots, observer, ignored=scratch)
        bind = write_binder(problem, snapshot, recording, variables)
        inputs = bind(problem.model, problem.guide, problem.args, problem.kwargs, ordinary)
        if inputs is None:
            raise Refusal("the model's state cannot be watched for changes", "Simplify it.")
        program = Program(
            recording,
            bind,
            *self._stages(recording),
            variables,
            plate,
            {path: value for path, value in given.items() if arguments.is_number(value)},
            [link for link in snapshot.links if arguments.is_number(link.value)],
        )
        verify(program, problem, ordinary, inputs)
        return program, inputs

    def _variables(self, given: dict[str, Any], links: list[Link]) -> Variables:
        """Float arguments are expected to change. Other numbers must have been seen to."""
        varying = self._varying | {path for path in given if arguments.is_float(given[path])}
        varying -= self._must_bake
        reachable = [*stored_params().values(), *given.values(), *(link.value for link in links)]
        tensors = [value for value in reachable if isinstance(value, torch.Tensor)]
        trained = [tensor for tensor in tensors if tensor.requires_grad] or [torch.empty(0)]
        is_double = any(tensor.dtype is torch.float64 for tensor in trained)
        return Variables(
            [path for path in given if path in varying and arguments.is_number(given[path])],
            [
                link
                for link in links
                if address(link) in varying
                and arguments.is_number(link.value)
                and not link.is_fixed
            ],
            torch.float64 if is_double else torch.float32,
            trained[0].device,
        )

    def _record(
        self, attempt: Callable[[Variables], Recording], wanted: Variables
    ) -> tuple[Variables, Recording]:
        """Record with as many numbers turned into tensors as the model will put up with."""
        try:
            return wanted, attempt(wanted)
        except Exception:
            if not wanted.arguments and not wanted.links:
                raise
        accepted = replace(wanted, arguments=[], links=[])
        recording = attempt(accepted)
        numbers: list[str | Link] = [*wanted.arguments, *wanted.links]
        for number in numbers:
            if isinstance(number, str):
                trial = replace(accepted, arguments=[*accepted.arguments, number])
            else:
                trial = replace(accepted, links=[*accepted.links, number])
            try:
                accepted, recording = trial, attempt(trial)
            except Exception:
                self._must_bake.add(number if isinstance(number, str) else address(number))
        return accepted, recording

    def _stages(self, recording: Recording) -> tuple[Callable, Callable]:
        """Kept, since fx never frees the source of a graph that it has built."""
        tape = recording.tape
        negative = sorted(value.index for value in tape.negative)
        key = repr((recording.text(), negative, recording.conditions, torch.get_num_threads()))
        if key not in self._built:
            extras, conditions = recording.extras(), recording.conditions
            built = graphs.build(tape, recording.loss, recording.grads, extras, conditions)
            stages = built.draws.forward, self._compile(built)
            if len(self._built) >= 4 * MOST_COMPILATIONS:
                del self._built[next(iter(self._built))]
            self._built[key] = stages
        return self._built[key]

    def _compile(self, built: graphs.Graphs) -> Callable:
        layouts = [(v.shape, v.stride, v.dtype, v.device) for v in built.main_inputs]
        key = repr((built.main.code, layouts, torch.get_num_threads()))
        if key not in self.compiled:
            if len(self.compiled) >= MOST_COMPILATIONS:
                raise too_many_variants(f"it has been compiled {MOST_COMPILATIONS} times already")
            _tell("compiling the step, which can take a minute...")
            start = time.perf_counter()
            main = backend.compile_main(built)
            self.compiled[key] = self.scratch.serving(main) if built.has_large_buffers else main
            _tell(f"compiled in {time.perf_counter() - start:.1f} s")
        return self.compiled[key]


def too_many_variants(evidence: str) -> TooManyVariants:
    return TooManyVariants(
        f"the step keeps changing: {evidence}",
        "Use few batch shapes, make the model and guide once, pass data as tensors, and keep "
        "changing numbers out of `math` functions and shapes.",
    )
