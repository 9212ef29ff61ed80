"""Several processes behave as one client, counted at the server."""

import asyncio
import time
from collections import Counter

import pytest

from broker.testing import FaultServer, Respond
from tests.fleet.support import configuration, workers
from tests.harness import NO_CIRCUIT, QUICK_RETRY, most_in_any_window, profile, until
from tests.support.arrival_times import KERNEL_STAMPS_TCP, ArrivalTimeServer
from tests.support.redis import run_redis
from tests.support.redis_sets import run_cluster, run_sentinels

QUOTA = {"rate": 50, "burst": 5}
TOKEN = {"access_token": "t", "token_type": "Bearer", "expires_in": 3600}


def busiest_second(requests):
    return most_in_any_window([each.at for each in requests], 1)


def rate_between(requests, start, end):
    return sum(start <= each.at < end for each in requests) / (end - start)


def outlived_their_deadline(endings, deadline):
    return [seconds for _, seconds in endings if seconds > deadline + 0.5]


async def test_four_workers_use_one_quota_fully_also_after_a_slow_token(redis, record_property):
    async with (
        ArrivalTimeServer() as server,
        ArrivalTimeServer(Respond(json=TOKEN, delay=2)) as issuer,
    ):
        auth = {
            "type": "oauth2_client_credentials",
            "token_url": issuer.url,
            "client_id": "shop",
            "client_secret": "a-long-and-random-secret",
        }
        config = configuration(server, {"url": redis.url}, quota=QUOTA, auth=auth)
        async with workers(4, config) as fleet:
            fleet.order(callers=30, seconds=4)
            endings = await fleet.endings()
    first = server.ledger[0].at
    most, used = busiest_second(server.ledger), rate_between(server.ledger, first, first + 4)
    record_property("figures", (most, used))
    assert {code for code, _ in endings} == {"ok"}
    assert first - issuer.ledger[0].at >= 2
    assert most <= 55
    assert used >= 0.95 * 50


@pytest.mark.skipif(not KERNEL_STAMPS_TCP, reason="only Linux notes when TCP data arrived")
async def test_a_pause_of_the_counting_server_does_not_look_like_a_burst(redis):
    async with (
        ArrivalTimeServer() as server,
        workers(2, configuration(server, {"url": redis.url}, quota=QUOTA)) as fleet,
    ):
        fleet.order(callers=30, seconds=1.5)
        await until(lambda: len(server.ledger) >= 20)
        paused = time.monotonic()
        time.sleep(0.6)
        await fleet.endings()
    assert rate_between(server.ledger, paused + 0.1, paused + 0.5) > 0
    assert busiest_second(server.ledger) <= 55


async def test_without_a_store_each_worker_sends_the_whole_quota(record_property):
    async with (
        ArrivalTimeServer() as server,
        workers(4, configuration(server, None, quota=QUOTA)) as fleet,
    ):
        fleet.order(callers=5, seconds=1.5)
        await fleet.endings()
    record_property("figures", busiest_second(server.ledger))
    assert busiest_second(server.ledger) > 150


async def test_an_outage_costs_the_fleet_one_budget(redis, record_property):
    settings = {"budget": {"min_per_second": 0.5, "window": "60s"}, **NO_CIRCUIT, **QUICK_RETRY}
    async with (
        FaultServer(Respond(503)) as server,
        workers(4, configuration(server, {"url": redis.url}, **settings)) as fleet,
    ):
        fleet.order(callers=10, calls=25)
        retries = -len(await fleet.endings()) + len(server.ledger)
    record_property("figures", retries)
    assert 100 <= retries <= 0.1 * 1000 + 30


HARMS = {
    "killed": (lambda redis: redis.kill(), lambda redis: redis.start()),
    "paused": (lambda redis: redis.pause(), lambda redis: redis.resume()),
    "flushed": (lambda redis: redis.command("FLUSHALL"), lambda redis: None),
}


@pytest.mark.parametrize("harm", HARMS)
async def test_limits_hold_while_redis_is_harmed_and_recover_by_themselves(redis, harm):
    def answer(request):
        pause = Respond(429, headers={"Retry-After": "50"})
        return {"/failing": Respond(503), "/pausing": pause}.get(request.path, Respond())

    def count(name, since=0):
        return sum(each.path == f"/{name}" and each.at > since for each in server.ledger)

    async def ask(who, **order):
        before = count(order["profile"])
        fleet.order(who, **order)
        assert not outlived_their_deadline(await fleet.endings(who), 3)
        return count(order["profile"]) - before

    async with ArrivalTimeServer(answer) as server:
        common = {"timeout": {"total": 3}, **NO_CIRCUIT, **QUICK_RETRY}
        budget = {"ratio": 0, "min_per_second": 0.1, "window": "50s"}
        profiles = {
            "api": profile(server.url, quota=QUOTA, **common),
            "failing": profile(server.url, budget=budget, **common),
            "pausing": profile(server.url, **common),
        }
        profiles["later"] = profiles["failing"]
        config = configuration(server, {"url": redis.url, "timeout": 0.4}, {"profiles": profiles})
        async with workers(4, config) as fleet:
            loaded, idle = fleet.processes[:2], fleet.processes[2:]
            fleet.order(loaded, callers=4, seconds=3, pause=0.01)
            await until(lambda: count("api") >= 20)
            HARMS[harm][0](redis)
            harmed = time.monotonic()
            if harm != "flushed":
                # Each has its own budget of 5, and its own cooldown.
                assert await ask(idle, profile="failing", callers=20, calls=1) == 2 * (20 + 5)
                assert await ask(idle, profile="pausing", calls=3, partition="during") == 2
            endings = await fleet.endings(loaded)
            assert not outlived_their_deadline(endings, 3)
            codes = Counter(code for code, _ in endings)
            if harm == "flushed":
                assert codes.keys() == {"ok"}
            else:
                assert all(code == "ok" or "STORE" in code for code in codes)
                assert count("api", harmed + 0.5) == 0
            # A flush refills the burst, and forgets the two grants that were reserved ahead.
            most = 55 + 5 + (2 if harm == "flushed" else 0)
            assert busiest_second([r for r in server.ledger if r.path == "/api"]) <= most

            HARMS[harm][1](redis)
            async with asyncio.timeout(20):
                while await ask(None, profile="api", calls=1, pause=0.05) < 4:
                    pass
            server.script(lambda got: Respond(503) if got.path == "/later" else answer(got))
            assert await ask(None, profile="later", callers=10, calls=1) == 40 + 5
            await ask(idle[:1], profile="pausing", calls=1, partition="after")
            await asyncio.sleep(0.8)
            assert await ask(None, profile="pausing", calls=1, partition="after") == 0


@pytest.mark.parametrize("run_set", [run_cluster, run_sentinels])
async def test_a_hung_master_is_replaced_under_load(run_set):
    async def keep_loading(until_sent):
        async with asyncio.timeout(60):
            while len(server.ledger) < until_sent:
                fleet.order(callers=4, seconds=0.5, pause=0.01)
                endings.extend(await fleet.endings())

    endings = []
    with run_set() as redis:
        async with ArrivalTimeServer() as server:
            store = redis.store | {"timeout": 0.4}
            config = configuration(server, store, quota=QUOTA, timeout={"total": 3})
            async with workers(2, config) as fleet:
                loading = asyncio.create_task(keep_loading(80))
                await until(lambda: len(server.ledger) >= 20)
                redis.master.pause()
                await loading
        assert redis.replica.command("INFO", "replication")["role"] == "master"
    codes = {code for code, _ in endings}
    assert {"ok"} < codes <= {"ok", "STORE_UNAVAILABLE", "STORE_INDETERMINATE"}
    assert not outlived_their_deadline(endings, 3)
    assert busiest_second(server.ledger) <= 55


async def test_a_dump_of_redis_holds_no_partition_value(tmp_path):
    tenant = "customer-alice@example.com"
    with run_redis(f"rdbcompression no\ndir {tmp_path}\n") as redis:
        async with (
            FaultServer(Respond(503), Respond(429, headers={"Retry-After": "50"})) as server,
            workers(
                1, configuration(server, {"url": redis.url}, quota={"rate": 1, "burst": 9})
            ) as f,
        ):
            f.order(calls=1, partition=tenant)
            await f.endings()
            await until(lambda: redis.command("KEYS", "*cooldowns"))
        redis.command("SAVE")
    dump = (tmp_path / "dump.rdb").read_bytes()
    assert all(kind in dump for kind in (b":quota:", b":budget:", b":cooldowns"))
    assert b"alice" not in dump
