"""Asks an upstream about a write, by a table's request or by the application's function."""

import asyncio
import inspect
import logging
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import lru_cache

from msgspec.structs import replace

from broker.auth.protocol import Send
from broker.config.schema.once import Lookup
from broker.config.schema.profiles import Policy, Target
from broker.messages.call import Call
from broker.messages.errors import BrokerError
from broker.messages.evidence import Reply
from broker.rules.once.decide import Remedies
from broker.rules.once.lookup import (
    ABSENT,
    LookupRequest,
    Verdict,
    aimed_at,
    describe,
    lookup_call,
    read_answer,
    read_reply,
)
from broker.rules.once.record import Record

LookupFunction = Callable[[LookupRequest], object]
"""It returns `Found(record)`, `ABSENT`, or None if it cannot tell. It may be async."""

_Operation = tuple[str, str]

_log = logging.getLogger("broker")


class Lookups:
    def __init__(
        self,
        functions: Mapping[tuple[str, str], LookupFunction],
        policies: Callable[[], Mapping[str, Policy]],
        send: Send,
    ) -> None:
        self._functions, self.policies, self._send = functions, policies, send
        # Their own, so that functions which hang take none of the application's threads.
        self._threads = ThreadPoolExecutor(8, "broker-lookup")
        self.table = lru_cache(maxsize=256)(self._find_table)
        self._remedies = lru_cache(maxsize=256)(self._find_remedies)
        self._examples: dict[_Operation, tuple[tuple[float, Record], ...]] = {}
        self._proven: set[_Operation] = set()
        """Those whose look-up has found a write."""
        self.problems: dict[_Operation, str] = {}
        """Why each one's latest look-up proved nothing."""

    def _find_table(self, profile: str, name: str) -> Lookup | None:
        policy = self.policies().get(profile)
        operation = None if policy is None else policy.operations.get(name)
        return None if operation is None else operation.lookup

    def has_function(self, profile: str, name: str) -> bool:
        return (profile, name) in self._functions

    def remedies(self, record: Record) -> Remedies:
        return self._remedies(record.sent_to, record.lookup_name, record.key_lifetime)

    def _find_remedies(self, profile: str, name: str, key_lifetime: float | None) -> Remedies:
        policy, lookup = self.policies().get(profile), self._usable(profile, name)
        keys = None if policy is None else policy.idempotency
        lifetime = (key_lifetime or keys.lifetime) if keys else None
        return Remedies(lifetime, lookup.settle if lookup else None)

    def _usable(self, profile: str, name: str) -> Lookup | None:
        lookup = self.table(profile, name)
        return lookup if lookup and (lookup.template or self.has_function(profile, name)) else None

    def problem_with(self, record: Record) -> str | None:
        return self.problems.get((record.sent_to, record.lookup_name))

    def works_without_call(self, record: Record) -> bool:
        if record.owner is None or self._usable(record.sent_to, record.lookup_name) is None:
            return False
        return not record.owner.needs_call or self.has_function(record.sent_to, record.lookup_name)

    def note_success(self, record: Record) -> None:
        """Keeps the latest write that has had `settle` to show, and the next to take its place."""
        at = record.sent_to, record.lookup_name
        if record.owner is not None and (lookup := self.table(*at)) is not None:
            examples, now = self._examples.get(at, ()), asyncio.get_running_loop().time()
            is_due = not examples or examples[-1][0] <= now
            if is_due and at not in self._proven and self.works_without_call(record):
                self._examples[at] = (*examples[-1:], (now + lookup.settle, record))

    def reset(self) -> None:
        """After a reload, which may have changed any look-up."""
        self.table.cache_clear()
        self._remedies.cache_clear()
        self._proven.clear()
        self.problems.clear()

    async def ask(self, record: Record, call: Call[object] | None, seconds: float) -> Verdict:
        """`call` is the submission that asks, or None in the background. It does not raise."""
        if (lookup := self._usable(record.sent_to, record.lookup_name)) is None:
            return None
        at = record.sent_to, record.lookup_name
        verdict: Verdict | str
        try:
            async with asyncio.timeout(seconds):
                verdict = await self._ask(lookup, record, call, seconds)
                if verdict is ABSENT and not await self._finds_a_known_write(lookup, at, seconds):
                    verdict = (
                        "does not find a write that succeeded, so its 'absent' is not believed"
                    )
        except BrokerError as error:
            verdict = f"failed with {error.code}"
        except TimeoutError:
            verdict = "timed out"
        except Exception as error:  # Its text may quote a secret.
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            verdict = f"raised {type(error).__name__} in {frame.f_code.co_name}, line {line}"
        if isinstance(verdict, str):
            self.problems[at] = problem = f"the look-up of {' '.join(at)} {verdict}"
            _log.warning("A doubt stands, as %s", problem)
            return None
        self.problems.pop(at, None)
        if isinstance(verdict, Reply):
            self._proven.add(at)
        return verdict

    async def _finds_a_known_write(self, lookup: Lookup, at: _Operation, seconds: float) -> bool:
        """A wrong path or parameter says "absent" of everything. True if that cannot be tested."""
        now = asyncio.get_running_loop().time()
        settled = [record for due, record in self._examples.get(at, ()) if due <= now]
        if settled and at not in self._proven:
            known = replace(settled[-1], was_declined=False)
            if not isinstance(await self._ask(lookup, known, None, seconds), Reply):
                return False
            self._proven.add(at)
        return True

    async def _ask(
        self, lookup: Lookup, record: Record, call: Call[object] | None, seconds: float
    ) -> Verdict | str:
        asked = describe(record, call)
        if (function := self._functions.get((record.sent_to, record.lookup_name))) is None:
            request = lookup_call(lookup, asked, call, seconds)
            if isinstance(self.policies().get(record.sent_to), Target) and asked.origin:
                request = aimed_at(asked.origin, request)
            return read_reply(lookup, record, await self._send(request))
        if inspect.iscoroutinefunction(function):
            return read_answer(await function(asked))
        loop = asyncio.get_running_loop()
        answer = await loop.run_in_executor(self._threads, copy_context().run, function, asked)
        return read_answer(await answer if inspect.isawaitable(answer) else answer)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
