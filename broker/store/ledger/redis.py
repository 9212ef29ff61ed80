"""The ledger that a fleet shares. `once_write.lua` describes its keys."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from broker.config.schema.once import OnceSettings
from broker.config.schema.store import StoreSettings
from broker.store.errors import Incompatible, StoreFault
from broker.store.ledger.protocol import UNREADABLE, LedgerFull, Stored, Write, Written
from broker.store.redis.client.clients import Connect
from broker.store.redis.client.commands import Argument
from broker.store.redis.client.connection import RedisConnection
from broker.store.redis.scripts import expect, load_script, pack

_WRITE, _READ, _DUE = (load_script(f"once_{name}") for name in ("write", "read", "due"))
# Both keep one script well within store.timeout, even if the stored replies are large.
_BYTES_AT_ONCE = 2**21
_KEYS_AT_ONCE = 100

EVICTS = "Redis may evict records, as it has a maxmemory; set maxmemory-policy to noeviction"
NOT_PERSISTENT = "a restart of Redis would lose recent records; set appendonly to yes"
NOT_SYNCED = "a crash of Redis's host would lose recent records; set appendfsync to always"
UNCHECKED = "Redis's persistence and eviction settings cannot be read; permit +info"


class RedisLedger:
    is_remote = True

    def __init__(
        self, store: StoreSettings, settings: OnceSettings, connect: Connect | None = None
    ) -> None:
        self._redis = redis = RedisConnection(store, "once", connect)
        self.reach, self.close = redis.reach, redis.close
        self._max_open = settings.max_open
        self._groups, self._records = redis.key("groups"), redis.key("id", "")

    def _index(self, group: str) -> str:
        return self._redis.key("open", group)

    async def write(self, writes: list[Write]) -> Sequence[Written]:
        results: list[Written] = []
        for part in _parts(writes):
            try:
                results += await self._write(part)
            except StoreFault as fault:  # It says nothing of the parts before.
                results += [fault] * len(part)
        return results

    async def _write(self, writes: list[Write]) -> list[Written]:
        groups, prefix = list({write.group for write in writes}), self._records
        keys = [self._groups, *map(self._index, groups)]
        keys += [prefix + key for write in writes for key in write.keys]
        arguments = pack(writes), pack(groups), self._max_open
        reply = await self._redis.run(_WRITE, keys, *arguments, durable=True)
        now, refused = expect(reply, tuple[int, list[list[int | bytes]]])
        results: list[Written] = [now / 1000] * len(writes)
        for refusal in refused:
            match refusal:
                case [int(position), bytes(key), bytes(held)]:
                    results[position - 1] = _parse(key.decode(), held, now)
                case [int(position)]:
                    results[position - 1] = LedgerFull()
        return results

    async def read(self, keys: list[str]) -> Sequence[Stored | StoreFault | None]:
        found: list[Stored | StoreFault | None] = []
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            page = keys[start : start + _KEYS_AT_ONCE]
            reply = await self._redis.run(_READ, [self._records + key for key in page])
            now, values = expect(reply, tuple[int, list[bytes | None]])
            found += [
                None if held is None else _parse(key, held, now)
                for key, held in zip(page, values, strict=True)
            ]
        return found

    async def due(self, groups: Sequence[str], limit: int) -> list[Stored]:
        keys = await self._redis.run(_DUE, [self._index(group) for group in groups], limit)
        return await self._read_all(expect(keys, list[bytes]))

    async def open_records(self) -> list[Stored]:
        # Where `once=` is not used, Redis's user need not have the ledger's commands.
        if not await self._redis.command("EXISTS", self._groups):
            return []
        keys = []
        for group in expect(await self._redis.command("SMEMBERS", self._groups), set[bytes]):
            index = self._index(group.decode())
            keys += expect(await self._redis.command("ZRANGE", index, 0, -1), list[bytes])
        return await self._read_all(keys)

    async def find(self, prefix: str) -> list[Stored]:
        cursor, keys = 0, set()
        match: list[Argument] = ["MATCH", f"{self._records}{prefix}*", "COUNT", 10_000]
        while True:
            reply = await self._redis.command("SCAN", cursor, *match)
            cursors, page = expect(reply, tuple[int | dict[str, int], list[bytes]])
            keys |= {key[len(self._records) :] for key in page}
            # A cluster's client gives the cursor by node.
            if not (cursor := cursors if isinstance(cursors, int) else max(cursors.values())):
                return await self._read_all(sorted(keys))

    async def _read_all(self, keys: list[bytes]) -> list[Stored]:
        found = []
        for each in await self.read([key.decode() for key in keys]):
            if isinstance(each, StoreFault):
                raise each
            if each is not None:
                found.append(each)
        return found

    async def risks(self) -> list[str]:
        await self._redis.ready()
        try:
            info = expect(await self._redis.command("INFO"), dict[str, object])
        except StoreFault:
            await self._redis.command("EXISTS", self._groups)  # Raises, if INFO was not the cause.
            return [UNCHECKED]
        evicts = info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction"
        risks = [EVICTS] if evicts else []
        if info.get("aof_enabled") == 0:
            return [*risks, NOT_PERSISTENT]
        with suppress(StoreFault):  # Hosted services remove CONFIG.
            setting = await self._redis.command("CONFIG", "GET", "appendfsync")
            # With a replica, a write outlives its master's host all the same.
            if b"always" not in setting and not info.get("connected_slaves"):
                risks.append(NOT_SYNCED)
        return risks


def _parts(writes: list[Write]) -> Iterator[list[Write]]:
    start = size = 0
    for end, write in enumerate(writes):
        if size > _BYTES_AT_ONCE:
            yield writes[start:end]
            start, size = end, 0
        size += len(write.value)
    yield writes[start:]


def _parse(key: str, held: bytes, now: int) -> Stored | StoreFault:
    try:
        owner, number, at, value = held.decode().split(" ", 3)
        return Stored(key, f"{owner} {number}", value, int(at) / 1000, now / 1000)
    except ValueError:
        return Incompatible(UNREADABLE)
