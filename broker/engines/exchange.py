"""What an exchange does on every protocol: limit heads, hold the reply's body, run the upload.

1. What arrived before a fault is delivered before the fault is raised.
2. A reply that has ended stays good, whatever then happens to its connection.
3. A server that accepts a request early still gets all of its body.
"""

import asyncio
import re
from collections.abc import Iterable
from contextlib import aclosing, suppress

from broker.engines.protocol import CONTINUE_WAIT, Progress
from broker.loop.tasks import start_soon
from broker.loop.timeouts import StallTolerantTimeout
from broker.messages.failure import Failure, FailureError, FailureKind
from broker.messages.headers import Headers
from broker.messages.request import Request, chunks_of
from broker.messages.vocabulary import Stage
from broker.rules.address_health import AddressHealth

MAX_HEAD_BYTES = 512 * 1024
MAX_FIELDS = 1000
MISDIRECTED = 421
"""The connection leads to the wrong server. Its pool then gives up those to that origin."""

_SMALL_PART = 1024
_METHODS_WITH_CONTENT = frozenset({"POST", "PUT", "PATCH"})
_is_length = re.compile(r"[0-9]{1,19}").fullmatch


def content_length(request: Request) -> int | None:
    """None if there is none to state: it is unknown, or the request has no content."""
    if (body := request.body) is None:
        return 0 if request.method in _METHODS_WITH_CONTENT else None
    return len(body) if isinstance(body, bytes) else body.length


def stated_length(values: Iterable[str]) -> int:
    """A reply's Content-Length. A proxy may have repeated it, on one line or on several."""
    texts = {each.strip(" \t") for value in values for each in value.split(",")}
    if not all(map(_is_length, texts)) or len(lengths := set(map(int, texts))) != 1:
        raise bad_head()
    return lengths.pop()


def bad_head() -> FailureError:
    return FailureError(FailureKind.PROTOCOL, "the reply's head is not valid HTTP, or is too large")


class BaseExchange:
    protocol: str
    headers: Headers
    address: AddressHealth | None

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.status, self.phrase = 0, ""
        self.uploaded = False
        """The whole request has been handed to the connection."""
        self.ended = False
        """The whole reply has arrived."""
        self.go_ahead: asyncio.Event | None = None
        """Set by a `100 Continue`, or by a final head in its place."""
        self._unread: list[bytes] = []
        self._closed = self._skipped = self._upload_stopped = False
        self._failure: Failure | None = None
        self._reader: asyncio.Future[None] | None = None
        self._upload: asyncio.Task[None] | None = None

    def start(self, request: Request) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def on_failure(self, failure: Failure) -> None:
        raise NotImplementedError

    async def _write(self, data: memoryview) -> int:
        """Wait for room, send some of the data, and say how much."""
        raise NotImplementedError

    async def _end(self) -> None:
        """End the request's body."""
        raise NotImplementedError

    def _consumed(self, size: int) -> None:
        """The reader has taken this much, so the server may send as much again."""
        raise NotImplementedError

    def _start_upload(self, request: Request) -> None:
        """In a task of its own, as a server may answer before it has read the body."""
        self.progress.enter(Stage.REQUEST_BODY)
        if request.expects_continue:
            self.go_ahead = asyncio.Event()
        self._upload = start_soon(self._send_body(request))

    async def _send_body(self, request: Request) -> None:
        if self.go_ahead is not None:
            with suppress(TimeoutError):
                async with StallTolerantTimeout(CONTINUE_WAIT):
                    await self.go_ahead.wait()
            if self.status >= 300:  # A refusal in place of the `100 Continue`.
                return
        try:
            async with aclosing(chunks_of(request.body)) as chunks:
                async for chunk in chunks:
                    rest = memoryview(chunk)
                    while rest and not self._upload_stopped:
                        rest = rest[await self._write(rest) :]
                        self._progressed()
                        # A write need not wait, and only the loop sees a reply or a reset.
                        await asyncio.sleep(0)
                    if self._upload_stopped:  # A source may have ignored its cancellation.
                        return
                    self._progressed()
        except FailureError as fault:
            self.on_failure(fault.failure)
            return
        if not self._upload_stopped:
            await self._end()
            self.uploaded = True
            self._progressed()

    def _progressed(self) -> None:
        if self._failure is None:
            waiting_for = Stage.RESPONSE_HEADERS if self.uploaded else Stage.REQUEST_BODY
            self.progress.enter(Stage.RESPONSE_BODY if self.status else waiting_for)

    def add_data(self, data: bytes) -> None:
        if self._unread and len(data) + len(self._unread[-1]) < _SMALL_PART:
            self._unread[-1] += data  # Many tiny parts would take far more memory than their size.
        elif data:
            self._unread.append(data)
        if self._reader is not None:
            self._wake_reader()

    def _wake_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None and not reader.done():
            reader.set_result(None)

    def read_whole(self) -> bytes | None:
        return self.read_now() if self.ended and self._upload is None else None

    def read_now(self) -> bytes | None:
        if self._unread:
            data = b"".join(self._unread)
            self._unread.clear()
            if not self.ended:
                self._consumed(len(data))
            return data
        if self.ended:
            return b"" if self._upload is None else None
        if (failure := self._failure) is not None:
            raise failure.as_exception()
        return None

    async def read(self) -> bytes:
        while (data := self.read_now()) is None:
            if self.ended:
                await self.skip()
                return b""
            self.progress.enter(Stage.RESPONSE_BODY)
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        return data

    async def skip(self) -> None:
        if self._upload is not None and self.status < 300:
            self.progress.enter(Stage.RESPONSE_BODY)
            await asyncio.wait([self._upload])
            if self._failure is not None and self._failure.kind is FailureKind.BODY_SOURCE:
                raise self._failure.as_exception()
        self._skipped = True
