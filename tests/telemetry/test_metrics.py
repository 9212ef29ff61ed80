"""Counts are exact, and series are bounded."""

import asyncio
import gzip
from collections import defaultdict

from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from broker import Broker, Call, EventsMissed, File
from broker.telemetry.labels import BOUNDS, MAX_ROUTES, LabelLimiter, Route
from broker.testing import FaultServer, Respond, Stall
from tests.harness import NO_RETRY, QUICK_RETRY, call, profile, rig
from tests.telemetry.support import Sdk


async def test_ten_thousand_distinct_calls_leave_a_bounded_number_of_series():
    sdk = Sdk(sampler=ALWAYS_OFF)

    def distinct(n):
        values = {"path": {"id": f"id-{n}"}, "query": {"q": n}, "partition": f"tenant-{n}"}
        return Call("api", f"op-{n}", "GET", f"/t{n}/{{id}}", **values)

    async with rig(parts=sdk.parts(), timeout={"total": "60s", "response_header": "60s"}) as api:
        series = []
        for start in range(0, 10_000, 50):
            await api.all(map(distinct, range(start, start + 50)))
            if start in (950, 9950):
                series.append(sum(map(len, sdk.points().values())))
    assert len(api.ledger) == sdk.total("logical.calls") == sdk.total("attempts") == 10_000
    assert series[0] == series[1] < 650
    values = defaultdict(set)
    for points in sdk.points().values():
        for point in points:
            for label, value in point.attributes.items():
                values[label].add(value)
    assert all(len(values[label]) <= most for label, most in BOUNDS.items())
    assert not any(str(v).startswith(("id-", "tenant-")) for each in values.values() for v in each)
    assert sdk.total("logical.calls", url_template="other") == 10_000 - 198
    print(series[1], "series")


def test_combinations_of_labels_are_bounded_too():
    limiter = LabelLimiter()
    routes = {
        limiter.route(Route(f"c{n % 70}", f"o{n % 101}", "GET", f"/{n % 103}"))
        for n in range(20_000)
    }
    assert MAX_ROUTES <= len(routes) <= MAX_ROUTES + BOUNDS["client.name"]


async def test_invalid_calls_take_no_room_from_real_ones(sdk):
    async with rig(parts=sdk.parts()) as api:
        await api.all(Call(f"p{n}", f"o{n}", f"M{n}", f"/{n}") for n in range(250))
        await api.all(Call("api", f"o {n}", "GET", f"/{n}") for n in range(250))
        await api.submit(call(template="/real"))
    assert len(sdk.points()["logical.calls"]) == 3
    assert sdk.total("logical.calls", url_template="/real") == 1


async def test_counts_stay_exact_while_a_subscriber_lags(sdk):
    async with rig(parts=sdk.parts()) as api, api.broker.subscribe(buffer=1) as events:
        await api.all([call()] * 40)
        assert isinstance(await anext(events), EventsMissed)
    assert sdk.total("logical.calls", outcome="SUCCEEDED") == sdk.total("attempts") == 40


async def test_bytes_are_counted_on_the_wire_and_decoded(sdk):
    packed = gzip.compress(b"a" * 5000)
    reply = Respond(body=packed, headers={"Content-Encoding": "gzip"})
    async with rig(reply, parts=sdk.parts()) as api:
        await api.submit(call("POST", body=b"x" * 300))
        async with api.broker.stream(call()) as response:
            assert (sdk.total("active"), len(sdk.calls)) == (1, 1)
            await asyncio.sleep(0.05)
            assert sum([len(chunk) async for chunk in response]) == 5000
    assert sdk.total("request.bytes") == 300
    assert sdk.total("response.bytes", state="wire") == 2 * len(packed)
    assert sdk.total("response.bytes", state="decoded") == 10_000
    # A stream's span lasts until it closes, but its latency is that of the set-up.
    span, point = sdk.calls[1], sdk.points()["logical.calls"][1]
    assert point.sum < (span.end_time - span.start_time) / 1e9 - 0.04


async def test_an_upload_is_counted_as_it_is_read(sdk, tmp_path):
    (tmp_path / "f").write_bytes(b"x" * 200_000)
    async with rig(Respond(503), Respond(), parts=sdk.parts(), **QUICK_RETRY) as api:
        await api.submit(call("PUT", body=File(tmp_path / "f")))
    assert sdk.total("request.bytes") == sum(len(each.body) for each in api.ledger) == 400_000


async def test_a_timeout_is_counted_once_under_its_stage(sdk):
    async with rig(Stall(), parts=sdk.parts(), admission={"max_active": 1}, **NO_RETRY) as api:
        await api.all([call(timeout=0.6), call(timeout=0.02)])
    assert sdk.total("timeout", timeout_type="ADMISSION") == 1
    assert sdk.total("timeout") == 2
    assert sdk.total("ambiguous") == 0  # A read leaves nothing to reconcile.


async def test_a_returned_error_is_no_less_a_failure(sdk):
    async with rig(Respond(500), parts=sdk.parts(), **NO_RETRY) as api:
        await api.submit(call(raise_for_status=False))
    assert sdk.total("logical.calls", status="5xx", error_type="DEPENDENCY_5XX_SERVER") == 1


async def test_brokers_of_one_provider_add_up_and_a_closed_one_leaves_the_gauges(sdk):
    async with FaultServer() as server:
        document = {"profiles": {"api": profile(server.url)}}
        async with Broker.from_dict(document, **sdk.parts()) as first:
            await first.submit(call())
            async with Broker.from_dict(document, **sdk.parts()) as second:
                await second.submit(call())
                assert sdk.total("pool.connections", state="idle") == 2
            assert (sdk.total("pool.connections"), sdk.total("attempts")) == (1, 2)


async def test_a_replayed_write_is_counted_and_marked_on_its_span(tmp_path):
    sdk = Sdk()
    async with FaultServer() as server:
        config = {"profiles": {"api": profile(server.url)}, "once": {"file": str(tmp_path / "db")}}
        async with Broker.from_dict(config, **sdk.parts()) as broker:
            for once in ("a", "a", "b", "a"):
                await broker.submit(call("POST", once=once))
    assert len(server.ledger) == sdk.total("once.replayed", client_name="api") == 2
    spans = sdk.spans("http.client.operation")
    assert ["broker.replayed" in span.attributes for span in spans] == [False, True, False, True]
