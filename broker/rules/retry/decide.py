"""Whether to try again.

A retry must be safe, and it must stand a chance. An unsafe one is denied as such, even if it is
hopeless too. A policy rule can say what stands a chance, and give evidence of what executed, but
nothing overrides safety. `schedule.py` then says whether there is room for the retry.

Safety follows from the attempt's verdict, which `outcome.py` gives: a request that was sent and got
no reply is `UNKNOWN`. So a POST with no key whose reply is lost is denied with `MAY_HAVE_EXECUTED`.
"""

from collections.abc import Sequence

from broker.config.schema.profiles import Rule
from broker.messages.evidence import Attempt, Report
from broker.messages.failure import Failure, FailureKind
from broker.messages.vocabulary import (
    REPLAYABLE,
    DenialReason,
    Evidence,
    Idempotency,
    Outcome,
    RetryReason,
    Unprocessed,
)
from broker.rules.request.plan import Plan

FREE_RESENDS = {Unprocessed.GOAWAY: 5, Unprocessed.REFUSED_STREAM: 1}


def is_free(history: Sequence[Attempt]) -> bool:
    """Whether the last attempt spends no budget, backoff or `max_attempts`."""
    proof = history[-1].unprocessed
    return proof is not None and _count(history, proof) <= FREE_RESENDS.get(proof, 0)


def charged_attempts(history: Sequence[Attempt]) -> int:
    """How many attempts count towards `max_attempts`."""
    free = sum(min(_count(history, proof), most) for proof, most in FREE_RESENDS.items())
    return len(history) - free


def _count(history: Sequence[Attempt], proof: Unprocessed) -> int:
    return sum(attempt.unprocessed is proof for attempt in history)


def is_turned_away(status: int, rule: Rule) -> bool:
    """Whether a rejection only says "not now"."""
    if rule.retry is None:
        return status == 429
    return rule.retry and (status == 429 or rule.executed is False or bool(rule.cooldown))


Decision = RetryReason | DenialReason

OWN_LIMITS = {
    FailureKind.CIRCUIT_OPEN: DenialReason.CIRCUIT_OPEN,
    FailureKind.RATE_LIMITED: DenialReason.RATE_LIMITED,
    FailureKind.BULKHEAD_FULL: DenialReason.BULKHEAD_FULL,
    FailureKind.STORE_UNAVAILABLE: DenialReason.STORE_UNAVAILABLE,
    FailureKind.STORE_INDETERMINATE: DenialReason.STORE_UNAVAILABLE,
    FailureKind.CLOSED: DenialReason.DRAINING,
    FailureKind.DEADLINE: DenialReason.DEADLINE,
}
"""The broker's own limits, which pass with time but end the call that meets them."""

_TRANSIENT_FAILURES = frozenset(
    {
        FailureKind.POOL_EXHAUSTED,
        FailureKind.DNS,
        FailureKind.CONNECT,
        FailureKind.PROXY,
        FailureKind.TLS_INTERRUPTED,
        FailureKind.WRITE,
        FailureKind.CONNECTION_LOST,
        FailureKind.PROTOCOL,
        FailureKind.RESPONSE_TIMEOUT,
        FailureKind.TRUNCATED,
        *OWN_LIMITS,
    }
)
_BY_EVIDENCE = {
    Evidence.NOT_SENT: RetryReason.NOT_SENT,
    Evidence.SENT_NO_RESPONSE: RetryReason.NO_RESPONSE,
    Evidence.PARTIAL_RESPONSE: RetryReason.PARTIAL_RESPONSE,
}
_BY_STATUS = {
    408: RetryReason.TRANSIENT_STATUS,
    421: RetryReason.TRANSIENT_STATUS,
    425: RetryReason.TOO_EARLY,
    429: RetryReason.RATE_LIMITED,
    502: RetryReason.TRANSIENT_STATUS,
    503: RetryReason.TRANSIENT_STATUS,
    504: RetryReason.TRANSIENT_STATUS,
}
ONLY_ONCE = frozenset({RetryReason.TOO_EARLY, RetryReason.CREDENTIALS_RENEWED})


def decide_retry(report: Report, plan: Plan, rule: Rule, history: Sequence[Attempt]) -> Decision:
    """Whether a retry is useful and safe. `history` ends with the attempt in `report`."""
    if report.streamed:
        return DenialReason.STREAM_STARTED
    latest = history[-1]
    if not plan.read_only:
        asks_again = plan.wants_result and plan.idempotency is Idempotency.CONTRACT_IDEMPOTENT
        if latest.verdict is Outcome.SUCCEEDED and not asks_again:
            return DenialReason.ALREADY_EXECUTED
        if latest.verdict is Outcome.UNKNOWN and plan.idempotency is Idempotency.NON_IDEMPOTENT:
            return DenialReason.MAY_HAVE_EXECUTED
        # A write that has a key, or is idempotent, goes on: sending it twice is harmless.
    if isinstance(reason := _reason_to_retry(report, plan, rule), DenialReason):
        return reason
    # After a 421 the engine opens a new connection. If that gets one too, so would a third.
    only_once = reason in ONLY_ONCE or latest.status == 421
    if only_once and any(each.status == latest.status for each in history[:-1]):
        return DenialReason.PERMANENT_FAILURE
    if plan.replayability not in REPLAYABLE and (
        latest.evidence is not Evidence.NOT_SENT or plan.is_body_consumed
    ):
        return DenialReason.BODY_NOT_REPLAYABLE
    return RetryReason.UNPROCESSED if is_free(history) else reason


def _reason_to_retry(report: Report, plan: Plan, rule: Rule) -> Decision:
    if report.reply is None or plan.is_success(report.reply):
        if report.failure is not None and report.failure.kind in _TRANSIENT_FAILURES:
            return _BY_EVIDENCE.get(report.evidence, DenialReason.PERMANENT_FAILURE)
        return DenialReason.PERMANENT_FAILURE
    if rule.retry is False or (rule.final and plan.keyed):
        return DenialReason.POLICY_RULE
    status = report.reply.status
    if status == 401:
        harmless = plan.read_only or plan.rejects_before_effect
        if report.credentials_renewed and harmless:
            return RetryReason.CREDENTIALS_RENEWED
    if status == 409 and plan.keyed:
        return RetryReason.KEY_IN_USE
    if status >= 500 and plan.is_webhook:
        return RetryReason.TRANSIENT_STATUS
    usual = RetryReason.POLICY_RULE if rule.retry else DenialReason.PERMANENT_FAILURE
    return _BY_STATUS.get(status, usual)


def is_retryable(report: Report, plan: Plan, decision: Decision) -> bool:
    """Whether the application could submit the same call later with some hope.

    `PERMANENT_FAILURE` says only that a retry within this call is useless. A 500 may pass in time.
    """
    if decision is not DenialReason.PERMANENT_FAILURE:
        return isinstance(decision, RetryReason)
    if report.reply is None:  # A webhook's receiver may renew its certificate.
        kind = report.failure and report.failure.kind
        return plan.is_webhook and kind is FailureKind.TLS_REJECTED
    # Or mend whatever made it refuse. A rule with `retry = false` names the final answers.
    hopeful = report.reply.status >= (300 if plan.is_webhook else 500)
    return hopeful and plan.replayability in REPLAYABLE


def is_temporary(refusal: Failure) -> bool:
    """Whether a call that was stopped before the engine may be let through later."""
    lifts = refusal.kind in OWN_LIMITS or refusal.kind is FailureKind.OVERLOADED
    return lifts or refusal.delay is not None
