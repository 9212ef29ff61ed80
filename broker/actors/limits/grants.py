"""A quota's permission to send one request at one moment."""

from collections.abc import Iterable
from itertools import chain, groupby, repeat, starmap
from math import inf
from operator import sub

from msgspec import Struct
from msgspec.structs import replace

from broker.config.schema.quotas import GRANT_LIFETIME_MS
from broker.rules.quota.algorithms import Amounts
from broker.rules.quota.cost import Counter
from broker.store.protocol import Adjustment, Evaluated, Quotas

GRANT_LIFETIME = GRANT_LIFETIME_MS / 1000
_DEBT_PERIOD = 0.9
"""Under a second, as a payment takes a trip to the store before it leaves a gap."""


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


class LatenessDebt:
    """Grants to reserve and throw away, because others were used after their time.

    Lateness adds at most its own length to the second that follows, so only the worst of each
    period is paid for. A later stall in the period may come after that payment, so it is carried
    over, and paid for as the next period starts.
    """

    _grants = 0
    _worst = _paid = _carried = 0.0
    _started = -inf

    def note_use(self, grant: Grant, spacing: float, now: float) -> None:
        """`spacing` is the time that the quota takes to make one such grant."""
        if (lateness := now - grant.due + grant.held_up) <= GRANT_LIFETIME:
            return
        if now >= self._started + _DEBT_PERIOD:
            self._start_period(spacing, now)
        self._worst = max(self._worst, lateness)
        if self._worst - self._paid >= spacing / 2:
            self._paid += spacing
            self._grants += 1
        if now > self._started + GRANT_LIFETIME:
            self._carried = max(self._carried, min(lateness, self._paid) - GRANT_LIFETIME)

    def owed(self, spacing: float, now: float) -> int:
        if self._carried and now >= self._started + _DEBT_PERIOD:
            self._start_period(spacing, now)
        return self._grants

    def pay(self, grants: int) -> None:
        self._grants -= grants

    def _start_period(self, spacing: float, now: float) -> None:
        is_recent = now < self._started + 2 * _DEBT_PERIOD
        carried = round(self._carried / spacing) if is_recent and spacing else 0
        self._grants += carried
        self._paid = GRANT_LIFETIME + carried * spacing
        self._started, self._worst, self._carried = now, 0.0, 0.0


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
