"""One attempt's way through the cooldown, the learned rate, the quota and the bulkhead.

Any wait can undo an earlier limit: a cooldown may start, or a quota's grant expire. So `acquire` is
called again after each wait until all hold at once, and `are_valid` right before the write.

An attempt waits for its turn at the learned rate with no permit in hand, so that a limited model
takes no room from another. A turn that needs no wait is taken last, as the request is about to go.
"""

from math import inf

from msgspec import Struct

from broker.actors.attempt.timeouts import AttemptTimeouts
from broker.actors.context import ProfileContext
from broker.actors.limits.bulkhead import Bulkhead, SharePermit
from broker.actors.limits.cooldown import Pause
from broker.actors.limits.grants import Grant
from broker.actors.limits.pacer import TURN_LIFETIME, Pacer
from broker.actors.limits.quota_queue import Readiness
from broker.actors.protocol import StartAttempt
from broker.loop.tasks import Work
from broker.messages.failure import FailureError, FailureKind
from broker.messages.vocabulary import Stage
from broker.rules.quota.cost import QuotaCost
from broker.rules.rates.allowance import Send

_SLOW_PREPARATION = 0.002
"""Seconds. One that took longer has waited for something, and the next attempt's may too."""


class Permits(Struct):
    _order: StartAttempt
    _context: ProfileContext
    _timeouts: AttemptTimeouts
    _grant: Grant | None = None
    _grant_expires: float = -inf
    _left_quota_queue_at: float | None = None
    _share: SharePermit | None = None
    _has_permit: bool = False
    _left_bulkhead_queue_at: float = -inf
    _scope: str = ""
    _pacer: Pacer | None = None
    _turn: Send | None = None
    _turn_expires: float = inf
    _has_queued: bool = False
    """It has been at the front of the pacer's queue, and need not start from the back again."""
    waits_for_scope: bool = False
    """The wait that `acquire` gave is for a cooldown or a turn, which hold only its own scope."""

    def are_valid(self, now: float) -> bool:
        plan = self._order.plan
        return (
            self._has_permit
            and (plan.quota_cost is None or now <= self._grant_expires)
            and not self.is_held_back(now)
        )

    def is_held_back(self, now: float) -> bool:
        """Whether a cooldown or the learned rate has come to stop it since `acquire`."""
        plan, pacer = self._order.plan, self._pacer
        if self._context.cooldowns.holding(plan, now, self._scope) is not None:
            return True
        if pacer is not None and self._needs_turn(pacer, now):
            if not pacer.has_room(plan, now, is_returning=True):
                return True
            self._keep_turn(pacer.take(plan, now), now)
        return False

    @property
    def has_expired_grant(self) -> bool:
        return self._grant is not None and self._context.now() > self._grant_expires

    def acquire(self, now: float, is_prepared: bool) -> Work | None:
        """Take what is free, and give the first wait. None if the attempt may go on."""
        context, plan = self._context, self._order.plan
        call = self._order.ticket.call
        self._scope = scope = context.rates.scope_of(plan, call)
        pause = context.cooldowns.holding(plan, now, scope)
        if self._turn is None:
            self._pacer = context.rates.pacer(scope, plan, call, now)
        pacer = self._pacer
        is_held = pause is not None or (pacer is not None and self._must_queue(pacer, now))
        self.waits_for_scope = is_held
        if is_held:
            self.release(sent=False)
            self._left_quota_queue_at = None
            if pause is not None and (pacer is None or not pacer.is_limited(now)):
                return self._wait_out(pause)
            assert pacer is not None
            return self._wait_for_turn(pacer, Stage.QUOTA if pause is None else Stage.COOLDOWN)
        # A grant that expires in the bulkhead's queue is replaced only once all is prepared.
        if (
            plan.quota_cost is not None
            and now > self._grant_expires
            and (is_prepared or self._left_quota_queue_at is None)
        ):
            self._give_up_grant(sent=False)
            self._timeouts.pass_through(Stage.QUOTA)
            if (grant := context.quotas.take_now(plan.quota_cost, now)) is None:
                return self._wait_for_grant(plan.quota_cost, now)
            self._keep(grant, now)
        if not self._has_permit and (wait := self._take_permit()) is not None:
            return wait
        if pacer is not None and self._turn is None:
            self._keep_turn(pacer.take(plan, now), now)
        return None

    def _take_permit(self) -> Work | None:
        context, plan = self._context, self._order.plan
        if plan.partition is not None and self._share is None:
            share = context.shares.of(plan.partition, plan.groups)
            if not share.try_acquire():
                return self._wait_for_permit(share)
            self._share = share
        self._has_permit = context.bulkhead.try_acquire()
        return None if self._has_permit else self._wait_for_permit(context.bulkhead)

    def release(self, *, sent: bool, keep_turn: bool = False) -> None:
        if self._has_permit:
            self._has_permit = False
            self._context.bulkhead.release()
        if self._share is not None:
            share, self._share = self._share, None
            share.release()
        if self._grant is not None:
            self._give_up_grant(sent=sent)
        if self._turn is not None and not keep_turn:
            self._give_up_turn(sent=sent)

    def _must_queue(self, pacer: Pacer, now: float) -> bool:
        if not self._needs_turn(pacer, now):
            return False
        has_room = pacer.has_room(self._order.plan, now, is_returning=self._has_queued)
        self._has_queued |= has_room
        return not has_room

    def _needs_turn(self, pacer: Pacer, now: float) -> bool:
        """Gives up one that has lapsed."""
        turn = self._turn
        if turn is not None and (now > self._turn_expires or turn.at < pacer.revoked_at):
            self._give_up_turn(sent=False)
        return self._turn is None

    async def _wait_for_turn(self, pacer: Pacer, stage: Stage) -> None:
        self._timeouts.enter(stage)
        latest = self._timeouts.latest_start()
        turn = await pacer.wait(self._order.plan, latest, is_returning=self._has_queued)
        self._keep_turn(turn, self._context.now())

    def _keep_turn(self, turn: Send, now: float) -> None:
        self._turn, self._turn_expires, self._has_queued = turn, now + TURN_LIFETIME, True

    def _give_up_turn(self, *, sent: bool) -> None:
        turn, self._turn = self._turn, None
        if turn is not None and self._pacer is not None and not sent:
            self._pacer.give_back(turn)

    async def _wait_out(self, pause: Pause) -> None:
        self._timeouts.enter(Stage.COOLDOWN)
        policy = self._order.plan.profile.cooldown
        await self._context.cooldowns.wait(pause, self._timeouts.latest_start(), policy)

    async def _wait_for_grant(self, cost: QuotaCost, now: float) -> None:
        readiness = self._readiness(now)
        self._timeouts.enter(Stage.QUOTA)
        grant = await self._context.quotas.wait(cost, self._timeouts.latest_start(), readiness)
        self._keep(grant, self._context.now())

    def _readiness(self, now: float) -> Readiness:
        if (left_at := self._left_quota_queue_at) is None:
            return Readiness.UNPREPARED
        if now - left_at <= _SLOW_PREPARATION:
            return Readiness.PREPARED
        if now - self._left_bulkhead_queue_at <= _SLOW_PREPARATION:
            return Readiness.QUEUED_FOR_PERMIT
        return Readiness.PREPARED_SLOWLY

    def _keep(self, grant: Grant | None, now: float) -> None:
        self._grant, self._left_quota_queue_at = grant, now
        if grant is not None:
            self._grant_expires = grant.good_until(now)

    def _give_up_grant(self, *, sent: bool) -> None:
        grant, ticket, cost = self._grant, self._order.ticket, self._order.plan.quota_cost
        self._grant, self._grant_expires = None, -inf
        if grant is None or cost is None:
            return
        if not sent:
            grant.refund()
        elif self._order.plan.cost:
            self._context.quotas.hold_for_settling(ticket.call_id, grant, cost)

    async def _wait_for_permit(self, source: Bulkhead | SharePermit) -> None:
        self._timeouts.enter(Stage.BULKHEAD)
        if self._order.plan.profile.bulkhead.max_wait == 0:
            raise FailureError(FailureKind.BULKHEAD_FULL, "the bulkhead is full")
        await source.acquire()
        self._left_bulkhead_queue_at = self._context.now()
        if isinstance(source, SharePermit):
            self._share = source
        else:
            self._has_permit = True
