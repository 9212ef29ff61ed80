"""A quota's permission to send one request at one moment."""

from collections import deque
from collections.abc import Iterable
from itertools import chain, groupby, islice, repeat, starmap
from math import inf
from operator import le, sub

from msgspec import Struct
from msgspec.structs import replace

from broker.config.schema.quotas import GRANT_LIFETIME_MS
from broker.rules.quota.algorithms import Amounts
from broker.rules.quota.cost import Counter
from broker.rules.quota.waits import spacing
from broker.store.protocol import Adjustment, Evaluated, Quotas

GRANT_LIFETIME = GRANT_LIFETIME_MS / 1000
_DEBT_PERIOD = 0.9
"""Under a second, as a payment takes a trip to the store before it leaves a gap."""
_MOST_OWED = 10_000


class Grant(Struct, frozen=True):
    quotas: Quotas
    counters: tuple[Counter, ...]
    amounts: Amounts
    due: float
    """On the loop's clock."""
    due_in_store: int
    held_up: float
    """How much longer than usual the store's answer took."""

    def good_until(self, received_at: float) -> float:
        """Grants that pile up behind another wait must not be used together, so each expires.

        One that is received late still has time for a request that is ready to be written.
        """
        return max(self.due + GRANT_LIFETIME, received_at + GRANT_LIFETIME / 5)

    def reduced_to(self, amounts: Amounts) -> "Grant":
        """Give back the part of a spare that its request does not need."""
        if amounts == self.amounts:
            return self
        self.adjust(tuple(map(sub, amounts, self.amounts)), unsent=True)
        return replace(self, amounts=amounts)

    def adjust(self, changes: Amounts, *, unsent: bool) -> None:
        for counter, change in zip(self.counters, changes, strict=True):
            if change:
                self.quotas.adjust(Adjustment(counter, change, self.due_in_store, unsent))

    def refund(self) -> None:
        self.adjust(tuple(-amount for amount in self.amounts), unsent=True)


class _Stalls:
    """Late grants that one gap in the traffic can make up for, as it is as long as the worst."""

    _worst, _paid = 0.0, GRANT_LIFETIME

    def needs_payment(self, lateness: float, seconds: float) -> bool:
        """For a grant that the quota takes `seconds` to make."""
        self._worst = max(self._worst, lateness)
        if is_needed := self._worst - self._paid >= seconds / 2:
            self._paid += seconds
        return is_needed


class LatenessDebt:
    """Grants to reserve and throw away, because others were used after their time.

    Lateness adds at most its own length to the second that follows, and the gap that these grants
    leave takes it out again. One gap serves for all the stalls of a period that come before it.
    Those that come after it are paid for as the next period starts.
    """

    def __init__(self) -> None:
        self._owed = deque[Amounts](maxlen=_MOST_OWED)
        self._owed_next = deque[Amounts](maxlen=_MOST_OWED)
        self._stalls, self._next_stalls = _Stalls(), _Stalls()
        self._period_ends, self._gap_starts = -inf, inf

    def note_use(self, grant: Grant, now: float) -> None:
        if (lateness := now - grant.due + grant.held_up) <= GRANT_LIFETIME:
            return
        if now >= self._period_ends:
            self._start_period(now)
        seconds = spacing((each.limit for each in grant.counters), grant.amounts)
        if now < self._gap_starts:
            stalls, owed = self._stalls, self._owed
        else:
            stalls, owed = self._next_stalls, self._owed_next
        if stalls.needs_payment(lateness, seconds):
            owed.append(grant.amounts)

    def owed(self, most: int, now: float) -> list[Amounts]:
        if self._owed_next and now >= self._period_ends:
            self._start_period(now)
        return list(islice(self._owed, most))

    def pay(self, grants: list[Grant]) -> None:
        for grant in grants:
            self._owed.popleft()
            self._gap_starts = min(self._gap_starts, grant.due)

    def drop_above(self, counters: tuple[Counter, ...]) -> None:
        """What a worker's own share cannot hold would stay first in line for a whole outage."""
        capacities = [each.limit.capacity for each in counters]
        fitting = (amounts for amounts in self._owed if all(map(le, amounts, capacities)))
        self._owed = deque(fitting, _MOST_OWED)

    def _start_period(self, now: float) -> None:
        self._owed += self._owed_next
        self._owed_next.clear()
        self._stalls, self._next_stalls = self._next_stalls, _Stalls()
        self._period_ends, self._gap_starts = now + _DEBT_PERIOD, inf


def grants_in(
    answer: Evaluated,
    quotas: Quotas,
    counters: tuple[Counter, ...],
    asked: Iterable[Amounts],
    now: float,
    held_up: float = 0.0,
) -> list[Grant]:
    delays = chain.from_iterable(starmap(repeat, answer.schedule))
    grants: list[Grant] = []
    # There may be hundreds of spares, and those that are alike can be one object.
    for (delay, amounts), alike in groupby(zip(delays, asked, strict=False)):
        grant = Grant(quotas, counters, amounts, now + delay / 1000, answer.now + delay, held_up)
        grants += [grant] * len(list(alike))
    return grants
