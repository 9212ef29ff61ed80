"""Reads the audit and the ledger from any process, and clears the doubts that are reconciled.

A write with `once=` is in doubt in the ledger, and any other on the audit's list. Never in both.
"""

import asyncio
import logging
import re
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from math import inf, isnan
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol, Self
from uuid import UUID

import msgspec
from msgspec import Struct

from broker.actors.once.resolver import LookupResult, end_doubt
from broker.audit.doubts import Doubt, DoubtReason, History, LookedUp, call_of, doubt_of, history_of
from broker.audit.envelope import AuditedCall, Entry, Resolved
from broker.audit.ledger_reader import LedgerReader, WriteFilter
from broker.config.loading import load_file, load_mapping
from broker.config.schema.profiles import Settings
from broker.config.schema.values import MAX_SECONDS
from broker.messages.errors import ConfigurationError
from broker.messages.freeze import freeze_key
from broker.rules.once.decide import why_not_correct
from broker.rules.once.record import BY_HAND, CORRECTED, Seen, State, bounded, resolved
from broker.store.errors import Incompatible, StoreFault

if TYPE_CHECKING:
    from broker.actors.once.service import OnceService
    from broker.store.redis.audit import AuditStream

START = "0-0"
Id = str | UUID | int

_POSITION = re.compile(r"[0-9]{1,19}-[0-9]{1,19}")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_MAX_COUNT = 10_000
_BLOCK_SECONDS = 2.0
_LOOKUPS_AT_ONCE = 8
_CALLS_NAMED = 5
_BY_CALL = "a call's id as --call-id or call_id="

_log = logging.getLogger("broker")


class Record(Struct, frozen=True):
    position: str
    """Pass it as `after=` to resume."""
    entry: Entry | None
    """None if this version of the library cannot read it."""
    raw: bytes


class _Running(Protocol):
    @property
    def once(self) -> "OnceService | None": ...


class _Broker(Protocol):
    """`Broker`, which is in a layer above this one."""

    def _on_this_loop(self) -> _Running: ...


def _records(items: Iterable[tuple[bytes, bytes]]) -> list[Record]:
    return [Record(position.decode(), _decode(raw), raw) for position, raw in items]


def _open_write(raw: bytes) -> tuple[AuditedCall, datetime]:
    entry = _decode(raw)
    # Skipping it would pass off a short list of doubts as the whole.
    if entry is None or entry.call is None:
        raise Incompatible("an open write is in a format that this version cannot read")
    return entry.call, entry.at


def _decode(raw: bytes) -> Entry | None:
    try:
        return msgspec.json.decode(raw, type=Entry)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


class AuditLog:
    """The audit and the ledger of one configuration. A failure raises `StoreUnavailableError`."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._ledger = settings, LedgerReader(settings)
        self._stream: AuditStream | None = None
        if settings.store is not None:
            # redis-py is slow to import, and a single process does without it.
            from broker.store.redis import audit

            self._stream = audit.AuditStream(settings.store)

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        """It reads only `[store]` and `[once]`, and so needs no upstream's secrets."""
        return cls(load_file(path, stores_only=True))

    @classmethod
    def from_dict(cls, configuration: Mapping[str, Any]) -> Self:
        return cls(load_mapping(configuration, stores_only=True))

    async def unknown(
        self, *, profile: str | None = None, reference: Id | None = None
    ) -> list[Doubt]:
        """The writes in doubt, oldest first."""
        only = WriteFilter(profile)
        wanted = None if reference is None else bounded(freeze_key(reference, "reference"))
        with _public_errors():
            doubts = await self._listed(only)
            doubts += map(doubt_of, await self._ledger.doubts(only))
        chosen = (doubt for doubt in doubts if wanted in (None, doubt.call.reference))
        return sorted(chosen, key=lambda doubt: doubt.at)

    async def resolve(
        self,
        call_id: Id,
        *,
        executed: bool,
        note: str | None = None,
        profile: str | None = None,
        operation: str | None = None,
    ) -> bool:
        """Record what became of a write in doubt, and clear it. False if it is not in doubt.

        It takes a call's id or a `once=` id, and raises `ValueError` if that names several doubts.
        """
        name, only = freeze_key(call_id, "call_id"), WriteFilter(profile, operation)
        field, stream = name.encode(errors="backslashreplace"), self._stream
        with _public_errors():
            if stream is not None and (raw := await stream.open_entry(field)) is not None:
                call, _ = _open_write(raw)
                entry = msgspec.json.encode(_resolved_entry(call, executed, note))
                return only.matches_call(call) and await stream.resolve(field, call.profile, entry)
            if not (doubts := await self._ledger.doubts_named(name, only)):
                return False
            if len(doubts) > 1:
                raise _several(doubts, "writes in doubt", "one's call id")
            state: State = "done" if executed else "free"
            why = bounded(f"{BY_HAND}: {note}" if note else BY_HAND)
            owner = secrets.token_hex(8)
            seen = await end_doubt(self._ledger.records, doubts[0], state, why, owner)
            if seen.is_by(owner):
                await self._append_resolved(seen, note)
            return seen.is_by(owner)

    async def correct(
        self,
        once: Id,
        *,
        executed: bool,
        note: str | None = None,
        profile: str | None = None,
        operation: str | None = None,
        call_id: str | None = None,
    ) -> AuditedCall:
        """Reverse a mistaken `resolve` of a `once=` id, and give the call that was changed.

        Raises `ValueError`, with the reason, if the id does not name one write that can be.
        """
        name, only = freeze_key(once, "once"), WriteFilter(profile, operation)
        state: State = "done" if executed else "free"
        why = bounded(f"{CORRECTED}: {note}" if note else CORRECTED)
        with _public_errors():
            writes = await self._ledger.copies_of_writes(name, only)
            writes = [copies for copies in writes if call_id in (None, copies[0].record.call_id)]
            if not writes:
                raise ValueError(
                    f"the ledger has no such write; give its once= id, and if needed {_BY_CALL}"
                )
            # Even if only one could be changed: the operator may have meant another tenant's.
            if len(writes) > 1:
                raise _several([copies[0] for copies in writes], "writes", _BY_CALL)
            if problem := why_not_correct(writes[0], state):
                raise ValueError(problem)
            # Copies with one stamp were written together, and are replaced together.
            wrong = {seen.stamp: seen for seen in writes[0] if seen.record.state != state}
            for seen in wrong.values():
                owner = secrets.token_hex(8)
                seen = await self._ledger.records.replace(seen, resolved(seen, state, why), owner)
                if not seen.is_by(owner):
                    raise ValueError("it changed meanwhile; read its history again")
            await self._append_resolved(seen, note)
            return call_of(seen.record)

    async def history(
        self, once: Id, *, profile: str | None = None, operation: str | None = None
    ) -> list[History]:
        """What the ledger knows of each write with this `once=` id, or of this call in doubt."""
        name, only = freeze_key(once, "once"), WriteFilter(profile, operation)
        with _public_errors():
            writes = await self._ledger.writes(name, only)
            return list(map(history_of, writes or await self._ledger.doubts_named(name, only)))

    async def look_up(
        self, broker: _Broker, *ids: Id, profile: str | None = None, operation: str | None = None
    ) -> list[LookedUp]:
        """Ask the upstreams about these doubts, or all, and resolve those that get an answer.

        The broker brings the credentials, limits and `lookups=`. No write is sent.
        """
        names, only = {freeze_key(each, "ids") for each in ids}, WriteFilter(profile, operation)
        with _public_errors():
            results = [
                LookedUp(doubt, LookupResult.NO_LOOKUP)
                for doubt in await self._listed(only)
                if not names or doubt.call.id in names
            ]
            doubts = [
                seen
                for seen in await self._ledger.doubts(only)
                if not names or names & {seen.record.id, seen.record.call_id}
            ]
            service = broker._on_this_loop().once
            for start in range(0, len(doubts), _LOOKUPS_AT_ONCE):
                some = doubts[start : start + _LOOKUPS_AT_ONCE]
                asking = (self._look_up(service, seen) for seen in some)
                for answer in await asyncio.gather(*asking, return_exceptions=True):
                    if isinstance(answer, BaseException):
                        raise answer
                    results.append(answer)
        return sorted(results, key=lambda each: each.doubt.at)

    async def latest(self, count: int = 10) -> list[Record]:
        """The newest entries, oldest first."""
        with _public_errors():
            return _records(await self._require_stream().latest(_count(count)))

    async def read(self, *, after: str = START, count: int = 100, wait: float = 0) -> list[Record]:
        """The entries after a position. If there are none, waits up to `wait` seconds for one."""
        if not _POSITION.fullmatch(after):
            raise ValueError("a position is two numbers and a dash, such as 1700000000000-0")
        next_block = _blocks(wait)
        with _public_errors():
            while True:
                block = next_block()
                items = await self._require_stream().after(after.encode(), _count(count), block)
                if items or not block:
                    return _records(items)

    async def follow(self, *, after: str = START) -> AsyncIterator[Record]:
        """Every entry after a position, without end."""
        while True:
            for record in await self.read(after=after, wait=inf):
                after = record.position
                yield record

    def consumer(self, group: str, name: str, *, abandoned_after: float = 60) -> "Consumer":
        """A member of a group that shares the entries out. A new group starts at the oldest."""
        if not (_NAME.fullmatch(group) and _NAME.fullmatch(name)):
            raise ValueError("a group or consumer is named by up to 128 of A-Z, a-z, 0-9, ., -, _")
        if not abandoned_after > 0:
            raise ValueError("abandoned_after is a number of seconds above zero")
        return Consumer(self._require_stream(), group, name, min(abandoned_after, MAX_SECONDS))

    async def close(self) -> None:
        try:
            await self._ledger.aclose()
        finally:
            if self._stream is not None:
                await self._stream.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _unopened(self) -> Self:
        """One like this, with connections of its own, for another event loop."""
        fresh = type(self)(self._settings)
        fresh._ledger.keys_by_call = self._ledger.keys_by_call
        return fresh

    def _require_stream(self) -> "AuditStream":
        if self._stream is None:
            raise ConfigurationError.unsent(
                "store: the audit's stream is kept in Redis; add a [store] with a url. "
                "With once.file alone, doubts can be listed, shown, looked up and resolved"
            )
        return self._stream

    async def _listed(self, only: WriteFilter) -> list[Doubt]:
        """The doubts about writes without `once=`."""
        doubts = {}  # Each call once.
        for reason, raw in () if self._stream is None else await self._stream.doubts():
            call, at = _open_write(raw)
            doubts[call.id] = Doubt(call, DoubtReason(reason.decode()), at)
        return [doubt for doubt in doubts.values() if only.matches_call(doubt.call)]

    async def _look_up(self, service: "OnceService | None", listed: Seen) -> LookedUp:
        # Read again: `settle` may have passed while the others were looked up.
        if service is None or (seen := await service.records.read(listed.key)) is None:
            raise ConfigurationError.unsent(
                "the broker's ledger does not have this doubt; give both the same configuration"
            )
        answer = await service.resolver.look_up(seen)
        if answer.is_stored:
            await self._append_resolved(answer.seen, answer.seen.record.note)
        return LookedUp(doubt_of(listed), answer.result, answer.settles_in)

    async def _append_resolved(self, seen: Seen, note: str | None) -> None:
        if self._stream is None:
            return
        from broker.audit.outbox import LEASE
        from broker.store.redis.audit import Change

        entry = _resolved_entry(call_of(seen.record), seen.record.state == "done", note)
        change = Change(
            1, "none", False, "", 0.0, msgspec.json.encode(entry).decode(), seen.record.sent_to
        )
        try:
            # As a worker with one entry. A shorter lease would also end those of the others.
            await self._stream.append(entry.source, LEASE, [change])
        except StoreFault as fault:  # The ledger has changed, so the caller must not hear "failed".
            detail = fault.failure.detail
            _log.warning("A doubt was resolved, but the stream may lack its entry: %s", detail)


class Consumer:
    """Is given an entry again and again, also after a restart, until it acknowledges it."""

    def __init__(
        self, stream: "AuditStream", group: str, name: str, abandoned_after: float
    ) -> None:
        self._stream = stream
        self._group = group
        self._name = name
        self._abandoned_after = abandoned_after

    async def read(self, *, count: int = 100, wait: float = 0) -> list[Record]:
        """Its unacknowledged entries; else those that others abandoned; else new ones."""
        next_block = _blocks(wait)
        with _public_errors():
            while True:
                last, items = await self._stream.deliver(
                    self._group, self._name, _count(count), self._abandoned_after
                )
                if items or not (block := next_block()):
                    return _records(items)
                await self._stream.after(last, 1, block)

    async def acknowledge(self, records: Iterable[Record]) -> None:
        if positions := [record.position for record in records]:
            with _public_errors():
                await self._stream.acknowledge(self._group, positions)


def _resolved_entry(call: AuditedCall, executed: bool, note: str | None) -> Entry:
    source, payload = secrets.token_hex(6), Resolved(bool(executed), bounded(note))
    return Entry(1, f"{source}.1", datetime.now(UTC), source, call, payload)


def _several(writes: list[Seen], kind: str, by_call: str) -> ValueError:
    calls = [call_of(seen.record) for seen in writes[:_CALLS_NAMED]]
    named = ", ".join(f"{call.id} ({call.profile} {call.operation})" for call in calls)
    return ValueError(
        f"{len(writes)} {kind} have this id; "
        f"give a profile, an operation or {by_call}, such as: {named}"
    )


def _blocks(wait: float) -> Callable[[], float]:
    """Gives out a wait in short blocks, then 0. One long block would hide a silent Redis."""
    if isnan(wait):
        raise ValueError("wait is a number of seconds")
    clock = asyncio.get_running_loop().time
    ends = clock() + wait
    return lambda: min(max(ends - clock(), 0.0), _BLOCK_SECONDS)


def _count(count: int) -> int:
    if not 1 <= count <= _MAX_COUNT:
        raise ValueError(f"a count is from 1 to {_MAX_COUNT}")
    return count


@contextmanager
def _public_errors() -> Iterator[None]:
    try:
        yield
    except StoreFault as fault:
        raise fault.as_error() from None
