"""The ledger of `once=`, for an operator. Each coroutine may raise a `StoreFault`."""

import asyncio
from typing import Literal, NamedTuple

from msgspec import Struct

from broker.audit.envelope import AuditedCall
from broker.config.schema.once import OnceSettings
from broker.config.schema.profiles import Settings
from broker.messages.errors import ConfigurationError
from broker.rules.once.identity import id_prefix
from broker.rules.once.record import Record, Seen
from broker.store.errors import Unavailable
from broker.store.ledger.factory import ledger_factory
from broker.store.ledger.records import Records, as_seen


class LedgerStatus(Struct, frozen=True):
    ledger: Literal["redis", "sqlite"]
    open: int
    """Writes that are under way or in doubt."""
    doubts: int
    warnings: list[str]


class WriteFilter(NamedTuple):
    """Which writes are meant. None stands for any."""

    profile: str | None = None
    operation: str | None = None

    def matches_call(self, call: AuditedCall) -> bool:
        return self.profile in (None, call.profile) and self.operation in (None, call.operation)

    def matches_record(self, record: Record) -> bool:
        """A write that fell back belongs to both of its profiles."""
        profiles = (None, record.sent_to, *record.profiles)
        return self.profile in profiles and self.operation in (None, record.operation)


class LedgerReader:
    def __init__(self, settings: Settings) -> None:
        if (open_ledger := ledger_factory(settings.once, settings.store)) is None:
            raise ConfigurationError.unsent(
                "store: nothing records writes; add a [store] with a url, or [once] with a file"
            )
        once = settings.once or OnceSettings()
        self._file, self._ledger = once.file, open_ledger()
        self.records = Records(self._ledger, once.keep)
        self.keys_by_call: dict[str, str] = {}
        """Of the last listing. Without it, resolving each doubt in turn would list them all."""

    async def doubts(self, only: WriteFilter) -> list[Seen]:
        doubts = [seen for seen in await self._open_records() if seen.is_doubt]
        self.keys_by_call.clear()
        self.keys_by_call.update({seen.record.call_id: seen.key for seen in doubts})
        return [seen for seen in doubts if only.matches_record(seen.record)]

    async def doubts_named(self, name: str, only: WriteFilter) -> list[Seen]:
        """A call's id goes before a `once=` id, so that it always names a single doubt."""
        if (key := self.keys_by_call.get(name)) is not None:
            await self._check_file()
            seen = await self.records.read(key)
            if seen is not None and seen.record.call_id == name:
                return [seen] if seen.is_doubt and only.matches_record(seen.record) else []
        doubts = await self.doubts(only)
        by_call = [seen for seen in doubts if seen.record.call_id == name]
        return by_call or [seen for seen in doubts if seen.record.id == name]

    async def writes(self, once: str, only: WriteFilter) -> list[Seen]:
        """Each write once, although one that fell back is stored under two profiles."""
        return [copies[-1] for copies in await self.copies_of_writes(once, only)]

    async def copies_of_writes(self, once: str, only: WriteFilter) -> list[list[Seen]]:
        """For each write, its record under each profile, oldest first."""
        await self._check_file()
        found = map(as_seen, await self._ledger.find(id_prefix(once)))
        copies: dict[tuple[str, str], list[Seen]] = {}
        for seen in sorted(found, key=lambda seen: seen.at):
            if seen.record.id == once:
                copies.setdefault((seen.record.scope, seen.record.call_id), []).append(seen)
        return [
            write
            for write in copies.values()
            if any(only.matches_record(seen.record) for seen in write)
        ]

    async def status(self) -> LedgerStatus:
        records = await self._open_records()
        doubts = sum(seen.is_doubt for seen in records)
        kind: Literal["redis", "sqlite"] = "redis" if self._file is None else "sqlite"
        return LedgerStatus(kind, len(records), doubts, await self._ledger.risks())

    async def _open_records(self) -> list[Seen]:
        await self._check_file()
        # One that cannot be read raises. Skipping it would pass off a short list as the whole.
        records = map(as_seen, await self._ledger.open_records())
        return [seen for seen in records if seen.record.is_open]

    async def _check_file(self) -> None:
        """SQLite would create it, and a wrong path would then look like a ledger with no doubts."""
        if self._file is not None and not await asyncio.to_thread(self._file.exists):
            raise Unavailable(
                f"once.file does not exist: {self._file}; "
                "either the path is wrong, or no broker has used it yet"
            )

    async def aclose(self) -> None:
        await self.records.close()
