"""What a submission does about the record that the ledger has for its id.

A request is sent in two cases only: the record is free, or the upstream will know its key. A doubt
becomes free only through a look-up that started `settle` after the last request could have left.
"""

from enum import Enum, auto
from math import inf
from typing import NamedTuple

from broker.rules.once.record import Seen, State, is_by_hand


class Step(Enum):
    CLAIM = auto()
    RELEASE = auto()
    """Its holder has gone without an intent, so it sent nothing."""
    CONFLICT = auto()
    RETURN = auto()
    WAIT = auto()
    REPLAY_KEY = auto()
    LOOK_UP = auto()
    STAY_IN_DOUBT = auto()


class Remedies(NamedTuple):
    """The ways to end a doubt, at the profile that received the write."""

    key_lifetime: float | None = None
    settle: float | None = None
    """None if there is no look-up."""


def next_step(seen: Seen, fingerprint: str, remedies: Remedies, *, may_replay: bool) -> Step:
    record = seen.record
    if record.state == "free":
        return Step.CLAIM
    if record.state == "claimed" and seen.lease_left <= 0:
        return Step.RELEASE
    if record.fingerprint != fingerprint:
        return Step.CONFLICT
    if record.state == "done":
        return Step.RETURN
    if seen.lease_left > 0:
        return Step.WAIT
    if may_replay and key_time_left(seen, remedies) > 0:
        return Step.REPLAY_KEY
    if remedies.settle is not None:
        return Step.LOOK_UP
    # Only its holder can end this doubt, and one that was merely stalled may yet report.
    may_report = record.is_held and seen.now < seen.at + record.deadline
    return Step.WAIT if may_report else Step.STAY_IN_DOUBT


def why_not_correct(copies: list[Seen], state: State) -> str | None:
    """Why a person may not change this finished write to `state`, or None if they may."""
    if any(seen.is_doubt for seen in copies):
        return "it is in doubt, so resolve it"
    if any(seen.record.is_open for seen in copies):
        return "a worker is sending it"
    if all(seen.record.state == state for seen in copies):
        return f"it is already recorded as {'executed' if state == 'done' else 'not executed'}"
    if state == "free":
        is_word = all(is_by_hand(seen.record.note) for seen in copies)
        return None if is_word else "the upstream has confirmed that it executed"
    # A refused resend since then says nothing about the request that was in doubt.
    is_word = any(is_by_hand(change.note) for seen in copies for change in seen.history())
    return None if is_word else "nobody resolved it: it is known not to have executed"


def usable_lifetime(lifetime: float | None) -> float:
    """A request must arrive, and not just leave, while the upstream knows its key."""
    return inf if lifetime is None else lifetime - min(lifetime / 10, 600.0)


def key_time_left(seen: Seen, remedies: Remedies) -> float:
    record = seen.record
    if not record.keyed or remedies.key_lifetime is None or record.first_sent_at is None:
        return 0.0
    return record.first_sent_at + usable_lifetime(remedies.key_lifetime) - seen.now


def time_to_settle(seen: Seen, settle: float) -> float:
    """Until a look-up may be believed when it says "absent". Ask before the look-up starts."""
    return seen.quiet_since + settle - seen.now


def lookup_backoff(failures: int) -> float:
    """The pause after that many look-ups in the background have had no answer."""
    return min(2.0 ** min(failures, 16), 900.0)
