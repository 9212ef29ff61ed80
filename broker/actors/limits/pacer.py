"""One scope's learned limits, and the attempts that wait for them. Admission bounds their number.

The rules that it keeps:

- An attempt needs a turn, which every limit read from headers, the pace and any cooldown must
  allow. Turns are given in order of arrival. One that comes back, because its turn lapsed while it
  prepared, goes first. A retry does not, so that one call that is always refused blocks no other.
- A turn lapses after a second, or at a cut or a spent limit, so that turns cannot pile up behind
  another wait and be used together.
- A waiter that cannot be served in time is refused as soon as that is known.
- Refusals of requests that were sent before the last cut are ignored.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from math import inf, nextafter

from msgspec import Struct
from msgspec.structs import replace

from broker.actors.limits.cooldown import pause_too_long
from broker.loop.earliest_timer import EarliestTimer
from broker.loop.wait_queue import WaitQueue
from broker.messages.failure import FailureError, FailureKind
from broker.messages.freeze import Fields
from broker.rules.rates import pace as paces
from broker.rules.rates.allowance import Allowance, Send
from broker.rules.rates.pace import FIRST_BURST, FIRST_PACE, Pace, Refusal
from broker.rules.rates.readings import MAX_READINGS, Reading
from broker.rules.request.plan import Plan

TURN_LIFETIME = 1.0
_REVIEW_EVERY = 0.25
_GROWS_WITHIN = 5.0
_TICK = 0.02
"""How often a growing pace is looked at."""
_SAVED_UP = 0.2
"""The seconds of an unused pace that are kept, so that a slow event loop still reaches it."""
_LIMITED_FOR = 5.0
_UNMENTIONED_FOR = 30.0
"""A limit is forgotten once replies have left it out for this long."""


class _Want(Struct, frozen=True):
    plan: Plan
    latest: float


_Queue = WaitQueue[_Want, Send]


class Pacer:
    pace: Pace | None = None
    cut_at = used_at = revoked_at = _held_at = _waited_at = _review_at = -inf
    held_until = -inf
    """While it waits to hear what the fleet knows."""
    cuts = rank = 0
    workers = 1
    busiest = lag = 0.0
    """The most that any worker has had accepted in a second, and how long news of a cut takes."""
    _credit = _credit_at = _weight = 0.0
    _weighed = _count = 0

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        name: str | None,
        paused_until: Callable[[], float],
        longest: float,
        *,
        start_slowly: bool,
    ) -> None:
        self.name, self.longest = name, longest
        self._loop, self._paused_until = loop, paused_until
        self._timer = EarliestTimer(loop, lambda _: self.wake())
        self.allowances: dict[str, Allowance] = {}
        self._trusts_headers = True
        self._sends: deque[Send] = deque(maxlen=paces.SENDS_KEPT)
        self._returning, self._arriving = _Queue(), _Queue()
        self.used_at = now = loop.time()
        if start_slowly:
            self.pace, self.cut_at = FIRST_PACE, now
            self._credit, self._credit_at = FIRST_BURST, now

    @property
    def waiting(self) -> int:
        return len(self._returning) + len(self._arriving)

    def rate(self, now: float) -> float:
        """Of the pace that refusals have taught."""
        pace = self.pace
        return inf if pace is None or pace is FIRST_PACE else pace.rate_at(now - self.cut_at)

    def accepted_rate(self, now: float) -> float:
        return paces.accepted_rate(self._sends, now, self.rate(now))

    def is_limited(self, now: float) -> bool:
        return (
            now - self._held_at < _LIMITED_FOR
            or self.rate(now) < inf
            or any(each.is_low(now) for each in self.allowances.values())
        )

    # Giving turns

    def has_room(self, plan: Plan, now: float, *, is_returning: bool) -> bool:
        is_first = not (self._returning.waiters or (self._arriving.waiters and not is_returning))
        return is_first and self._wait(plan.cost, now) <= 0

    def take(self, plan: Plan, now: float) -> Send:
        sends, self.used_at = self._sends, now
        at = nextafter(sends[-1].at, inf) if sends and sends[-1].at >= now else now
        sends.append(send := Send(at, self._count, plan.cost, id(plan)))
        self._count += 1
        self._credit -= 1
        for allowance in self.allowances.values():
            allowance.spend(plan.cost, at, self.longest)
        return send

    def give_back(self, send: Send) -> None:
        for back, each in enumerate(reversed(self._sends), 1):
            if each is send:
                del self._sends[-back]
                break
        for allowance in self.allowances.values():
            allowance.refund(send)
        if send.at > max(self.revoked_at, self._loop.time() - TURN_LIFETIME):
            self._credit += 1
        if self.waiting:  # Not at once: an attempt whose turn has lapsed may take it again first.
            self._loop.call_soon(self.wake, context=Context())

    async def wait(self, plan: Plan, latest: float, *, is_returning: bool) -> Send:
        now, want = self._loop.time(), _Want(plan, latest)
        self.used_at = now
        if error := self._too_late(want, len(self._returning) if is_returning else self.waiting):
            if self._is_only_starting(plan, now):
                return self.take(plan, now)
            raise error
        queue = self._returning if is_returning else self._arriving
        waiter = queue.join(want)
        self._review_at = min(self._review_at, latest)
        if latest < self._timer.due or is_returning:
            self.wake()
        return await queue.wait(waiter, self.give_back)

    def least_wait(self, cost: Fields, now: float, ahead: int) -> float:
        """A hopeful estimate, for one that has `ahead` others before it."""
        wait = max(self._paused_until() - now, 0.0)
        if (pace := self.pace) is not None:
            starts = max(wait, self.cut_at + pace.starts - now)
            queued = 0 if pace.doubling else ahead / (2 * self.rate(now))
            # The pace grows meanwhile, unless the upstream refuses again.
            wait = starts + min(
                queued, _GROWS_WITHIN + ahead / pace.rate_at(now - self.cut_at + _GROWS_WITHIN)
            )
        return max([wait, *(a.least_wait(cost, now, ahead) for a in self.allowances.values())])

    def _wait(self, cost: Fields, now: float) -> float:
        wait = self.held_until - now
        for allowance in self.allowances.values():
            if (own := allowance.wait(cost, now)) > 0:
                wait, self._held_at = max(wait, own), now
        if (pace := self.pace) is None:
            return wait
        if (rate := pace.rate_at(now - self.cut_at)) == inf:
            self.pace = None
            return wait
        if now < (starts := self.cut_at + pace.starts):
            return max(wait, starts - now)
        earned = self._credit + rate * (now - max(self._credit_at, starts))
        most = (FIRST_BURST if pace is FIRST_PACE else 1) + rate * _SAVED_UP
        self._credit, self._credit_at = min(earned, most), now
        return max(wait, min((1 - self._credit) / rate, _TICK))

    def _waiters(self) -> Iterator[tuple[_Queue, asyncio.Future[Send], _Want]]:
        for queue in (self._returning, self._arriving):
            for waiter, want in queue:
                yield queue, waiter, want

    def wake(self, *, review: bool = False) -> None:
        """Serve those whose turn has come, and set the timer for the next."""
        self._timer.cancel()
        if not self.waiting:
            return
        self._waited_at = self.used_at = now = self._loop.time()
        if review or now >= self._review_at:
            self._review(now)
        paused_for = self._paused_until() - now
        while (first := next(self._waiters(), None)) is not None:
            queue, waiter, want = first
            if (wait := max(paused_for, self._wait(want.plan.cost, now))) > 0:
                self._timer.fire_by(min(now + max(wait, 0.001), self._review_at))
                return
            queue.serve(waiter, self.take(want.plan, now))

    def _review(self, now: float) -> None:
        ahead, next_review = 0, now + max(_REVIEW_EVERY, self.waiting / 2000)
        for queue, waiter, want in list(self._waiters()):
            if (error := self._too_late(want, ahead)) is None:
                ahead, next_review = ahead + 1, min(next_review, want.latest)
            elif self._is_only_starting(want.plan, now):
                queue.serve(waiter, self.take(want.plan, now))
            else:
                queue.refuse(waiter, error)
        self._review_at = max(next_review, now + _TICK + self.waiting / 20_000)

    def _is_only_starting(self, plan: Plan, now: float) -> bool:
        """The first pace is only caution, so no call fails or moves elsewhere for it."""
        is_cautious = self.pace is FIRST_PACE and not self.is_limited(now)
        return is_cautious and self.least_wait(plan.cost, now, 0) <= 0

    def _too_late(self, want: _Want, ahead: int) -> FailureError | None:
        now = self._loop.time()
        if now + (wait := self.least_wait(want.plan.cost, now, ahead)) <= want.latest:
            return None
        if self._paused_until() > want.latest:
            return pause_too_long(max(wait, _REVIEW_EVERY))
        detail = "the upstream's rate limit has no room for as long as this call can wait"
        return FailureError(FailureKind.RATE_LIMITED, detail, max(wait, _REVIEW_EVERY))

    # Learning

    def send_of(self, plan: Plan, sent_at: float) -> Send:
        """The turn of an attempt that has ended. It had none if it left before this pacer began."""
        owner = id(plan)
        for send in reversed(self._sends):
            if send.owner == owner:
                send.owner = 0
                return send
        return Send(sent_at, self._count, plan.cost, 0)

    def observe(self, readings: Sequence[Reading], send: Send | None, seen_at: float) -> bool:
        """Whether they show a spent limit. `send` is None for another worker's readings."""
        now, is_spent = self._loop.time(), False
        if send is not None and send.is_refused:
            self._trusts_headers = True
        elif send and any(
            each.is_refuted_by(send, self.longest) for each in self.allowances.values()
        ):
            self._trusts_headers, self.allowances = False, {}
        if not self._trusts_headers:
            return False
        for reading in readings:
            if (allowance := self.allowances.get(reading.name)) is None:
                if len(self.allowances) >= 2 * MAX_READINGS:
                    del self.allowances[next(iter(self.allowances))]
                allowance = self.allowances[reading.name] = Allowance(reading)
            if send is not None:
                allowance.judge(reading, send, now)
            allowance.observe(reading, seen_at, self._sends, now, self.longest)
            if send is not None and not allowance.is_ignored:
                is_spent |= allowance.is_spent(reading, send.cost)
        if send is not None and not send.is_refused:
            for name, allowance in list(self.allowances.items()):
                if seen_at - allowance.seen_at > _UNMENTIONED_FOR:
                    del self.allowances[name]
        return is_spent

    def note_success(self, send: Send) -> None:
        if (
            self.pace is not None
            and self.pace.doubling
            and not self.pace.safe
            and send.at >= self.cut_at
        ):
            self._credit += 2

    def note_refusal(self, refusal: Refusal, now: float) -> bool:
        """Whether it has cut the pace."""
        send, pace = refusal.send, None if self.pace is FIRST_PACE else self.pace
        if pace is not None and send.at < self.cut_at:
            if (longer := now + refusal.pause - self.cut_at - pace.starts) > 0 and refusal.pause:
                # Nothing is sent during a pause, so the pace must not grow in it.
                self.pace = replace(pace, starts=pace.starts + longer, grows=pace.grows + longer)
            return False
        traffic = paces.traffic_until(self._sends, send.at, pace, self.cut_at)
        weight = paces.weight_of(refusal, traffic, self.workers)
        self._weight = paces.add_weight(self._weight, send.number - self._weighed, weight)
        self._weighed = send.number
        if self._weight < paces.ENOUGH_TO_CUT:
            return False
        if now - self._waited_at > 1:  # What a worker with little to send got is no measure.
            traffic = traffic._replace(accepted=max(traffic.accepted, self.busiest))
        cut = paces.cut(pace, refusal, traffic, self.workers, self.lag)
        self.adopt(cut, now, self.cuts + 1)
        return True

    def adopt(self, pace: Pace, cut_at: float, cuts: int) -> None:
        """Workers take their turns evenly spaced, and a different one goes first after each cut."""
        self.pace, self.cut_at, self.cuts = pace, cut_at, cuts
        self.revoked_at = self._credit_at = self._loop.time()
        self._credit = 1 - (self.rank - cuts) % self.workers / self.workers
