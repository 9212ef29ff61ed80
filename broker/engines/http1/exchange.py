"""One request and its reply on an HTTP/1.1 connection, which calls the `on_…` methods.

Closing an unfinished exchange resets the connection, so that no further byte leaves.
"""

from collections.abc import Callable
from contextlib import suppress

from broker.config.checks.engines import CAPABILITIES
from broker.engines.connect.tls import late_rejection
from broker.engines.exchange import content_length
from broker.engines.http1.connection import TRUNCATED, Connection, Receiver
from broker.engines.protocol import Progress
from broker.messages.failure import Failure, FailureKind
from broker.messages.request import Request
from broker.messages.vocabulary import Stage

# Below the transport's high-water mark, so that a body this small is written without waiting.
_SMALL_BODY = 32 * 1024
_MOST_UNREAD = 512 * 1024
# Each step must fit in the idle limit on a slow link, and be worth its cost on a fast one.
_LEAST_STEP, _MOST_STEP = 64 * 1024, 2**20
_QUICK_STEP = 0.01
_CONTROLS = bytes([*range(9), *range(10, 32), 127])  # All but the tab.
_CONTROL_CHARACTER = Failure(FailureKind.WRITE, "the request's head has a control character")
_UPLOAD_CUT = Failure(FailureKind.WRITE, "the connection ended while the body was being sent")
_NO_REPLY = Failure(FailureKind.CONNECTION_LOST, "the connection ended before any reply")


class Http1Exchange(Receiver):
    protocol = CAPABILITIES["aiohttp"].protocol

    def __init__(
        self, connection: Connection, progress: Progress, release: Callable[[Connection], None]
    ) -> None:
        super().__init__(progress)
        self._connection, self._release = connection, release
        self._unread_bytes = 0

    def start(self, request: Request) -> None:
        connection, body = self._connection, request.body or b""
        head = _encode_head(request, connection)
        self.is_head = request.method == "HEAD"
        if type(body) is bytes and len(body) <= _SMALL_BODY and not request.expects_continue:
            self.uploaded = True
            connection.begin(self, head + body)
            self.progress.enter(Stage.RESPONSE_HEADERS)
        else:
            connection.begin(self, head)
            self._start_upload(request)

    async def _send_body(self, request: Request) -> None:
        self._is_chunked, self._step = content_length(request) is None, _LEAST_STEP
        if (transport := self._connection.transport) is not None:
            transport.set_write_buffer_limits(1, 0)  # So that "written" means "left the process".
        with suppress(OSError):  # The reading side reports a lost connection.
            await super()._send_body(request)

    async def _write(self, data: memoryview) -> int:
        now, part = self._connection.loop.time, data[: self._step]
        started = now()
        await self._connection.write(
            b"".join((b"%x\r\n" % len(part), part, b"\r\n")) if self._is_chunked else part
        )
        is_quick = now() - started < _QUICK_STEP
        self._step = min(2 * self._step, _MOST_STEP) if is_quick else _LEAST_STEP
        return len(part)

    async def _end(self) -> None:
        if self._is_chunked:
            await self._connection.write(b"0\r\n\r\n")

    def on_failure(self, failure: Failure) -> None:
        self._connection.reset()
        self._fail(failure)

    def on_data(self, data: bytes) -> None:
        self.add_data(data)
        self._unread_bytes += len(data)
        if self._unread_bytes > _MOST_UNREAD and not self.ended:
            self._connection.pause_reading()

    def _consumed(self, size: int) -> None:
        self._unread_bytes = 0
        self._connection.resume_reading()

    def on_end(self) -> None:
        self.ended = True
        if self._reader is not None:
            self._wake_reader()

    def on_lost(self, error: Exception | None) -> None:
        if self.status:
            self._fail(TRUNCATED)
        elif rejection := late_rejection(error):
            self._fail(rejection)
        else:
            self._fail(_NO_REPLY if self.uploaded else _UPLOAD_CUT)

    def _fail(self, failure: Failure) -> None:
        if self._failure is None:
            self._failure = failure
            self._wake_reader()
            if not self.status and not self._closed:
                self.progress.on_failure(failure)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        connection = self._connection
        is_read = self.ended and not self._unread and self._upload is None
        if not (self.uploaded and (is_read or self._skipped)):
            if self._upload is not None:
                self._upload.cancel()
            connection.reset()
        elif not (self.ended and connection.is_reusable):
            # TLS may still hold the end of a body that was answered early.
            connection.abort(flush=self._upload is not None)
        if not self.ended:
            self._unread.clear()
            self._fail(TRUNCATED)
        connection.exchange = None
        self._release(connection)


def _encode_head(request: Request, connection: Connection) -> bytes:
    """Every part was checked where it came in. This is the last guard against header injection."""
    if request.headers != connection.last_headers:  # Most requests repeat the last one's.
        lines = [f"Host: {connection.authority}", *map(": ".join, request.headers), ""]
        fields = "\r\n".join(lines).encode("latin-1")
        if len(fields) - len(fields.translate(None, _CONTROLS)) != 2 * len(lines) - 2:
            raise _CONTROL_CHARACTER.as_exception()
        connection.last_headers, connection.last_fields = request.headers, fields.decode("latin-1")
    if not (request.method.isprintable() and request.target.isprintable()):
        raise _CONTROL_CHARACTER.as_exception()
    framing = ""
    if (length := content_length(request)) is not None:
        framing = f"Content-Length: {length}\r\n"
    elif request.body is not None:
        framing = "Transfer-Encoding: chunked\r\n"
    if request.expects_continue:
        framing += "Expect: 100-continue\r\n"
    head = f"{request.method} {request.target} HTTP/1.1\r\n{connection.last_fields}{framing}\r\n"
    return head.encode("latin-1")
