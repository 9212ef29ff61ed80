"""One HTTP/1.1 connection: an asyncio protocol over aiohttp's reply parser.

It does without `ClientSession`, which resends after a dropped connection, rewrites URLs, keeps
cookies and puts secrets in its exceptions. The rules that it keeps:

1. How a reply's bytes are split never changes the result. So a head is parsed only once it is
   whole, and the parser sees nothing else.
2. A body is framed by its length, by chunks or by a close. A head that allows two readings fails.
3. Bytes that no request asked for are never a reply, and the connection is not used again.
4. Bytes that are not body (heads, chunk extensions, trailers) are limited here.
5. The attempt hears of a head last of all, since it may start the next request in that callback.
"""

import asyncio
import re
import socket
from typing import cast
from weakref import WeakKeyDictionary

from broker.engines.connect.sockets import discard_unsent, is_quiet
from broker.engines.exchange import MAX_HEAD_BYTES, MISDIRECTED, BaseExchange, bad_head
from broker.engines.http1.chunked import ChunkDecoder
from broker.engines.http1.head import CHUNKED, UNTIL_CLOSE, HeadParser
from broker.engines.idle import TimedConnection
from broker.messages.failure import Failure, FailureKind
from broker.messages.headers import Headers
from broker.messages.origin import Origin
from broker.messages.request import Pairs
from broker.rules.address_health import AddressHealth

TRUNCATED = Failure(FailureKind.TRUNCATED, "the reply's body is cut off or malformed")

# A loop's connections share one buffer, which spares each read a large allocation.
# It holds all that one read of TLS can decrypt to.
_BUFFER_SIZE = 288 * 1024
_BUFFERS: WeakKeyDictionary[asyncio.AbstractEventLoop, memoryview] = WeakKeyDictionary()
_find_blank_line = re.compile(rb"\n\r*\n").search


class Receiver(BaseExchange):
    """An exchange, as its connection sees it."""

    is_head: bool

    def on_data(self, data: bytes) -> None:
        raise NotImplementedError

    def on_end(self) -> None:
        raise NotImplementedError

    def on_lost(self, error: Exception | None) -> None:
        raise NotImplementedError


class Connection(asyncio.BufferedProtocol, TimedConnection):
    def __init__(self, origin: Origin, sock: socket.socket) -> None:
        self.loop = loop = asyncio.get_running_loop()
        self.origin, self.authority = origin, origin.authority
        self.opened_at = self.idle_since = loop.time()
        self.transport: asyncio.Transport | None = None
        self.exchange: Receiver | None = None
        self.address: AddressHealth | None = None
        self.used = self.is_misdirected = self._is_paused = False
        self.last_headers: Pairs | None = None
        self.last_fields = ""
        """`last_headers` as they were written."""
        self.is_reusable = True
        self._socket = sock
        if loop not in _BUFFERS:
            _BUFFERS[loop] = memoryview(bytearray(_BUFFER_SIZE))
        self._buffer = _BUFFERS[loop]
        self._drained: asyncio.Event | None = None
        """Exists while the transport holds too much that is unsent."""
        self._parser = HeadParser(loop)
        self._chunks: ChunkDecoder | None = None
        self._head = bytearray()
        """The start of a head that broke off."""
        self._line_start = b""
        """A line feed, if a head broke off where its blank line could begin."""
        self._body_left = self._framing_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def begin(self, exchange: Receiver, data: bytes) -> None:
        """Write the start of a request, or all of it."""
        assert self.transport is not None
        self.exchange, self.used, self._framing_bytes = exchange, True, 0
        self.clock.request_began()
        self.transport.write(data)

    async def write(self, data: bytes | memoryview) -> None:
        """Returns once the data has left the process. Raises `OSError` if it never will."""
        if self.transport is None or self.transport.is_closing():
            raise ConnectionResetError
        self.transport.write(data)
        if self._drained is not None:
            await self._drained.wait()
            if self.transport is None and self._drained is not None:
                raise ConnectionResetError

    def pause_writing(self) -> None:
        self._drained = asyncio.Event()

    def resume_writing(self) -> None:
        if self._drained is not None:
            self._drained.set()
            self._drained = None

    def pause_reading(self) -> None:
        if self.transport is not None and not self._is_paused:
            self._is_paused = True
            self.clock.reading_paused()
            self.transport.pause_reading()

    def resume_reading(self) -> None:
        if self._is_paused and self.transport is not None:
            self._is_paused = False
            self.transport.resume_reading()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if (exchange := self.exchange) is None:  # Often a 408 before a close.
            self.note_close(by_server=True)
            self.abort()
            return
        data, had_head = self._buffer[:nbytes].tobytes(), exchange.status
        try:
            while data and not exchange.status:
                data = self._parse_head(exchange, data)
            if data:
                self._parse_body(exchange, data)
        except Exception:  # The parser's errors quote the reply, so none is passed on.
            exchange.on_failure(TRUNCATED if exchange.status else bad_head().failure)
        if exchange.status and not had_head:
            exchange.progress.on_head()

    def _parse_head(self, exchange: Receiver, data: bytes) -> bytes:
        """Take no more than one head, and return the rest."""
        if self._head or not data.startswith(b"HTTP/"):
            data = self._check_start(data)
        seen = self._line_start + data
        if (blank_line := _find_blank_line(seen)) is None:
            self._count_framing(len(data))
            self._line_start = b"\n" if seen.rstrip(b"\r").endswith(b"\n") else b""
            self._head += data
            return b""
        end = blank_line.end() - len(self._line_start)
        self._count_framing(end)
        head = data[:end]
        if self._head:
            head, self._head, self._line_start = bytes(self._head) + head, bytearray(), b""
        self._on_head(exchange, head)
        return data[end:]

    def _check_start(self, data: bytes) -> bytes:
        """Drop empty lines before a head, and refuse another protocol without waiting for more."""
        if not self._head:
            size, data = len(data), data.lstrip(b"\r\n")
            self._count_framing(size - len(data))
        if not b"HTTP/".startswith((self._head[:5] + data[:5])[:5]):
            raise ValueError("the reply is not HTTP")
        return data

    def _on_head(self, exchange: Receiver, data: bytes) -> None:
        head, length = self._parser.parse(data)
        status, headers = head.code, head.headers
        if exchange.go_ahead is not None and not 100 < status < 200:
            exchange.go_ahead.set()
        if status < 200:
            return
        if exchange.is_head or status == 204 or status == 304:
            # A server that frames a body here may yet send it, and it would begin the next reply.
            # Only the length of a 304 or a HEAD ordinarily describes a body that does not follow.
            if not exchange.is_head and (length == CHUNKED or (status == 204 and length > 0)):
                self.is_reusable = False
            length = 0
        elif length == CHUNKED:
            self._chunks = ChunkDecoder()
            if head.version < (1, 1):  # HTTP/1.0 has no chunks, so a proxy may have missed the end.
                self.is_reusable = False
        self._body_left = length
        exchange.status, exchange.headers, self._framing_bytes = status, Headers(headers), 0
        exchange.phrase = head.reason
        if head.version == (1, 0):
            exchange.protocol = "HTTP/1.0"
        self.clock.reply_began(headers.get("Keep-Alive"))
        if head.should_close or self.clock.requests_left <= 0:
            self.is_reusable = False
        if status == MISDIRECTED:
            self.is_misdirected = True
        if not length:
            self._end_reply(exchange)

    def _parse_body(self, exchange: Receiver, data: bytes) -> None:
        if exchange.ended:
            self.is_reusable = False
            self._count_framing(len(data))
        elif self._chunks is not None:
            self._parse_chunks(exchange, self._chunks, data)
        elif (left := self._body_left) == UNTIL_CLOSE:
            exchange.on_data(data)
        elif len(data) < left:
            self._body_left -= len(data)
            exchange.on_data(data)
        else:
            if len(data) > left:
                self.is_reusable, data = False, data[:left]
            exchange.add_data(data)
            self._end_reply(exchange)

    def _parse_chunks(self, exchange: Receiver, chunks: ChunkDecoder, data: bytes) -> None:
        parts: list[bytes] = []
        try:
            surplus = chunks.feed(data, parts)
        finally:  # What came before a fault is good.
            if parts:
                exchange.on_data(b"".join(parts))
        if surplus is not None:
            if surplus:
                self.is_reusable = False
            self._end_reply(exchange)

    def _count_framing(self, size: int) -> None:
        self._framing_bytes += size
        if self._framing_bytes > MAX_HEAD_BYTES:
            raise ValueError("too much that is not body")

    def _end_reply(self, exchange: Receiver) -> None:
        self._chunks = None
        self._body_left = 0
        self.clock.request_ended()
        if self._is_paused:
            self.resume_reading()
        exchange.on_end()

    def eof_received(self) -> None:
        self.is_reusable = False
        self.note_close(by_server=True)
        if self.exchange is not None and not 200 <= self.exchange.status < 300:
            # The socket is about to close gracefully, and would flush a request that is unwanted.
            discard_unsent(self._socket)

    def connection_lost(self, exc: Exception | None) -> None:
        self.note_close(by_server=exc is not None)
        closed_by_server = exc is None and self.transport is not None
        self.transport, self.is_reusable = None, False
        if self._drained is not None:
            self._drained.set()
        if (exchange := self.exchange) is None or exchange.ended:
            return
        has_last_chunk = self._chunks is not None and self._chunks.has_last_chunk
        if closed_by_server and (has_last_chunk or self._body_left == UNTIL_CLOSE):
            self._end_reply(exchange)
        else:
            exchange.on_lost(exc)

    def is_open(self) -> bool:
        """Whether it could take a request, as far as the event loop has seen."""
        return self.is_reusable and self.transport is not None and not self.transport.is_closing()

    def is_quiet(self) -> bool:
        return is_quiet(self._socket)

    def abort(self, *, flush: bool = False) -> None:
        transport, self.transport, self.is_reusable = self.transport, None, False
        if transport is not None and flush:
            transport.close()
        elif transport is not None:
            transport.abort()

    def reset(self) -> None:
        """Close now, dropping even what the kernel has yet to send."""
        discard_unsent(self._socket)
        self.abort()
