"""Sends a command on a redis-py client, once.

With a single server it uses the client's connections directly. `execute_command` adds retries,
locks and metrics that are not wanted here, and that cost as much CPU as the command itself.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.connection import AbstractConnection, Connection

from broker.store.redis.scripts import milliseconds

Client = Redis | RedisCluster
Argument = bytes | str | int


class Pool(ConnectionPool):
    """Keeps one idle connection checked out, so that most commands skip the pool's bookkeeping."""

    _spare: AbstractConnection | None = None

    async def get_connection(self, *_: Any, **__: Any) -> Any:
        spare, self._spare = self._spare, None
        if spare is not None:
            with suppress(exceptions.ConnectionError):  # Redis has closed it.
                if spare.is_connected and not await spare.can_read():
                    return spare
            await super().release(spare)
        return await super().get_connection()  # type: ignore[no-untyped-call]

    async def release(self, connection: AbstractConnection) -> None:
        if self._spare is None:
            self._spare = connection
        else:
            await super().release(connection)


async def execute(
    client: Client, key: str, words: Sequence[Argument], replicas: int = 0, wait: float = 0.0
) -> tuple[Any, int]:
    """The reply of the node that holds `key`, and how many `replicas` have what it wrote.

    WAIT covers only its own connection's writes, so both go out together on one. A cluster's
    pipeline would not do: it resends a redirected command on another connection.
    """
    if not isinstance(client, RedisCluster):
        connection = await client.connection_pool.get_connection()  # type: ignore[no-untyped-call]
        try:
            return await _exchange(client, connection, words, replicas, wait)
        finally:
            await client.connection_pool.release(connection)
    node = node_of(client, key)
    if not replicas:
        # Left to itself, the client asks some other node, perhaps a dead one, which keys XREAD has.
        return await client.execute_command(*words, target_nodes=node), 0
    connection = node.acquire_connection()
    try:
        return await _exchange(node, connection, words, replicas, wait)
    finally:
        node.release(connection)


async def _exchange(
    server: Redis | ClusterNode,
    connection: Connection,
    words: Sequence[Argument],
    replicas: int,
    wait: float,
) -> tuple[Any, int]:
    packed = _pack(words)
    if replicas:
        packed += _pack(("WAIT", replicas, milliseconds(wait)))
    await connection.send_packed_command(packed, check_health=False)
    try:
        reply = await server.parse_response(connection, str(words[0]))
    except exceptions.ResponseError:
        if replicas:  # WAIT's reply is unread. On any other failure redis-py disconnects.
            await connection.disconnect(nowait=True)
        raise
    try:
        return reply, await connection.read_response() if replicas else 0
    except exceptions.ResponseError:  # It has just become a replica. The script did run.
        return reply, -1


def _pack(words: Sequence[Argument]) -> bytes:
    """redis-py's `pack_command` is several times slower, and a ledger's batch has many keys."""
    parts = [b"*%d" % len(words)]
    for word in words:
        data = word.encode() if isinstance(word, str) else word
        if not isinstance(data, bytes):
            data = str(data).encode()
        parts += _length_line(len(data)), data
    parts.append(b"\r\n")
    return b"".join(parts)


@lru_cache(maxsize=256)
def _length_line(size: int) -> bytes:
    return b"\r\n$%d\r\n" % size


def node_of(cluster: RedisCluster, key: str) -> ClusterNode:
    node = cluster.get_node_from_key(key)
    assert node is not None
    return node
