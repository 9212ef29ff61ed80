"""Attempts that draw on the same counters, waiting in order. Admission bounds their number.

The rules that a queue keeps:

- It reserves grants a few round trips ahead, each for its own moment, so that the distance to the
  store does not lower the rate. A grant that is due goes to the first waiter that it covers.
- An attempt whose grant expired while it prepared (a token, an audit entry, a new connection) comes
  back to the front. For each one, the next attempt is sent to prepare without a grant, so that
  preparing costs no quota however long it takes.
- While attempts keep arriving just after the last was served, it asks for spare grants too, so
  that they need not wait for the store. A spare expires as any grant does, so while attempts
  keep coming, a bucket's next spares are asked for when half that time is up.
- A grant that is late only because the event loop was blocked is still used. The queue then
  reserves more and throws them away, so that the rate holds over the second as a whole.
- A waiter that cannot be served before its deadline is refused as soon as that is known.
"""

import asyncio
import math
from collections import Counter as Tally
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from itertools import groupby, islice
from operator import le

from msgspec import Struct
from msgspec.structs import replace

from broker.actors.limits.grants import GRANT_LIFETIME, Grant, LatenessDebt, grants_in
from broker.actors.limits.poller_limit import Place, PollerLimit
from broker.actors.mailbox import log_crash
from broker.loop.earliest_timer import EarliestTimer
from broker.loop.tasks import Tasks
from broker.loop.wait_queue import WaitQueue
from broker.messages.failure import CRASHED, Failure, FailureError
from broker.rules.quota.algorithms import CLAIM_LIFETIME, MAX_AHEAD, Amounts, Asker
from broker.rules.quota.cost import Counter
from broker.rules.quota.waits import Shortage, no_room_until, spacing
from broker.store.errors import Incompatible, StoreFault
from broker.store.protocol import Evaluated, Quotas, Take

_MOST_PER_TAKE = 512
_LONGEST_PAUSE = CLAIM_LIFETIME * 0.4 / 1000  # Renews a claim in time, and notices refunds.
_REVIEW_EVERY = 0.25
_REVIEWS_PER_SECOND = 4_000  # Of single waiters, so that a longer queue costs no more.
_LEAST_AHEAD = 0.03
_MISSES_BEFORE_SPARES = 2
_OLDEST_SPARE = 10.0
_TURNS_IN_A_ROUND_TRIP = 8
_MOST_PREPARED_AHEAD = 0.25
_MANY_PREPARED = 32
_DEBT_HEAD_START_MS = 3_600_000


class Readiness(Enum):
    UNPREPARED = auto()
    PREPARED = auto()
    PREPARED_SLOWLY = auto()
    QUEUED_FOR_PERMIT = auto()
    """Prepared, and slow only because it waited in the bulkhead."""


class RoundTrip:
    """How long the store takes to answer: the shorter of its last two, as one may be a stall."""

    usual = 0.0
    _last = math.inf

    def note(self, seconds: float) -> None:
        self.usual, self._last = min(self._last, seconds), seconds


class QuotaStores(Struct, frozen=True):
    """What all of a broker's queues share."""

    shared: Quotas
    local: Quotas
    """Counts this worker's share while `shared` is out of reach."""
    tasks: Tasks
    trip: RoundTrip
    pollers: PollerLimit


class _Want(Struct, frozen=True):
    amounts: Amounts
    since: float
    latest: float
    readiness: Readiness


_Waiter = tuple[asyncio.Future[Grant | None], _Want]


class QuotaQueue:
    def __init__(
        self,
        stores: QuotaStores,
        counters: tuple[Counter, ...],
        owner: int,
        reserved: Iterable[Grant],
        on_close: Callable[[], object],
    ) -> None:
        self._stores, self._trip = stores, stores.trip
        self._counters, self._owner, self._on_close = counters, owner, on_close
        self._all_buckets = all(each.limit.algorithm == "token_bucket" for each in counters)
        self._loop = asyncio.get_running_loop()
        self._prepared, self._unprepared = (
            WaitQueue[_Want, Grant | None](lambda want: self._count(want.amounts, -1))
            for _ in range(2)
        )
        self._reserved = deque(reserved)
        self._backlog = [0] * len(counters)
        """What the waiters need of each counter."""
        self._spare_cost: Amounts = (0,) * len(counters)
        """Enough for the dearest attempt so far."""
        self._spacing = self._blocked_for = 0.0
        self._misses = self._spares = 0
        self._debt = LatenessDebt()
        self._asking = False
        self._place: Place | None = None
        self._shortage: Shortage | None = None
        self._reviewed_at = self._served_at = -math.inf
        self._timer = EarliestTimer(self._loop, self._on_timer)
        self._set_timer(self._loop.time())

    def take_spare(self, amounts: Amounts, now: float) -> Grant | None:
        reserved = self._reserved
        if not reserved or reserved[0].due > now or self._prepared.waiters:
            return None
        if self._unprepared.waiters or not self._covers(reserved[0], amounts):
            return None
        grant, self._served_at = reserved.popleft().reduced_to(amounts), now
        self._debt.note_use(grant, now)
        if not self._asking and self._count_fresh(now) * 2 < self._spares:
            self._start_asking(now)
        return grant

    async def wait(self, amounts: Amounts, latest: float, readiness: Readiness) -> Grant | None:
        now = self._loop.time()
        want, is_new = _Want(amounts, now, latest, readiness), readiness is Readiness.UNPREPARED
        if is_new and (failure := self._hopeless(want, self._waiting, self._backlog)):
            raise failure.as_exception()
        if not all(map(le, amounts, self._spare_cost)):
            self._spare_cost = tuple(map(max, amounts, self._spare_cost))
            self._spacing = spacing((each.limit for each in self._counters), self._spare_cost)
        if not self._reserved and not self._shortage and self._served_at > -math.inf:
            self._set_misses(self._misses + 1 + self._misses // 4)
        queue = self._unprepared if is_new else self._prepared
        waiter = queue.join(want)
        self._count(amounts, 1)
        self._hand_out(now)
        if not self._asking and self._is_running_low():
            self._start_asking(now)
        if grant := await queue.wait(waiter, lambda unused: unused.refund() if unused else None):
            self._debt.note_use(grant, self._loop.time())
        return grant

    def close(self) -> None:
        self._timer.cancel()
        while self._reserved:
            self._reserved.popleft().refund()
        self._on_close()

    @property
    def _waiting(self) -> int:
        return len(self._prepared.waiters) + len(self._unprepared.waiters)

    def _waiters(self) -> Iterator[_Waiter]:
        yield from self._prepared
        yield from self._unprepared

    def _queue_of(self, want: _Want) -> WaitQueue[_Want, Grant | None]:
        return self._unprepared if want.readiness is Readiness.UNPREPARED else self._prepared

    def _count(self, amounts: Amounts, sign: int) -> None:
        for index, amount in enumerate(amounts):
            self._backlog[index] += sign * amount

    # Handing grants out

    def _covers(self, grant: Grant, amounts: Amounts) -> bool:
        is_spare = grant.amounts == self._spare_cost
        return grant.amounts == amounts or (is_spare and all(map(le, amounts, grant.amounts)))

    def _first_covered_by(self, grant: Grant) -> _Waiter | None:
        for queue in (self._prepared, self._unprepared):
            for waiter in islice(queue.waiters.items(), _MOST_PER_TAKE):
                if self._covers(grant, waiter[1].amounts) and not waiter[0].done():
                    return waiter
        return None

    def _hand_out(self, now: float, *, expire: bool = False) -> None:
        reserved, wasted, waiting = self._reserved, False, self._waiting
        while reserved and (head := reserved[0]).due <= now:
            if waiting and (found := self._first_covered_by(head)):
                self._serve(*found, now)
                waiting = self._waiting
            elif waiting or (expire and now >= head.due + GRANT_LIFETIME):
                wasted = True
                if not self._all_buckets or now - head.due < self._spacing:
                    head.refund()  # Otherwise the bucket has refilled it already.
                reserved.popleft()
            else:
                break
        if wasted:
            self._set_misses(self._misses // 2)
        self._set_timer(now)

    def _serve(self, waiter: asyncio.Future[Grant | None], want: _Want, now: float) -> None:
        if want.latest < now:
            return self._refuse((waiter, want), no_room_until(now, now))
        self._queue_of(want).serve(waiter, self._reserved.popleft().reduced_to(want.amounts))
        self._served_at = now
        # The next one prepares without a grant, unless it would then wait long with its permit.
        its_wait = (len(self._prepared) - 1) * self._spacing
        is_soon = its_wait <= _MOST_PREPARED_AHEAD and self._spacing <= 1
        # Prepared waiters hold permits. While many do, a wait for a permit may be their doing, and
        # sending more to prepare would keep the bulkhead full of them for good.
        was_slow = want.readiness is Readiness.PREPARED_SLOWLY or (
            want.readiness is Readiness.QUEUED_FOR_PERMIT and len(self._prepared) < _MANY_PREPARED
        )
        if was_slow and is_soon:
            for following, _ in self._unprepared:
                return self._unprepared.serve(following, None)
        return None

    def _set_timer(self, now: float) -> None:
        if self._reserved:
            due = self._reserved[0].due
            when = due if due > now else now + GRANT_LIFETIME / 2
        else:  # The queue stays for a moment, to see whether more attempts follow.
            when = now + GRANT_LIFETIME + min(self._spacing, self._trip.usual)
        self._timer.fire_by(when)

    def _on_timer(self, when: float) -> None:
        now = self._loop.time()
        # On a blocked loop, the attempts that would use the spares have not had their turn yet.
        is_blocked = now - when > GRANT_LIFETIME and now - self._served_at < _OLDEST_SPARE
        if self._reserved:
            self._hand_out(now, expire=not is_blocked)
        elif not self._asking and (is_blocked or now - self._served_at < GRANT_LIFETIME):
            self._set_timer(now)
        elif not self._asking and not self._waiting:
            self.close()
        if not self._asking and self._waiting:
            if self._uncovered(1):
                self._start_asking(now)
            self._set_timer(now)

    # Asking the store

    @property
    def _ahead(self) -> float:
        """How far ahead to reserve. Another worker's turn at the store may come between ours."""
        trip = max(self._trip.usual, self._blocked_for * _TURNS_IN_A_ROUND_TRIP)
        return min(3 * trip + _LEAST_AHEAD, MAX_AHEAD / 1000)

    def _set_misses(self, misses: int) -> None:
        """A miss is an attempt that a spare would have served.

        It never asks for more spares than the quota refills in a reservation's span.
        """
        self._misses = min(misses, _MOST_PER_TAKE)
        refilled = int(self._ahead / self._spacing) if self._spacing else 0
        self._spares = max(0, min(self._misses - _MISSES_BEFORE_SPARES, refilled))

    def _count_fresh(self, now: float) -> int:
        """The reserved grants, or 0 if even the newest has used up half its lifetime.

        A window's grants count until they expire, as its other workers would lack what we hold.
        """
        reserved = self._reserved
        is_old = self._all_buckets and reserved and now - reserved[-1].due >= GRANT_LIFETIME / 2
        return 0 if is_old else len(reserved)

    def _is_running_low(self) -> bool:
        unclaimed = self._count_fresh(self._loop.time()) - self._waiting
        return unclaimed * 2 < self._spares or bool(self._uncovered(1))

    def _uncovered(self, most: int | None = None) -> list[_Waiter]:
        """The first waiters for whom nothing is reserved."""
        if not self._waiting:
            return []
        left, found = Tally(grant.amounts for grant in self._reserved), list[_Waiter]()
        for waiter in self._waiters():
            cost = waiter[1].amounts if left[waiter[1].amounts] else self._spare_cost
            if left[cost]:
                left[cost] -= 1
                continue
            found.append(waiter)
            if len(found) == most:
                break
        return found

    def _start_asking(self, now: float) -> None:
        self._asking = True
        self._stores.tasks.start(self._keep_asking(now))

    async def _keep_asking(self, wanted_at: float) -> None:
        if (blocked_for := self._loop.time() - wanted_at) > GRANT_LIFETIME:
            # The answer will take many slow turns, in which each caller could call several times.
            self._blocked_for = blocked_for
            self._set_misses(max(self._misses, _TURNS_IN_A_ROUND_TRIP * self._waiting))
        try:
            most = _MOST_PER_TAKE
            while self._is_running_low():
                granted = await self._ask(self._uncovered(most))
                most = min(_MOST_PER_TAKE, 2 * granted + 16)
                if not granted and not self._uncovered(1):
                    break
        except Exception as error:
            if not isinstance(error, FailureError):
                log_crash("A quota's queue", error)
            self._set_misses(0)
            for waiter in self._uncovered():
                self._refuse(waiter, error.failure if isinstance(error, FailureError) else CRASHED)
        finally:
            self._asking, self._shortage = False, None
            self._move(None)
            self._set_timer(self._loop.time())

    async def _ask(self, waiters: list[_Waiter]) -> int:
        """Reserve for these waiters, and pause if some must ask again. Gives the number granted."""
        owed = self._debt.owed(_MOST_PER_TAKE, self._loop.time())
        asked = owed + [want.amounts for _, want in waiters]
        needed, asked_at, waited = len(asked), self._loop.time(), 0
        unclaimed = self._count_fresh(asked_at) + len(waiters) - self._waiting
        asked += [self._spare_cost] * (self._spares - max(0, unclaimed))
        if self._shortage and waiters:
            waited = max(1, int((asked_at - waiters[0][1].since) * 1000))
        if owed:  # Go before other workers, or they could fill the second that the debt is for.
            waited += _DEBT_HEAD_START_MS
        asker = Asker(self._owner, waited, int(self._ahead * 1000))
        runs = [(amounts, len(list(run))) for amounts, run in groupby(asked)]
        quotas, counters, answer = await self._take(Take(self._counters, runs, asker))
        now = self._loop.time()
        self._trip.note(now - asked_at)
        self._blocked_for /= 2
        grants = grants_in(answer, quotas, counters, asked, now, now - asked_at - self._trip.usual)
        self._debt.pay(grants[: len(owed)])
        if len(grants) < len(owed) and counters != self._counters:
            self._debt.drop_above(counters)
        self._reserved.extend(grants[len(owed) :])
        self._shortage = None
        if len(grants) < needed:
            self._shortage = Shortage(counters, answer.levels, answer.now, now)
        self._hand_out(now)
        self._refuse_the_hopeless(now)
        if self._shortage and (first := self._uncovered(1)):
            await self._pause(self._shortage, first[0][1], asker, was_served=bool(grants))
        else:
            self._move(None)
        return len(grants)

    async def _take(self, take: Take) -> tuple[Quotas, tuple[Counter, ...], Evaluated]:
        shared, local = self._stores.shared, self._stores.local
        try:
            return shared, take.counters, await shared.take(take)
        except StoreFault as fault:
            shares = tuple(
                replace(counter, limit=counter.local_limit)
                for counter in take.counters
                if counter.local_limit is not None
            )
            if isinstance(fault, Incompatible) or len(shares) < len(take.counters):
                raise
        return local, shares, await local.take(replace(take, counters=shares))

    async def _pause(
        self, shortage: Shortage, first: _Want, asker: Asker, *, was_served: bool
    ) -> None:
        """Until the next grant is within the span that we reserve, with a little to spare."""
        early = self._ahead + self._trip.usual - GRANT_LIFETIME
        wait, key = shortage.next_look(first.amounts, asker, early)
        if wait <= 0 and not was_served and len(self._counters) > 1:  # Another quota is too busy.
            wait, key = shortage.next_look(first.amounts, asker, self._trip.usual)
        self._move(place := Place(first.since, self._owner, key))
        await asyncio.sleep(min(max(wait, 0.001), _LONGEST_PAUSE))
        await self._stores.pollers.turn(place)

    def _move(self, place: Place | None) -> None:
        if place != self._place:
            self._stores.pollers.move(self._place, place)
            self._place = place

    # Refusing those who cannot be served in time

    def _refuse_the_hopeless(self, now: float) -> None:
        """Check the front each time, and now and then the rest: other workers take quota too."""
        interval = max(_REVIEW_EVERY, self._waiting / _REVIEWS_PER_SECOND)
        if everyone := now - self._reviewed_at >= interval:
            self._reviewed_at = now
        position, ahead, hopeless = 0, [0] * len(self._counters), []
        for waiter in self._waiters():
            if failure := self._hopeless(waiter[1], position, ahead):
                hopeless.append((waiter, failure))
            elif everyone or position < len(self._reserved):
                position += 1
                ahead = [total + own for total, own in zip(ahead, waiter[1].amounts, strict=True)]
            else:
                break
        for waiter, failure in hopeless:
            self._refuse(waiter, failure)

    def _hopeless(self, want: _Want, position: int, ahead: list[int]) -> Failure | None:
        """For one that has `position` waiters before it, who need `ahead` of each counter."""
        now, reserved = self._loop.time(), self._reserved
        if position < len(reserved):
            due = reserved[position].due
            return no_room_until(due, now) if due > want.latest else None
        if self._shortage is None:
            return None
        # At most this much of it is reserved already, so no call is refused that would fit.
        held = (each * len(reserved) for each in self._spare_cost)
        ahead = [max(0, needed - each) for needed, each in zip(ahead, held, strict=True)]
        return self._shortage.refusal(want.amounts, ahead, want.latest, now)

    def _refuse(self, waiter: _Waiter, failure: Failure) -> None:
        self._queue_of(waiter[1]).refuse(waiter[0], failure.as_exception())
