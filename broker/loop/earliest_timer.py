"""One event-loop timer, which stands at the earliest time that it has been given."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from math import inf


class EarliestTimer:
    """For an owner that looks at all its work when woken, so that waking early does no harm.

    It keeps its own `due`, since uvloop's handle has no `when` if that is under a millisecond away.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, callback: Callable[[float], None]) -> None:
        """`callback` gets the time that was due, and runs with no caller's context variables."""
        self._loop, self._callback = loop, callback
        self._handle: asyncio.Handle | None = None
        self.due = inf

    def fire_by(self, due: float) -> None:
        if due < self.due:
            self.cancel()
            self._handle, self.due = self._loop.call_at(due, self._fire, context=Context()), due

    def cancel(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
        self._handle, self.due = None, inf

    def _fire(self) -> None:
        due, self._handle, self.due = self.due, None, inf
        self._callback(due)
