"""One submission's hold on an id: a lease, and the intent that lets it send.

The rules that it keeps:

- A request's first byte leaves only while the ledger is known to hold the intent, with time left on
  the lease. That time is counted from before the ledger was asked, so it ends here first.
- The lease is renewed while the call lives, up to the call's deadline.
- A call that is only waiting gives up its intent, so that a crash then leaves no doubt.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from broker.loop.tasks import Tasks
from broker.messages.failure import FailureError, FailureKind
from broker.messages.vocabulary import Outcome
from broker.rules.once.record import Record, Seen
from broker.store.errors import StoreFault
from broker.store.ledger.records import OnAnswer, Records, WriteAnswer, answer_to

LEASE = 3.0

_RENEW_AFTER = 1.0
_LOOK_EVERY = 0.25
_TAKEOVER_TAKES = 0.1
"""A lease ends at its call's deadline, and a call that ends there still knows its outcome."""


class _Hold(Struct, frozen=True):
    """One request to take or renew a lease."""

    claim: "Claim"
    number: int
    lease: float
    intent: bool
    asked_at: float
    asked_on_wall: float
    on_answer: OnAnswer

    def answer(self, seen: WriteAnswer) -> None:
        self.claim.note_answer(self, seen)
        self.on_answer(seen)


class Claim:
    def __init__(
        self,
        leases: "Leases",
        owner: str,
        record: Record,
        replaces: tuple[str, ...],
        deadline: float,
        key_lifetime: float,
        settle: float,
        in_doubt: bool,
    ) -> None:
        self._leases, self.owner, self.record, self._replaces = leases, owner, record, replaces
        self._deadline, self._key_lifetime, self._settle = deadline, key_lifetime, settle
        self.in_doubt = self._needs_intent = in_doubt
        self.is_lost = False
        self.renew_at = self._key_expires = inf
        self._lease, self._number = LEASE, 0
        self._send_by = self._send_by_wall = self._held_until = -inf

    def hold(self, on_answer: OnAnswer, intent: bool = True) -> None:
        """Take or renew the lease. If that is refused, `is_lost` is set."""
        leases, now = self._leases, self._leases.now()
        time_left = max(0.0, self._deadline - now)
        lease = min(self._lease, time_left)
        if not intent:
            self._send_by = -inf
        state = "sending" if intent else "claimed"
        record = replace(self.record, state=state, lease=lease, deadline=time_left)
        self._number, self.renew_at = self._number + 1, inf
        hold = _Hold(self, self._number, lease, intent, now, leases.wall_clock(), on_answer)
        leases.records.start_write(
            record, self.owner, hold.number, self._replaces, lease + self._settle, hold.answer
        )

    def note_answer(self, hold: _Hold, seen: WriteAnswer) -> None:
        asked_at, lease = hold.asked_at, hold.lease
        self.renew_at = asked_at + _RENEW_AFTER
        if not isinstance(seen, Seen):
            return
        if not seen.is_by(self.owner):
            self.is_lost, self._send_by = True, -inf
        elif hold.number == self._number:
            self.record, self._held_until = seen.record, asked_at + lease
            # Like the lease, from before the ledger was asked: its answer may be old by now.
            key_age = seen.now - (seen.record.first_sent_at or seen.now)
            self._key_expires = asked_at + self._key_lifetime - key_age
            if hold.intent:
                self._send_by, self._send_by_wall = asked_at + lease, hold.asked_on_wall + lease
            # A slow ledger or a blocked loop must not use up each lease before it arrives.
            self._lease = max(self._lease, 4 * (self._leases.now() - asked_at))

    def may_send(self, now: float) -> bool:
        # The loop's clock stands still while the machine is suspended, and the wall's does not.
        is_held = now < self._send_by and self._leases.wall_clock() < self._send_by_wall
        return is_held and not (self.in_doubt and now >= self._key_expires)

    def may_be_lost(self) -> bool:
        """Whether another worker may have sent the write since."""
        return self.is_lost or self._leases.now() > self._held_until + _TAKEOVER_TAKES

    async def store_intent(self) -> None:
        """Raises a `FailureError` if the attempt must not be sent."""
        self._needs_intent = True
        if not self.is_lost:
            await answer_to(self.hold)
        if self.is_lost:
            raise FailureError(FailureKind.STOPPED, "another worker has taken over its id", 0.0)
        if self.in_doubt and self._leases.now() >= self._key_expires:
            raise FailureError(FailureKind.STOPPED, "its key has passed idempotency.lifetime", 0.0)

    def commit(self, now: float) -> bool:
        """The last check. If it passes, the request is written with no wait in between."""
        if may_send := self.may_send(now):
            self._needs_intent = True
        return may_send

    def note_attempt(self, so_far: Outcome) -> None:
        self.in_doubt = self._needs_intent = so_far in (Outcome.UNKNOWN, Outcome.SUCCEEDED)

    async def renew(self) -> None:
        if self in self._leases.held:
            with suppress(StoreFault):  # The lease then runs out, and nothing more is sent.
                await answer_to(partial(self.hold, intent=self._needs_intent))

    def end(self, record: Record, on_answer: OnAnswer) -> None:
        self._leases.held.pop(self, None)
        self._number, self._send_by = self._number + 1, -inf
        self._leases.records.start_write(
            record, self.owner, self._number, self._replaces, self._settle, on_answer
        )


class Leases:
    """Renews the claims of the calls that last. The calls' admission bounds them."""

    def __init__(self, records: Records, tasks: Tasks, wall_clock: Callable[[], float]) -> None:
        self.records, self._tasks, self.wall_clock = records, tasks, wall_clock
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time
        self.held: dict[Claim, None] = {}
        self._is_watching = False

    def keep(self, claim: Claim) -> None:
        self.held[claim] = None
        if not self._is_watching:
            self._is_watching = True
            self._tasks.start(self._watch())

    async def _watch(self) -> None:
        while self.held:
            await asyncio.sleep(_LOOK_EVERY)
            now = self.now()
            for claim in self.held:
                if claim.renew_at <= now and not claim.is_lost:
                    claim.renew_at = inf
                    self._tasks.start(claim.renew())
        self._is_watching = False
