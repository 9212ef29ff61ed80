"""A member of `class Name(str, Enum)` means its value, although it prints as "Name.MEMBER"."""

from enum import Enum

import pytest

from broker import Broker, Call, Multipart, Part, Principal
from broker.audit import AuditLog
from broker.clients import Client
from broker.testing import FaultServer
from tests.harness import NO_RETRY, profile
from tests.once.support import WITH_LOOKUP, Provider, charge, failure, real_fleet
from tests.support.redis import run_redis


def as_members(value):
    if isinstance(value, dict):
        return {as_members(name): as_members(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(as_members, value))
    return Enum("Name", {"MEMBER": value}, type=str).MEMBER if isinstance(value, str) else value


@pytest.fixture(params=["sqlite", "redis"])
def ledger(request, tmp_path):
    if request.param == "sqlite":
        yield {"once": {"file": str(tmp_path / "once.db")}}
    else:
        with run_redis() as redis:
            yield {"store": {"url": redis.url, "timeout": "5s"}}


BODIES = {
    "json": lambda text: {"json": text({"kind": "card"})},
    "form": lambda text: {"form": text({"kind": "card", "meta": {"tags": ["a", "b"]}})},
    "text": lambda text: {"body": text("card")},
    "parts": lambda text: {
        "body": Multipart(text({"kind": "card", "file": Part(b"x", text("a"))}))
    },
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
async def test_the_same_request_is_sent(body):
    async with FaultServer() as server:
        for text in (lambda plain: plain, as_members):
            settings = profile(server.url, headers={"X-Team": "ops"}, operations={"pay": {}})
            fields = {
                "path": {"id": "7"},
                "query": {"sort": "new", "filter": {"state": "open"}},
                "headers": {"X-Region": "eu"},
            }
            call = Call(*text(["api", "pay", "post", "/pay/{id}"]), **text(fields), **body(text))
            async with Broker.from_dict(text({"profiles": {"api": settings}})) as broker:
                await broker.submit(call)
    seen = []
    for request in server.ledger:
        boundary = request.headers["Content-Type"].partition("boundary=")[2]
        whole = repr((request.method, request.target, dict(request.headers), request.body))
        seen.append(whole.replace(boundary, ""))
    assert seen[0] == seen[1]


async def test_a_clients_url_and_path_may_be_members():
    async with FaultServer() as server, Client(as_members(f"{server.url}/v1")) as api:
        await api.get(as_members("/users"))
    assert [request.target for request in server.ledger] == ["/v1/users"]


async def test_a_write_is_the_same_write_under_either_spelling(ledger):
    def payment(text):
        names = {"partition": "shop", "reference": "invoice", "headers": {"X-Account": "a"}}
        principal = Principal(*text(["user", "tenant"]))
        where = text(["api", "charge", "POST", "/charges"])
        body = {"reference": "order-1"}
        return Call(*where, json=body, once=text("order-1"), principal=principal, **text(names))

    provider = Provider()
    async with real_fleet(provider, ledger) as fleet:
        broker = await fleet.worker()
        results = [await broker.submit(payment(text)) for text in (as_members, lambda same: same)]
    assert [result.replayed for result in results] == [False, True]
    assert len(provider.posts) == 1


async def test_a_doubt_is_looked_up_with_members_in_the_configuration_too(ledger):
    provider = Provider("lose reply")
    async with real_fleet(provider, ledger, **WITH_LOOKUP) as fleet:
        broker = await fleet.worker(as_members(fleet.configuration))
        assert (await broker.submit(charge(profile=as_members("api")))).replayed
        async with AuditLog.from_dict(fleet.configuration) as log:
            assert await log.unknown() == []
    assert (len(provider.posts), len(provider.lookups)) == (1, 1)


async def test_a_doubt_can_be_resolved(ledger):
    async with real_fleet(Provider("lose request"), ledger, **NO_RETRY) as fleet:
        await failure(await fleet.worker(), charge(profile=as_members("api")))
        async with AuditLog.from_dict(fleet.configuration) as log:
            assert await log.resolve(as_members("order-1"), executed=False, note=as_members("no"))
            assert await log.unknown() == []
