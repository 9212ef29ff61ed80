"""One call's logical span and measurements."""

from time import monotonic

from opentelemetry.context import Context
from opentelemetry.trace import (
    INVALID_SPAN,
    Span,
    StatusCode,
    Tracer,
    get_current_span,
    set_span_in_context,
)

from broker.config.schema.profiles import Target
from broker.messages.call import Call
from broker.messages.errors import BrokerError
from broker.messages.evidence import is_success
from broker.messages.failure import Failure, FailureKind
from broker.messages.request import Pairs
from broker.messages.result import Result
from broker.messages.vocabulary import DenialReason, Outcome, RefusalReason, RetryReason, Stage
from broker.rules.request.idempotency import GUARDED
from broker.rules.request.plan import Plan
from broker.rules.retry.answer import CallSummary, error_for
from broker.telemetry.attempts import AttemptTrace, CallContext, contained
from broker.telemetry.labels import (
    ERROR,
    LONGEST_VALUE,
    OUTCOME,
    RETRY_REASON,
    Route,
    duration_labels,
)
from broker.telemetry.meters import Meters
from broker.telemetry.propagation import current_trace_id

_EXHAUSTED = frozenset(
    {
        DenialReason.ATTEMPTS_EXHAUSTED,
        DenialReason.BUDGET_EMPTY,
        DenialReason.DEADLINE,
        DenialReason.DELAY_TOO_LONG,
    }
)
_NOT_ABOUT_THE_TARGET = frozenset(
    {
        RefusalReason.TOO_MANY_HOPS,
        RefusalReason.METHOD_WOULD_CHANGE,
        RefusalReason.BODY_NOT_REPLAYABLE,
    }
)


class CallTrace:
    __slots__ = ("_call", "_plan", "_shared", "_span", "_started")

    def __init__(
        self,
        call_id: str,
        call: Call[object],
        plan: Plan | None,
        names: Route,
        parent: Context,
        baggage: Pairs,
        tracer: Tracer | None,
        meters: Meters | None,
    ) -> None:
        self._call, self._plan = call, plan
        self._span: Span = INVALID_SPAN
        if tracer is not None:
            attributes = names.labels()
            attributes["broker.call_id"] = call_id
            if call.reference is not None:
                attributes["broker.reference"] = call.reference[:LONGEST_VALUE]
            with contained:
                self._span = tracer.start_span(
                    "http.client.operation", parent, attributes=attributes
                )
        self._started = monotonic()
        # Never an empty context: the SDK would then use the current one, which is another call's.
        context = set_span_in_context(
            get_current_span(parent) if self._span is INVALID_SPAN else self._span, parent
        )
        route = names if meters is None else meters.limiter.route(names)
        self._shared = CallContext(names, route, context, baggage, tracer, meters)

    @property
    def trace_id(self) -> str | None:
        return current_trace_id(self._shared.context)

    def attempt(self, plan: Plan, number: int, hop: int) -> AttemptTrace:
        return AttemptTrace(self._shared, plan, number, hop)

    def retry(self, attempt: int, reason: RetryReason, delay: float) -> None:
        route, meters = self._shared.route, self._shared.meters
        if meters is not None:
            meters.count("retry.count", route.client, route.operation, reason.value)
        with contained:
            self._span.add_event(
                "retry", {RETRY_REASON: reason.value, "attempt": attempt, "delay": delay}
            )

    def end(
        self, summary: CallSummary, answer: Result[object] | BrokerError, cancelled: bool
    ) -> None:
        code = None
        if isinstance(answer, BrokerError):
            answer.trace_id = self.trace_id
            if isinstance(cause := getattr(answer, "failure", None), BrokerError):
                cause.trace_id = answer.trace_id
            code = str(answer.code)
        elif _is_failed_reply(answer.status, summary):
            code = str(error_for(None, self._call, self._plan, summary, None).code)
        if cancelled and code is not None:
            code = "CANCELLED"
        if (meters := self._shared.meters) is not None:
            with contained:
                if code is not None:
                    self._count_failure(meters, summary, cancelled)
                self._measure(meters, summary, answer.status, code)
        if self._span.is_recording():
            with contained:
                self._end_span(summary, code, cancelled)

    def _measure(
        self, meters: Meters, summary: CallSummary, status: int | None, code: str | None
    ) -> None:
        shared = self._shared
        error = code and meters.limiter.value(ERROR, code)
        labels = duration_labels(shared.route, status, OUTCOME, summary.outcome, error)
        # A stream may stay open for an hour, which says nothing of the upstream's latency.
        seconds = summary.elapsed if shared.opened_at is None else shared.opened_at - self._started
        if summary.served_by not in (None, self._call.profile):
            meters.count("fallback", shared.route.client, shared.route.operation)
        if summary.replayed:
            meters.count("once.replayed", shared.route.client, shared.route.operation)
        meters.calls.record(seconds, labels, shared.context)

    def _count_failure(self, meters: Meters, summary: CallSummary, cancelled: bool) -> None:
        client, operation = self._shared.route.client, self._shared.route.operation
        plan, report, denial = self._plan, summary.report, summary.denial
        if summary.outcome is Outcome.UNKNOWN and plan and plan.idempotency in GUARDED:
            meters.count("ambiguous", client, operation)
        if denial is not None and not cancelled:
            meters.count("retry.denied", client, operation, denial.value)
            if denial in _EXHAUSTED:
                meters.count("retry.exhausted", client, operation)
            if denial is DenialReason.BUDGET_EMPTY:
                meters.count("retry.budget.empty", client)
        if (failure := report.failure) is not None:
            if report.stage is Stage.ADMISSION and failure.is_timeout:
                meters.count("timeout", client, operation, report.stage.value)
            if _is_refused_target(failure, plan):
                meters.count("ssrf.rejected", client)

    def _end_span(self, summary: CallSummary, code: str | None, cancelled: bool) -> None:
        span = self._span
        span.set_attribute(OUTCOME, str(summary.outcome))
        if summary.replayed:
            span.set_attribute("broker.replayed", True)
        if code is not None:
            span.set_attributes(
                {ERROR: code, "error.code": code, "broker.stage": summary.report.stage.value}
            )
            if not cancelled:
                span.set_status(StatusCode.ERROR, code)
                if summary.denial is not None:
                    span.add_event("retry.denied", {RETRY_REASON: summary.denial.value})
        span.end()


def _is_failed_reply(status: int, summary: CallSummary) -> bool:
    """Whether a reply that was returned, not raised, is a failure. A plain redirect is not."""
    if is_success(status):
        return summary.report.reply is not None and summary.report.reply.is_error
    return status >= 400 or summary.outcome is Outcome.UNKNOWN or summary.report.failure is not None


def _is_refused_target(failure: Failure, plan: Plan | None) -> bool:
    if failure.kind is FailureKind.REDIRECT_REFUSED and plan and isinstance(plan.profile, Target):
        return failure.reason not in _NOT_ABOUT_THE_TARGET
    return failure.kind is FailureKind.TARGET_REJECTED
