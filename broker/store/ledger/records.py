"""A ledger in terms of records. Each coroutine may raise a `StoreFault`."""

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec

from broker.rules.once.record import Record, Seen, dated, decode, encode
from broker.store.batching import Batcher, settle
from broker.store.errors import Incompatible, Indeterminate, StoreFault, Unavailable
from broker.store.ledger.protocol import UNREADABLE, Ledger, Stored, Write

WriteAnswer = Seen | StoreFault
"""What the ledger holds after a write. `is_by` tells whether that is the record just written."""
OnAnswer = Callable[[WriteAnswer], None]
StartWrite = Callable[[OnAnswer], None]
"""A write that has yet to be started. It needs no task, and is answered exactly once."""


def answer_to(start: StartWrite) -> asyncio.Future[Seen]:
    """Starts a write, for a coroutine to await. Cancelling that does not take the write back."""
    answer: asyncio.Future[Seen] = asyncio.get_running_loop().create_future()
    start(partial(settle, answer))
    return answer


class _PendingWrite(msgspec.Struct):
    writes: Batcher[Write, float | Stored]
    write: Write
    record: Record
    on_answer: OnAnswer
    unanswered: Indeterminate | None = None

    def done(self) -> bool:
        return False  # Nobody can withdraw it.

    def set_result(self, answer: float | Stored) -> None:
        if isinstance(answer, (float, int)):
            write = self.write
            seen = Seen(dated(self.record, answer), write.keys[0], write.stamp, answer, answer)
        else:
            try:
                seen = as_seen(answer)
            except Incompatible as fault:
                return self.set_exception(fault)
        return self.on_answer(seen)

    def set_exception(self, fault: StoreFault) -> None:
        if isinstance(fault, Indeterminate) and self.unanswered is None:
            self.unanswered = fault  # As in a failover. A write is safe to repeat.
            return self.writes.tell(self.write, self)
        # `Unavailable` would say that it was not applied, and the first may be.
        return self.on_answer(
            (self.unanswered or fault) if isinstance(fault, Unavailable) else fault
        )


class Records:
    def __init__(self, ledger: Ledger, keep: float) -> None:
        self.ledger, self.keep = ledger, keep
        self._writes = Batcher[Write, float | Stored](ledger.write, overlap=ledger.is_remote)
        self._reads = Batcher[str, Stored | None](ledger.read)

    def start_write(
        self,
        record: Record,
        owner: str,
        number: int,
        replaces: tuple[str, ...],
        due_in: float,
        on_answer: OnAnswer,
    ) -> None:
        keys, is_open, value = record.keys, record.is_open, encode(record).decode()
        milliseconds = int(1000 * (due_in if is_open else self.keep)) + 1
        write = Write(keys, owner, number, replaces, value, record.group, is_open, milliseconds)
        self._writes.tell(write, _PendingWrite(self._writes, write, record, on_answer))

    async def write(
        self, record: Record, owner: str, number: int, replaces: tuple[str, ...], due_in: float = 0
    ) -> Seen:
        return await answer_to(partial(self.start_write, record, owner, number, replaces, due_in))

    async def replace(self, seen: Seen, record: Record, owner: str, due_in: float = 0) -> Seen:
        """Unless it has changed since it was seen. `owner` must be new."""
        return await self.write(record, owner, 1, (seen.stamp,), due_in)

    async def read(self, key: str) -> Seen | None:
        stored = await self._reads.ask(key)
        return None if stored is None else as_seen(stored)

    async def close(self) -> None:
        await self._writes.flush()
        await self._reads.flush()
        await self.ledger.close()


def as_seen(stored: Stored) -> Seen:
    try:
        record = dated(decode(stored.value), stored.at)
    except msgspec.DecodeError:
        raise Incompatible(UNREADABLE) from None
    return Seen(record, stored.key, stored.stamp, stored.at, stored.now)
