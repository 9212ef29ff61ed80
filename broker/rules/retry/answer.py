"""Builds what the caller gets: a `Result`, or the error that tells the truth about the call."""

from contextlib import suppress
from datetime import UTC, datetime
from enum import Enum, auto

from msgspec import Struct

from broker.config.schema.profiles import METHOD_KINDS
from broker.messages import errors
from broker.messages.call import Call
from broker.messages.codes import NOT_DELIVERED, RETRYABLE_UNDER_KEY, code_for_status, look_up
from broker.messages.content import as_text
from broker.messages.errors import BrokerError
from broker.messages.evidence import Attempt, Reply, Report
from broker.messages.failure import FailureError, FailureKind
from broker.messages.result import Problem, Result
from broker.messages.vocabulary import DenialReason, Outcome, Stage
from broker.rules.reply.problem_details import read_problem
from broker.rules.request.idempotency import GUARDED, SERVED_BY
from broker.rules.request.plan import Plan
from broker.rules.retry.policy_rules import forbidding_rule

_STORE_FAILURES = (
    FailureKind.STORE_UNAVAILABLE,
    FailureKind.STORE_INDETERMINATE,
    FailureKind.STORE_INCOMPATIBLE,
)
_ERRORS: dict[FailureKind, type[BrokerError]] = {
    FailureKind.INVALID_CALL: errors.InvalidCallError,
    FailureKind.TARGET_REJECTED: errors.TargetRejectedError,
    FailureKind.PERMISSION_DENIED: errors.PermissionDeniedError,
    FailureKind.REDIRECT_REFUSED: errors.RedirectRejectedError,
    FailureKind.PROXY: errors.ProxyError,
    FailureKind.PROXY_REFUSED: errors.ProxyError,
    FailureKind.OVERLOADED: errors.OverloadedError,
    FailureKind.CLOSED: errors.BrokerClosedError,
    FailureKind.CIRCUIT_OPEN: errors.CircuitOpenError,
    FailureKind.RATE_LIMITED: errors.RateLimitRejectedError,
    FailureKind.BULKHEAD_FULL: errors.BulkheadRejectedError,
    FailureKind.AUTHENTICATION: errors.AuthenticationError,
    FailureKind.REAUTHORIZATION_REQUIRED: errors.ReauthorizationRequiredError,
    **dict.fromkeys(_STORE_FAILURES, errors.StoreUnavailableError),
    FailureKind.STOPPED: errors.SendStoppedError,
    FailureKind.ONCE_CONFLICT: errors.OnceConflictError,
    FailureKind.OUTCOME_PENDING: errors.OutcomePendingError,
    FailureKind.IN_DOUBT: errors.AmbiguousExecutionError,
    FailureKind.REPLY_NOT_STORED: errors.ResultUnavailableError,
    FailureKind.POOL_EXHAUSTED: errors.PoolAcquireTimeoutError,
    FailureKind.DNS: errors.DnsError,
    FailureKind.CONNECT: errors.ConnectError,
    FailureKind.TLS_INTERRUPTED: errors.TlsError,
    FailureKind.TLS_REJECTED: errors.TlsError,
    FailureKind.BODY_SOURCE: errors.BodySourceError,
    FailureKind.ERROR_EVENT: errors.StreamEventError,
    FailureKind.WRITE: errors.RequestWriteError,
    FailureKind.CONNECTION_LOST: errors.ConnectionLostError,
    FailureKind.PROTOCOL: errors.ProtocolError,
    FailureKind.RESPONSE_TIMEOUT: errors.ResponseTimeoutError,
    FailureKind.TRUNCATED: errors.ResponseTruncatedError,
    FailureKind.TOO_LARGE: errors.ResponseTooLargeError,
    FailureKind.CONTENT_TYPE: errors.SerializationError,
    FailureKind.UNDECODABLE: errors.SerializationError,
    FailureKind.DEADLINE: errors.DeadlineExceededError,
    FailureKind.CANCELLED: errors.BrokerClosedError,
    FailureKind.INTERNAL: errors.InternalError,
}
_WRAPPER_BY_OUTCOME = {
    Outcome.UNKNOWN: (
        errors.AmbiguousExecutionError,
        "it may have executed, so reconcile before sending it afresh",
    ),
    Outcome.SUCCEEDED: (
        errors.ResultUnavailableError,
        "it executed, so do not send it afresh",
    ),
}


class Repeat(Enum):
    """What a ledger adds to the question of whether a failed write may be submitted again."""

    AS_USUAL = auto()
    NOT_SENT_HERE = auto()
    """This call sent nothing, so its own error stands, whatever became of its id."""
    PENDING = auto()
    UNDER_KEY = auto()


class CallSummary(Struct, frozen=True):
    """A call's last report, and what its earlier attempts and waits add to that."""

    report: Report
    outcome: Outcome = Outcome.NOT_EXECUTED
    history: tuple[Attempt, ...] = ()
    elapsed: float = 0.0
    remaining: float = 0.0
    denial: DenialReason | None = None
    retryable: bool = False
    retry_at: float | None = None
    """In seconds since the epoch."""
    throttled: bool = False
    """A policy rule reads the reply as a rate limit."""
    cancelled: bool = False
    served_by: str | None = None
    repeat: Repeat = Repeat.AS_USUAL
    replayed: bool = False
    must_raise: bool = False
    """Its own reply, such as a 401, would hide what is known of its id or key."""
    is_final: bool = False
    """Its last reply is the stored result for its key, so it speaks for earlier submissions too."""


def build_answer(
    call_id: str, call: Call[object], plan: Plan | None, summary: CallSummary
) -> Result[object] | BrokerError:
    report = summary.report
    reply, body, problem = report.reply, report.value, None
    if reply is None or plan is None:
        return error_for(call_id, call, plan, summary, None)
    succeeded = plan.is_success(reply)
    if not succeeded:
        problem = read_problem(reply, plan.profile.response.problem_extensions)
        body = _error_body(call, reply)
    complete = report.failure is None or report.failure.kind is FailureKind.REDIRECT_REFUSED
    if not complete or (not succeeded and (call.raise_for_status or summary.must_raise)):
        return error_for(call_id, call, plan, summary, problem)
    return Result(
        reply.status,
        reply.headers,
        body,
        len(summary.history),
        summary.history,
        summary.elapsed,
        report.evidence,
        summary.outcome,
        problem,
        call_id,
        reply.cut,
        plan.request.url if plan.hops else None,
        summary.served_by,
        summary.replayed,
        reply.protocol,
        reply.phrase,
        plan.redirects,
    )


def _error_body(call: Call[object], reply: Reply) -> object:
    """An error reply is not of the type that the call expects, so it stays bytes or text."""
    if call.returns is str:
        with suppress(FailureError):
            return as_text(reply.body, reply.headers.get("Content-Type", ""))
        return reply.body.decode(errors="replace")
    return reply.body


def method_label(call: Call[object], plan: Plan | None) -> str:
    """A call that has a plan has a method that its profile knows."""
    return call.method if plan is not None or call.method in METHOD_KINDS else "_OTHER"


def error_for(
    call_id: str | None,
    call: Call[object],
    plan: Plan | None,
    summary: CallSummary,
    problem: Problem | None,
) -> BrokerError:
    report = summary.report
    is_guarded = plan is not None and plan.idempotency in GUARDED
    is_wrapped = is_guarded and summary.repeat is not Repeat.NOT_SENT_HERE
    wrapping = _WRAPPER_BY_OUTCOME.get(summary.outcome) if is_wrapped else None
    is_protected = summary.repeat is not Repeat.AS_USUAL or (
        plan is not None and plan.keyed and plan.own_key and plan.once is None
    )
    safe_to_repeat = wrapping is None or (is_protected and summary.outcome is Outcome.UNKNOWN)
    retryable = summary.retryable and safe_to_repeat
    facts: dict[str, object] = {
        "call_id": call_id,
        "reference": call.reference,
        "profile": call.profile,
        "served_by": summary.served_by,
        "operation": call.operation,
        "method": method_label(call, plan),
        "template": call.route,
        "outcome": summary.outcome,
        "evidence": report.evidence,
        "stage": report.stage,
        "attempts": len(summary.history),
        "history": summary.history,
        "elapsed": summary.elapsed,
        "remaining_deadline": max(0.0, summary.remaining),
        "denial": summary.denial,
        "reason": report.failure and report.failure.reason,
        "timed_out": report.failure is not None and report.failure.is_timeout,
        "retryable": retryable,
        "retry_at": summary.retry_at and datetime.fromtimestamp(summary.retry_at, UTC),
        "idempotency_key": _key_to_show(call, summary),
        "problem": problem,
    }
    if plan is not None:
        facts.update(replayability=plan.replayability, redirects=plan.redirects)
    if (reply := report.reply) is not None:
        facts.update(status=reply.status, headers=reply.headers, body=reply.body)
        facts.update(protocol=reply.protocol, phrase=reply.phrase)

    kind, code, detail = _describe(summary, problem)
    declined = plan is not None and plan.is_webhook and issubclass(kind, errors.RemoteError)
    if retryable and declined and not look_up(code).retryable:
        code = NOT_DELIVERED
    if facts["timed_out"] and plan is not None and (call.timeout or 0) > plan.timeout:
        detail += "; a call's timeout= cannot lengthen the profile's timeout.total"
    detail += _attempts_in_words(summary, plan)
    error = kind(f"{_subject(call, plan)}: {detail}")
    vars(error).update(facts, code=code, detail=detail)
    if wrapping is None:
        return error
    error.retryable = False  # Its own code would invite a repeat with no word of the key.
    kind, advice = wrapping
    code = kind.code
    if summary.repeat is Repeat.PENDING:
        kind, advice = errors.OutcomePendingError, "submit the same call again for its outcome"
        code = kind.code
    elif retryable:
        same = "under its key" if call.once is None else "with the same once="
        code, advice = RETRYABLE_UNDER_KEY, f"it may have executed, so resend it only {same}"
    elif call.once is not None and summary.outcome is Outcome.UNKNOWN:
        advice = (
            "it may have executed, and no look-up is set for this operation; see `broker audit`"
        )
    if summary.served_by not in (None, call.profile) and not (call.once and retryable):
        advice += f"; it went to {summary.served_by}, so look or resend only there"
    wrapper = kind(f"{error}; {advice}")
    vars(wrapper).update(facts, code=code, failure=error, detail=f"{detail}; {advice}")
    return wrapper


def _key_to_show(call: Call[object], summary: CallSummary) -> str | None:
    """As plain text: a caller who passes an automatic key back has made it their own."""
    if not call.idempotency_key:
        return call.idempotency_key
    has_moved = summary.served_by not in (None, call.profile)
    return "".join(call.idempotency_key) + (f"{SERVED_BY}{summary.served_by}" if has_moved else "")


def _describe(summary: CallSummary, problem: Problem | None) -> tuple[type[BrokerError], str, str]:
    report = summary.report
    if report.failure is not None:
        kind = _ERRORS[report.failure.kind]
        code = report.failure.kind.value if report.failure.kind in _STORE_FAILURES else kind.code
        return kind, code, report.failure.detail
    assert report.reply is not None
    status = report.reply.status
    detail = f"the upstream answered {status}"
    if 300 <= status < 400:
        kind, why = (
            errors.RedirectRejectedError,
            "and the redirect was not followed (see redirect.max_hops)",
        )
        if status == 304:
            why = "which answers no write and delivers no webhook"
        return kind, kind.code, f"{detail}, {why}"
    if report.reply.is_error:
        detail += ", with what a rule takes for a failure"
        status = 400 if summary.outcome is Outcome.REJECTED else 500
        status = 429 if summary.throttled else status
    kind = errors.RemoteError if problem is None else errors.ProblemDetailError
    return kind, code_for_status(429 if summary.throttled and status < 500 else status), detail


def _subject(call: Call[object], plan: Plan | None) -> str:
    subject = f"{call.profile} {call.operation} ({method_label(call, plan)} {call.route or '/'})"
    # The names of a call that was refused as invalid can hold anything.
    return subject[:300] if subject.isprintable() else ascii(subject[:300])


def _attempts_in_words(summary: CallSummary, plan: Plan | None) -> str:
    if summary.report.stage is Stage.VALIDATION:
        return ""
    attempts, reply = len(summary.history), summary.report.reply
    denial = f", no retry: {summary.denial}" if summary.denial else ""
    if summary.denial is DenialReason.POLICY_RULE and plan is not None and reply is not None:
        denial += f" (rules.{forbidding_rule(plan.profile.rules, reply)})"
    if summary.denial is DenialReason.DRAINING:
        denial += " (the broker is closing, or a reload removed the profile)"
    if summary.denial is DenialReason.DEADLINE and summary.retry_at and reply is not None:
        until = datetime.fromtimestamp(summary.retry_at, UTC)
        denial += f" (told to wait until {until:%Y-%m-%dT%H:%M:%SZ})"
    # That a read was carried out is no success to one who cannot use its reply.
    is_failed_read = summary.outcome is Outcome.SUCCEEDED and plan is not None and plan.is_read
    outcome = "failed" if is_failed_read else summary.outcome
    return f" [{outcome} after {attempts} attempt{'' if attempts == 1 else 's'}{denial}]"
