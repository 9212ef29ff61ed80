"""Ending a doubt by asking the upstream, in virtual time."""

import asyncio
import time

import pytest

from broker import (
    ABSENT,
    Broker,
    Call,
    ConfigurationError,
    ConnectionLostError,
    Found,
    InvalidCallError,
    Outcome,
    OutcomePendingError,
    Principal,
    ResultUnavailableError,
)
from broker.testing import Reset, Respond, Stall
from tests.harness import NO_RETRY, profile
from tests.once.support import (
    WITH_KEYS,
    WITH_LOOKUP,
    Provider,
    charge,
    failure,
    virtual_fleet,
    with_lookup,
)

BY_FUNCTION = {"operations": {"charge": {"lookup": {"settle": "2s"}}}}


def now():
    return asyncio.get_running_loop().time()


async def open_records(broker):
    return await broker._running.once.records.ledger.open_records()


@pytest.mark.parametrize(
    ("fault", "posts", "replayed"),
    [("lose reply", 1, True), (("commit after", 1.9), 1, True), ("lose request", 2, False)],
)
async def test_one_submission_ends_its_own_doubt(fault, posts, replayed):
    async with virtual_fleet(provider := Provider(fault), **WITH_LOOKUP) as fleet:
        broker = await fleet.worker()
        result = await broker.submit(charge())
        lookups = len(provider.lookups)
        again = await broker.submit(charge())
    assert (result.body["id"], result.outcome, result.replayed) == ("ch_1", "SUCCEEDED", replayed)
    assert (provider.executed, len(provider.posts), result.attempts) == (
        {"order-1": 1},
        posts,
        posts,
    )
    assert (again.body, len(provider.lookups)) == (result.body, lookups)
    assert provider.lookups[0].headers["Cache-Control"] == "no-cache"


async def test_absent_counts_only_from_a_lookup_that_started_after_settle():
    async def slow_and_stale(request):
        await asyncio.sleep(3)
        return Respond(json={"data": []})

    async with virtual_fleet(provider := Provider(("commit after", 1)), **WITH_LOOKUP) as fleet:
        provider.lookup_steps.append(slow_and_stale)
        result = await (await fleet.worker()).submit(charge())
    assert (result.replayed, len(provider.posts)) == (True, 1)


async def test_when_settle_is_beyond_the_deadline_the_call_says_when_to_come_back():
    async with virtual_fleet(
        provider := Provider("lose request"), **with_lookup(settle="5m")
    ) as fleet:
        broker, began = await fleet.worker(), now()
        error = await failure(broker, charge())
        assert now() - began < 1
        assert (type(error), error.retryable, error.outcome) == (
            OutcomePendingError,
            True,
            "UNKNOWN",
        )
        assert type(error.failure) is ConnectionLostError
        assert error.retry_at.timestamp() - time.time() == pytest.approx(300, abs=5)
        await asyncio.sleep(300)
        assert not (await broker.submit(charge())).replayed
    assert provider.executed == {"order-1": 1}


async def test_resends_after_absent_count_as_attempts():
    async with virtual_fleet(provider := Provider(*["lose request"] * 9), **WITH_LOOKUP) as fleet:
        error = await failure(await fleet.worker(), charge())
    assert (type(error), error.outcome, error.retryable) == (
        ConnectionLostError,
        "NOT_EXECUTED",
        True,
    )
    assert len(provider.posts) == error.attempts == 3


@pytest.mark.parametrize(
    "reply",
    [
        Respond(json={"data": [{"reference": "order-10"}]}),
        Respond(json={"data": None}),
        Respond(json={"data": {}}),
        Respond(json={"items": []}),
        Respond(json=[]),
        Respond(json={"data": [7, None]}),
        Respond(body=b"<html>"),
        Respond(body=b""),
        Respond(204),
        Respond(404),
        Respond(401, json={"data": []}),
        Respond(500, json={"data": []}),
        Reset(),
        Stall(),
    ],
    ids=repr,
)
async def test_a_lookup_that_fails_or_has_another_shape_leaves_the_doubt(reply):
    async with virtual_fleet(provider := Provider("lose request"), **WITH_LOOKUP) as fleet:
        provider.lookup_steps.extend([reply] * 1000)
        broker = await fleet.worker()
        for _ in range(2):
            assert type(await failure(broker, charge())) is OutcomePendingError
            await asyncio.sleep(60)
        assert len(await open_records(broker)) == 1
    assert len(provider.posts) == 1


@pytest.mark.parametrize(
    ("changes", "reply", "posts"),
    [
        ({"list": None, "missing_status": 404}, Respond(404), 2),
        ({"list": None}, Respond(json={"reference": "42"}), 1),
        ({"list": "."}, Respond(json=[]), 2),
        ({"list": "."}, Respond(json=[{"reference": 41}, {"reference": 42}]), 1),
        ({"list": "a.b", "field": "c.d"}, Respond(json={"a": {"b": [{"c": {"d": "42"}}]}}), 1),
    ],
)
async def test_the_shapes_of_a_lookups_reply(changes, reply, posts):
    async with virtual_fleet(
        provider := Provider("lose request"), **with_lookup(**changes)
    ) as fleet:
        provider.lookup_steps.extend([reply] * 20)
        result = await (await fleet.worker()).submit(charge("42"))
    assert (len(provider.posts), result.replayed) == (posts, posts == 1)
    assert "42" in str(result.body)


async def test_an_id_stays_text_in_the_lookups_url():
    order = "a&reference=b #/é{once}"
    async with virtual_fleet(provider := Provider("lose reply"), **WITH_LOOKUP) as fleet:
        result = await (await fleet.worker()).submit(charge(order))
    assert (result.body["reference"], len(provider.posts)) == (order, 1)


async def test_a_lookup_asks_the_account_that_the_write_went_to():
    account = {"headers": {"X-Account": "acct_2"}, "timeout": 1}
    async with virtual_fleet(provider := Provider("lose request"), **WITH_LOOKUP) as fleet:
        broker = await fleet.worker()
        await failure(broker, charge(**account))
        await asyncio.sleep(600)  # The header is not stored, so no worker may ask without it.
        await broker.submit(charge(**account))
    assert [each.headers.get("X-Account") for each in provider.lookups] == ["acct_2"] * 2


async def test_a_lookup_takes_the_calls_path_values():
    settings = with_lookup(template="/shops/{shop}/charges")
    async with virtual_fleet(provider := Provider("lose reply"), **settings) as fleet:
        broker, body = await fleet.worker(), {"reference": "a"}
        await broker.submit(
            Call("api", "charge", "POST", "/{shop}", path={"shop": 7}, json=body, once="a")
        )
        error = await failure(broker, charge())
    assert provider.lookups[0].target == "/shops/7/charges?reference=a"
    assert (type(error), len(provider.posts)) == (InvalidCallError, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"json": {"metadata": {"orders": ["a/é 1"]}}},
        {"form": {"metadata": {"order": "a/é 1"}}},
        {"query": {"order": "a/é 1"}},
        {"headers": {"X-Order": "a-1"}, "once": "a-1"},
        {"body": "<order>a&amp;1</order>", "once": "a&1"},
        {"json": {"reference": 7}, "once": 7},
    ],
)
async def test_a_write_may_send_its_id_anywhere(options):
    async with virtual_fleet(Respond(201), **WITH_LOOKUP) as fleet:
        call = Call("api", "charge", "POST", "/", **{"once": "a/é 1", **options})
        assert (await (await fleet.worker()).submit(call)).status == 201


@pytest.mark.parametrize(
    ("once", "body"),
    [
        ("order-1", {"reference": "1"}),
        (42, {"note": "order-42"}),
        ("charges:1", {"order": "1"}),
        (500, {"reference": "a", "amount": 500}),
    ],
)
async def test_a_write_that_does_not_send_its_id_is_refused_as_it_would_never_be_found(once, body):
    async with virtual_fleet(provider := Provider(), **WITH_LOOKUP) as fleet:
        error = await failure(await fleet.worker(), charge(once, json=body))
    assert (type(error), provider.posts) == (InvalidCallError, [])
    assert "does not hold its once= id" in str(error)


async def test_a_route_gives_its_lookup_to_any_call_and_a_name_alone_does_not():
    operation = {**WITH_LOOKUP["operations"]["charge"], "route": "POST /charges"}
    provider, body = Provider("lose reply", "lose request"), {"reference": "a"}
    async with virtual_fleet(provider, operations={"charge": operation}) as fleet:
        broker = await fleet.worker()
        assert (
            await broker.submit(Call("api", "pay", "POST", "/charges", json=body, once="a"))
        ).replayed
        error = await failure(
            broker, Call("api", "charge", "POST", "/refunds", json=body, once="a")
        )
    assert (error.code, len(provider.lookups)) == ("EXECUTION_UNKNOWN", 1)


async def test_an_expired_key_is_looked_up_and_not_replayed():
    settings = {
        "idempotency": {"header": "Idempotency-Key", "lifetime": "5m"},
        **NO_RETRY,
        **WITH_LOOKUP,
    }
    async with virtual_fleet(provider := Provider("lose reply"), **settings) as fleet:
        broker, account = await fleet.worker(), {"X-Account": "1"}
        provider.lookup_steps.extend([Respond(503)] * 3)
        await failure(broker, charge(headers=account))
        await asyncio.sleep(300)
        assert (await broker.submit(charge(headers=account))).replayed
    assert len(provider.posts) == 1


async def test_lookups_get_through_when_waiting_duplicates_fill_admission():
    settings = {**WITH_LOOKUP, "admission": {"max_active": 2}}
    async with virtual_fleet(provider := Provider("lose request"), **settings) as fleet:
        broker = await fleet.worker()
        await asyncio.gather(*(broker.submit(charge()) for _ in range(6)))
    assert provider.executed == {"order-1": 1}


async def test_a_lookup_that_misses_a_write_that_succeeded_is_not_believed():
    async with virtual_fleet(provider := Provider(None, "lose reply"), **WITH_LOOKUP) as fleet:
        provider.lookup_steps.extend([Respond(json={"data": []})] * 100)  # As for a wrong query.
        broker = await fleet.worker()
        await broker.submit(charge("known"))
        assert type(await failure(broker, charge())) is OutcomePendingError
        await asyncio.sleep(60)
        [warning] = broker.health()["once"]["warnings"]
    assert ("does not find a write that succeeded" in warning, len(provider.posts)) == (True, 2)


async def test_a_lookup_that_works_is_tested_only_once():
    provider = Provider(None, "lose request", None, "lose request")
    async with virtual_fleet(provider, **WITH_LOOKUP) as fleet:
        broker = await fleet.worker()
        for order in ("known", "a", "b"):
            await broker.submit(charge(order))
    assert list(provider.executed.values()) == [1, 1, 1]
    assert sum("known" in each.target for each in provider.lookups) == 1


async def test_a_lookup_that_is_added_later_frees_no_write_that_it_could_not_find():
    async with virtual_fleet(provider := Provider("lose reply", "lose request")) as fleet:
        broker = await fleet.worker()
        await failure(broker, charge("hidden", json={"reference": "other"}))
        await failure(broker, charge("sent"))
        api = {**fleet.configuration["profiles"]["api"], **WITH_LOOKUP}
        await broker.reload({**fleet.configuration, "profiles": {"api": api}})
        await asyncio.sleep(10)
        [left] = await open_records(broker)
    assert ('"hidden"' in left.value, len(provider.lookups)) == (True, 1)


async def test_an_empty_list_on_another_page_proves_nothing():
    settings = {**WITH_LOOKUP, "redirect": {"max_hops": 2}}
    async with virtual_fleet(provider := Provider("lose reply"), **settings) as fleet:
        moved = Respond(302, headers={"Location": "/other"})
        provider.lookup_steps.extend([moved, Respond(json={"data": []})] * 50)
        assert type(await failure(await fleet.worker(), charge())) is OutcomePendingError
    assert len(provider.posts) == 1


@pytest.mark.parametrize("ignore", [None, {"status": "failed"}])
async def test_the_record_of_an_earlier_decline_is_not_taken_for_the_write(ignore):
    provider = Provider(Respond(402), "lose request")
    provider.charges.append({"reference": "order-1", "status": "failed"})
    async with virtual_fleet(provider, **with_lookup(ignore=ignore)) as fleet:
        broker = await fleet.worker()
        await failure(broker, charge())
        outcome = await broker.start(charge(amount=400)).wait()
    assert (outcome, len(provider.charges)) == (("SUCCEEDED", 2) if ignore else ("UNKNOWN", 1))


async def test_a_record_found_after_a_decline_counts_once_declines_are_said_to_leave_none():
    provider = Provider(Respond(402), "lose reply")
    async with virtual_fleet(provider, **with_lookup()) as fleet:
        broker = await fleet.worker()
        *_, error = [await failure(broker, charge()) for _ in range(3)]
        assert "set ignore = {} if a 402 leaves no record" in str(error)
        settings = {**fleet.configuration["profiles"]["api"], **with_lookup(ignore={})}
        told = await fleet.worker({"profiles": {"api": settings}})
        assert (await told.submit(charge())).replayed
    assert (len(provider.posts), len(provider.charges)) == (2, 1)


async def test_a_key_under_which_a_failure_is_stored_is_replaced_once_the_id_is_free():
    rules = {"rules": {"declined": {"status": 402, "final": True}}}
    provider = Provider(Respond(401), Respond(402), Respond(500), "lose request")
    async with virtual_fleet(provider, **WITH_KEYS, **WITH_LOOKUP, **rules) as fleet:
        broker = await fleet.worker()
        for _ in range(2):
            await failure(broker, charge())
        await broker.submit(charge())
    assert [provider.keys.index(key) for key in provider.keys] == [0, 0, 2, 3, 3]


async def test_a_lookup_takes_the_calls_query_values():
    settings = with_lookup(query={"reference": "{once}", "account": "{account}"})
    async with virtual_fleet(provider := Provider("lose reply"), **settings) as fleet:
        await (await fleet.worker()).submit(charge(query={"account": "A"}))
    assert provider.lookups[0].target.endswith("&account=A")


# In the background


@pytest.mark.parametrize(("fault", "posts"), [("lose request", 2), (("commit after", 30), 1)])
async def test_one_of_the_workers_resolves_a_doubt_and_sends_nothing(fault, posts):
    async with virtual_fleet(provider := Provider(fault), **with_lookup(settle="1m")) as fleet:
        first, *_ = [await fleet.worker() for _ in range(5)]
        await failure(first, charge())
        await asyncio.sleep(70)
        assert (await open_records(first), len(provider.lookups), len(provider.posts)) == ([], 2, 1)
        assert (await first.submit(charge())).body["id"] == "ch_1"
    assert (provider.executed, len(provider.posts)) == ({"order-1": 1}, posts)


async def test_background_lookups_back_off():
    settings = {**with_lookup(settle="1m"), **NO_RETRY}
    async with virtual_fleet(provider := Provider("lose reply"), **settings) as fleet:
        provider.lookup_steps.extend([Respond(500)] * 12)
        first, _ = await fleet.worker(), await fleet.worker()
        await failure(first, charge())
        await asyncio.sleep(60 + 300)
        assert 8 <= len(provider.lookups) <= 10
        await asyncio.sleep(3600)
        assert await open_records(first) == []


async def test_a_verdict_without_its_record_never_leads_to_a_resend():
    async with virtual_fleet(
        provider := Provider(("commit after", 30)), **with_lookup(settle="1m")
    ) as fleet:
        broker = await fleet.worker()
        await failure(broker, charge())
        await asyncio.sleep(70)
        provider.charges.clear()
        error = await failure(broker, charge())
    assert (type(error), error.outcome, len(provider.posts)) == (
        ResultUnavailableError,
        "SUCCEEDED",
        1,
    )


# Functions


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize(("fault", "posts"), [("lose reply", 1), ("lose request", 2)])
async def test_a_function_takes_the_place_of_the_request(is_async, fault, posts):
    provider, asked = Provider(fault), []

    def find(request):
        asked.append(request)
        return Found(provider.charges[0]) if provider.charges else ABSENT

    async def find_async(request):
        return find(request)

    async with virtual_fleet(provider, **BY_FUNCTION) as fleet:
        broker = await fleet.worker(lookups={("api", "charge"): find_async if is_async else find})
        result = await broker.submit(charge(partition="eu", principal="ann", reference="cart-9"))
    assert (result.body["id"], len(provider.posts), provider.lookups) == ("ch_1", posts, [])
    whose = {(each.once, each.reference, each.partition, each.principal) for each in asked}
    assert whose == {("order-1", "cart-9", "eu", Principal("ann"))}


@pytest.mark.parametrize(
    "answer", [None, False, [], "ABSENT", Found(None), Found([]), Found(print), KeyError("secret")]
)
async def test_a_function_that_says_anything_else_cannot_tell(answer, caplog):
    async def find(request):
        if isinstance(answer, Exception):
            raise answer
        return answer

    async with virtual_fleet(provider := Provider("lose request"), **BY_FUNCTION) as fleet:
        broker = await fleet.worker(lookups={("api", "charge"): find})
        await failure(broker, charge())
        await asyncio.sleep(60)
        assert (await failure(broker, charge())).outcome is Outcome.UNKNOWN
    assert len(provider.posts) == 1
    assert "secret" not in caplog.text


async def test_a_write_whose_function_is_missing_is_refused():
    async with virtual_fleet(provider := Provider(), **BY_FUNCTION) as fleet:
        error = await failure(await fleet.worker(), charge())
    assert ("no function in lookups=" in str(error), provider.posts) == (True, [])


@pytest.mark.parametrize(
    ("settings", "named", "words"),
    [
        (with_lookup(settle=None), None, "lookup.settle: is required"),
        (with_lookup(field=None), None, "lookup.field: is required"),
        (with_lookup(template=None), None, "lookup.template: is required"),
        (with_lookup(query={"reference": "{id}"}), None, "does not ask for the id"),
        (with_lookup(template="https://example.com/{once}"), None, "a path under base_url"),
        (with_lookup(missing_status=[403]), None, "say nothing about a record"),
        (with_lookup(missing_status=[200]), None, "lookup.missing_status"),
        ({}, ("api", "charge"), "lookup.settle: is required with a function"),
        (BY_FUNCTION, ("apy", "charge"), "did you mean api"),
    ],
)
def test_a_lookup_that_could_not_work_is_refused_at_start_up(settings, named, words):
    configuration = {"profiles": {"api": profile("http://127.0.0.1:1", **settings)}}
    with pytest.raises(ConfigurationError, match=words):
        Broker.from_dict(configuration, lookups={named: print} if named else {})
