"""Decides what the audit is told about each write."""

import asyncio

from broker.actors.protocol import Ticket
from broker.audit.envelope import AuditedCall, Ended, Intent
from broker.audit.outbox import Outbox
from broker.config.schema.store import StoreSettings
from broker.messages.errors import BrokerError
from broker.messages.result import Result
from broker.messages.vocabulary import Outcome
from broker.rules.once.record import bounded
from broker.rules.retry.answer import CallSummary
from broker.store.errors import Unavailable
from broker.store.redis.audit import AuditStream, Effect, KeyChange
from broker.store.redis.client.clients import Connect

# Time for the entry about a call that ran to its deadline to reach Redis.
_GRACE = 1.0


class AuditJournal:
    def __init__(self, settings: StoreSettings, connect: Connect, worker: str) -> None:
        self._open: dict[str, AuditedCall] = {}
        """The calls that Redis may hold an intent for. Admission bounds them."""
        stream = AuditStream(settings, connect)
        self.reach = stream.reach
        self._outbox = Outbox(stream, worker, busy=self._open.__len__)
        self.dropped = self._outbox.dropped

    def note_intent(self, ticket: Ticket, attempt: int) -> None:
        # A credential provider's own requests are not the application's to reconcile.
        if ticket.auxiliary:
            return
        if self._outbox.is_full:
            self._outbox.note_dropped()
        else:
            call = self._open[ticket.call_id] = _describe(ticket)
            effect: Effect = "open" if _is_listed(ticket) else "none"
            due, key = ticket.deadline + _GRACE, _key_change(ticket, None)
            self._outbox.add(call, Intent(attempt), effect, due=due, key=key)

    async def store_intent(self, ticket: Ticket, attempt: int) -> None:
        if self._outbox.is_full:
            raise Unavailable("too many audit entries are waiting for it")
        first = ticket.call_id not in self._open
        stored = asyncio.get_running_loop().create_future()
        call = self._open[ticket.call_id] = _describe(ticket)
        due, key = ticket.deadline + _GRACE, _key_change(ticket, None)
        self._outbox.add(call, Intent(attempt), "open", True, due, stored, key)
        try:
            await stored
        except Unavailable:
            # Known not to be stored, so that there is nothing to close. Any other failure is
            # followed by the call's end, which clears the intent if it did arrive.
            if first:
                self._open.pop(ticket.call_id, None)
            raise

    def note_end(
        self, ticket: Ticket, answer: Result[object] | BrokerError, own: CallSummary
    ) -> None:
        plan, outbox, key = ticket.plan, self._outbox, _key_change(ticket, own)
        effect: Effect = "doubt" if own.outcome is Outcome.UNKNOWN else "close"
        if not _is_listed(ticket):
            effect = "none"
        # The end of an open call always has room, or its intent would stay as a false doubt.
        if (call := self._open.pop(ticket.call_id, None)) is None:
            if not answer.attempts or ticket.auxiliary:
                return
            if not plan.audited:
                if key is not None and not outbox.is_full:
                    outbox.add(_describe(ticket), None, "none", key=key)
                return
            call, is_doubt = _describe(ticket), effect == "doubt"
            if outbox.is_full and not (is_doubt and outbox.has_room_for_doubt(call.profile)):
                outbox.note_dropped()
                if is_doubt:
                    self.dropped.add_doubt(call.profile)
                return
        code = answer.code if isinstance(answer, BrokerError) and not own.cancelled else None
        ended = Ended(answer.outcome, answer.attempts, answer.status, code, own.cancelled)
        outbox.add(call, ended, effect, required=plan.profile.audit == "required", key=key)

    async def is_key_in_doubt(self, ticket: Ticket) -> bool:
        """It goes in line with this worker's entries, so that it sees them all."""
        if self._outbox.is_full:
            raise Unavailable("too many audit entries are waiting for it")
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        key = KeyChange(ticket.key_digest, "ask")
        self._outbox.add(_describe(ticket), None, "none", stored=answer, key=key)
        return await answer

    async def close(self) -> None:
        await self._outbox.close()


def _is_listed(ticket: Ticket) -> bool:
    """The ledger lists a write with `once=`, by its id, whichever call last sent it."""
    return ticket.once is None and ticket.plan.profile.audit not in ("stream_only", "off")


def _key_change(ticket: Ticket, end: CallSummary | None) -> KeyChange | None:
    if (plan := ticket.plan).key_header is None or not plan.remembers_key:
        return None
    in_doubt = end is not None and end.outcome is Outcome.UNKNOWN
    # An automatic key can be sent again only by someone who has read it from an error.
    if not (plan.own_key or in_doubt):
        return None
    if end is None or in_doubt:
        return KeyChange(ticket.key_digest, "add")
    if end.outcome is Outcome.SUCCEEDED:
        return KeyChange(ticket.key_digest, "executed")
    return KeyChange(ticket.key_digest, "refused" if end.is_final else "remove")


def _describe(ticket: Ticket) -> AuditedCall:
    call_id, profile, operation, reference = ticket.about
    method, idempotency = ticket.call.method, ticket.plan.idempotency
    return AuditedCall(call_id, profile, operation, bounded(reference), method, idempotency)
