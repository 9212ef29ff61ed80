"""Makes a call's answer describe its id, across all submissions, and not its own attempts."""

from msgspec import Struct
from msgspec.structs import replace

from broker.messages.evidence import Reply, Report
from broker.messages.failure import Failure, FailureError, FailureKind
from broker.messages.vocabulary import DenialReason, Outcome, Stage
from broker.rules.once.decide import Remedies, Step, key_time_left, time_to_settle
from broker.rules.once.record import Seen
from broker.rules.reply.decode import decode_reply
from broker.rules.request.plan import Plan
from broker.rules.retry.answer import CallSummary, Repeat

_ASK_AGAIN_AFTER = 1.0
_CONFLICT = Failure(
    FailureKind.ONCE_CONFLICT,
    "it was not sent, as its once= id was used with another method, URL, body or account; another "
    "kind of write needs its own operation or id. The outcome that follows is the earlier write's",
)
_HELD = Failure(FailureKind.OUTCOME_PENDING, "another submission of its id is under way")
_LAPSED = Failure(FailureKind.OUTCOME_PENDING, "another worker may have taken over its id")
_UNSETTLED = Failure(FailureKind.OUTCOME_PENDING, "no look-up has yet told what became of its id")
_IN_DOUBT = Failure(FailureKind.IN_DOUBT, "an earlier submission of its id is in doubt")
_RAN_OUT = Failure(FailureKind.STORE_UNAVAILABLE, "its claim ran out before it was sent")
_NO_REPLY = Failure(FailureKind.REPLY_NOT_STORED, "the ledger has no readable reply for its id")


class Finding(Struct, frozen=True):
    """What is known of an id, beyond the call's own attempts."""

    outcome: Outcome
    failure: Failure | None = None
    repeat: Repeat = Repeat.AS_USUAL
    retry_at: float | None = None
    reply: Reply | None = None
    served_by: str | None = None


UNREAD = Finding(Outcome.UNKNOWN, repeat=Repeat.NOT_SENT_HERE)
"""The ledger has not answered, so another submission may have done anything."""
FREE = Finding(Outcome.NOT_EXECUTED)


def lapsed(wall_time: float) -> Finding:
    """Its own attempts had no effect, but its lease ran out and another worker may have sent."""
    return Finding(Outcome.UNKNOWN, _LAPSED, Repeat.PENDING, wall_time + _ASK_AGAIN_AFTER)


def finding_for(step: Step, seen: Seen, remedies: Remedies, wall_time: float) -> Finding:
    """What to tell the caller if the call ends before this step has brought anything new."""
    served_by, soon = seen.record.sent_to, wall_time + _ASK_AGAIN_AFTER
    if step in (Step.CLAIM, Step.RELEASE):
        return FREE
    if step is Step.CONFLICT:
        outcome = Outcome.SUCCEEDED if seen.record.state == "done" else Outcome.UNKNOWN
        return Finding(outcome, _CONFLICT, Repeat.NOT_SENT_HERE)
    if step is Step.RETURN:
        return Finding(Outcome.SUCCEEDED, _NO_REPLY, served_by=served_by)
    if step is Step.WAIT:
        return Finding(Outcome.UNKNOWN, _HELD, Repeat.PENDING, soon, served_by=served_by)
    has_key = key_time_left(seen, remedies) > 0
    if remedies.settle is not None:
        at = soon if has_key else max(soon, wall_time + time_to_settle(seen, remedies.settle))
        return Finding(Outcome.UNKNOWN, _UNSETTLED, Repeat.PENDING, at, served_by=served_by)
    repeat = Repeat.UNDER_KEY if has_key else Repeat.AS_USUAL
    return Finding(Outcome.UNKNOWN, _IN_DOUBT, repeat, served_by=served_by)


def with_lookup_problem(finding: Finding | None, problem: str | None) -> Finding | None:
    """Say why the look-up proved nothing, since submitting again may not be enough."""
    if finding is None or finding.failure is not _UNSETTLED or problem is None:
        return finding
    return replace(finding, failure=replace(_UNSETTLED, detail=f"its id is in doubt, as {problem}"))


def with_finding(summary: CallSummary, finding: Finding, plan: Plan) -> CallSummary:
    report, outcome, failure = summary.report, finding.outcome, finding.failure
    retryable, retry_at = summary.retryable, summary.retry_at
    denial, is_spent = summary.denial, len(summary.history) >= plan.profile.retry.max_attempts
    if finding.reply is not None:
        report = _replay(finding.reply, plan)
    elif failure is not None and not _own_report_says_more(summary, finding):
        report = Report(Stage.BEFORE_SEND, False, failure)
        retryable = failure.delay is not None or finding.repeat is Repeat.UNDER_KEY
    if outcome is Outcome.NOT_EXECUTED and summary.outcome is Outcome.REJECTED:
        outcome = Outcome.REJECTED  # Even if the ledger failed after it had freed the id.
    elif outcome is Outcome.NOT_EXECUTED and summary.outcome is Outcome.UNKNOWN:
        # A look-up has found it absent.
        retryable, denial = True, DenialReason.ATTEMPTS_EXHAUSTED if is_spent else None
    if finding.repeat is Repeat.PENDING:
        retryable, retry_at = True, max(retry_at or 0.0, finding.retry_at or 0.0)
    return replace(
        summary,
        report=report,
        outcome=outcome,
        denial=denial if report is summary.report else None,
        retryable=retryable,
        retry_at=retry_at,
        served_by=finding.served_by or summary.served_by,
        repeat=finding.repeat,
        replayed=finding.reply is not None,
        must_raise=finding.reply is None and outcome is not summary.outcome,
    )


def with_claim_stop(summary: CallSummary) -> CallSummary:
    """A stop by its claim is no reason to give a write up. A hook's veto is, and has no delay."""
    report, failure = summary.report, summary.report.failure
    if failure is None or failure.kind is not FailureKind.STOPPED or failure.delay is None:
        return summary
    if summary.outcome is not Outcome.UNKNOWN:  # A `SendStoppedError` is never retryable.
        report = replace(report, failure=_RAN_OUT)
    return replace(summary, report=report, retryable=True)


def _own_report_says_more(summary: CallSummary, finding: Finding) -> bool:
    if finding.outcome is Outcome.SUCCEEDED:
        return summary.outcome is Outcome.SUCCEEDED
    return bool(summary.history) and finding.failure is not _CONFLICT


def _replay(reply: Reply, plan: Plan) -> Report:
    allowed = plan.profile.response.allowed_content_types
    try:
        value = decode_reply(reply, plan.request.method, plan.decode, allowed)
    except FailureError as fault:
        return Report(Stage.COMPLETE, True, fault.failure, reply)
    return Report(Stage.COMPLETE, True, None, reply, value)
