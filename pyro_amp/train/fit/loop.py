"""The training loop. It goes in blocks: steps between which nothing needs Python."""

import copy
import math
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import warn
from pyro_amp.train.chunks import explaining_empty_data
from pyro_amp.train.engine import Block, Engine
from pyro_amp.train.fit.batches import Batches
from pyro_amp.train.fit.checkpointing import Checkpoint
from pyro_amp.train.fit.convergence import Convergence
from pyro_amp.train.fit.monitor import LastStep, Monitor
from pyro_amp.train.fit.options import Options
from pyro_amp.train.fit.recovery import Recovery, is_blow_up
from pyro_amp.train.fit.report import Report
from pyro_amp.train.fit.schedules import RateSchedule, Schedules
from pyro_amp.train.fit.signals import DEFERRED, DeferredSignals
from pyro_amp.train.fit.validation import Validation

_SECONDS_PER_BLOCK = 0.1  # So that the bar and Ctrl-C stay lively.


class Fit:
    """One call of `SVI.fit`."""

    def __init__(
        self, engine: Engine, step: Callable[..., float], is_wrapped: bool, options: Options
    ) -> None:
        """`step` is the public method. If a subclass has wrapped it, it must see every step."""
        options.check(engine.parts)
        self.report = Report()
        self._engine, self._step, self._options = engine, step, options
        self._batches = None if options.loader is None else Batches(options.loader, engine.replicas)
        path = options.checkpoint
        self._checkpoint = None if path is None else Checkpoint(path, engine, options)
        runs_user_code = is_wrapped or options.callback is not None
        self._rates = RateSchedule(engine, self.report, options.scheduler_interval, runs_user_code)
        needs_each_step = is_wrapped or self._batches or options.scheduler_interval
        self._longest_block = 1 if needs_each_step or engine.group.size > 1 else math.inf
        self._lively_block = 1
        self._recovery: Recovery | None = None
        self._monitors: list[Monitor] = []
        self._args: tuple = ()  # Those of the last step,
        self._scheduled: dict[str, Any] = {}  # and its scheduled keywords.
        self._unfinished: dict[str, Any] | None = None  # The run as it was before `_finish`.

    def run(self, may_go_back: bool) -> list[float]:
        """With `may_go_back`, the checkpoint may be older than what is in memory."""
        options, report = self._options, self.report
        signals = DeferredSignals(can_save=self._checkpoint is not None)
        self._reset_counters()
        try:
            # From before a loader starts its workers, so that they inherit the handlers.
            with signals, explaining_empty_data("A batch"):
                self._start(self._checkpoint.open(may_go_back) if self._checkpoint else None)
                hidden = not (options.progress and self._engine.group.rank == 0)
                total, done = options.num_steps, report.steps
                with tqdm(total=total, initial=done, unit="step", disable=hidden) as bar:
                    while report.reason is None:
                        if self._take_block(signals):
                            if not hidden:
                                self._show(bar)
                            self._after_block(signals)
                if report.steps > self._resumed_at:
                    self._engine.check(*self._last_step()[:2])
        except BaseException:
            report.reason = report.reason or "error"
            raise
        finally:
            self._engine.expect(0)
            self._update_report()
        return list(report.losses)

    def _start(self, saved: dict[str, Any] | None) -> None:
        engine, options, report = self._engine, self._options, self.report
        saved, unfinished = saved or {}, None
        if (reason := self._reason_to_stay_stopped(saved)) is None and saved.get("unfinished"):
            saved = unfinished = saved["unfinished"]
        report.load_state_dict({**saved, "reason": reason})
        self._resumed_at, self._first_step = report.steps, engine.state.steps_taken
        self._reset_counters()
        last_step = engine.state.steps_taken + options.num_steps - report.steps - 1
        self._schedules = Schedules(options.schedules, max(last_step, 0))
        self._schedules.resume(saved.get("schedules", {}))
        if report.steps and (reason or unfinished):
            with Sandbox(buffers=None):  # Build a lazy guide from the saved values.
                batch = self._batches.next() if self._batches else ()
                engine.prepare(batch + tuple(options.args), self._schedules.add_to(options.kwargs))
        if unfinished:
            engine.state.go_back(unfinished["state"])
        if self._batches and saved.get("position") and not reason:
            self._batches.resume(saved["position"])
        if options.recover:
            self._recovery = Recovery(engine, report)
            self._monitors.append(self._recovery)
        if options.until_converged:
            self._monitors.append(Convergence(engine, report))
        if options.validation is not None:
            self._monitors.append(Validation(engine, report, options.validation, self._schedules))
        for part in self._parts():
            vars(part.memory).update(saved.get("parts", {}).get(part.name, {}))

    def _parts(self) -> list[Monitor | RateSchedule]:
        return [*self._monitors, self._rates]

    def _reason_to_stay_stopped(self, saved: dict[str, Any]) -> str | None:
        options, reason, done = self._options, saved.get("reason"), len(saved.get("losses", ()))
        is_asked = {
            "converged": options.until_converged,
            "validation": options.validation is not None,
        }
        if is_asked.get(str(reason)):
            return reason
        if done >= options.num_steps:
            if options.until_converged:
                warn(f"fit has not converged in {done} steps. Raise num_steps.")
            return "num_steps"
        if reason == "callback" and options.num_steps <= saved["num_steps"]:
            warn(
                f"A callback stopped the run in {options.checkpoint} after {done} steps, so fit "
                "takes no more. To go on, raise num_steps."
            )
            return reason
        return None

    def _take_block(self, signals: DeferredSignals) -> bool:
        """False if a recovery took the place of any step."""
        engine, options, most = self._engine, self._options, self._steps_until_due()
        recovery, first = self._recovery, engine.state.steps_taken
        # Ranks save together, and an error may be on one alone.
        may_save = self._checkpoint and engine.group.size == 1 and first > self._first_step
        try:
            values = self._schedules.upcoming(first, most + (recovery is not None))
        except Exception:
            if may_save:
                self._save()
            raise
        jump = self._schedules.steps_before_jump(most) if recovery and values else None
        most = min([jump or most, *map(len, values.values())])
        before = Sandbox(buffers=None, modules=self._modules_with_buffers) if may_save else None
        self._args = self._next_batch() + tuple(options.args)
        screen = recovery.screen if recovery else None
        engine.expect(options.num_steps - self.report.steps)
        wants_meeting = partial(self._wants_meeting, signals)
        start = time.perf_counter()
        try:
            losses = engine.take_steps(
                Block(most, self._step, self._args, options.kwargs, values, screen, wants_meeting)
            )
        except Exception as error:
            self._scheduled = {name: column[0] for name, column in values.items()}
            if recovery and recovery.recover_from(error, self._last_step()):
                return False
            is_whole = engine.failed_before_update and engine.state.steps_taken == first
            if before and is_whole and not is_blow_up(error):  # That must not replace a good file.
                if self._batches:
                    self._batches.take_back()
                before.roll_back()
                self._save()
            raise
        self._scheduled = self._schedules.use(len(losses))
        self.report.losses += losses
        if recovery and len(losses) == jump:
            recovery.expect_jump()
        pace = len(losses) / max(time.perf_counter() - start, 1e-6)
        self._lively_block = max(1, int(pace * _SECONDS_PER_BLOCK))
        self._rates.after_steps(self._batches)
        return True

    @cached_property
    def _modules_with_buffers(self) -> list[torch.nn.Module]:
        modules = self._engine.state.modules().values()
        return [module for module in modules if list(module.buffers(recurse=False))]

    def _steps_until_due(self) -> int:
        """How many steps may pass before Python is needed."""
        options, done = self._options, self.report.steps
        most = min(self._longest_block, self._lively_block, options.num_steps - done)
        if most == 1 or (self._recovery and self._recovery.screen):
            return 1
        if options.callback is not None:
            every = options.callback_every
            most = min(most, every - self._engine.state.steps_taken % every)
        if self._checkpoint is not None:
            most = min(most, options.checkpoint_every - done % options.checkpoint_every)
        return int(min([most, *(monitor.memory.due - done for monitor in self._monitors)]))

    def _next_batch(self) -> tuple:
        if (batches := self._batches) is None:
            return ()
        if self._checkpoint is None:
            batch = batches.next()
        else:
            try:
                batch = self._engine.group.together("reading a batch", batches.next)
            except Exception:
                batches.take_back()
                self._save()
                raise
        self._rates.reach_epoch(batches.epoch)
        return batch

    def _last_step(self) -> LastStep:
        kwargs = {**self._options.kwargs, **self._scheduled}
        return LastStep(self._args, kwargs, self._schedules.are_final(self._scheduled))

    def _after_block(self, signals: DeferredSignals) -> None:
        options, report = self._options, self.report
        for monitor in self._monitors:
            is_due = report.reason is None and report.steps >= monitor.memory.due
            if is_due and monitor.check(self._last_step()):
                self._finish(monitor.name)
        if report.steps >= options.num_steps:
            self._finish("num_steps")
        stops, signalled = 0.0, list[float]()
        try:
            if self._engine.must_meet or report.reason:
                _, (stops, *signalled) = self._engine.group.tally(
                    "fit", self._call_back, lambda wish: [wish, *signals.are_pending()]
                )
        except BaseException:
            self._save()
            raise
        if stops:
            self._finish("callback")
        if report.reason or any(signalled) or report.steps % options.checkpoint_every == 0:
            self._save()
        if any(signalled):
            signals.deliver(number for number, count in zip(DEFERRED, signalled) if count)

    def _wants_meeting(self, signals: DeferredSignals) -> bool:
        """Whether the step in progress may leave this rank with something to tell the others."""
        options, steps = self._options, self._engine.state.steps_taken + 1
        calls_back = options.callback is not None and steps % options.callback_every == 0
        return calls_back or any(signals.are_pending())

    def _call_back(self) -> bool:
        """Only True stops: a callback may well return the loss, or a count of bytes written."""
        options, steps = self._options, self._engine.state.steps_taken
        if options.callback is None or steps % options.callback_every:
            return False
        wish = options.callback(steps, self.report.losses[-1])
        is_flag = isinstance(wish, bool) or getattr(wish, "dtype", None) in (np.bool_, torch.bool)
        return is_flag and bool(wish)

    def _finish(self, reason: str) -> None:
        if self.report.reason is not None:
            return
        engine, options, last = self._engine, self._options, self._last_step()
        has_recovered = self._recovery is not None and self._recovery.recover_if_needed(last)
        if has_recovered and reason not in ("num_steps", "callback"):
            return
        if self._checkpoint and (options.until_converged or options.validation is not None):
            # Finishing moves the parameters, and a rerun for more steps must not see that.
            self._unfinished = {**copy.deepcopy(self._progress()), "state": engine.state.snapshot()}
        self.report.reason = reason
        for part in self._parts():
            part.finish(last)
        engine.prepare(last.args, last.kwargs)

    def _show(self, bar: tqdm) -> None:
        postfix = f"loss={self.report.losses[-1]:.6g}, skipped={self._engine.state.skips.total}"
        bar.set_postfix_str(postfix, refresh=False)
        bar.update(self.report.steps - bar.n)

    def _reset_counters(self) -> None:
        self._counted = time.perf_counter(), self._engine.state.skips.total

    def _update_report(self) -> None:
        (seconds, skips), report = self._counted, self.report
        self._reset_counters()
        report.seconds += self._counted[0] - seconds
        report.skipped_steps += self._counted[1] - skips
        report.compile_status = getattr(self._engine.state.elbo, "compile_status", None)

    def _progress(self) -> dict[str, Any]:
        self._update_report()
        return {
            **self.report.state_dict(),
            "num_steps": self._options.num_steps,
            "position": self._batches and self._batches.position(),
            "schedules": self._schedules.checksums(),
            "parts": {part.name: vars(part.memory) for part in self._parts()},
        }

    def _save(self) -> None:
        if self._checkpoint is not None and self.report.steps > self._resumed_at:
            self._checkpoint.save({**self._progress(), "unfinished": self._unfinished})
