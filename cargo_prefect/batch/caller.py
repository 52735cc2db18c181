"""Reading a caller's iterator on the caller's own thread, which a sqlite3 cursor insists on."""

import asyncio
import contextlib
import operator
import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextvars import ContextVar, copy_context
from typing import Any

_run_on_caller: ContextVar[Callable[[Callable[[], Any]], Any]] = ContextVar("_run_on_caller")
"""Calls a function on the thread that called the task, from any other, and waits for its result."""

# A turn is short, since that thread may have an event loop to run.
_TURN_ITEMS, _TURN_SECONDS = 100, 0.02
# Prefect's timeouts can only interrupt a thread that runs Python code.
_POLL_SECONDS = 0.1


def on_callers_thread[T](items: Iterator[T]) -> Iterator[T]:
    """The same items, taken a few at a time on the caller's thread if it offers that."""

    def take() -> list[T]:
        taken, until = [], time.monotonic() + _TURN_SECONDS
        for item in items:
            taken.append(item)
            if len(taken) == _TURN_ITEMS or time.monotonic() > until:
                break
        return taken

    run = _run_on_caller.get(operator.call)
    while taken := run(take):
        yield from taken


def use_running_loop() -> None:
    """Take this event loop's thread for the caller's, unless a sync caller is waiting."""
    loop = asyncio.get_running_loop()

    async def call[T](function: Callable[[], T]) -> T:
        return function()

    def run[T](function: Callable[[], T]) -> T:
        return asyncio.run_coroutine_threadsafe(call(function), loop).result()

    _run_on_caller.set(_run_on_caller.get(run))


class WaitingCaller:
    """A sync caller's thread, which runs functions for others while it waits for its task."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._has_left = False
        self.context = copy_context()
        """The context to run the task in."""
        self.context.run(_run_on_caller.set, self._run)

    def _run[T](self, function: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._calls.put((function, future))
        while not wait([future], _POLL_SECONDS).done:
            if self._has_left:
                raise CancelledError
        return future.result()

    def serve(self) -> None:
        """Run functions until `release` is called, or a signal or timeout interrupts this thread."""
        try:
            while True:
                with contextlib.suppress(queue.Empty):
                    if (call := self._calls.get(timeout=_POLL_SECONDS)) is None:
                        return
                    function, future = call
                    try:
                        future.set_result(function())
                    except Exception as error:
                        future.set_exception(error)
        finally:
            self._has_left = True

    def release(self) -> None:
        self._calls.put(None)
