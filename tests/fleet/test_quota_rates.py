"""A quota reaches its rate and keeps to it, in virtual time. `make bench-quota` uses real time."""

import asyncio
from itertools import cycle
from random import Random

import pytest

from broker import Broker, OverloadedError
from broker.actors.limits.bulkhead import Bulkhead
from broker.engines.connect import sockets
from broker.store.memory import quotas as memory_quotas
from broker.testing import Respond
from broker.testing.simulation.clock import VirtualLoop
from broker.testing.simulation.environment import Fleet, use_environment
from broker.testing.simulation.store import Outage, SharedStore
from tests.harness import call, most_in_any_window, profile, rig


class CoarseLoop(VirtualLoop):
    """Like a real one, it waits in whole milliseconds. `block` stands for a blocking call."""

    def select(self, timeout):
        return super().select(timeout and -(-timeout // 0.001) * 0.001)

    def block(self, seconds):
        self._now += seconds


class SteadyHub(SharedStore):
    def one_way(self):
        return self.latency


class Upstream:
    def __init__(self):
        self.ledger = []

    def connect(self, profile):
        return None

    def arrive(self, hit):
        self.ledger.append(hit)
        return Respond()


def arrivals(round_trips, **options):
    return [hit.at for hit in requests(round_trips, **options)]


def requests(
    round_trips,
    *,
    callers=40,
    seconds=4,
    beside=None,
    parts=None,
    named=None,
    options=None,
    **settings,
):
    """What the upstream got. There is a worker for each round trip; None has no store."""

    async def keep_calling(number, broker):
        while True:
            await broker.submit(call("POST", f"/{number}", **options() if options else {}))

    async def main():
        hub, brokers = SteadyHub(Random(0), 0), []
        for round_trip in round_trips:
            own = SteadyHub(Random(0), (round_trip or 0) / 2)
            own.memory = hub.memory
            store = {} if round_trip is None else {"store": {"url": "redis://127.0.0.1:1"}}
            with use_environment(Fleet(upstream, own, Random(len(brokers))).environment()):
                profiles = {"api": profile("https://api.example.com", **settings)}
                brokers.append(
                    Broker.from_dict(
                        {"profiles": profiles, "quotas": named or {}, **store}, **parts or {}
                    )
                )
        work = [keep_calling(*each) for each in enumerate(brokers) for _ in range(callers)]
        tasks = [*map(asyncio.create_task, [*work, *([beside()] if beside else [])])]
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()
        ended = await asyncio.gather(*tasks, return_exceptions=True)
        assert all(isinstance(each, asyncio.CancelledError) for each in ended), ended
        for broker in brokers:
            await broker.close()

    upstream = Upstream()
    with asyncio.Runner(loop_factory=CoarseLoop) as runner:
        runner.run(main())
    return upstream.ledger


def assert_reached_and_kept(times, rate, burst=1):
    assert sum(1.5 <= at < 3.5 for at in times) >= 0.95 * 2 * rate
    assert most_in_any_window(times, 1) <= rate + burst


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("round_trip", [0.005, 0.02, 0.05, 0.15])
def test_the_rate_does_not_depend_on_the_distance_to_the_store(round_trip, workers):
    assert_reached_and_kept(arrivals([round_trip] * workers, quota={"rate": 100}), 100)


@pytest.mark.parametrize("burst", [1, 20])
def test_neither_a_near_nor_a_distant_worker_starves(burst):
    hits = requests([0.001, 0.001, 0.1], quota={"rate": 100, "burst": burst})
    assert len(hits) >= 380
    assert all(sum(hit.path == f"/{n}" and hit.at > 1 for hit in hits) >= 15 for n in range(3))


@pytest.mark.parametrize("round_trip", [0.02, 0.05])
def test_one_caller_alone_reaches_the_rate(round_trip):
    assert_reached_and_kept(arrivals([round_trip], callers=1, quota={"rate": 100}), 100)


@pytest.mark.parametrize("rate", [300, 700, 1000, 2500])
def test_a_rate_finer_than_the_loops_timers_is_reached(rate):
    assert_reached_and_kept(arrivals([None], quota={"rate": rate}), rate, 1 + rate // 1000)


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window"])
def test_a_window_is_used_fully_from_afar(algorithm):
    times = arrivals([0.05], quota={"rate": 100, "algorithm": algorithm})
    assert 190 <= sum(1 <= at < 3 for at in times) <= 200


@pytest.mark.parametrize("burst", [1, 20])
def test_a_required_audit_costs_no_quota(burst):
    times = arrivals([0.02], audit="required", quota={"rate": 100, "burst": burst})
    assert_reached_and_kept(times, 100, burst)


def test_attempts_stop_preparing_ahead_once_preparing_is_quick_again(monkeypatch):
    def hook(intent):
        return asyncio.sleep(0.2 if asyncio.get_running_loop().time() < 0.5 else 0)

    def wait_for_permit(bulkhead):
        waited_at.append(asyncio.get_running_loop().time())
        return acquire(bulkhead)

    waited_at, acquire = [], Bulkhead.acquire
    monkeypatch.setattr(Bulkhead, "acquire", wait_for_permit)
    load = {"callers": 400, "parts": {"before_send": [hook]}}
    times = arrivals([None], quota={"rate": 700}, **load)
    assert_reached_and_kept(times, 700)
    assert 0 < max(waited_at) < 1.5


def test_a_slow_hook_costs_no_quota():
    chance = Random(0)
    parts = {"before_send": [lambda intent: asyncio.sleep(chance.uniform(0.02, 0.15))]}
    assert_reached_and_kept(arrivals([None], parts=parts, quota={"rate": 100}), 100)


@pytest.mark.parametrize("rate", [1000, 100_000])
@pytest.mark.parametrize("seconds", [0.05, 0.5])
def test_a_loop_that_is_blocked_in_every_turn_keeps_half_its_calls(seconds, rate):
    async def block_every_turn():
        while True:
            asyncio.get_running_loop().block(seconds)
            await asyncio.sleep(0)

    load = {"callers": 20, "seconds": 100 * seconds, "beside": block_every_turn}
    with_quota = arrivals([0.001], quota={"rate": rate}, **load)
    assert len(with_quota) >= len(arrivals([0.001], **load)) / 2 > 0


@pytest.mark.parametrize("round_trip", [None, 0.05])
@pytest.mark.parametrize("seconds", [0.04, 0.3, 1.5])
def test_grants_that_fell_due_in_a_stall_do_not_lift_the_rate(seconds, round_trip):
    async def stall_now_and_then():
        while True:
            await asyncio.sleep(1.303)
            asyncio.get_running_loop().block(seconds)

    times = arrivals([round_trip], seconds=8, beside=stall_now_and_then, quota={"rate": 100})
    assert 95 <= most_in_any_window(times, 1) <= 101


def uneven_stalls(seed, seconds):
    async def stall_now_and_then():
        chance = Random(seed)
        while True:
            await asyncio.sleep(chance.uniform(0.2, 1.5))
            asyncio.get_running_loop().block(seconds * chance.uniform(0.7, 1.3))

    return stall_now_and_then


@pytest.mark.parametrize("workers", [1, 2, 8])
@pytest.mark.parametrize(("seconds", "least"), [(0.03, 565), (0.06, 525), (0.15, 460), (1.2, 210)])
@pytest.mark.parametrize("seed", range(3))
def test_stalls_at_uneven_times_do_not_lift_the_rate(seed, seconds, least, workers):
    load = {"callers": 30, "seconds": 6, "beside": uneven_stalls(seed, seconds)}
    times = arrivals([0.05] * workers, quota={"rate": 100}, **load)
    assert most_in_any_window(times, 1) <= 101
    assert len(times) >= least


@pytest.mark.parametrize("seed", range(3))
def test_late_grants_are_made_up_for_at_their_own_cost(seed):
    chance = Random(seed)

    def options():
        tokens = chance.choice([50] * 19 + [1000])
        return {"cost": {"tokens": tokens}, "headers": {"Tokens": str(tokens)}}

    hits = requests(
        [0.02] * 4,
        callers=8,
        seconds=8,
        quota={"unit": "tokens", "rate": 10_000, "burst": 2000},
        options=options,
        beside=uneven_stalls(seed, 0.1),
    )
    fifties = [hit.at for hit in hits for _ in range(int(hit.headers["Tokens"]) // 50)]
    assert 50 * most_in_any_window(fifties, 1) <= 12_000
    assert 50 * len(fifties) >= 72_000


def test_a_late_grant_above_the_local_share_holds_nobody_up_in_an_outage(monkeypatch):
    tokens = [400]

    async def stall_and_lose_the_store():
        await asyncio.sleep(1.78)
        asyncio.get_running_loop().block(0.5)
        tokens[0] = 10
        monkeypatch.setattr(SteadyHub, "outage", lambda _: Outage(0, 10, False))
        await asyncio.Event().wait()

    times = arrivals(
        [0.02],
        callers=1,
        quota={"unit": "tokens", "rate": 1000, "local_share": 0.25},
        options=lambda: {"cost": {"tokens": tokens[0]}},
        beside=stall_and_lose_the_store,
    )
    assert sum(at > 3 for at in times) >= 20


def test_calls_of_varying_cost_keep_half_their_rate_on_a_blocked_loop():
    async def block_every_turn():
        while True:
            asyncio.get_running_loop().block(0.05)
            await asyncio.sleep(0)

    chance, load = Random(0), {"callers": 20, "seconds": 8, "beside": block_every_turn}
    with_quota = arrivals(
        [0.001],
        quotas=["tokens"],
        named={"tokens": {"unit": "tokens", "rate": 10**8}},
        options=lambda: {"cost": {"tokens": chance.randint(10, 190)}},
        **load,
    )
    assert len(with_quota) >= len(arrivals([0.001], **load)) / 2 > 0


def test_an_accounts_rate_holds_when_each_tenant_has_a_quota_too():
    tenants = cycle(map(str, range(60)))
    times = arrivals(
        [0.05],
        callers=120,
        quota={"rate": 2},
        quotas=["account"],
        named={"account": {"rate": 100}},
        options=lambda: {"partition": next(tenants)},
    )
    assert_reached_and_kept(times, 100)


async def test_a_grant_that_expires_in_a_dial_wastes_no_connection(monkeypatch):
    connect, dials = sockets.start_connection, []

    async def connect_slowly(*arguments, **options):
        dials.append(await asyncio.sleep(0.04))
        return await connect(*arguments, **options)

    monkeypatch.setattr(sockets, "start_connection", connect_slowly)
    async with rig(Respond(headers={"Connection": "close"}), quota={"rate": 100}) as api:
        await api.all(call("POST") for _ in range(30))
    assert len(api.ledger) == len(dials) == 30


async def test_too_many_partitions_get_an_error_that_names_the_limit(monkeypatch):
    monkeypatch.setattr(memory_quotas, "MAX_COUNTERS", 3)
    async with rig(quota={"rate": 1, "per": "1h"}) as api:
        await api.all(call(partition=tenant) for tenant in "abc")
        error = await api.fails(call(partition="d"), OverloadedError)
    assert "at most 3 partitions" in str(error)
    assert (error.outcome, error.retryable, len(api.ledger)) == ("NOT_EXECUTED", True, 3)


def test_bursts_far_below_the_rate_seldom_wait_for_the_store():
    """Each burst leaves most of the spares unused, so they run out by age and not by count."""
    waited = []

    async def main():
        fleet = Fleet(upstream, SteadyHub(Random(0), 0.001), Random(0))
        profiles = {"api": profile("https://api.example.com", quota={"rate": 10**6})}
        with use_environment(fleet.environment()):
            broker = Broker.from_dict(
                {"profiles": profiles, "store": {"url": "redis://127.0.0.1:1"}}
            )
        async with broker:
            for _ in range(150):
                before, burst = len(upstream.ledger), [broker.start(call()) for _ in range(20)]
                await asyncio.sleep(0.001)
                waited.append(len(upstream.ledger) - before < len(burst))
                await asyncio.sleep(0.005)

    upstream = Upstream()
    with asyncio.Runner(loop_factory=CoarseLoop) as runner:
        runner.run(main())
    assert len(upstream.ledger) == 3000
    assert sum(waited) <= len(waited) / 6
