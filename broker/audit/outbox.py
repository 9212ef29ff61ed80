"""Sends a worker's audit entries to Redis.

1. Entries go in order and in batches, and are sent again after a failure.
2. A required intent is the exception: it is sent once, and its attempt fails if that fails.
3. A batch leaves the queue only once Redis's replicas have it. So what a master accepts just before
   it is replaced is sent again, to its successor.
4. Batches start `_BATCH_EVERY` apart, since a round trip costs far more than an entry. A required
   intent, which its call is waiting for, does not wait for that. Entries that change no list, as
   those of writes with `once=`, wait `_LINGER` more for one that does.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from contextvars import Context
from datetime import UTC, datetime
from itertools import islice, takewhile
from math import inf

import msgspec

from broker.audit.envelope import AuditedCall, Entry, Lost, Payload
from broker.loop.tasks import start_soon
from broker.store.audit_losses import Dropped, LossLog
from broker.store.batching import settle
from broker.store.errors import NotPermitted, StoreFault, Unavailable
from broker.store.redis.audit import AuditStream, Change, Effect, KeyChange

MAX_WAITING = 20_000
LEASE = 3.0
"""A worker that has been silent for this long is taken for dead."""

_RENEW_EVERY = 0.5
_BATCH_EVERY, _LINGER = 0.004, 0.046
_MAX_BATCH = 500
_RETRY_AFTER = 0.1
_RETRY_ON_CLOSE_FOR = 0.5
_FULL = "this profile's list of open writes is full; reconcile those in `broker audit unknown`"


class Outbox:
    def __init__(self, stream: AuditStream, worker: str, busy: Callable[[], int]) -> None:
        """While `busy`, the worker's lease is renewed even with nothing to say."""
        self._stream, self._worker, self._busy = stream, worker, busy
        self._loop = asyncio.get_running_loop()
        self._clock = self._loop.time
        self._last_number = 0
        self._waiting: deque[Change] = deque()
        self._waiters: dict[int, asyncio.Future[bool]] = {}
        self._wakeup: asyncio.Future[None] | None = None
        self._is_idle = self._is_lingering = False
        self._sending: asyncio.Task[None] | None = None
        self._give_up_at = inf
        self._unreported_drops = 0
        self._waiting_doubts: Counter[str] = Counter()
        self.dropped = Dropped(self._clock)
        self._dropped = LossLog("Audit entries that did not reach the store", self._clock)
        self._unlisted = LossLog("Audit entries left out of the full list of doubts", self._clock)

    @property
    def is_full(self) -> bool:
        return len(self._waiting) >= MAX_WAITING

    def has_room_for_doubt(self, profile: str) -> bool:
        """Each profile has its own, which other profiles' entries cannot take."""
        return self._waiting_doubts[profile] < MAX_WAITING

    def note_dropped(self) -> None:
        self._unreported_drops += 1
        self.dropped.add_entry()
        self._dropped.add()

    def add(
        self,
        call: AuditedCall | None,
        payload: Payload | None,
        effect: Effect,
        required: bool = False,
        due: float = 0.0,
        stored: asyncio.Future[bool] | None = None,
        key: KeyChange | None = None,
    ) -> None:
        """`stored` is completed once Redis has the entry, or else given a `StoreFault`.

        With no `payload` there is no entry, and `stored` gets the answer to `key`'s question.
        """
        self._last_number = number = self._last_number + 1
        worker, entry = self._worker, b""
        if payload is not None:
            entry = msgspec.json.encode(
                Entry(1, f"{worker}.{number}", datetime.now(UTC), worker, call, payload)
            )
        call_id, profile = ("", "") if call is None else (call.id, call.profile)
        change = Change(number, effect, required, call_id, due, entry.decode(), profile, key)
        self._waiting.append(change)
        if effect == "doubt":
            self._waiting_doubts[profile] += 1
        if stored is not None:
            self._waiters[number] = stored
        if self._sending is None:
            self._sending = start_soon(self._keep_sending(), Context())
        elif (
            self._is_idle
            or stored is not None
            or (self._is_lingering and self._ends_linger(change))
        ):
            self._wake()

    async def _keep_sending(self) -> None:
        while self._waiting or self._give_up_at == inf:
            if not self._waiting:
                self._is_idle = True
                await self._sleep(_RENEW_EVERY if self._busy() else None)
            next_batch_at = self._clock() + _BATCH_EVERY
            if (self._waiting or self._busy()) and not await self._send_batch():
                if self._clock() >= self._give_up_at:
                    return
                await asyncio.sleep(_RETRY_AFTER)
            if not self._is_urgent and (pause := next_batch_at - self._clock()) > 0:
                await self._sleep(pause)
            if self._waiting and not (
                self._is_urgent or any(map(self._ends_linger, self._waiting))
            ):
                self._is_lingering = True
                await self._sleep(_LINGER)

    @property
    def _is_urgent(self) -> bool:
        return bool(self._waiters) or len(self._waiting) >= _MAX_BATCH or self._give_up_at < inf

    def _ends_linger(self, change: Change) -> bool:
        return change.effect != "none" or change.key is not None or len(self._waiting) >= _MAX_BATCH

    async def _sleep(self, seconds: float | None) -> None:
        """Like `asyncio.sleep`, but `_wake` ends it early."""
        self._wakeup = self._loop.create_future()
        timer = None if seconds is None else self._loop.call_later(seconds, self._wake)
        await self._wakeup
        if timer is not None:
            timer.cancel()

    def _wake(self) -> None:
        self._is_idle = self._is_lingering = False
        settle(self._wakeup, None)

    async def _send_batch(self, *, durable: bool = True) -> bool:
        batch: list[Change] = []
        try:
            await self._stream.ready()
            batch = list(islice(self._waiting, _MAX_BATCH))
            if not durable:
                batch = list(takewhile(lambda change: change.number not in self._waiters, batch))
            no_room = await self._stream.append(self._worker, LEASE, batch, durable=durable)
        except NotPermitted as fault:
            # Required writes stop. The other entries are safer on the master alone than here.
            self._fail_waiters(fault, set())
            return await self._send_batch(durable=False)
        except StoreFault as fault:
            self._fail_waiters(fault, {change.number for change in batch})
            return False
        for change in batch:
            self._waiting.popleft()
            refused = change.number in no_room
            if (waiter := self._waiters.pop(change.number, None)) is not None:
                settle(waiter, Unavailable(_FULL) if refused and change.entry else refused)
            elif refused and change.entry:
                self._unlisted.add()
            if change.effect == "doubt":
                self._waiting_doubts[change.profile] -= 1
                if refused:
                    self.dropped.add_doubt(change.profile)
        if self._unreported_drops and not self.is_full:
            self.add(None, Lost(self._unreported_drops), "none")
            self._unreported_drops = 0
        return True

    def _fail_waiters(self, fault: StoreFault, dispatched: set[int]) -> None:
        waiters, self._waiters = self._waiters, {}
        if waiters:
            self._waiting = deque(each for each in self._waiting if each.number not in waiters)
        for number, waiter in waiters.items():
            if number in dispatched or isinstance(fault, Unavailable):
                settle(waiter, fault)
            else:
                why = f"it failed to take earlier audit entries ({fault.failure.detail})"
                settle(waiter, Unavailable(why))

    async def close(self) -> None:
        """Send what is left, for as long as Redis takes it."""
        self._give_up_at = self._clock() + _RETRY_ON_CLOSE_FOR
        self._wake()
        try:
            if self._sending is not None and not self._sending.done():
                await self._sending
        finally:
            self._dropped.add(len(self._waiting))
            self._waiting.clear()
            self._dropped.log()
            self._unlisted.log()
            await self._stream.close()
