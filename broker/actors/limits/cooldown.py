"""Pauses a scope for as long as a 429 asked, then lets its waiters go a few at a time.

A scope is a profile's name, or that and the digests of a partition and a principal, and the name of
a model or resource.
"""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from random import Random
from typing import TYPE_CHECKING

from broker.config.schema.profiles import Cooldown
from broker.messages.failure import FailureError, FailureKind
from broker.rules.request.plan import Plan

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter

MAX_SCOPES = 10_000
ANNOUNCEMENT = "~"
"""Starts a scope that pauses no call: see `rate_sharing`."""
_RELEASE_STEPS = 20
_FEWEST_PER_SPREAD = 5


class Pause:
    until = extended_at = last_deadline = -math.inf
    waiting = 0
    fleet_wide = False
    """Other workers are waiting for the same moment."""
    release: "tuple[float, AsyncLimiter] | None" = None

    def __init__(self, since: float) -> None:
        self.since = since
        """When the backlog began to build, which may be several pauses ago."""

    def end(self, longest: float) -> float:
        """Caps what was learned too, since another worker's cap or clock may differ."""
        self.until = min(self.until, self.extended_at + longest)
        return self.until


class Cooldowns:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, random: Random, share: Callable[[str, float], None]
    ) -> None:
        self._loop = loop
        self._random = random
        self.share = share
        self._pauses: dict[str, Pause] = {}
        self._all_over_at = -math.inf

    def start(self, scope: str, seconds: float) -> None:
        if seconds > 0:
            self._extend(scope, seconds)
            self.share(scope, seconds)

    def learn(self, scope: str, seconds: float) -> None:
        if seconds > 0:
            self._extend(scope, seconds).fleet_wide = True

    def _extend(self, scope: str, seconds: float) -> Pause:
        now = self._loop.time()
        pause = self._pauses.get(scope)
        if pause is None or pause.until <= now:
            since = pause.since if pause is not None and pause.waiting else now
            self._make_room(now)
            pause = self._pauses[scope] = Pause(since)
        pause.until, pause.extended_at = max(pause.until, now + seconds), now
        self._all_over_at = max(self._all_over_at, pause.until)
        return pause

    def _make_room(self, now: float) -> None:
        if now >= self._all_over_at:
            self._pauses.clear()
        elif len(self._pauses) >= MAX_SCOPES:
            longest = sorted(self._pauses.items(), key=lambda item: -item[1].until)
            self._pauses = dict(longest[: MAX_SCOPES * 9 // 10])

    def holding(self, plan: Plan, now: float, own_scope: str) -> Pause | None:
        """`own_scope` is that of the call's model or resource."""
        if now < self._all_over_at:
            longest = plan.profile.cooldown.max
            for scope in (*plan.scopes, own_scope):
                if (pause := self._pauses.get(scope)) is not None and now < pause.end(longest):
                    return pause
        return None

    def paused_until(self, scopes: Iterable[str], longest: float) -> float:
        until = -math.inf
        for scope in scopes:
            if (pause := self._pauses.get(scope)) is not None:
                until = max(until, pause.end(longest))
        return until

    def time_left(self, scopes: Iterable[str] | None, longest: float) -> float:
        """The longest of these scopes' pauses, or of all. Safe to call from another thread."""
        if scopes is None:
            scopes = [each for each in list(self._pauses) if not each.startswith(ANNOUNCEMENT)]
        pauses, now = filter(None, map(self._pauses.get, scopes)), self._loop.time()
        return max([0.0, *(min(each.until, each.extended_at + longest) - now for each in pauses)])

    async def wait(self, pause: Pause, latest: float, policy: Cooldown) -> None:
        """Return once the pause is over, or fail at once if that would be after `latest`."""
        spread = policy.spread
        pause.waiting += 1
        pause.last_deadline = max(pause.last_deadline, latest)
        try:
            while (left := pause.end(policy.max) - self._loop.time()) > 0:
                if pause.until > latest:
                    raise pause_too_long(left)
                await asyncio.sleep(left)
            if spread and (left := latest - self._loop.time()) > spread:
                pause.release = pause.release or self._plan_release(pause, spread)
                offset, pacer = pause.release
                with suppress(TimeoutError):  # One that is short of time leaves the queue.
                    async with asyncio.timeout(max(spread, left / 2)):
                        await asyncio.sleep(offset)
                        await pacer.acquire()
        finally:
            pause.waiting -= 1

    def _plan_release(self, pause: Pause, spread: float) -> "tuple[float, AsyncLimiter]":
        from aiolimiter import AsyncLimiter  # Slow, so `LoadedConfig` has imported it.

        # A backlog that leaves much faster than it built up provokes the next 429.
        now, for_its_size = self._loop.time(), spread * pause.waiting / _FEWEST_PER_SPREAD
        window = max(spread, min(now - pause.since, for_its_size, (pause.last_deadline - now) / 2))
        steps = math.ceil(_RELEASE_STEPS * window / spread)
        at_once = math.ceil(pause.waiting / steps)
        if not pause.fleet_wide and window == spread:
            return 0.0, AsyncLimiter(at_once, spread / _RELEASE_STEPS)
        step = window * at_once / pause.waiting
        # Workers with one waiter each would otherwise all go in the first step.
        return self._random.random() * step, AsyncLimiter(at_once, step)


def pause_too_long(left: float) -> FailureError:
    detail = (
        f"the upstream answered a call with a request to pause, for {math.ceil(left)}s more, "
        "which is longer than this call can wait"
    )
    return FailureError(FailureKind.RATE_LIMITED, detail, left)
