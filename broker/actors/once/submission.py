"""One call with `once=`, from the ledger's side: what happens before and after its attempts.

The coordinator asks `before_sending`, makes the attempts if told to, and then asks `after_sending`.
Each usually takes one write to the ledger, and no task. Either may go on to wait for another worker
or make look-ups, and the second may order another send. However the call ends, `conclude` runs
last. `rules/once/decide.py` has the table that both follow.

The rules that it keeps:

- `_finding` is always true of the id, so the call can be ended between any two steps.
- A claim is always ended, in the background if need be.
- Every change to another's record names the write that it replaces, so a stale view is harmless.
"""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any, NamedTuple, final

from msgspec import Struct
from msgspec.structs import replace

from broker.actors.once.claim import Claim
from broker.actors.once.service import OnceService
from broker.messages.call import Call
from broker.messages.evidence import Reply
from broker.messages.failure import Failure, FailureKind, invalid_call
from broker.messages.vocabulary import Outcome
from broker.rules.once.answer import (
    FREE,
    UNREAD,
    Finding,
    finding_for,
    lapsed,
    with_claim_stop,
    with_finding,
    with_lookup_problem,
)
from broker.rules.once.claims import first_record, has_whole_reply, taken_over, with_failures
from broker.rules.once.decide import Step, next_step, time_to_settle, usable_lifetime
from broker.rules.once.lookup import ABSENT, Verdict, check_call
from broker.rules.once.record import (
    FOUND,
    NEVER_SENT,
    NOT_FOUND,
    Record,
    Seen,
    State,
    bounded,
    dated,
    ended,
    following,
    is_by_hand,
    resolved,
)
from broker.rules.request.idempotency import key_header
from broker.rules.request.plan import Plan, with_key
from broker.rules.retry.answer import CallSummary
from broker.rules.retry.decide import charged_attempts
from broker.store.errors import StoreFault, Unavailable
from broker.store.ledger.protocol import LedgerFull
from broker.store.ledger.records import OnAnswer, WriteAnswer, answer_to

_FIRST_POLL, _LONGEST_POLL = 0.005, 0.25
_FIRST_LOOKUP_PAUSE = 0.25
_MOST_FAILED_LOOKUPS = 3
_TIME_TO_FINISH = 0.25
"""What a look-up needs, and the write after it, for waiting until then to be of any use."""


@final
class Proceed(Struct, frozen=True):
    """The id is claimed, and the call is to be sent."""

    profile: str
    plan: Plan
    in_doubt: bool
    """It is a replay under the key of an earlier submission, and can go to no other profile."""


@final
class TakeClaim(Struct, frozen=True):
    claim: Claim

    def start(self, on_answer: OnAnswer) -> None:
        self.claim.hold(on_answer)


@final
class EndClaim(Struct, frozen=True):
    claim: Claim
    record: Record
    summary: CallSummary

    def start(self, on_answer: OnAnswer) -> None:
        self.claim.end(self.record, on_answer)


LedgerWrite = TakeClaim | EndClaim
"""The coordinator starts it, and gives its answer to `after_write`."""
NextStep = Proceed | LedgerWrite | Coroutine[Any, Any, Proceed | None] | None
"""None if the call is to end."""


class _Allowed(NamedTuple):
    send: bool
    replay: bool


class Submission:
    """It goes with its call from one profile to the next."""

    def __init__(self, service: OnceService, call_id: str, call: Call[object], deadline: float):
        self._service, self._call_id, self._deadline = service, call_id, deadline
        self._first_profile = call.profile
        self._finding: Finding | None = UNREAD
        """None while the call's own attempts are all there is to know."""
        self.claim: Claim | None = None
        self._stamps: dict[str, str] = {}
        """By key, the write that it may replace there."""
        self._ledger_ahead = 0.0
        """The ledger's clock less the loop's."""

    def check(self, call: Call[object], plan: Plan) -> None:
        """Raises `FailureError` if the call could not be looked up under this profile."""
        assert plan.once is not None
        lookups, at = self._service.lookups, (call.profile, plan.once.lookup_name)
        if (lookup := lookups.table(*at)) is not None and not lookups.has_function(*at):
            if lookup.template is None:
                raise invalid_call("its look-up has no template, and no function in lookups=")
            check_call(lookup, call, plan.request)

    def before_sending(self, call: Call[object], plan: Plan) -> NextStep:
        self._service.note_use()
        if self.claim is not None:  # It has come from another profile.
            if self.claim.record.sent_to == call.profile:
                return self._proceed(call, plan, self.claim)
            return self._follow_before_sending(call, plan, None)
        return TakeClaim(self._new_claim(self._new_record(call, plan)))

    def after_write(
        self, call: Call[object], plan: Plan, write: LedgerWrite, answer: WriteAnswer
    ) -> NextStep:
        if not isinstance(write, TakeClaim):
            return self._on_end(call, plan, write, answer)
        if not isinstance(answer, Seen):
            self._on_claim_fault(answer)
            self._on_fault(answer)
            return None
        if self._keep_claim(answer):
            return Proceed(call.profile, plan, False)
        return self._follow_before_sending(call, plan, answer)

    async def _follow_before_sending(
        self, call: Call[object], plan: Plan, seen: Seen | None
    ) -> Proceed | None:
        try:
            if (claim := self.claim) is not None:
                state: State = "doubt" if claim.in_doubt else "free"
                seen = await self._write_end(claim, ended(claim.record, state, "it moved on"))
                self.claim = None
            return await self._follow(call, plan, seen, _Allowed(send=True, replay=True))
        except StoreFault as fault:
            self._on_fault(fault)
            return None

    def after_sending(self, plan: Plan, summary: CallSummary) -> EndClaim:
        assert self.claim is not None
        return EndClaim(self.claim, self._last_record(self.claim, plan, summary), summary)

    def _on_end(self, call: Call[object], plan: Plan, end: EndClaim, seen: WriteAnswer) -> NextStep:
        record, summary = end.record, end.summary
        if not isinstance(seen, Seen):
            self._on_fault(seen)
        elif not (seen.is_by(end.claim.owner) and (record.state == "free" or _is_whole(summary))):
            return self._follow_after_sending(call, plan, summary, record, seen)
        else:
            self.claim = None
            if record.state == "free":
                self._finding = None  # Even if its lease ran out, nobody took the id.
        return None

    async def _follow_after_sending(
        self, call: Call[object], plan: Plan, summary: CallSummary, record: Record, seen: Seen
    ) -> Proceed | None:
        assert self.claim is not None
        owner = self.claim.owner
        try:
            seen = await self._insist_if_done(owner, record, seen)
            self.claim = None
            if _is_whole(summary):
                return None
            attempts = charged_attempts(summary.history)
            may_send = attempts < plan.profile.retry.max_attempts and (
                summary.outcome is not Outcome.REJECTED and record.state != "done"
            )
            # If the doubt is its own, whatever stopped this replay would stop the next one too.
            may_replay = not attempts and not seen.is_by(owner)
            return await self._follow(call, plan, seen, _Allowed(may_send, may_replay))
        except StoreFault as fault:
            self._on_fault(fault)
            return None

    def conclude(self, plan: Plan, summary: CallSummary) -> CallSummary:
        if (claim := self.claim) is not None:
            self.claim, record = None, self._last_record(claim, plan, summary)
            self._service.write_later(partial(self._write_end, claim, record))
        if self._finding is not None:
            summary = with_finding(summary, self._finding, plan)
        return with_claim_stop(summary)

    def _on_fault(self, fault: StoreFault) -> None:
        if isinstance(fault, LedgerFull):
            self._finding = FREE
        finding, failure = self._finding, fault.failure
        if finding is not None and finding.failure is None:
            is_temporary = failure.kind is not FailureKind.STORE_INCOMPATIBLE
            failure = Failure(failure.kind, failure.detail, 1.0 if is_temporary else None)
            self._finding = replace(finding, failure=failure)

    # Following the record

    async def _follow(
        self, call: Call[object], plan: Plan, seen: Seen | None, allowed: _Allowed
    ) -> Proceed | None:
        service, once = self._service, plan.once
        assert once is not None
        poll, lookup_pause, failed_lookups = _FIRST_POLL, _FIRST_LOOKUP_PAUSE, 0
        while True:
            step = Step.CLAIM
            if seen is not None:
                remedies = service.lookups.remedies(seen.record)
                may_replay = allowed.replay and self._can_replay(call, plan, seen.record)
                step = next_step(seen, once.fingerprint, remedies, may_replay=may_replay)
                self._finding = finding_for(step, seen, remedies, service.wall_clock())
            if seen is None or step is Step.CLAIM:
                if not allowed.send:
                    return None
                record = self._new_record(call, plan)
                if seen is not None:
                    self._stamps[seen.key] = seen.stamp
                    record = following(record, seen)
                if (seen := await self._claim(call, plan, record)) is None:
                    if record.key_number and record.keyed and record.own_key is None:
                        plan = with_key(plan, once.key_for(call.profile, record.key_number))
                    return Proceed(call.profile, plan, False)
            elif step is Step.REPLAY_KEY:
                record = taken_over(seen, self._call_id, self._first_profile)
                if (seen := await self._claim(call, plan, record, doubt=seen)) is None:
                    assert self.claim is not None
                    return self._proceed(call, plan, self.claim)
            elif step is Step.RELEASE:
                seen = await self._replace(seen, resolved(seen, "free", NEVER_SENT))
            elif step is Step.RETURN:
                await self._return_reply(call, plan, seen)
                return None
            elif step is Step.WAIT:
                await asyncio.sleep(poll)
                seen, poll = await service.records.read(seen.key), min(2 * poll, _LONGEST_POLL)
            elif step is Step.LOOK_UP:
                assert remedies.settle is not None
                settles_at = service.now() + time_to_settle(seen, remedies.settle)
                verdict = await self._look_up(call, seen.record)
                if isinstance(verdict, Reply):
                    await self._keep_found(plan, seen, verdict)
                    return None
                if verdict is ABSENT and time_to_settle(seen, remedies.settle) <= 0:
                    seen = await self._replace(seen, resolved(seen, "free", NOT_FOUND))
                    continue
                problem = service.lookups.problem_with(seen.record)
                self._finding = with_lookup_problem(self._finding, problem)
                failed_lookups = failed_lookups + 1 if verdict is None else 0
                wait = settles_at - service.now()
                pause = min(lookup_pause, wait + 0.001) if verdict is ABSENT else lookup_pause
                if failed_lookups >= _MOST_FAILED_LOOKUPS or not self._has_time(max(pause, wait)):
                    return None
                await asyncio.sleep(pause)
                seen, lookup_pause = await service.records.read(seen.key), 2 * lookup_pause
            else:
                return None

    def _has_time(self, wait: float) -> bool:
        return self._service.now() + wait + _TIME_TO_FINISH < self._deadline

    async def _look_up(self, call: Call[object], record: Record) -> Verdict:
        return await self._service.lookups.ask(record, call, self._deadline - self._service.now())

    async def _replace(self, seen: Seen, record: Record) -> Seen:
        return await self._service.records.replace(seen, record, self._service.new_owner())

    async def _return_reply(self, call: Call[object], plan: Plan, seen: Seen) -> None:
        service, record = self._service, seen.record
        assert plan.once is not None
        reply = service.sealer.open_reply(plan.once.secret, record.reply)
        if reply is not None:
            self._finding = Finding(Outcome.SUCCEEDED, reply=reply, served_by=record.sent_to)
        if self._first_profile not in record.profiles:
            # It was first submitted to our fallback. Our own profile must now know of it too.
            copy = replace(record, profiles=(self._first_profile,))
            await service.records.write(copy, service.new_owner(), 1, self._replaces())
        if reply is not None or service.lookups.remedies(record).settle is None:
            return None
        for failed in range(_MOST_FAILED_LOOKUPS):
            if isinstance(verdict := await self._look_up(call, record), Reply):
                return await self._keep_found(plan, seen, verdict)
            if not self._has_time(pause := _FIRST_LOOKUP_PAUSE * 2**failed):
                break
            await asyncio.sleep(pause)
        return None

    async def _keep_found(self, plan: Plan, seen: Seen, reply: Reply) -> None:
        record, sealed = seen.record, self._seal(plan, reply)
        self._finding = Finding(Outcome.SUCCEEDED, reply=reply, served_by=record.sent_to)
        done = (
            resolved(seen, "done", FOUND, sealed)
            if record.is_open or is_by_hand(record.note)
            else replace(record, reply=sealed)
        )
        await self._mark_done(seen, done)

    async def _mark_done(self, seen: Seen, done: Record) -> Seen:
        """That it executed is true whoever holds the id now, and stops them from sending."""
        while seen.record.fingerprint == done.fingerprint and seen.record.reply is None:
            profiles = tuple(dict.fromkeys((*seen.record.profiles, *done.profiles)))
            records, owner = self._service.records, self._service.new_owner()
            self._stamps[seen.key] = seen.stamp
            seen = await records.write(replace(done, profiles=profiles), owner, 1, self._replaces())
            if seen.record.state == "done":
                break
        return seen

    # Claims

    def _new_record(self, call: Call[object], plan: Plan) -> Record:
        once, service, own_key = plan.once, self._service, None
        assert once is not None
        if plan.keyed and call.idempotency_key is not None:
            own_key = service.sealer.seal(once.secret, key_header(call, plan.profile)[1])
        lookup = service.lookups.table(call.profile, once.lookup_name)
        return first_record(call, plan, self._call_id, self._first_profile, lookup, own_key)

    def _replaces(self) -> tuple[str, ...]:
        return tuple(self._stamps.values()) if self._stamps else ()

    async def _claim(
        self, call: Call[object], plan: Plan, record: Record, doubt: Seen | None = None
    ) -> Seen | None:
        """None if the id is now this call's. Otherwise, the record that stood in the way."""
        try:
            seen = await answer_to(self._new_claim(record, doubt).hold)
        except StoreFault as fault:
            self._on_claim_fault(fault)
            raise
        return None if self._keep_claim(seen) else seen

    def _new_claim(self, record: Record, doubt: Seen | None = None) -> Claim:
        service = self._service
        remedies, replaces = service.lookups.remedies(record), self._replaces()
        if doubt is not None:
            replaces = (*replaces, doubt.stamp)
        self.claim = Claim(
            service.leases,
            service.new_owner(),
            record,
            replaces,
            self._deadline,
            usable_lifetime(remedies.key_lifetime if record.keyed else None),
            remedies.settle or 0.0,
            doubt is not None,
        )
        return self.claim

    def _on_claim_fault(self, fault: StoreFault) -> None:
        if isinstance(fault, Unavailable):  # After any other it may be stored, and must be ended.
            self.claim = None

    def _keep_claim(self, seen: Seen) -> bool:
        """Whether the ledger has granted the new claim."""
        claim, service = self.claim, self._service
        assert claim is not None
        if claim.is_lost:
            self.claim = None
            return False
        service.leases.keep(claim)
        self._ledger_ahead = seen.now - service.now()
        if not claim.in_doubt:
            self._finding = None
        return True

    def _can_replay(self, call: Call[object], plan: Plan, record: Record) -> bool:
        is_here = record.sent_to == call.profile
        return (plan.keyed or not is_here) and (
            record.own_key is None or self._earlier_key(plan, record) is not None
        )

    def _earlier_key(self, plan: Plan, record: Record) -> str | None:
        assert plan.once is not None
        if record.own_key is None:
            return plan.once.key_for(record.sent_to, record.key_number)
        return self._service.sealer.open(plan.once.secret, record.own_key, str)

    def _proceed(self, call: Call[object], plan: Plan, claim: Claim) -> Proceed | None:
        """With the key that the first submission sent, whichever this one has."""
        if claim.record.sent_to == call.profile:
            if not plan.keyed or (key := self._earlier_key(plan, claim.record)) is None:
                return None
            plan, self._finding = with_key(plan, key), None
        return Proceed(claim.record.sent_to, plan, True)

    def _last_record(self, claim: Claim, plan: Plan, summary: CallSummary) -> Record:
        """What a claim ends as. Also notes what the caller hears if nothing more is learned."""
        outcome, reply = summary.outcome, summary.report.reply
        if outcome is Outcome.SUCCEEDED:
            sealed = self._seal(plan, reply) if reply and has_whole_reply(summary) else None
            self._service.lookups.note_success(claim.record)
            return ended(claim.record, "done", None, sealed)
        record = with_failures(claim.record, summary)
        note = None if reply is None else f"the upstream answered {reply.status}"
        if note is None and (failure := summary.report.failure) is not None:
            note = bounded(failure.detail)
        if outcome is not Outcome.UNKNOWN and not claim.in_doubt:
            if self._finding is None and claim.may_be_lost():
                self._finding = lapsed(self._service.wall_clock())
            return ended(record, "free", note)
        record, service = ended(record, "doubt", note), self._service
        if self._finding is None:
            now = service.now() + self._ledger_ahead
            seen, remedies = (
                Seen(dated(record, now), "", "", now, now),
                service.lookups.remedies(record),
            )
            self._finding = finding_for(Step.LOOK_UP, seen, remedies, service.wall_clock())
        return record

    def _seal(self, plan: Plan, reply: Reply) -> bytes | None:
        assert plan.once is not None
        if len(reply.body) > self._service.settings.max_reply_bytes:
            return None
        return self._service.sealer.seal_reply(plan.once.secret, reply)

    async def _write_end(self, claim: Claim, record: Record) -> Seen:
        seen = await answer_to(partial(claim.end, record))
        return await self._insist_if_done(claim.owner, record, seen)

    async def _insist_if_done(self, owner: str, record: Record, seen: Seen) -> Seen:
        """`seen` is what the ledger held after `owner` had tried to end its claim as `record`."""
        if record.state == "done" and not seen.is_by(owner):
            return await self._mark_done(seen, record)
        return seen


def _is_whole(summary: CallSummary) -> bool:
    return summary.outcome is Outcome.SUCCEEDED and has_whole_reply(summary)
