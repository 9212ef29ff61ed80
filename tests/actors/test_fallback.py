"""A call moves to another profile when that is safe and useful, and remains one call."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from typing import Protocol

import pytest

from broker import (
    AmbiguousExecutionError,
    Broker,
    BrokerError,
    CallAdmitted,
    CallFinished,
    CallMoved,
    ConfigurationError,
    Idempotency,
    Result,
    RetryReason,
    Stage,
)
from broker.audit import AuditLog
from broker.clients import BlockingBroker, client_for, get, paginate, service
from broker.config.loading import load_mapping
from broker.messages.evidence import Report
from broker.rules.request.plan import Planner
from broker.rules.retry.fallback import is_worth_moving
from broker.testing import FaultServer, Reset, Respond, Stall
from broker.testing.scripted import Simulation
from broker.testing.simulation.upstream import Refuse
from tests.harness import KEYS, NO_RETRY, Recorder, Rig, call, profile

CONTRACT = {"idempotency": Idempotency.CONTRACT_IDEMPOTENT}


def pair(first="https://east.example.com/v1", second="https://west.example.com/v2", **settings):
    one = profile(first, fallback=["backup"], auth={"type": "bearer", "token": "one"}, **settings)
    two = {"extends": "api", "base_url": second, "auth": {"type": "bearer", "token": "two"}}
    return {"profiles": {"api": one, "backup": two}}


@asynccontextmanager
async def regions(east=(), west=(), **settings):
    with Simulation().running() as simulation:
        first, second = simulation.script("api", *east), simulation.script("backup", *west)
        recorder = Recorder()
        async with Broker.from_dict(pair(**settings), observers=[recorder]) as broker:
            api = Rig(first, broker, recorder)
            api.backup = second.ledger
            yield api


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (Reset(), {}),
        (Respond(500), {}),
        (Reset(), {"method": "POST", **CONTRACT}),
        (Refuse(), {"method": "POST"}),
        (Respond(429), {"method": "POST"}),
    ],
)
async def test_a_safe_call_moves_at_once_and_stays_one_call(step, options):
    async with regions([step]) as api:
        result = await api.submit(call(template="/things", **options))
    assert (result.served_by, [each.number for each in result.history]) == ("backup", [1, 2])
    [request] = api.backup
    assert (request.path, request.headers["Authorization"]) == ("/v2/things", "Bearer two")
    api.recorder.assert_each_call_finished_once(1)
    [final], [moved] = api.recorder.of(CallFinished), api.recorder.of(CallMoved)
    assert (final.profile, final.served_by, final.attempts, moved.to) == (
        "api",
        "backup",
        2,
        "backup",
    )
    assert len(api.recorder.of(CallAdmitted)) == 1


@pytest.mark.parametrize(
    ("step", "options", "settings"),
    [
        (Reset(), {"method": "POST"}, {}),
        (Respond(503), {"method": "POST"}, {}),
        (Reset(), {"method": "PUT"}, {}),
        (Reset(), {"method": "POST"}, {"idempotency": {"header": "Key", "automatic": True}}),
        (Refuse(), {"method": "POST", "idempotency_key": "order-1"}, KEYS),
        (Respond(404), {}, {}),
        (Respond(429), {}, {"rules": {"no": {"status": 429, "retry": False}}}),
        (Reset(), {}, NO_RETRY),
        (Refuse(), {"query": {"access_token": "mine"}}, {}),
        (Refuse(), {"headers": {"X-Api-Key": "mine"}}, {}),
        (Refuse(), {"signer": type("Own", (), {"sign": lambda self, request: {}})()}, {}),
    ],
)
async def test_a_call_that_must_not_move_stays(step, options, settings):
    async with regions([step], **settings) as api:
        error = await api.fails(call(**options))
    assert (api.backup, error.served_by) == ([], "api")


@pytest.mark.parametrize(
    ("policy", "error"),
    [
        ("openai", {"code": "insufficient_quota"}),
        ("anthropic", {"details": {"error_code": "enforced_spend_limit_reached"}}),
    ],
)
async def test_a_key_that_is_out_of_credit_leaves_its_calls_to_the_next(policy, error):
    no_credit = Respond(429, json={"error": error})
    async with regions([no_credit], [Respond(), no_credit], extends=policy) as api:
        assert (await api.submit(call("POST"))).served_by == "backup"
        assert not (await api.fails(call("POST"))).retryable
    assert (len(api.ledger), len(api.backup)) == (2, 2)


@pytest.mark.parametrize(("method", "moves"), [("POST", True), ("GET", False)])
async def test_a_rule_can_keep_a_call_but_never_moves_a_write_in_doubt(method, moves):
    async with regions([Respond(500)], rules={"any": {"status": 500, "fallback": moves}}) as api:
        await api.fails(call(method))
    assert (len(api.ledger), api.backup) == (1, [])


async def test_a_write_in_doubt_at_the_fallback_does_not_come_back():
    async with regions([Respond(429), Respond()], [Reset()]) as api:
        error = await api.fails(call("POST"), AmbiguousExecutionError)
    assert (error.profile, error.served_by, len(api.ledger), len(api.backup)) == (
        "api", "backup", 1, 1,
    )  # fmt: skip


async def test_each_profile_has_its_own_attempts_and_the_call_then_ends():
    async with regions([Respond(503)], [Respond(502)]) as api:
        error = await api.fails(call())
    assert (len(api.ledger), len(api.backup), error.attempts) == (3, 3, 6)


async def test_a_dead_region_fails_no_safe_call_and_no_write_runs_in_both():
    async def work(number):
        await asyncio.sleep(number * 0.02)
        method = "POST" if number % 2 else "GET"
        return method, (await api.all([call(method, f"/{number}")]))[0]

    async with regions([Reset()]) as api:
        answers = await asyncio.gather(*map(work, range(1000)))
    assert all(isinstance(answer, Result) for method, answer in answers if method == "GET")
    east, west = (
        {r.path[3:] for r in each if r.method == "POST"} for each in (api.ledger, api.backup)
    )
    assert not east & west
    assert len(west) > 470


@pytest.mark.parametrize(("callers", "each"), [(20, 30), (6, 100), (600, 1)])
async def test_two_keys_give_twice_the_rate(callers, each):
    async def work():
        return [(await api.submit(call("POST"))).served_by for _ in range(each)]

    async with regions(quota={"rate": 20}, timeout={"total": "5m"}) as api:
        began = asyncio.get_running_loop().time()
        served = await asyncio.gather(*(work() for _ in range(callers)))
        seconds = asyncio.get_running_loop().time() - began
    assert 1.9 * 20 <= 600 / seconds <= 2.02 * 20
    assert len(api.recorder.of(CallMoved)) < 600 * 10
    assert set(Counter(name for names in served for name in names)) == {"api", "backup"}


async def test_a_call_comes_back_if_the_first_profile_is_ready_sooner():
    east = Respond(429, headers={"Retry-After": "2"}), Respond()
    async with regions(east, [Respond(429, headers={"Retry-After": "20"})]) as api:
        result = await api.submit(call("POST"))
    assert (result.served_by, result.attempts) == ("api", 3)
    assert 2 <= result.elapsed < 3


@pytest.mark.parametrize("when_refused", ["fail", "wait"])
async def test_when_every_circuit_is_open_the_policy_decides(when_refused):
    settings = {"circuit": {"min_calls": 1}, "when_refused": when_refused, **NO_RETRY}
    steps = Respond(503), Respond()
    async with regions(steps, steps, **settings) as api:
        await api.fails(call())
        await api.fails(call())
        [answer] = await api.all([call()])
    assert isinstance(answer, Result if when_refused == "wait" else BrokerError)


async def test_a_call_keeps_its_deadline_and_can_be_cancelled_where_it_is():
    async with regions([Respond(429, delay=1)], [Stall()]) as api:
        assert (await api.fails(call("POST", timeout=3))).elapsed == pytest.approx(3, abs=0.1)
        handle = api.broker.start(call("POST"))
        await asyncio.sleep(2)
        assert handle.cancel()
        assert handle.outcome == "UNKNOWN"
        assert api.broker.health()["profiles"]["backup"]["calls"]["active"] == 0


async def test_a_restricted_view_needs_permission_for_the_first_profile_only():
    async with regions([Refuse()]) as api:
        assert (await api.broker.restricted("api:submit").submit(call())).served_by == "backup"


async def test_streams_and_links_move_over_real_sockets():
    def page(request):
        more = {"Link": f'<{west.url}/v2/items?page=2>; rel="next"'}
        return Respond(json=[2]) if request.query else Respond(json=[1], headers=more)

    async with (
        FaultServer(Respond(503)) as east,
        FaultServer(page) as west,
        Broker.from_dict(pair(f"{east.url}/v1", f"{west.url}/v2")) as broker,
    ):
        async with broker.stream(call(template="/items")) as stream:
            assert (stream.served_by, [chunk async for chunk in stream]) == ("backup", [b"[1]"])
        pages = paginate(broker, call(template="/items", returns=list))
        assert [each.body async for each in pages] == [[1], [2]]
    assert [each.path for each in east.ledger] == ["/v1/items"] * 3


async def test_typed_and_blocking_callers_move_too():
    @service("api")
    class Things(Protocol):
        @get("/things")
        def things(self) -> list[int]: ...

    def use(settings):
        with BlockingBroker.from_dict(settings) as broker, broker.stream(call()) as stream:
            return stream.served_by, client_for(Things, broker.restricted("api:client")).things()

    async with FaultServer(listening=False) as east, FaultServer(Respond(json=[1])) as west:
        assert await asyncio.to_thread(use, pair(east.url, west.url)) == ("backup", [1])


@pytest.mark.parametrize("audit", ["required", "best_effort"])
async def test_a_doubt_is_listed_under_the_profile_that_got_the_write(redis, audit):
    async with FaultServer(Respond(429)) as east, FaultServer(Respond(), Reset()) as west:
        store = {"store": {"url": redis.url, "timeout": "5s"}}
        settings = pair(east.url, west.url, audit=audit) | store
        async with Broker.from_dict(settings) as broker:
            await broker.submit(call("POST", reference="done"))
            with pytest.raises(AmbiguousExecutionError):
                await broker.submit(call("POST", reference="lost"))
        async with AuditLog.from_dict(settings) as log:
            doubts = await log.unknown()
    assert [(each.call.reference, each.call.profile) for each in doubts] == [("lost", "backup")]


async def test_a_reload_that_removes_the_fallback_loses_no_call():
    async with regions([Respond(503, delay=1), Respond()]) as api:
        under_way = api.start(call())
        await asyncio.sleep(0.5)
        alone = pair()["profiles"]["api"] | {"fallback": []}
        await api.broker.reload({"profiles": {"api": alone}})
        assert ((await under_way).served_by, api.backup) == ("api", [])


@pytest.mark.parametrize("may_retry", [True, False])
def test_renewed_credentials_are_tried_in_place_unless_no_attempt_is_left(may_retry):
    plan = Planner("api", load_mapping(pair()).profiles["api"], {}).plan(call())
    report, renewed = Report(Stage.COMPLETE, True), RetryReason.CREDENTIALS_RENEWED
    assert is_worth_moving(report, plan, renewed, may_retry=may_retry) is not may_retry


async def test_a_call_that_waits_in_a_removed_fallback_goes_back():
    pauses = [Respond(429, headers={"Retry-After": seconds}) for seconds in "53"]
    async with regions([pauses[0], Respond()], [pauses[1]], cooldown={"max": 0}) as api:
        under_way = api.start(call("POST"))
        await asyncio.sleep(1)
        alone = pair(cooldown={"max": 0})["profiles"]["api"] | {"fallback": []}
        await api.broker.reload({"profiles": {"api": alone}})
        assert ((await under_way).served_by, len(api.backup)) == ("api", 1)


async def test_a_key_that_a_fallback_made_cannot_be_sent_to_the_first_profile():
    keys = {"idempotency": {"header": "Key", "automatic": True}}
    async with regions([Respond(429), Respond()], [Reset()], **keys) as api:
        doubt = await api.fails(call("POST"), AmbiguousExecutionError)
        refusal = await api.fails(call("POST", idempotency_key=doubt.idempotency_key))
    assert doubt.idempotency_key == f"{api.backup[0].headers['Key']};served_by=backup"
    assert ("fallback profile" in str(refusal), len(api.ledger)) == (True, 1)


async def test_a_key_that_a_link_echoes_stays_with_its_own_profile():
    settings = pair()
    for name, table in settings["profiles"].items():
        table["auth"] = {"type": "api_key", "query": "key", "key": f"of-{name}"}
    with Simulation().running() as simulation:
        east, west = simulation.script("api", Respond(503)), simulation.script("backup")
        async with Broker.from_dict(settings) as broker:
            await broker.submit(
                call(template="", url="https://west.example.com/v2/x?key=of-backup")
            )
    assert [east.ledger[0].target, west.ledger[0].target] == [
        "/v1/x?key=of-api",
        "/v2/x?key=of-backup",
    ]


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        (["b"], ["a"], "leads back to a"),
        (["a"], [], "leads back"),
        (["bb"], [], "no profile named"),
    ],
)
def test_a_bad_chain_fails_at_start_up(first, second, problem):
    url = "https://api.example.com"
    profiles = {"a": profile(url, fallback=first), "b": profile(url, fallback=second)}
    with pytest.raises(ConfigurationError, match=problem):
        Broker.from_dict({"profiles": profiles})
