"""Holding back Ctrl-C and SIGTERM until the step is over and the run is saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Self

DEFERRED = (signal.SIGINT, signal.SIGTERM)


class DeferredSignals:
    """Notes signals in `pending`, until `deliver` or the exit. A second Ctrl-C acts at once."""

    def __init__(self, can_save: bool) -> None:
        self._numbers = DEFERRED if can_save else (signal.SIGINT,)
        self.pending: set[int] = set()
        self._handlers: dict[int, Callable | int | None] = {}  # Those that ours stand in for.
        self._process = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in self._numbers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        is_again = number == signal.SIGINT and number in self.pending
        # A forked child inherits this handler. It must outlive Ctrl-C, as it may be loading data.
        is_for_child = number == signal.SIGTERM and os.getpid() != self._process
        self.pending.add(number)
        if is_again or is_for_child:
            self.deliver()
        elif hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            # A loader's workers may get the signal too, and torch would raise in mid-save for it.
            self._handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def are_pending(self) -> list[bool]:
        return [number in self.pending for number in DEFERRED]

    def deliver(self, numbers: Iterable[int] = ()) -> None:
        """Raise the pending signals, and `numbers` that other ranks got."""
        self.pending.update(numbers)
        self.__exit__()
        self.__enter__()

    def __exit__(self, *exception: object) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        while self.pending:
            signal.raise_signal(self.pending.pop())
