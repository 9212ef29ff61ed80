"""The one place where a profile learns from its attempts.

Each attempt is let in by `admit`, and comes back exactly once: to `record` with its report, or to
`withdraw` if it says nothing about the upstream. Circuits, recent latency, learned concurrency and
cooldowns change nowhere else.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from broker.actors.context import ProfileContext
from broker.actors.limits.circuits import CircuitBreaker, CircuitPass, Circuits
from broker.actors.limits.hedges import Hedges
from broker.actors.limits.latency import TOO_LATE, RecentLatency
from broker.actors.protocol import Ticket
from broker.messages.events import LimitLowered
from broker.messages.evidence import Report
from broker.messages.failure import OUTRUN, Failure
from broker.messages.vocabulary import CircuitState
from broker.rules import address_health
from broker.rules.request.plan import Plan
from broker.rules.retry import circuit
from broker.rules.retry.assess import Assessment
from broker.rules.retry.circuit import Signal
from broker.rules.retry.decide import is_free


class FeedbackTargets(Struct, frozen=True):
    """Those who will learn from one attempt."""

    circuits: CircuitPass
    latency: RecentLatency


class Feedback:
    def __init__(
        self, context: ProfileContext, on_circuit_open: Callable[[CircuitBreaker, Failure], None]
    ) -> None:
        self._context = context
        self.circuits = Circuits(context, on_circuit_open)
        self.hedges = Hedges()

    def admit(self, ticket: Ticket, plan: Plan) -> FeedbackTargets | Failure:
        """Let an attempt through its circuit, or give the refusal."""
        context, partition = self._context, plan.partition
        passed = self.circuits.admit(ticket, plan, context.now())
        if not isinstance(passed, CircuitPass):
            return passed
        return FeedbackTargets(passed, context.latencies.of(ticket.call.operation, partition))

    def record(
        self,
        targets: FeedbackTargets,
        ticket: Ticket,
        plan: Plan,
        report: Report,
        found: Assessment,
        now: float,
    ) -> None:
        context, profile = self._context, plan.profile
        slots = targets.latency.slots
        # The server works on while our loop is busy, so only the longest stall is left out.
        stall = report.stalled and context.timers.longest_stall(now - report.elapsed, now)
        # What was sent before the limit fell met a queue that later attempts do not.
        is_current = report.load is None or report.load[0] >= slots.shared.first_limited
        if report.latency is not None and is_current:
            targets.latency.note(report.latency + (stall and max(0.0, report.stalled - stall)))
        # An attempt that lost to its twin took at least this long. A quick failure says nothing.
        # Nor does a hedge: most are cut short, and would pull the delay down.
        if (
            profile.hedge is not None
            and found.history[-1].number == 1
            and (found.decision is None or report.failure is OUTRUN)
        ):
            seconds = report.latency or report.elapsed - report.stalled
            self.hedges.note_latency(ticket.call.operation, seconds)
        if report.address is not None:
            address_health.record(report, now)
        before = self._learned(targets, ticket, plan, now) if context.observers.present else None
        if not (found.cools_down or found.is_one_address):
            slots.record(report, plan, context.profile, stall, now)
        context.rates.record(ticket.call, plan, report, found, now)
        if before is not None:
            for kind, limit in self._learned(targets, ticket, plan, now).items():
                if limit < before[kind]:
                    context.observers.publish(
                        LimitLowered(*ticket.about, kind, limit), ticket.context
                    )
        signal = circuit.signal_of(report, found.rule, profile.timeout.total, ticket.shortened)
        # A routine GOAWAY is no failure, and neither is a long wait in our own pool.
        if report.failure is not None and (is_free(found.history) or report.failure == TOO_LATE):
            signal = Signal.NEUTRAL
        if found.turned_away and profile.when_refused == "wait":  # The learned rate answers it.
            signal = Signal.NEUTRAL
        if found.is_one_address:
            signal = Signal.NEUTRAL
        self.circuits.record(targets.circuits, ticket, signal, report, now)

    def _learned(
        self, targets: FeedbackTargets, ticket: Ticket, plan: Plan, now: float
    ) -> dict[Literal["rate", "concurrency"], float]:
        rate = self._context.rates.pace(plan, ticket.call, now)
        return {"rate": rate, "concurrency": targets.latency.slots.shared.limit}

    def may_hedge(self, first: FeedbackTargets, ticket: Ticket, active: int, now: float) -> bool:
        """Spends a hedge, unless any limit is being felt: it would take another call's place."""
        context, passed, plan = self._context, first.circuits, ticket.plan
        return (
            passed.upstream.circuit.state is passed.operation.circuit.state is CircuitState.CLOSED
            and active < plan.profile.bulkhead.max_concurrent
            and not first.latency.slots.shared.is_lowered(now)
            and not context.rates.is_limited(plan, ticket.call)
            and self.hedges.spend()
        )

    def withdraw(self, targets: FeedbackTargets) -> None:
        self.circuits.withdraw(targets.circuits)
