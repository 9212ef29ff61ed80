"""Version 1 of a ledger's record, and how it changes.

    claimed <-> sending -> done
       |          |  '---> doubt -> done, free, or sending again under the same key
       '-> free <-'

`claimed` and `sending` are leases. Only `sending`, the intent, lets its holder write a request,
and only until the lease ends. Moments are seconds since the epoch on the ledger's clock. One that
is None stands for the moment of the write itself, which only the ledger knows.
"""

from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from broker.messages.redacted import Redacted

State = Literal["claimed", "sending", "doubt", "done", "free"]

MAX_TEXT = 1024
_MAX_HISTORY = 20

# Notes in an id's history.
FOUND = "a look-up found it"
NOT_FOUND = "a look-up found it absent"
NEVER_SENT = "it was never sent"
BY_HAND = "resolved"
CORRECTED = "corrected"
_LOST = "its worker stopped reporting"


class Change(Struct, frozen=True, array_like=True):
    """One line of an id's history."""

    at: float
    state: State
    call_id: str
    note: str | None = None


class Owner(Redacted, frozen=True, omit_defaults=True):
    """Whose write it is, so that any worker can look it up."""

    partition: str | None = None
    principal: str | None = None
    tenant: str | None = None
    origin: str | None = None
    needs_call: bool = False
    """The look-up's request takes something from the call, such as a header, that is not stored."""


class Record(Redacted, frozen=True, omit_defaults=True, gc=False):
    version: Literal[1]
    state: State
    id: str
    scope: str
    fingerprint: str
    profiles: tuple[str, ...]
    """It is stored under each, and listed under the first."""
    sent_to: str
    operation: str
    lookup_name: str
    method: str
    call_id: str
    reference: str | None = None
    """None if it is the id."""
    owner: Owner | None = None
    """Kept while the record is open, if it can be looked up."""
    keyed: bool = False
    own_key: bytes | None = None
    """Sealed. A key that is derived from the id is not stored."""
    key_number: int = 0
    """Goes into a derived key."""
    is_key_spent: bool = False
    """The upstream has stored a failure under the key, and would only repeat it."""
    was_declined: bool = False
    """The upstream may keep a record of that under the id."""
    lease: float = 0.0
    deadline: float = 0.0
    """Both in seconds after the write."""
    first_sent_at: float | None = None
    """No request left before this."""
    claimed_at: float | None = None
    ended_at: float | None = None
    """No request left after this."""
    is_lost: bool = False
    """Its holder never reported."""
    lookups: int = 0
    """By workers in the background, with no answer."""
    reply: bytes | None = None
    """Sealed."""
    note: str | None = None
    earlier: tuple[Change, ...] = ()
    key_lifetime: float | None = None
    """Its operation's own, in place of `idempotency.lifetime`."""

    _shown = ("state", "operation")

    @property
    def is_held(self) -> bool:
        return self.state in ("claimed", "sending")

    @property
    def is_open(self) -> bool:
        return self.state not in ("done", "free")

    @property
    def reference_or_id(self) -> str:
        return self.id if self.reference is None else self.reference

    @property
    def keys(self) -> list[str]:
        return [f"{self.scope}:{profile}" for profile in self.profiles]

    @property
    def group(self) -> str:
        return group_of(self.profiles[0], self.lookup_name)


def group_of(profile: str, lookup_name: str) -> str:
    """Open records are counted, and found when they are due, by this."""
    return f"{profile}:{lookup_name}"


class Seen(Struct, frozen=True, gc=False):
    """A record as the ledger had it at `now`, with its moments filled in."""

    record: Record
    key: str
    stamp: str
    """Names this one write, so that another can replace exactly it."""
    at: float
    now: float

    def is_by(self, owner: str) -> bool:
        return self.stamp.partition(" ")[0] == owner

    @property
    def lease_left(self) -> float:
        return self.at + self.record.lease - self.now if self.record.is_held else 0.0

    @property
    def quiet_since(self) -> float:
        """Every request had left by then."""
        return self.record.ended_at or self.at + self.record.lease

    @property
    def is_doubt(self) -> bool:
        state = self.record.state
        return state == "doubt" or (state == "sending" and self.lease_left <= 0)

    def history(self) -> tuple[Change, ...]:
        record = self.record
        changes = [*record.earlier]
        if record.claimed_at:
            changes.append(Change(record.claimed_at, "claimed", record.call_id))
        if not record.is_held:
            changes.append(Change(self.quiet_since, record.state, record.call_id, record.note))
        elif self.is_doubt:
            changes.append(Change(self.quiet_since, "doubt", record.call_id, _LOST))
        return tuple(changes[-_MAX_HISTORY:])


encode = msgspec.json.encode
decode = msgspec.json.Decoder(Record).decode


def dated(record: Record, at: float) -> Record:
    """The record that was written at `at`."""
    return replace(
        record,
        first_sent_at=record.first_sent_at or at,
        claimed_at=at if record.claimed_at is None else record.claimed_at,
        ended_at=None if record.is_held else record.ended_at or at,
    )


def ended(record: Record, state: State, note: str | None, reply: bytes | None = None) -> Record:
    """By its holder."""
    owner, key = (record.owner, record.own_key) if state == "doubt" else (None, None)
    return replace(
        record,
        state=state,
        lease=0.0,
        deadline=0.0,
        owner=owner,
        own_key=key,
        note=note,
        reply=reply,
    )


def resolved(seen: Seen, state: State, note: str | None, reply: bytes | None = None) -> Record:
    """By anyone else, who has found out what became of the write."""
    # The claim is in the history now, and a moment of 0 keeps it from being listed twice.
    record = replace(seen.record, earlier=seen.history(), claimed_at=0.0, ended_at=None)
    return ended(record, state, note, reply)


def following(record: Record, free: Seen) -> Record:
    """A new claim on an id that has been tried before."""
    before = free.record
    return replace(
        record,
        earlier=free.history(),
        key_number=before.key_number + before.is_key_spent,
        was_declined=before.was_declined,
    )


def as_doubt(seen: Seen) -> Record:
    """The same doubt, in a form that does not depend on when it is written."""
    if not seen.record.is_held:
        return seen.record
    return replace(ended(seen.record, "doubt", _LOST), ended_at=seen.quiet_since, is_lost=True)


def is_by_hand(note: str | None) -> bool:
    """Whether the state with this note rests on a person's word alone."""
    return (note or "").partition(":")[0] in (BY_HAND, CORRECTED)


def bounded(text: str | None) -> str | None:
    """A user's text, cut short, and with lone surrogates spelled out so that it encodes."""
    return text and text[:MAX_TEXT].encode(errors="backslashreplace").decode()[:MAX_TEXT]
