"""The retry coordinator: owns each call's history and outcome, and decides what happens next.

    Admitted -> ATTEMPTING -> ASKING_BUDGET -> BACKING_OFF -> ATTEMPTING ...
                    |-> STREAMING
                    |-> WAITING_FOR_CIRCUIT, WAITING_FOR_BUDGET (if it waits when refused)
                    '-> a fallback profile's admission

A write with `once=` is in ASKING_LEDGER before its attempts, and again after them.

The rules that it keeps:

- It alone ends a call or moves it to a fallback, and never while an attempt has yet to report. To
  end one early it aborts the attempts and waits for their reports, so the outcome never ignores a
  request on the wire.
- It decides nothing about safety itself. `rules.retry.assess` says what an attempt proves and
  whether a retry is safe, and `rules.retry.schedule` says whether there is room for one.
- Every finished attempt goes once through `AttemptTracker` to `Feedback`, for all that learn
  from it.
"""

from collections import Counter
from functools import partial
from math import inf

from msgspec.structs import replace

from broker.actors.attempt.stream_body import StreamBody
from broker.actors.attempt_tracker import AttemptTracker
from broker.actors.call_state import WAITS, AttemptState, CallState, Phase, state_for
from broker.actors.context import ProfileContext
from broker.actors.ending import answer_call, may_hide_a_doubt
from broker.actors.fallback import next_ticket, patience_of, ticket_to
from broker.actors.hedging import Hedging
from broker.actors.hooks.logs import log_retry
from broker.actors.limits.feedback import FeedbackTargets
from broker.actors.mailbox import Actor
from broker.actors.once.submission import EndClaim, NextStep, Proceed, TakeClaim
from broker.actors.protocol import (
    Abort,
    Admitted,
    AttemptReported,
    BudgetAnswer,
    Cancel,
    Drain,
    GenerationChosen,
    KeyAnswer,
    LedgerAnswer,
    LedgerWritten,
    Redirected,
    Refused,
    Released,
    Reloaded,
    StartAttempt,
    Stop,
    StreamOpened,
    Ticket,
    TimerFired,
)
from broker.actors.store_questions import StoreQuestions
from broker.loop.timers import Timer
from broker.messages.events import (
    CallMoved,
    CallWaiting,
    RedirectFollowed,
    RetryScheduled,
)
from broker.messages.evidence import Report
from broker.messages.failure import CANCELLED, CLOSED, CRASHED, SHUT_DOWN, Failure
from broker.messages.vocabulary import DenialReason, Outcome, Stage, WaitReason
from broker.rules.request.plan import Plan
from broker.rules.retry.answer import CallSummary, build_answer
from broker.rules.retry.assess import Assessment
from broker.rules.retry.decide import OWN_LIMITS, is_retryable
from broker.rules.retry.fallback import (
    Prospect,
    concerns_one_profile,
    is_worth_moving,
    pause_before_queueing,
)
from broker.rules.retry.schedule import PlannedRetry, next_look, schedule_retry
from broker.rules.retry.timeouts import deadline_passed

Answer = BudgetAnswer | LedgerWritten | LedgerAnswer | KeyAnswer
CallMessage = AttemptReported | StreamOpened | GenerationChosen | Answer | TimerFired | Cancel
Message = Admitted | Refused | CallMessage | Reloaded | Drain | Stop


_ASKING = Phase.ASKING_LEDGER, Phase.ASKING_ABOUT_KEY
_ANNOUNCED = WaitReason.BUDGET, WaitReason.CIRCUIT
_TIME_TO_ASK = 0.05
"""What the store gets to answer about a key, even past the call's deadline."""


class Coordinator:
    def __init__(self, context: ProfileContext, admission: Actor) -> None:
        self._context = context
        self._admission = admission
        self._calls: dict[str, CallState] = {}
        self._drain: Drain | None = None
        self._is_stopped = False
        self._tracker = tracker = AttemptTracker(context, self, self._calls)
        self._hedging = Hedging(context, tracker)
        self._questions = StoreQuestions(context, self)
        self.usage, self.feedback = tracker.usage, tracker.feedback

    def receive(self, message: Message) -> None:
        # The two messages of every call come first, as `match` is several times slower.
        if type(message) is Admitted:
            state = self._calls[message.ticket.call_id] = state_for(message.ticket)
            if (once := (ticket := message.ticket).once) is not None:
                return self._take_step(state, once.before_sending(ticket.call, ticket.plan))
            return self._start_attempt(state) if state.fallback is None else self._resume(state)
        if type(message) is AttemptReported:
            return self._on_report(self._calls[message.call_id], message)
        if type(message) is LedgerWritten and message.call_id in self._calls:
            return self._on_written(self._calls[message.call_id], message)
        match message:
            case Refused(ticket, failure):
                self._on_refusal(state_for(ticket), failure)
            case Drain() | Stop():
                self._wind_down(message)
            case Reloaded():
                self.feedback.circuits.reload()
            case _ if not isinstance(message, Admitted) and message.call_id in self._calls:
                self._on_call_message(self._calls[message.call_id], message)
        return None

    def waits(self) -> Counter[WaitReason]:
        return Counter(filter(None, (state.waits_for for state in self._calls.values())))

    def _on_call_message(self, state: CallState, message: CallMessage) -> None:
        match state.phase, message:
            case Phase.ATTEMPTING, GenerationChosen():
                state.generation = self._context.generations.move(
                    state.generation, message.generation
                )
            case Phase.ATTEMPTING, StreamOpened():
                self._hand_over_stream(state, state.attempts[message.number], message.report)
            case Phase.ATTEMPTING, TimerFired() if self._drain is None:
                if (due := self._hedging.send_if_due(state, len(self._calls))) is not None:
                    self._wait(state, Phase.ATTEMPTING, until=due)
            case Phase.ATTEMPTING | Phase.STREAMING, Cancel():
                self._tracker.tell(state, Abort(CANCELLED))
            case _, Cancel():
                self._answer_caller(state)
            case Phase.ASKING_LEDGER | Phase.ASKING_ABOUT_KEY, TimerFired():
                allowed = state.ticket.deadline - state.ticket.submitted_at
                self._stop_asking(state, deadline_passed(Stage.BEFORE_SEND, allowed))
            case _, LedgerAnswer(proceed=proceed):
                self._on_ledger_answer(state, proceed)
            case Phase.ASKING_ABOUT_KEY, KeyAnswer(in_doubt=in_doubt):
                state.is_key_in_doubt, state.task = in_doubt, None
                self._answer_caller(state)
            case Phase.ASKING_BUDGET, BudgetAnswer(granted=True):
                self._back_off(state)
            case Phase.ASKING_BUDGET, BudgetAnswer(granted=False):
                waits = state.plan.profile.when_refused == "wait"
                if waits and (moment := self._next_look(state, None)) is not None:
                    self._wait(state, Phase.WAITING_FOR_BUDGET, until=moment)
                elif not self._fall_back(state, Prospect()):
                    self._after_last_attempt(state, DenialReason.BUDGET_EMPTY)
            case Phase.WAITING_FOR_BUDGET, TimerFired():
                self._ask_budget(state)
            case Phase.ASKING_BUDGET, TimerFired():  # The store has not answered in time.
                self._after_last_attempt(state, DenialReason.DEADLINE)
            case Phase.BACKING_OFF | Phase.WAITING_FOR_CIRCUIT, TimerFired():
                self._start_attempt(state)

    # Attempts

    def _start_attempt(self, state: CallState, *, is_hop: bool = False) -> None:
        """A redirect hop continues the last attempt, and so keeps its number."""
        context, plan, history = self._context, state.plan, state.history
        targets = self.feedback.admit(state.ticket, plan)
        if not isinstance(targets, FeedbackTargets):
            return self._on_refusal(state, targets, is_hop=is_hop)
        number, hop, state.phase = len(history) + 1, 0, Phase.ATTEMPTING
        if is_hop:
            number, hop = history[-1].number, history[-1].hops + 1
        elif not state.is_counted:
            state.is_counted = True
            context.budget.note_call()
            if plan.profile.hedge is not None and not history:
                due = self._hedging.plan(state, plan.profile.hedge.extra_load)
                if due is not None:
                    self._wait(state, Phase.ATTEMPTING, until=due)
        if state.fallback is not None:
            state.patience = patience_of(state, context.now())
        in_doubt = state.outcome is Outcome.UNKNOWN and not plan.read_only
        ticket, generation, versions = state.ticket, state.generation, state.body_versions
        claim = None if ticket.once is None or plan.read_only else ticket.once.claim
        order = StartAttempt(
            ticket, number, hop, plan, generation, versions, in_doubt, state.patience, claim
        )
        return self._tracker.launch(state, order, targets, self._drain)

    def _on_report(self, state: CallState, reported: AttemptReported) -> None:
        if len(state.attempts) > 1:
            winner = self._hedging.on_report_while_hedged(state, reported)
            return None if winner is None else self._on_report(state, winner)
        report, state.body_versions = reported.report, reported.body_versions
        attempt, now = state.attempts[reported.number], reported.ended_at
        if not report.reached_engine:  # One of our own limits stopped it, or a hook did.
            assert report.failure is not None
            self.feedback.withdraw(state.attempts.pop(reported.number).targets)
            if attempt.order.is_hedge and state.deferred is not None:
                return self._decide(state, *state.deferred, now)
            return self._on_refusal(
                state, report.failure, report.stage, is_hop=attempt.order.hop > 0
            )
        return self._decide(state, attempt, self._tracker.record(state, reported), now)

    def _decide(
        self, state: CallState, attempt: AttemptState, assessment: Assessment, now: float
    ) -> None:
        report, plan, state.deferred = state.report, state.plan, None
        if assessment.next_hop is not None:
            return self._follow_redirect(state, assessment.next_hop)
        if assessment.decision is None:
            return self._after_last_attempt(state)
        if assessment.redirect_refusal is not None:
            state.report = replace(report, failure=assessment.redirect_refusal)
        state.retryable = is_retryable(report, plan, assessment.decision)
        state.throttled = bool(assessment.rule.cooldown)
        state.retry_at = assessment.delay and self._context.wall_clock() + assessment.delay
        return self._consider_retry(state, assessment, attempt.targets.circuits.open_until, now)

    def _hand_over_stream(self, state: CallState, attempt: AttemptState, report: Report) -> None:
        ticket, plan, now = state.ticket, state.plan, self._context.now()
        assert isinstance(report.value, StreamBody)
        state.phase, state.stream = Phase.STREAMING, report.value
        assessment = state.assess(attempt.order, report, self._context.wall_clock())
        self.feedback.record(attempt.targets, ticket, plan, report, assessment, now)
        elapsed, profile = now - ticket.submitted_at, ticket.call.profile
        summary = CallSummary(
            report, assessment.outcome, assessment.history, elapsed, served_by=profile
        )
        ticket.deliver(build_answer(ticket.call_id, ticket.call, plan, summary))

    def _follow_redirect(self, state: CallState, hop: Plan) -> None:
        context, ticket, before, state.plan = self._context, state.ticket, state.plan, hop
        if context.observers.present and (reply := state.report.reply) is not None:
            crossed = hop.request.origin != before.request.origin
            event = RedirectFollowed(*ticket.about, reply.status, crossed)
            context.observers.publish(event, state.variables)
        if hop.partition != before.partition:
            context.post(self._admission, Redirected(ticket.call_id, hop))
        self._start_attempt(state, is_hop=True)

    # Retries

    def _consider_retry(
        self, state: CallState, assessment: Assessment, open_until: float, now: float
    ) -> None:
        context, ticket = self._context, state.ticket
        situation = state.situation(now, self._drain is not None, open_until)
        failure = state.report.failure
        retry = schedule_retry(assessment, failure, state.plan, situation, context.random.random)
        prospect = Prospect()
        if isinstance(retry, PlannedRetry):
            state.waived += retry.is_waived
            prospect = Prospect(now + retry.delay, retry=retry)
        decision, may_retry = assessment.decision, prospect.retry is not None
        assert decision is not None
        moves = is_worth_moving(
            state.report, state.plan, decision, assessment.rule, may_retry=may_retry
        )
        if moves and self._fall_back(state, prospect):
            return None
        if not isinstance(retry, PlannedRetry):
            return self._after_last_attempt(state, retry)
        if ticket.answer.cancelled():
            return self._after_last_attempt(state)
        return self._retry(state, retry)

    def _retry(self, state: CallState, retry: PlannedRetry) -> None:
        state.retry = retry
        return self._ask_budget(state) if retry.spends_budget else self._back_off(state)

    def _next_look(self, state: CallState, wait: float | None) -> float | None:
        situation = state.situation(self._context.now(), self._drain is not None)
        return next_look(situation, state.plan, wait, self._context.random.random())

    def _ask_budget(self, state: CallState) -> None:
        self._wait(state, Phase.ASKING_BUDGET, until=state.ticket.deadline)
        self._questions.ask_budget(state.ticket.call_id)

    def _back_off(self, state: CallState) -> None:
        ticket, retry, number = state.ticket, state.retry, len(state.history) + 1
        assert retry is not None
        self._wait(state, Phase.BACKING_OFF, until=retry.start_at)
        log_retry(ticket, number, retry.reason, retry.delay)
        if ticket.probe is not None:
            ticket.probe.retry(number, retry.reason, retry.delay)
        if (observers := self._context.observers).present:
            event = RetryScheduled(*ticket.about, number, retry.reason, retry.delay)
            observers.publish(event, state.variables)

    def _wait(self, state: CallState, phase: Phase, *, until: float) -> None:
        if state.timer is None:
            fired = TimerFired(state.ticket.call_id)
            state.timer = Timer(self._context.timers, partial(self._context.post, self, fired))
        state.phase = phase
        state.timer.set(until)
        reason = WAITS.get(phase)
        if reason in _ANNOUNCED and reason is not state.announced:
            state.announced = reason
            self._context.observers.publish(
                CallWaiting(*state.ticket.about, reason), state.variables
            )

    def _on_refusal(
        self,
        state: CallState,
        failure: Failure,
        stage: Stage = Stage.ADMISSION,
        *,
        is_hop: bool = False,
    ) -> None:
        """The call's next attempt never reached the engine."""
        denial = OWN_LIMITS.get(failure.kind)
        state.note_refusal(failure, stage, is_hop, self._context.wall_clock())
        prospect, moment, now = Prospect(), None, self._context.now()
        if denial is DenialReason.CIRCUIT_OPEN and state.ticket.waits_for_circuit and not is_hop:
            if (moment := self._next_look(state, failure.delay)) is not None:
                prospect = Prospect(moment, not_before=moment)
        elif denial is DenialReason.RATE_LIMITED and state.patience < inf:
            prospect = Prospect(now + (failure.delay or 0.0))
        if concerns_one_profile(failure) and self._fall_back(state, prospect):
            return None
        if moment is not None:
            return self._wait(state, Phase.WAITING_FOR_CIRCUIT, until=moment)
        denial = (denial or DenialReason.STOPPED_BEFORE_SEND) if state.history else None
        return self._after_last_attempt(state, denial)

    # Asking the ledger, or about a key

    def _take_step(self, state: CallState, step: NextStep) -> None:
        """Do what a write with `once=` needs next."""
        if step is None or type(step) is Proceed:
            self._on_ledger_answer(state, step)
        elif type(step) is TakeClaim or type(step) is EndClaim:
            self._wait_for_answer(state, Phase.ASKING_LEDGER)
            self._questions.start_write(state.ticket, step)
        else:
            self._wait_for_answer(state, Phase.ASKING_LEDGER)
            self._questions.ask(state, step, LedgerAnswer)

    def _on_written(self, state: CallState, written: LedgerWritten) -> None:
        ticket = state.ticket
        assert ticket.once is not None
        step = ticket.once.after_write(ticket.call, ticket.plan, written.write, written.answer)
        self._take_step(state, step)

    def _wait_for_answer(self, state: CallState, phase: Phase) -> None:
        self._calls[state.ticket.call_id] = state  # One that admission refused is not there yet.
        ends = state.ticket.deadline
        if self._drain is not None:
            ends = min(ends, self._drain.deadline)
        if phase is Phase.ASKING_ABOUT_KEY:
            # A call that ran out of time in a queue must still not hide a doubt about its key.
            ends = max(ends, self._context.now() + _TIME_TO_ASK)
        self._wait(state, phase, until=ends)

    def _on_ledger_answer(self, state: CallState, proceed: Proceed | None) -> None:
        state.task = None
        if proceed is None:
            return self._answer_caller(state)
        if proceed.in_doubt or state.outcome is not Outcome.REJECTED:
            state.outcome = Outcome.UNKNOWN if proceed.in_doubt else Outcome.NOT_EXECUTED
        if proceed.profile != state.ticket.call.profile:
            moved = ticket_to(state, proceed.profile, self._context.now())
            return self._answer_caller(state) if moved is None else self._move(state, moved)
        state.plan, state.denial = proceed.plan, None
        state.retryable |= bool(state.history)  # The ledger says that it is safe to send again.
        return self._start_attempt(state) if state.fallback is None else self._resume(state)

    def _stop_asking(self, state: CallState, why: Failure) -> None:
        if state.report.failure is CANCELLED:  # It has nothing else to report.
            state.note_refusal(why, Stage.BEFORE_SEND, False, self._context.wall_clock())
        self._answer_caller(state)

    # Fallback

    def _fall_back(self, state: CallState, prospect: Prospect) -> bool:
        """Go on in the profile that can take the call soonest, even this one. False if none can."""
        is_closing = self._drain is not None and not self._drain.is_removal
        moved = None if is_closing else next_ticket(state, prospect, self._context.now())
        if moved is state.ticket:
            self._resume(state)
        elif moved is not None:
            self._move(state, moved)
        return moved is not None

    def _move(self, state: CallState, moved: Ticket) -> None:
        assert moved.fallback is not None
        self._let_go(state)
        self._context.observers.publish(
            CallMoved(*state.ticket.about, moved.call.profile), state.variables
        )
        moved.fallback.profiles[moved.fallback.position].accept(moved)

    def _resume(self, state: CallState) -> None:
        assert state.fallback is not None
        prospects, now = state.fallback.prospects, self._context.now()
        prospect = prospects[state.fallback.position] or Prospect()
        if prospect.retry is not None:
            self._retry(state, prospect.retry)
        elif prospect.not_before > now:
            self._wait(state, Phase.WAITING_FOR_CIRCUIT, until=prospect.not_before)
        elif most := pause_before_queueing(prospects, state.fallback.refusals, now):
            most = min(most, (state.ticket.deadline - now) / 2)
            self._wait(state, Phase.BACKING_OFF, until=now + most * self._context.random.random())
        else:
            self._start_attempt(state)

    # Ending

    def _let_go(self, state: CallState) -> None:
        context, call_id = self._context, state.ticket.call_id
        if state.timer is not None:
            state.timer.cancel()
        if state.task is not None:
            context.tasks.abandon(state.task)
        if self._calls.pop(call_id, None) is not None:
            context.post(self._admission, Released(call_id))
        context.generations.release(state.generation)

    def _after_last_attempt(self, state: CallState, denial: DenialReason | None = None) -> None:
        """No retry follows. The call ends, unless the ledger or the store must be asked first.

        With `once=`, a look-up may then show that the write is absent, and it is sent after all.
        """
        ticket, context, state.denial = state.ticket, self._context, denial
        may_wait = not (ticket.answer.cancelled() or self._is_stopped)
        if ticket.once is not None:
            if ticket.once.claim is not None and may_wait:
                summary = state.summary(context.now())
                return self._take_step(state, ticket.once.after_sending(ticket.plan, summary))
        elif context.journal is not None and may_wait and may_hide_a_doubt(state):
            self._wait_for_answer(state, Phase.ASKING_ABOUT_KEY)
            return self._questions.ask(state, context.key_doubts.ask_store(ticket), KeyAnswer)
        return self._answer_caller(state)

    def _answer_caller(self, state: CallState) -> None:
        self._let_go(state)
        answer_call(state, self._context)

    def _wind_down(self, message: Drain | Stop) -> None:
        self._drain = message if isinstance(message, Drain) else Drain(self._context.now())
        self._is_stopped |= isinstance(message, Stop)
        for state in list(self._calls.values()):
            if state.phase in _ASKING and self._is_stopped:
                self._stop_asking(state, SHUT_DOWN)
            elif state.phase in _ASKING:
                self._wait(
                    state, state.phase, until=min(state.ticket.deadline, self._drain.deadline)
                )
            elif not state.attempts:
                if not self._fall_back(state, Prospect()):
                    self._after_last_attempt(state, DenialReason.DRAINING)
            elif isinstance(message, Stop):
                self._tracker.tell(state, Abort(SHUT_DOWN))
            else:
                self._tracker.tell(state, message)
                if any(
                    number > 1 and not each.order.hop for number, each in state.attempts.items()
                ):
                    self._tracker.tell(state, Abort(CLOSED, only_if_unsent=True))

    def recover(self, message: Message) -> None:
        """A handler has raised. End that one call, with an outcome that is still true."""
        match message:
            case Refused(ticket):
                state: CallState | None = state_for(ticket)
            case Admitted(ticket):
                state = self._calls.get(ticket.call_id)
            case Reloaded() | Drain() | Stop():
                state = None
            case _:
                state = self._calls.get(message.call_id)
        if state is None:
            return
        stage = message.report.stage if isinstance(message, AttemptReported) else Stage.ADMISSION
        for reported in (message, state.winner):
            if isinstance(reported, AttemptReported) and (attempt := state.salvage(reported)):
                self.feedback.withdraw(attempt.targets)
        state.winner = None
        if state.attempts:
            self._tracker.tell(state, Abort(CRASHED))
        else:
            state.report, state.retryable = Report(stage, False, CRASHED), False
            self._answer_caller(state)
