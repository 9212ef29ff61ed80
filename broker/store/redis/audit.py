"""The audit's keys in Redis. Entries are opaque here. Every method may raise a `StoreFault`."""

import asyncio
from collections.abc import Sequence
from typing import Literal

import msgspec

from broker.config.schema.store import StoreSettings
from broker.store.redis.client.clients import Connect
from broker.store.redis.client.commands import Argument
from broker.store.redis.client.connection import RedisConnection
from broker.store.redis.scripts import expect, load_script, milliseconds, pack

Effect = Literal["open", "doubt", "close", "none"]
Item = tuple[bytes, bytes]
"""A position in the stream, and the entry there."""

_Items = list[tuple[bytes, dict[bytes, bytes]]]


_APPEND, _DOUBTS, _RESOLVE, _GROUP = (
    load_script("audit_prelude", f"audit_{name}")
    for name in ("append", "doubts", "resolve", "group")
)


class KeyChange(msgspec.Struct, array_like=True, gc=False):
    """To the calls that are open or in doubt under one idempotency key."""

    digest: str
    action: Literal["add", "remove", "executed", "refused", "ask"]


class Change(msgspec.Struct, array_like=True, gc=False):
    """An entry for the stream, and what it does to the open writes."""

    number: int
    effect: Effect
    required: bool
    call_id: str
    due: float
    """When an open write becomes overdue, on the event loop's clock."""
    entry: str
    profile: str = ""
    key: KeyChange | None = None


class AuditStream:
    def __init__(self, settings: StoreSettings, connect: Connect | None = None) -> None:
        self._redis = redis = RedisConnection(settings, "audit", connect)
        self.reach, self.ready, self.close = redis.reach, redis.ready, redis.close
        self._max_entries = settings.audit_max_entries
        self._stream, self._open = redis.key("stream"), redis.key("open")
        self._keys = [self._stream, self._open, redis.key("workers")]

    async def append(
        self, worker: str, lease: float, changes: Sequence[Change], *, durable: bool = True
    ) -> set[int]:
        """Safe to repeat. Returns the numbers of the changes that found their profile's list full,
        or that asked about a key which is in doubt."""
        profiles = list({change.profile for change in changes})
        keys = [*self._keys, self._redis.key("applied", worker), *map(self._index, profiles)]
        keys += [self._redis.key("key", each.key.digest) for each in changes if each.key]
        batch = pack(changes), pack(profiles), repr(asyncio.get_running_loop().time())
        arguments: list[Argument] = [worker, milliseconds(lease), self._max_entries, *batch]
        reply = await self._redis.run(_APPEND, keys, *arguments, durable=durable and bool(changes))
        return expect(reply, set[int])

    def _index(self, profile: str) -> str:
        return self._redis.key("open", profile)

    async def doubts(self) -> list[tuple[bytes, bytes]]:
        """Each one's reason and entry. A scan can give one twice."""
        cursor, found = b"0", []
        while True:
            reply = await self._redis.run(_DOUBTS, self._keys, cursor)
            cursor, page = expect(reply, tuple[bytes, list[tuple[bytes, bytes]]])
            found += page
            if cursor == b"0":
                return found

    async def open_entry(self, call_id: bytes) -> bytes | None:
        reply = await self._redis.command("HGET", self._open, call_id)
        return None if reply is None else expect(reply, bytes).split(b" ", 2)[-1]

    async def resolve(self, call_id: bytes, profile: str, entry: bytes) -> bool:
        keys = [*self._keys, self._index(profile)]
        reply = await self._redis.run(
            _RESOLVE, keys, call_id, entry, self._max_entries, durable=True
        )
        return expect(reply, int) == 1

    async def latest(self, count: int) -> list[Item]:
        reply = await self._redis.command("XREVRANGE", self._stream, "+", "-", "COUNT", count)
        return _items(expect(reply, _Items))[::-1]

    async def after(self, position: bytes, count: int, wait: float) -> list[Item]:
        block: list[Argument] = ["BLOCK", milliseconds(wait)] if wait > 0 else []
        read: list[Argument] = ["XREAD", "COUNT", count, *block, "STREAMS", self._stream, position]
        reply = await self._redis.command(*read, blocks_for=wait)
        streams = expect(reply or [], list[tuple[bytes, _Items]])
        return [item for _, items in streams for item in _items(items)]

    async def deliver(
        self, group: str, consumer: str, count: int, abandoned_after: float
    ) -> tuple[bytes, list[Item]]:
        """The stream's last position, and the consumer's next entries."""
        arguments = group, consumer, count, milliseconds(abandoned_after)
        reply = await self._redis.run(_GROUP, self._keys, *arguments)
        return expect(reply, tuple[bytes, list[Item]])

    async def acknowledge(self, group: str, positions: Sequence[str]) -> None:
        await self._redis.command("XACK", self._stream, group, *positions)


def _items(items: _Items) -> list[Item]:
    return [(position, fields.get(b"entry", b"")) for position, fields in items]
