"""How long a request must wait for a quota, from the levels that the store last reported."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from broker.config.schema.quotas import Limit
from broker.messages.failure import Failure, FailureKind
from broker.rules.quota.algorithms import (
    Amounts,
    Asker,
    Level,
    available,
    ceil_div,
    claimed_by_others,
    delay_of,
)
from broker.rules.quota.cost import Counter


def wait_for(level: Level, limit: Limit, amount: int) -> int:
    """Milliseconds until one request of `amount` fits, if nobody else takes any."""
    room = available(level, limit)
    if not amount or amount <= room:
        return 0
    period = limit.period
    if limit.algorithm == "token_bucket":
        return ceil_div((amount - room) * period - level.extra, limit.rate)
    window_left = period - level.at % period
    if limit.algorithm == "fixed_window":
        return window_left + (ceil_div(amount - max(0, room), limit.capacity) - 1) * period
    if (spare := limit.capacity - level.amount - amount) >= 0:
        return window_left - spare * period // level.extra
    return window_left + period - (limit.capacity - amount) * period // level.amount


def least_wait(level: Level, limit: Limit, amount: int, ahead: int) -> int:
    """A wait that is never too long, so that refusing on it refuses no call that would fit."""
    if not amount or not ahead:
        return wait_for(level, limit, amount)
    if limit.algorithm != "sliding_window":
        return wait_for(level, limit, ahead + amount)
    lacking = ahead + amount - available(level, limit) - 1
    return max(wait_for(level, limit, amount), lacking * limit.period // limit.capacity)


def _next_look(level: Level, limit: Limit, amount: int, asker: Asker) -> int:
    """When to ask again, allowing for an older waiter's claim."""
    claimed = claimed_by_others(level, asker) if amount else 0
    if amount + claimed <= limit.capacity:
        return wait_for(level, limit, amount + claimed)
    return wait_for(level, limit, min(claimed, limit.capacity)) + 2


class Shortage(Struct, frozen=True):
    """An answer of the store that left someone without a grant."""

    counters: tuple[Counter, ...]
    levels: Sequence[Level]
    store_time: int
    answered_at: float
    """On the loop's clock."""

    def next_look(self, amounts: Amounts, asker: Asker, early: float) -> tuple[float, str]:
        """The seconds until it is worth asking again, and the counter that takes the longest.

        A bucket can be reserved ahead, so it is asked `early` seconds before it has room.
        """
        return max(
            (
                (delay_of(level, self.store_time) + _next_look(level, each.limit, amount, asker))
                / 1000
                - (early if each.limit.algorithm == "token_bucket" else 0),
                each.key,
            )
            for level, each, amount in zip(self.levels, self.counters, amounts, strict=True)
        )

    def refusal(
        self, amounts: Amounts, ahead: Sequence[int], latest: float, now: float
    ) -> Failure | None:
        """Why a request cannot be served by `latest`, behind others that need `ahead`."""
        wait = 0
        for level, counter, amount, before in zip(
            self.levels, self.counters, amounts, ahead, strict=True
        ):
            if amount > counter.limit.capacity:
                detail = "the store is out of reach, and the cost is above this worker's share"
                return Failure(FailureKind.STORE_UNAVAILABLE, detail)
            if amount:
                # Those ahead may use far less than their estimates, so they prove no wait.
                own = least_wait(
                    level, counter.limit, amount, 0 if counter.is_estimated else before
                )
                wait = max(wait, delay_of(level, self.store_time) + own)
        expected = self.answered_at + wait / 1000
        return None if expected <= latest else no_room_until(expected, now)


def no_room_until(moment: float, now: float) -> Failure:
    detail = "the quota has no room for as long as this call can wait"
    return Failure(FailureKind.RATE_LIMITED, detail, max(0.0, moment - now))


def spacing(limits: Iterable[Limit], amounts: Amounts) -> float:
    """The seconds between such requests at the full rate of their slowest quota."""
    each = zip(limits, amounts, strict=True)
    return max(amount * limit.period / limit.rate for limit, amount in each) / 1000
