"""A FaultServer whose ledger has the time at which the kernel received each request.

A plain one notes the time when it reads a request. After any pause of the test's process, it reads
what other processes sent meanwhile all at once, and an even rate then looks like a burst.
"""

import socket
import struct
import sys
import time

from broker.testing import FaultServer

KERNEL_STAMPS_TCP = sys.platform == "linux"
_SO_TIMESTAMP = 29  # The socket module has no name for it.
_TIMEVAL = struct.Struct("ll")


class _StampedSocket(socket.socket):
    received_at = None

    def recv(self, size):
        data, stamps, *_ = self.recvmsg(size, socket.CMSG_SPACE(_TIMEVAL.size))
        for *_, stamp in stamps:
            seconds, microseconds = _TIMEVAL.unpack(stamp)
            self.received_at = seconds + microseconds / 1e6
        return data


class ArrivalTimeServer(FaultServer):
    async def listen(self):
        # Times are compared with each other, so they all need the same offset between the clocks.
        self._to_loop_time, self._sockets = time.monotonic() - time.time(), []
        if KERNEL_STAMPS_TCP:  # Connections inherit it, and so have it before they are accepted.
            self._bound()._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        await super().listen()

    def _accept(self, accepted):
        self._sockets.append(_StampedSocket(fileno=accepted.detach()))
        super()._accept(self._sockets[-1])

    async def _handle(self, wire, request):
        if received_at := self._sockets[request.connection - 1].received_at:
            request.at = received_at + self._to_loop_time
        return await super()._handle(wire, request)
