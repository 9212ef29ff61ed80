"""Closing drains: attempts under way finish, and nothing new starts."""

import asyncio

import pytest

from broker import (
    AmbiguousExecutionError,
    BrokerClosedError,
    DenialReason,
    Outcome,
    RemoteError,
    Result,
    RetryScheduled,
)
from broker.testing import Respond, Stall
from tests.harness import broker_for, call, rig, until


async def test_attempts_in_flight_finish_and_other_calls_are_refused():
    async with rig(Respond(delay=0.2), admission={"max_active": 1}) as api:
        running, waiting = api.start(call("POST")), api.start(call("POST"))
        await api.server.wait_for(1)
        closing = asyncio.create_task(api.broker.close())
        late = api.start(call("POST"))
        answers = await asyncio.gather(running, waiting, late, return_exceptions=True)
        await closing
        await api.fails(call(), BrokerClosedError)
        await until(lambda: api.server.open_connections == 0)
    assert list(map(type, answers)) == [Result, BrokerClosedError, BrokerClosedError]
    assert len(api.ledger) == 1
    api.recorder.assert_each_call_finished_once(4)


@pytest.mark.parametrize("status", [503, 429])
async def test_a_scheduled_retry_is_dropped(status):
    async with rig(Respond(status, headers={"Retry-After": "5"}), virtual=True) as api:
        task = api.start(call())
        await until(lambda: api.recorder.of(RetryScheduled))
        await asyncio.sleep(0.01)
    with pytest.raises(RemoteError) as raised:
        await task
    assert (raised.value.denial, len(api.ledger)) == (DenialReason.DRAINING, 1)
    assert "the broker is closing" in str(raised.value)


async def test_an_attempt_that_fails_while_draining_is_not_retried():
    async with rig(Respond(503, delay=0.1), virtual=True) as api:
        task = api.start(call())
        await api.server.wait_for(1)
    assert (task.exception().denial, len(api.ledger)) == (DenialReason.DRAINING, 1)


async def test_calls_that_outlast_the_shutdown_timeout_end_with_true_outcomes():
    async with rig(
        Stall(), timeout={"shutdown": "100ms"}, bulkhead={"max_concurrent": 1}, virtual=True
    ) as api:
        sent, queued = api.start(call("POST")), api.start(call("POST"))
        await api.server.wait_for(1)
    assert isinstance(sent.exception(), AmbiguousExecutionError)
    assert isinstance(sent.exception().failure, BrokerClosedError)
    assert (queued.exception().outcome, len(api.ledger)) == (Outcome.NOT_EXECUTED, 1)


async def test_cancelling_close_ends_every_call_at_once():
    async with rig(Stall()) as api:
        task = api.start(call("POST"))
        await api.server.wait_for(1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(api.broker.close(), 0.05)
        assert isinstance(task.exception(), AmbiguousExecutionError)
        await until(lambda: api.server.open_connections == 0)


def test_a_broker_used_from_a_second_event_loop_says_why_it_cannot_work():
    broker = broker_for("http://127.0.0.1:1")
    with pytest.raises(Exception, match="method must be"):
        asyncio.run(broker.submit(call("TRACE")))
    with pytest.raises(BrokerClosedError, match="another event loop"):
        asyncio.run(broker.submit(call("TRACE")))
