"""The training loop. It goes in blocks: steps between which nothing needs Python."""

import copy
import math
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial

import numpy as np
import torch
from tqdm.auto import tqdm

from pyro_amp._internal._upstream import tree_map_only
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import warn
from pyro_amp.jit import Feed
from pyro_amp.train.chunks import explaining_empty_data
from pyro_amp.train.feeds import first_arguments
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
from pyro_amp.train.safeguards import Safeguards
from pyro_amp.train.stepper import BlockPlan, Stepper, Steps

_SECONDS_PER_BLOCK = 0.1  # So that the bar and Ctrl-C stay lively.


class Fit:
    """One call of `SVI.fit`."""

    def __init__(
        self, stepper: Stepper, options: Options, own_step: Callable[..., float] | None
    ) -> None:
        """Set up the run. `own_step` is the public `step`, if a subclass has wrapped it."""
        is_wrapped = own_step is not None
        options.check(stepper.parts)
        self.report = Report()
        self.has_started = False  # True once any checkpoint has been accepted.
        self._stepper, self._own_step, self._options = stepper, own_step, options
        self._safeguards = Safeguards(stepper.state, self._evaluate)
        path, loader = options.checkpoint, options.loader
        self._batches = (
            None if loader is None else Batches(loader, stepper.replicas, path is not None)
        )
        self._checkpoint = None if path is None else Checkpoint(path, stepper, options)
        runs_user_code = is_wrapped or options.callback is not None
        self._rates = RateSchedule(stepper, self.report, options.scheduler_interval, runs_user_code)
        needs_each_step = is_wrapped or (self._batches and not self._batches.is_minibatches)
        self._longest_block = 1 if needs_each_step or stepper.group.size > 1 else math.inf
        self._steps_per_refresh = 1
        self._recovery: Recovery | None = None
        self._monitors: list[Monitor] = []
        self._args: tuple = ()  # Those of the last step,
        self._scheduled: dict = {}  # and its scheduled keywords.
        self._unfinished: dict | None = None  # The run as it was before `_finish`.

    def run(self, may_go_back: bool) -> list[float]:
        """Train, and give the losses. With `may_go_back`, the file may be older than memory."""
        options, report = self._options, self.report
        signals = DeferredSignals(can_save=self._checkpoint is not None)
        self._reset_counters()
        checkpoint = self._checkpoint
        earlier, self._stepper.safeguards = self._stepper.safeguards, self._safeguards
        try:
            # From before a loader starts its workers, so that they inherit the handlers.
            with signals, explaining_empty_data("A batch"), ExitStack() as stack:
                if checkpoint is not None:
                    stack.enter_context(checkpoint.reserved())
                with checkpoint.opened(may_go_back) if checkpoint else nullcontext() as saved:
                    self._start(saved or {})
                self.has_started = True
                hidden = not (options.progress and self._stepper.group.rank == 0)
                total, done = options.num_steps, report.steps
                with tqdm(total=total, initial=done, unit="step", disable=hidden) as bar:
                    while report.reason is None:
                        if (steps := self._take_block(signals)) is not None:
                            if not hidden:
                                self._show(bar)
                            self._after_block(signals, steps.has_news)
                if report.steps > self._resumed_at:
                    self._stepper.check(*self._last_step()[:2])
        except BaseException:
            report.reason = report.reason or "error"
            raise
        finally:
            self._stepper.safeguards = earlier
            self._stepper.expect(0)
            self._update_report()
        return list(report.losses)

    def _start(self, saved: dict) -> None:
        """Take up the progress in a checkpoint, if there is any, and make the monitors."""
        stepper, options, report = self._stepper, self._options, self.report
        unfinished = None
        if (reason := self._reason_to_stay_stopped(saved)) is None and saved.get("unfinished"):
            saved = unfinished = saved["unfinished"]
        report.load_state_dict({**saved, "reason": reason})
        self._resumed_at, self._first_step = report.steps, stepper.state.steps_taken
        self._reset_counters()
        last_step = stepper.state.steps_taken + options.num_steps - report.steps - 1
        self._schedules = Schedules(options.schedules, max(last_step, 0))
        if saved and self._checkpoint:
            self._resume(self._checkpoint, saved, is_over=reason is not None)
        if unfinished:
            stepper.state.go_back(unfinished["state"])
        if options.recover:
            self._recovery = Recovery(stepper, report)
            self._monitors.append(self._recovery)
        if options.until_converged:
            self._monitors.append(Convergence(stepper, report))
        if options.validation is not None:
            self._monitors.append(Validation(stepper, report, options, self._schedules))
        for part in self._parts():
            vars(part.memory).update(saved.get("parts", {}).get(part.name, {}))

    def _resume(self, checkpoint: Checkpoint, saved: dict, is_over: bool) -> None:
        """Bring the schedules and the loader to their places, and have the file verified."""
        batches, position = self._batches, saved.get("position")
        checkpoint.refuse(lambda: self._schedules.resume(saved.get("scheduled", {})))
        if not self.report.steps:
            return
        if batches and position and position["epoch"] >= 0:
            (batches.replay_first if is_over else batches.resume)(position)
        elif batches:
            if not (is_over or "given" in saved):  # From `SVI.save`. A step will finish the load.
                return
            with Sandbox(buffers=None):
                batches.next()
        # Where a loader gives other batches in each replay, the check must see that they vary.
        replay = None
        if batches and position and self._stepper.group.size == 1:
            replay = partial(batches.first_again, position)
        checkpoint.verify(self._repeatable_arguments, replay)

    def _repeatable_arguments(self, batch: tuple | None = None) -> tuple[tuple, dict]:
        """Make arguments for the model that a resume at this step will be able to make again."""
        batch = batch or (self._batches and self._batches.first) or ()
        batch = tree_map_only(torch.Tensor, torch.Tensor.clone, batch)  # The model may change it.
        options = self._options
        return (*batch, *options.args), {**options.kwargs, **self._schedules.latest()}

    def _parts(self) -> list[Monitor | RateSchedule]:
        return [*self._monitors, self._rates]

    def _reason_to_stay_stopped(self, saved: dict) -> str | None:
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

    def _take_block(self, signals: DeferredSignals) -> Steps | None:
        """Take the next steps. None if a recovery took their place."""
        stepper, options, most = self._stepper, self._options, self._steps_until_due()
        recovery, first = self._recovery, stepper.state.steps_taken
        # Ranks save together, and an error may be on one alone.
        may_save = self._checkpoint and stepper.group.size == 1 and first > self._first_step
        try:
            values = self._schedules.upcoming(first, most + (recovery is not None))
        except Exception:
            if may_save:
                self._save()
            raise
        jump = self._schedules.steps_before_jump(most) if recovery and values else None
        most = min([jump or most, *map(len, values.values())])
        before = Sandbox(buffers=None, modules=self._modules_with_buffers) if may_save else None
        batch = self._next_batch()
        self._args = (*batch, *options.args)
        if self._batches and most > 1:
            batch = self._batches.as_feeds(batch)
        self._safeguards.loss_filter = recovery.loss_filter if recovery else None
        stepper.expect(options.num_steps - self.report.steps)
        self._scheduled = {name: column[0] for name, column in values.items()}
        scheduled = {name: _as_feed(column) for name, column in values.items()}
        start = time.perf_counter()
        try:
            steps = self._run_steps(
                (*batch, *options.args), {**options.kwargs, **scheduled}, most, signals
            )
        except Exception as error:  # From the update, such as too many skips in a row.
            if recovery and recovery.recover_from(error, self._last_step()):
                return None
            raise
        losses = steps.losses
        if steps.error is not None:
            if recovery and recovery.recover_from(steps.error, self._last_step()):
                return None
            if before and not is_blow_up(steps.error):  # That must not replace a good file.
                if self._batches:
                    self._batches.take_back()
                before.roll_back()
                self._save()
            raise steps.error
        if self._batches and len(losses) > 1:
            self._args = (*self._batches.advance(len(losses) - 1), *options.args)
        self._scheduled = self._schedules.use(len(losses))
        self.report.losses += losses
        if recovery and len(losses) == jump:
            recovery.expect_jump()
        pace = len(losses) / max(time.perf_counter() - start, 1e-6)
        self._steps_per_refresh = max(1, int(pace * _SECONDS_PER_BLOCK))
        self._rates.after_steps(self._batches)
        return steps

    def _run_steps(
        self, args: tuple, kwargs: Mapping, most: int, signals: DeferredSignals
    ) -> Steps:
        """Have the stepper take them, and name the site at fault if one is not finite."""
        stepper, safeguards = self._stepper, self._safeguards
        if most == 1:
            args, kwargs = first_arguments(args, kwargs)
        try:
            if self._own_step is None:
                update_for = self._rates.update_for() if most > 1 else None
                plan = BlockPlan(most, update_for, self._will_have_news(signals))
                steps = stepper.run(args, kwargs, plan)
            else:
                steps = _by_own_step(self._own_step, stepper, args, kwargs)
        except FloatingPointError as error:
            if fault := safeguards.find_fault():
                error.add_note(f"In the last step, {fault}.")
            raise
        is_skipped = stepper.state.skips.last_was_skipped
        if steps.losses and (is_skipped or not math.isfinite(steps.losses[-1])):
            safeguards.name_fault()
        return steps

    def _evaluate(self, args: tuple, kwargs: Mapping) -> object:
        return self._stepper.parts.loss(*self._stepper.functions(), *args, **kwargs)

    @cached_property
    def _modules_with_buffers(self) -> list[torch.nn.Module]:
        modules = self._stepper.state.modules().values()
        return [module for module in modules if list(module.buffers(recurse=False))]

    def _steps_until_due(self) -> int:
        """How many steps may pass before Python is needed."""
        options, done = self._options, self.report.steps
        most = min(self._longest_block, self._steps_per_refresh, options.num_steps - done)
        is_filtered = self._recovery and self._recovery.loss_filter
        if most == 1 or is_filtered or self._rates.needs_each_step:
            return 1
        if options.callback is not None:
            every = options.callback_every
            most = min(most, every - self._stepper.state.steps_taken % every)
        if self._checkpoint is not None:
            most = min(most, self._checkpoint.every - done % self._checkpoint.every)
        return int(min([most, *(monitor.memory.due - done for monitor in self._monitors)]))

    def _next_batch(self) -> tuple:
        if (batches := self._batches) is None:
            return ()
        if self._checkpoint is None:
            batch = batches.next()
        else:
            try:
                batch = self._stepper.group.together("reading a batch", batches.next)
            except Exception:
                batches.take_back()
                self._save()
                raise
        self._rates.reach_epoch(batches.epoch)
        return batch

    def _last_step(self) -> LastStep:
        kwargs = {**self._options.kwargs, **self._scheduled}
        return LastStep(self._args, kwargs, self._schedules.are_final(self._scheduled))

    def _after_block(self, signals: DeferredSignals, has_news: bool) -> None:
        options, report = self._options, self.report
        for monitor in self._monitors:
            is_due = report.reason is None and report.steps >= monitor.memory.due
            if is_due and monitor.check(self._last_step()):
                self._finish(monitor.name)
        if report.steps >= options.num_steps:
            self._finish("num_steps")
        stops, signalled = 0.0, list[float]()
        try:
            if has_news or report.reason:
                _, (stops, *signalled) = self._stepper.group.tally(
                    "fit", self._call_back, lambda wish: [wish, *signals.are_pending()]
                )
        except BaseException:
            self._save()
            raise
        if stops:
            self._finish("callback")
        if report.reason or any(signalled):
            self._save()
        elif self._checkpoint is not None and self._checkpoint.is_due(report.steps):
            self._save(is_last=False)
        if any(signalled):
            signals.deliver(number for number, count in zip(DEFERRED, signalled) if count)

    def _will_have_news(self, signals: DeferredSignals) -> bool:
        """Whether the next step may leave this rank with something to tell the others."""
        options, steps = self._options, self._stepper.state.steps_taken + 1
        calls_back = options.callback is not None and steps % options.callback_every == 0
        return calls_back or any(signals.are_pending())

    def _call_back(self) -> bool:
        """Whether the callback wants to stop. Only True counts: it may well return the loss."""
        options, steps = self._options, self._stepper.state.steps_taken
        if options.callback is None or steps % options.callback_every:
            return False
        wish = options.callback(steps, self.report.losses[-1])
        is_flag = isinstance(wish, bool) or getattr(wish, "dtype", None) in (np.bool_, torch.bool)
        return is_flag and bool(wish)

    def _finish(self, reason: str) -> None:
        if self.report.reason is not None:
            return
        stepper, options, last = self._stepper, self._options, self._last_step()
        has_recovered = self._recovery is not None and self._recovery.recover_if_needed(last)
        if has_recovered and reason not in ("num_steps", "callback"):
            return
        if self._checkpoint and (options.until_converged or options.validation is not None):
            # Finishing moves the parameters, and a rerun for more steps must not see that.
            self._unfinished = {
                **copy.deepcopy(self._progress()),
                "state": stepper.state.snapshot(),
            }
        self.report.reason = reason
        for part in self._parts():
            part.finish(last)
        stepper.prepare(last.args, last.kwargs)

    def _show(self, bar: tqdm) -> None:
        postfix = f"loss={self.report.losses[-1]:.6g}, skipped={self._stepper.state.skips.total}"
        bar.set_postfix_str(postfix, refresh=False)
        bar.update(self.report.steps - bar.n)

    def _reset_counters(self) -> None:
        self._counted = time.perf_counter(), self._stepper.state.skips.total

    def _update_report(self) -> None:
        (seconds, skips), report = self._counted, self.report
        self._reset_counters()
        report.seconds += self._counted[0] - seconds
        report.skipped_steps += self._counted[1] - skips
        report.compile_status = getattr(self._stepper.state.elbo, "compile_status", None)

    def _progress(self) -> dict:
        self._update_report()
        return {
            **self.report.state_dict(),
            "num_steps": self._options.num_steps,
            "position": self._batches and self._batches.position(),
            "scheduled": self._schedules.sketches(),
            "parts": {part.name: vars(part.memory) for part in self._parts()},
        }

    def _save(self, is_last: bool = True) -> None:
        if self._checkpoint is not None and self.report.steps > self._resumed_at:
            progress = {**self._progress(), "unfinished": self._unfinished}
            self._checkpoint.save(progress, self._repeatable_arguments(), is_last)


def _as_feed(values: list) -> Feed:
    return Feed(values[0], lambda count: values[:count])


def _by_own_step(
    step: Callable[..., float], stepper: Stepper, args: tuple, kwargs: Mapping
) -> Steps:
    """One step through a subclass's `step`, reported as `Stepper.run` would."""
    taken = stepper.state.steps_taken
    try:
        return Steps([step(*args, **kwargs)])
    except Exception as error:
        codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        if stepper.state.steps_taken != taken or Stepper.apply.__code__ in codes:
            raise
        return Steps([], error)
