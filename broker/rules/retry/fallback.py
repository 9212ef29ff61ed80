"""Whether a call may move to another profile, and which one should take it.

A call tries its profiles in order, and stays with one only if that can send it almost at once.
When all have been tried, it goes to the one that can take it soonest. So a pool of keys shares a
backlog evenly, and a profile that has failed is not tried again before its own retry would be.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from math import inf
from urllib.parse import parse_qsl

from msgspec import Struct

from broker.config.schema.auth import ApiKeyAuth
from broker.config.schema.profiles import Policy, Profile, Rule
from broker.config.schema.values import BaseUrl
from broker.messages.call import Call
from broker.messages.evidence import Report
from broker.messages.failure import Failure, FailureKind
from broker.messages.origin import split_url
from broker.messages.vocabulary import Idempotency, Outcome, RetryReason
from broker.rules.request.plan import Plan
from broker.rules.retry.decide import Decision, is_retryable
from broker.rules.retry.policy_rules import NO_RULE
from broker.rules.retry.schedule import PlannedRetry

_SOON = 0.1
_NAMES_A_SECRET = re.compile("auth|key|password|secret|signature|token", re.IGNORECASE)
_MENDED_IN_PLACE = frozenset({RetryReason.UNPROCESSED, RetryReason.CREDENTIALS_RENEWED})
_ONE_PROFILES_TROUBLE = frozenset(
    {
        FailureKind.CIRCUIT_OPEN,
        FailureKind.RATE_LIMITED,
        FailureKind.BULKHEAD_FULL,
        FailureKind.OVERLOADED,
        FailureKind.AUTHENTICATION,
        FailureKind.CLOSED,
    }
)


class Prospect(Struct, frozen=True):
    """What a call can expect of a profile that it has tried."""

    ready_at: float = inf
    not_before: float = 0.0
    """Until then it would only be refused again. Otherwise it can queue there."""
    retry: PlannedRetry | None = None
    """Its backoff and its budget are still owed."""
    attempts: int = 0
    """Those that count towards that profile's `retry.max_attempts`."""


def chain(first: str, find: Callable[[str], Policy | None]) -> dict[str, Profile]:
    """A profile and its fallbacks, each followed by its own."""
    profiles, pending = dict[str, Profile](), [first]
    while pending:
        if (name := pending.pop()) not in profiles and isinstance(profile := find(name), Profile):
            profiles[name] = profile
            pending += reversed(profile.fallback)
    return profiles


def may_move(plan: Plan, outcome: Outcome) -> bool:
    """It must hold for the plan that a call leaves, and for the one that it would get."""
    if plan.hops or plan.is_body_consumed:
        return False
    if plan.read_only or (plan.idempotency is Idempotency.CONTRACT_IDEMPOTENT and not plan.keyed):
        return True
    # A key means nothing to another account, and the caller may have used this one here before.
    return outcome in (Outcome.NOT_EXECUTED, Outcome.REJECTED) and not plan.own_key


def is_worth_moving(
    report: Report, plan: Plan, decision: Decision, rule: Rule = NO_RULE, *, may_retry: bool
) -> bool:
    """After an attempt has failed: whether another profile could fare better."""
    if plan.profile.retry.max_attempts == 1 or (may_retry and decision in _MENDED_IN_PLACE):
        return False
    if rule.fallback is not None:
        return rule.fallback
    is_bad_certificate = (
        report.failure is not None and report.failure.kind is FailureKind.TLS_REJECTED
    )
    return is_bad_certificate or is_retryable(report, plan, decision)


def concerns_one_profile(refusal: Failure) -> bool:
    return refusal.kind in _ONE_PROFILES_TROUBLE


def choose(prospects: Sequence[Prospect | None]) -> int | None:
    """The position to go on with, if any. A profile that has not been tried has no prospect."""
    ready_at, position = min((_ready_at(each), at) for at, each in enumerate(prospects))
    return position if ready_at < inf else None


def pause_before_queueing(prospects: Sequence[Prospect | None], refusals: int, now: float) -> float:
    """The most to pause for, at random, after every other round of refusals.

    The calls of a burst would otherwise all see the same queues, and all join the same one.
    """
    is_due = refusals % (2 * len(prospects)) == len(prospects)
    return max(0.0, min(map(_ready_at, prospects)) - now) / 2 if is_due else 0.0


def patience(
    prospects: Sequence[Prospect | None], position: int, refusals: int, now: float
) -> float:
    """How long to queue at `position` before another profile is the better choice.

    The margin doubles with each round of refusals, so that a call cannot go to and fro for long.
    """
    elsewhere = min(_ready_at(each) for at, each in enumerate(prospects) if at != position)
    return max(0.0, elsewhere - now) + _SOON * 2.0 ** min(refusals // len(prospects), 32)


def _ready_at(prospect: Prospect | None) -> float:
    return -inf if prospect is None else prospect.ready_at


def has_own_credentials(call: Call[object], plan: Plan) -> bool:
    """They are for one origin. An adapter passes its library's usual ones as a signer."""
    query = parse_qsl(plan.request.target.partition("?")[2])
    names = (name for name, _ in (*call.headers, *query))
    return call.signer is not None or any(map(_NAMES_A_SECRET.search, names))


def key_parameters(profiles: Iterable[Profile]) -> frozenset[str]:
    """A link may echo the API key of the profile that was given it."""
    auths = (each.auth for each in profiles)
    return frozenset(each.query for each in auths if isinstance(each, ApiKeyAuth) and each.query)


def rebased(url: str, bases: Iterable[BaseUrl], new_base: BaseUrl) -> str:
    """A URL under one of `bases`, as the same place under `new_base`. Any other is unchanged."""
    origin, rest = split_url(url)
    for base in sorted(bases, key=lambda each: -len(each.path)):
        tail = rest.removeprefix(prefix := base.path.rstrip("/"))
        if base.origin == origin and rest.startswith(prefix) and tail[:1] in ("", "/", "?"):
            return new_base.origin.url(new_base.path.rstrip("/") + tail)
    return url
