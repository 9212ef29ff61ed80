"""The socket and the timers of one QUIC connection.

The socket is connected, so nothing goes to or comes from an address that the guard has not
passed. Nothing is queued for it: what the kernel will not take is lost, and QUIC sends it again.
"""

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from aioquic.h3.connection import ErrorCode

from broker.engines.http3.quic import Quic
from broker.loop.earliest_timer import EarliestTimer
from broker.rules.access.addresses import Address

_DATAGRAMS_A_TURN = 32  # So that a flood cannot starve other connections, or the deadline.
_RECEIVE_BUFFER = 2**21
_TRANSIENT = frozenset({errno.EAGAIN, errno.ENOBUFS, errno.EINTR})


class UdpSocket:
    def __init__(
        self, quic: Quic, address: Address, port: int, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when the connection may have changed. Raises `OSError`."""
        self._socket = socket.socket(
            socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM
        )
        self._peer = (str(address), port)
        try:
            self._socket.setblocking(False)
            with suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER)
            self._socket.connect(self._peer)
            self._loop = asyncio.get_running_loop()
            quic.connect(self._peer, self._loop.time())
            # A connection outlives the call that opened it, and must not keep its context.
            self._context = Context()
            self._context.run(self._loop.add_reader, self._socket.fileno(), self.receive)
        except BaseException:
            self._socket.close()
            raise
        self._quic, self._on_change = quic, on_change
        self._timer = EarliestTimer(self._loop, self._on_timer)
        self._flush_due = self._closed = False
        self.answered = False
        self.error: int | None = None
        """The `errno` that ended it."""
        self.flush_soon()

    def receive(self) -> None:
        for _ in range(_DATAGRAMS_A_TURN):
            try:
                datagram = self._socket.recv(65535)
            except BlockingIOError:
                break
            except OSError as error:  # It overtakes datagrams that came before it, so read on.
                self._note_error(error)
                continue
            self.answered = True
            try:
                self._quic.receive_datagram(datagram, self._peer, self._loop.time())
            except Exception:  # Input that aioquic did not foresee ends this connection alone.
                self._quic.close(ErrorCode.H3_GENERAL_PROTOCOL_ERROR)
            if self._quic.ending is not None:
                break
        self._on_change()
        self.flush_soon()

    def has_unread(self) -> bool:
        """Ask the kernel, as a busy or blocked event loop may not have seen the peer close."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except OSError as error:
            self._note_error(error)
        return True

    def flush_soon(self) -> None:
        """At the end of this turn, so that what is written in it shares packets."""
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush, context=self._context)

    def _flush(self) -> None:
        self._flush_due = False
        if self._closed:
            return
        self._transmit()
        # A timer that fires too early is harmless, and cheaper than a new one for each packet.
        if (due := self._quic.get_timer()) is not None:
            self._timer.fire_by(due)
        if self.error is None:
            self._on_change()
        else:
            self.receive()

    def _transmit(self) -> None:
        try:
            datagrams = self._quic.datagrams_to_send(self._loop.time())
        except Exception:  # Bad input has left aioquic in a state that it cannot go on from.
            datagrams, self.error = [], errno.EPROTO
        for datagram, _ in datagrams:
            try:
                self._socket.send(datagram)
            except OSError as error:
                self._note_error(error)

    def _on_timer(self, due: float) -> None:
        self._quic.handle_timer(max(due, self._loop.time()))
        self._flush()

    def _note_error(self, error: OSError) -> None:
        # Once a server has answered, a missing route may come back. A closed port will not.
        if error.errno == errno.ECONNREFUSED or not (self.answered or error.errno in _TRANSIENT):
            self.error = error.errno

    def close(self) -> None:
        """Send the close once, and free the socket without waiting for an answer."""
        if self._closed:
            return
        self._closed = True
        self._timer.cancel()
        self._loop.remove_reader(self._socket.fileno())
        with self._socket:
            self._quic.close(ErrorCode.H3_NO_ERROR)
            self._transmit()
