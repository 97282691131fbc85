"""Threads take turns to drive one piece of work, with no thread of its own.

A thread that waits for a result drives the work until that result is there. Only the driver touches
the work's state: the others post commands, which it runs between two steps.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Condition = Callable[[], bool]
# A waiter looks again this often, in case the driver was interrupted before it could wake anyone.
_PATIENCE = 0.1


class Turns:
    """A subclass gives the work. Its commands may be run twice, if a driver is interrupted."""

    def __init__(self) -> None:
        self._driver = threading.Lock()
        self._commands: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._waiters: dict[threading.Event, Condition] = {}
        self._is_consistent = True

    def _driving(self) -> contextlib.AbstractContextManager[Any]:
        raise NotImplementedError

    def _advance(self) -> None:
        raise NotImplementedError

    def _recover(self) -> None:
        """The last driver left by an exception, at any point."""
        raise NotImplementedError

    def post(self, command: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._commands.append((future, command))
        return future

    def call(self, command: Callable[[], Any]) -> Any:
        future = self.post(command)
        self.run_until(future.done)
        return future.result()

    def flush(self) -> None:
        """Run the posted commands, unless a driver will."""
        while self._commands and self._try_to_drive(lambda: True):
            pass

    def run_until(self, is_ready: Condition) -> None:
        """Any driver's thread may evaluate `is_ready`."""
        wake_up = threading.Event()
        try:
            self._waiters[wake_up] = is_ready
            while not is_ready():
                if not self._try_to_drive(is_ready):
                    wake_up.wait(_PATIENCE)
                    wake_up.clear()
        finally:
            self._waiters.pop(wake_up, None)
            self._pass_on()

    def _try_to_drive(self, is_ready: Condition) -> bool:
        # The list takes note within the call, so no interrupt comes between the two.
        acquired: list[bool] = []
        try:
            acquired.extend(map(self._driver.acquire, [False]))
            if acquired[0]:
                self._drive(is_ready)
            return acquired[0]
        finally:
            if acquired and acquired[0]:
                self._driver.release()
                self._pass_on()

    def _pass_on(self) -> None:
        for wake_up in list(self._waiters)[:1] if not self._driver.locked() else ():
            wake_up.set()

    def _drive(self, is_ready: Condition) -> None:
        with self._driving():
            was_consistent, self._is_consistent = self._is_consistent, False
            if not was_consistent:
                self._recover()
            while True:
                self._run_commands()
                for wake_up, is_met in list(self._waiters.items()):
                    if is_met is not is_ready and is_met():
                        wake_up.set()
                if is_ready():
                    break
                self._advance()
            self._is_consistent = True

    def _run_commands(self) -> None:
        while self._commands:
            future, command = self._commands[0]
            if not future.done():
                try:
                    future.set_result(command())
                except Exception as error:  # It is its poster's.
                    future.set_exception(error)
            self._commands.popleft()
