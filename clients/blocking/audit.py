"""`AuditLog` for code that has no event loop. Each method is the async one, run on a loop thread.

Each call has its own thread and connection. So nothing is left open, to close or to cross a fork.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from math import inf
from os import PathLike
from typing import Any, Self, TypeVar

from broker.audit import AuditedCall, AuditLog, Consumer, Doubt, History, LookedUp, Record
from broker.audit.reader import START, Id

from .broker import BlockingBroker
from .loop_thread import LoopThread

T = TypeVar("T")


class BlockingAuditLog:
    """Lists and resolves the writes in doubt, from any thread and on either side of a fork."""

    def __init__(self, log: AuditLog) -> None:
        """Use `from_file` or `from_dict`."""
        self._log = log

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        return cls(AuditLog.from_file(path))

    @classmethod
    def from_dict(cls, configuration: Mapping[str, Any]) -> Self:
        return cls(AuditLog.from_dict(configuration))

    def unknown(self, *, profile: str | None = None, reference: Id | None = None) -> list[Doubt]:
        """The writes in doubt, oldest first."""
        return self._run(lambda log: log.unknown(profile=profile, reference=reference))

    def resolve(
        self,
        call_id: Id,
        *,
        executed: bool,
        note: str | None = None,
        profile: str | None = None,
        operation: str | None = None,
    ) -> bool:
        """Record what became of a write in doubt, and clear it. False if it is not in doubt."""
        return self._run(
            lambda log: log.resolve(
                call_id, executed=executed, note=note, profile=profile, operation=operation
            )
        )

    def correct(
        self,
        once: Id,
        *,
        executed: bool,
        note: str | None = None,
        profile: str | None = None,
        operation: str | None = None,
        call_id: str | None = None,
    ) -> AuditedCall:
        """Reverse a mistaken `resolve` of a `once=` id, or raise `ValueError` with the reason."""
        return self._run(
            lambda log: log.correct(
                once,
                executed=executed,
                note=note,
                profile=profile,
                operation=operation,
                call_id=call_id,
            )
        )

    def history(
        self, once: Id, *, profile: str | None = None, operation: str | None = None
    ) -> list[History]:
        """What the ledger knows of each write with this `once=` id."""
        return self._run(lambda log: log.history(once, profile=profile, operation=operation))

    def look_up(
        self,
        broker: BlockingBroker,
        *ids: Id,
        profile: str | None = None,
        operation: str | None = None,
    ) -> list[LookedUp]:
        """Ask the upstreams about these doubts, or all, and resolve those that get an answer."""

        def work(log: AuditLog) -> Awaitable[list[LookedUp]]:
            return log.look_up(broker._caller, *ids, profile=profile, operation=operation)

        return broker._host.thread.run(lambda: self._with_log(work))

    def latest(self, count: int = 10) -> list[Record]:
        """The newest entries, oldest first."""
        return self._run(lambda log: log.latest(count))

    def read(self, *, after: str = START, count: int = 100, wait: float = 0) -> list[Record]:
        """The entries after a position. If there are none, waits up to `wait` seconds for one."""
        return self._run(lambda log: log.read(after=after, count=count, wait=wait))

    def follow(self, *, after: str = START) -> Iterator[Record]:
        """Every entry after a position, without end."""
        while records := self.read(after=after, wait=inf):
            yield from records
            after = records[-1].position

    def consumer(self, group: str, name: str, *, abandoned_after: float = 60) -> "BlockingConsumer":
        """A member of a group that shares the entries out. A new group starts at the oldest."""

        def member(log: AuditLog) -> Consumer:
            return log.consumer(group, name, abandoned_after=abandoned_after)

        member(self._log)  # Refuses wrong arguments now.
        return BlockingConsumer(self, member)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """There is nothing to close."""

    async def _with_log(self, work: Callable[[AuditLog], Awaitable[T]]) -> T:
        async with self._log._unopened() as log:
            return await work(log)

    def _run(self, work: Callable[[AuditLog], Awaitable[T]]) -> T:
        thread = LoopThread(lambda _: None, lambda failed: failed.retire(_nothing, wait=False))
        thread.start()
        try:
            return thread.run(lambda: self._with_log(work))
        finally:
            thread.retire(_nothing)


class BlockingConsumer:
    """Is given an entry again and again, also after a restart, until it acknowledges it."""

    def __init__(self, log: BlockingAuditLog, member: Callable[[AuditLog], Consumer]) -> None:
        self._log, self._member = log, member

    def read(self, *, count: int = 100, wait: float = 0) -> list[Record]:
        """Its unacknowledged entries; else those that others abandoned; else new ones."""
        return self._log._run(lambda log: self._member(log).read(count=count, wait=wait))

    def acknowledge(self, records: Iterable[Record]) -> None:
        listed = list(records)  # On the caller's thread, as a generator may use its database.
        self._log._run(lambda log: self._member(log).acknowledge(listed))


async def _nothing() -> None:
    pass
