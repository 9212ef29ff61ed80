"""An operator's view of writes with `once=`, on both ledgers."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing

import pytest

from broker import (
    ABSENT,
    Broker,
    ConfigurationError,
    Found,
    ResultUnavailableError,
    StoreUnavailableError,
)
from broker.audit import AuditLog, Resolved
from broker.audit.ledger_reader import WriteFilter
from broker.clients import BlockingAuditLog, BlockingBroker
from broker.testing import FaultServer, Respond, Stall
from tests.audit.support import becomes, doubts, entries, post
from tests.harness import NO_CIRCUIT, NO_RETRY, profile, until
from tests.once.support import Provider, charge, failure, real_fleet, with_lookup
from tests.support.redis_sets import run_cluster


def on_redis(redis):
    return {"store": {"url": redis.url, "timeout": "5s"}}


@pytest.fixture(params=["redis", "sqlite"])
def ledger(request, tmp_path):
    if request.param == "redis":
        return on_redis(request.getfixturevalue("redis"))
    return {"once": {"file": str(tmp_path / "once.db")}}


@asynccontextmanager
async def shop(provider, ledger, *lost):
    """A worker with no look-up, that has left these calls in doubt, and a reader."""
    async with (
        real_fleet(provider, ledger, **NO_CIRCUIT, **NO_RETRY) as fleet,
        AuditLog.from_dict(ledger) as log,
    ):
        profiles = fleet.configuration["profiles"]
        profiles["other"] = profiles["api"]
        broker = await fleet.worker()
        for call in lost:
            assert (await failure(broker, call)).outcome == "UNKNOWN"
        yield fleet, broker, log


async def asker(fleet, lookup, **parts):
    """A worker with a look-up, that asks only when it is told to."""
    broker = await fleet.worker(
        {"profiles": {"api": fleet.configuration["profiles"]["api"] | lookup}}, **parts
    )
    broker._running.once.stop_resolving()
    return broker


async def results(log, broker, *ids):
    return [each.result for each in await log.look_up(broker, *ids)]


async def test_doubts_are_listed_and_filtered(ledger):
    lost = charge("a"), charge("b", reference="invoice"), charge(7, profile="other")
    async with shop(Provider(*["lose reply"] * 3), ledger, *lost) as (_, broker, log):
        await broker.submit(charge("paid"))
        listed = await log.unknown()
        assert [(d.once, d.call.reference, d.call.profile) for d in listed] == [
            ("a", "a", "api"),
            ("b", "invoice", "api"),
            ("7", "7", "other"),
        ]
        assert {doubt.reason for doubt in listed} == {"OUTCOME_UNKNOWN"}
        assert await log.unknown(profile="api") == listed[:2]
        assert await log.unknown(reference=7) == listed[2:]
        assert await log.unknown(profile="other", reference="invoice") == []


async def test_the_list_has_each_doubt_once_and_the_stream_each_resolution(redis):
    lost = post("plain"), charge("a")
    provider = Provider("lose request", "lose request")
    async with shop(provider, on_redis(redis), *lost) as (_, _, log):
        await becomes([("plain", "OUTCOME_UNKNOWN"), ("a", "OUTCOME_UNKNOWN")], doubts, log)
        plain, once = await log.unknown()
        assert (plain.once, once.once) == (None, "a")
        assert not await log.resolve(plain.call.id, executed=True, profile="other")
        for doubt in (plain, once):
            assert await log.resolve(doubt.call.id, executed=False, note="checked")
        assert await log.unknown() == []
        cleared = [(e.call, e.payload) for e in await entries(log) if type(e.payload) is Resolved]
    assert cleared == [(each.call, Resolved(False, "checked")) for each in (plain, once)]


async def test_resolving_frees_or_completes_an_id_and_shows_in_its_history(ledger):
    provider = Provider("lose reply", "lose request")
    async with shop(provider, ledger, charge("a"), charge("b")) as (fleet, broker, log):
        assert await log.resolve("a", executed=True, note="ch_1")
        assert await log.resolve("b", executed=False)
        assert not await log.resolve("a", executed=False)
        assert type(await failure(broker, charge("a"))) is ResultUnavailableError
        assert not (await broker.submit(charge("b"))).replayed
        found = await (await asker(fleet, with_lookup())).submit(charge("a"))
        [a], [b] = await log.history("a"), await log.history("b")
        assert await log.history("c") == await log.history("a", operation="refund") == []
    assert (found.body["id"], provider.executed) == ("ch_1", {"a": 1, "b": 1})
    assert [(each.state, each.note) for each in a.changes[-2:]] == [
        ("done", "resolved: ch_1"),
        ("done", "a look-up found it"),
    ]
    assert [each.state for each in b.changes] == ["claimed", "doubt", "free", "claimed", "done"]


async def test_the_history_says_why_a_write_is_in_doubt(ledger):
    provider = Provider("lose reply", Respond(500))
    async with shop(provider, ledger, charge("a"), charge("b")) as (_, _, log):
        notes = [(await log.history(name))[0].changes[-1].note for name in "ab"]
    assert notes == ["the connection ended before any reply", "the upstream answered 500"]


async def refusal(log, name, **options):
    with pytest.raises(ValueError) as raised:  # noqa: PT011  # Each caller checks the reason.
        await log.correct(name, **options)
    return str(raised.value)


async def test_a_mistaken_resolve_is_corrected_so_that_each_write_executes_once(ledger):
    provider = Provider("lose reply", "lose request")
    async with shop(provider, ledger, charge("a"), charge("b")) as (_, broker, log):
        assert await log.resolve("a", executed=False)
        assert await log.resolve("b", executed=True, note="a slip")
        assert "already recorded as not executed" in await refusal(log, "a", executed=False)
        assert (await log.correct("a", executed=True, note="ch_1")).reference == "a"
        for executed in (False, True, False):
            await log.correct("b", executed=executed)
        assert type(await failure(broker, charge("a"))) is ResultUnavailableError
        assert not (await broker.submit(charge("b"))).replayed
        [a] = await log.history("a")
        assert await log.unknown() == []
    assert provider.executed == {"a": 1, "b": 1}
    assert [(each.state, each.note) for each in a.changes[-2:]] == [
        ("free", "resolved"),
        ("done", "corrected: ch_1"),
    ]


async def test_a_refused_resend_does_not_make_a_mistake_final(ledger):
    provider = Provider("lose reply", Respond(401))
    async with shop(provider, ledger, charge()) as (_, broker, log):
        await log.resolve("order-1", executed=False)
        assert (await failure(broker, charge())).outcome == "REJECTED"
        await log.correct("order-1", executed=True)
        assert type(await failure(broker, charge())) is ResultUnavailableError
    assert provider.executed == {"order-1": 1}


@pytest.mark.parametrize("max_reply_bytes", [1, 1000])
async def test_what_the_upstream_has_said_is_not_corrected(ledger, max_reply_bytes):
    ledger = ledger | {"once": ledger.get("once", {}) | {"max_reply_bytes": max_reply_bytes}}
    provider = Provider(*["lose reply"] * 3, "lose request", Respond(402))
    lost = map(charge, ["in doubt", "looked up", "fetched", "resent"])
    async with shop(provider, ledger, *lost) as (fleet, broker, log):
        await failure(broker, charge("declined"))
        await broker.submit(charge("paid"))
        assert await log.resolve("fetched", executed=True)
        assert await log.resolve("resent", executed=False)
        await broker.submit(charge("resent"))
        looking = await asker(fleet, with_lookup())
        await looking.submit(charge("fetched"))
        assert await results(log, looking, "looked up") == ["EXECUTED"]
        for name in ("looked up", "fetched", "resent", "paid"):
            assert "upstream has confirmed" in await refusal(log, name, executed=False), name
        assert "nobody resolved it" in await refusal(log, "declined", executed=True)
        assert "in doubt" in await refusal(log, "in doubt", executed=True)
        assert "no such write" in await refusal(log, "unheard of", executed=True)


async def test_a_correction_leaves_a_new_claim_alone(ledger):
    provider = Provider("lose request", Stall())
    async with shop(provider, ledger, charge()) as (_, broker, log):
        await log.resolve("order-1", executed=False)
        stale = await log._ledger.copies_of_writes("order-1", WriteFilter())
        handle = broker.start(charge())
        await until(lambda: len(provider.posts) == 2)
        assert "a worker is sending" in await refusal(log, "order-1", executed=True)
        log._ledger.copies_of_writes = lambda *_: asyncio.sleep(0, stale)
        assert "changed meanwhile" in await refusal(log, "order-1", executed=True)
        del log._ledger.copies_of_writes
        assert [each.state for each in await log.history("order-1")] == ["sending"]
        handle.cancel()


async def test_a_correction_never_guesses_between_tenants_and_reaches_the_stream(redis):
    lost = charge(partition="eu"), charge(partition="us")
    async with shop(Provider("lose reply", "lose request"), on_redis(redis), *lost) as (*_, log):
        eu, us = (doubt.call for doubt in await log.unknown())
        await log.resolve(eu.id, executed=True)
        assert "2 writes have this id" in await refusal(log, "order-1", executed=False)
        await log.resolve(us.id, executed=True)
        assert us.id in await refusal(log, "order-1", executed=False)
        assert await log.correct("order-1", executed=False, call_id=us.id, note="a slip") == us
        states = {each.call: each.state for each in await log.history("order-1")}
        *_, last = (each for each in await entries(log) if type(each.payload) is Resolved)
    assert states == {eu: "done", us: "free"}
    assert (last.call, last.payload) == (us, Resolved(False, "a slip"))


@asynccontextmanager
async def falling_back(provider, ledger, **backup_settings):
    """The profile "api" always refuses, so that "backup" gets its writes."""
    paused = Respond(429, headers={"Retry-After": "60"})
    async with FaultServer(paused) as first, FaultServer(provider) as second:
        api = profile(first.url, fallback=["backup"])
        backup = profile(second.url, **backup_settings)
        document = {**ledger, "profiles": {"api": api, "backup": backup}}
        async with Broker.from_dict(document) as broker, AuditLog.from_dict(document) as log:
            yield broker, log


@pytest.mark.parametrize("chosen_by", [None, "api", "backup"])
@pytest.mark.parametrize("first_submitted_to", ["api", "backup"])
async def test_a_correction_reaches_both_profiles_of_a_write(ledger, first_submitted_to, chosen_by):
    async def is_done(name):
        return type(await failure(broker, charge(profile=name))) is ResultUnavailableError

    provider = Provider("lose request")
    async with falling_back(provider, ledger) as (broker, log):
        await failure(broker, charge(profile=first_submitted_to))
        assert await log.resolve("order-1", executed=True)
        assert await is_done("api")
        for executed in (False, True):
            await log.correct("order-1", executed=executed, profile=chosen_by)
        assert [await is_done("api"), await is_done("backup")] == [True, True]
        await log.correct("order-1", executed=False, profile=chosen_by)
        replies = [await broker.submit(charge(profile=name)) for name in ("api", "backup")]
    assert [each.replayed for each in replies] == [False, True]
    assert provider.executed == {"order-1": 1}


async def test_a_write_that_was_found_under_one_of_its_profiles_is_not_freed(ledger):
    provider = Provider("lose reply")
    async with falling_back(provider, ledger) as (broker, log):
        await failure(broker, charge(profile="backup"))
        await log.resolve("order-1", executed=True)
        await failure(broker, charge())
    async with falling_back(provider, ledger, **with_lookup()) as (broker, log):
        await broker.submit(charge(profile="backup"))
        assert "upstream has confirmed" in await refusal(log, "order-1", executed=False)


async def test_an_id_with_several_doubts_must_be_narrowed(ledger):
    lost = charge(), charge(partition="eu"), charge(profile="other")
    async with shop(Provider(*["lose reply"] * 3), ledger, *lost) as (_, _, log):
        first, second, _ = await log.unknown()
        with pytest.raises(ValueError, match="3 writes in doubt have this id"):
            await log.resolve("order-1", executed=True)
        assert await log.resolve("order-1", executed=True, profile="other", operation="charge")
        with pytest.raises(ValueError, match=second.call.id):
            await log.resolve("order-1", executed=True, profile="api")
        assert await log.resolve(second.call.id, executed=True)
        assert await log.unknown() == [first]
        assert len(await log.history("order-1")) == 3


async def test_an_id_that_a_worker_takes_is_not_resolved_from_an_older_view(ledger):
    provider = Provider("lose request", Stall())
    async with shop(provider, ledger, charge()) as (_, broker, log):
        [doubt], stale = await log.unknown(), await log._ledger.doubts(WriteFilter())
        await log.resolve("order-1", executed=False)
        handle = broker.start(charge())
        await until(lambda: len(provider.posts) == 2)
        assert await log.unknown() == []
        for name in ("order-1", doubt.call.id, handle.call_id):
            assert not await log.resolve(name, executed=False)
        log._ledger.doubts_named = lambda *_: asyncio.sleep(0, stale)
        assert not await log.resolve("order-1", executed=False)
        assert [each.state for each in await log.history("order-1")] == ["sending"]
        handle.cancel()


async def test_a_doubt_whose_due_time_a_worker_has_just_moved_is_still_resolved(ledger):
    async with shop(Provider("lose request"), ledger, charge()) as (_, broker, log):
        [seen] = stale = await log._ledger.doubts(WriteFilter())
        await broker._running.once.resolver._resolve(seen)
        assert (await log._ledger.doubts(WriteFilter()))[0].stamp != seen.stamp
        log._ledger.doubts_named = lambda *_: asyncio.sleep(0, stale)
        assert await log.resolve("order-1", executed=False)
        assert await log.unknown() == []


async def test_a_write_that_fell_back_is_one_write_under_either_profile(ledger):
    provider, refusal = Provider("lose reply"), Respond(429, headers={"Retry-After": "60"})
    async with FaultServer(refusal) as first, FaultServer(provider) as backup:
        api = profile(first.url, fallback=["backup"])
        document = {**ledger, "profiles": {"api": api, "backup": profile(backup.url)}}
        async with Broker.from_dict(document) as broker:
            await failure(broker, charge())
    async with AuditLog.from_dict(document) as log:
        [doubt] = await log.unknown(profile="api")
        assert await log.unknown(profile="backup") == [doubt]
        assert (doubt.call.profile, len(provider.posts)) == ("backup", 1)
        assert await log.resolve("order-1", executed=True)
        for name in (None, "api", "backup"):
            assert [each.state for each in await log.history("order-1", profile=name)] == ["done"]


async def test_a_look_up_keeps_the_rule_of_time_and_says_why_it_cannot_tell(ledger):
    provider = Provider("lose reply", "lose request", "lose reply")
    lost = charge("found"), charge("absent"), charge("theirs", headers={"X-Account": "b"})
    async with shop(provider, ledger, *lost) as (fleet, broker, log):
        assert await results(log, broker) == ["NO_LOOKUP"] * 3
        patient = await asker(fleet, with_lookup(settle="1h"))
        provider.lookup_steps.append(Respond(500))
        assert await results(log, patient, "found") == ["FAILED"]
        assert await results(log, patient) == ["EXECUTED", "NOT_SETTLED", "NEEDS_SUBMITTER"]
        [early] = await log.look_up(patient, "absent", "found")
        assert 3500 < early.settles_in <= 3600
        quick = await asker(fleet, with_lookup(settle="1ms"))
        assert await results(log, quick, early.doubt.call.id) == ["NOT_EXECUTED"]
        assert [doubt.once for doubt in await log.unknown()] == ["theirs"]
        assert len(provider.posts) == 3
        await broker.submit(charge("absent"))
        if "store" in ledger:
            payloads = [each.payload for each in await entries(log)]
            assert [each.executed for each in payloads if type(each) is Resolved] == [True, False]
    assert provider.executed == {"found": 1, "absent": 1, "theirs": 1}


async def test_absent_does_not_count_if_settle_passes_only_during_the_look_up(ledger):
    async def slow(write):
        await asyncio.sleep(1)
        return ABSENT

    async with shop(Provider("lose request"), ledger) as (fleet, broker, log):
        table = {"operations": {"charge": {"lookup": {"settle": "1s"}}}}
        patient = await asker(fleet, table, lookups={("api", "charge"): slow})
        await failure(broker, charge())
        assert await results(log, patient) == ["NOT_SETTLED"]


async def test_a_broker_on_another_ledger_is_refused(ledger, tmp_path):
    async with shop(Provider("lose reply"), ledger, charge()) as (fleet, _, log):
        other = {"once": {"file": tmp_path / "b.db"}, "profiles": fleet.configuration["profiles"]}
        async with Broker.from_dict(other) as broker:
            with pytest.raises(ConfigurationError, match="same configuration"):
                await log.look_up(broker)


async def test_an_unreadable_record_is_an_error_and_no_shorter_list(ledger, request):
    async with shop(Provider(*["lose reply"] * 2), ledger, charge("a"), charge("b")) as (*_, log):
        if "store" in ledger:
            redis = request.getfixturevalue("redis")
            redis.command("SET", redis.command("KEYS", "*once}:id:*")[0], 'w 1 1 {"version":2}')
        else:
            with closing(sqlite3.connect(ledger["once"]["file"], isolation_level=None)) as db:
                db.execute("UPDATE records SET value = '{}' WHERE rowid = 1")
        with pytest.raises(StoreUnavailableError, match="corrupt, or in a newer format"):
            await log.unknown()


async def test_a_user_without_the_ledgers_commands_lists_only_while_it_has_no_open_write(redis):
    redis.command("ACL", "SETUSER", "default", "-smembers", "-scan", "-mget")
    provider = Provider("lose request", "lose request")
    async with shop(provider, on_redis(redis), post("plain")) as (_, broker, log):
        await becomes([("plain", "OUTCOME_UNKNOWN")], doubts, log)
        assert not await log.resolve("no-such", executed=True)
        await failure(broker, charge())
        with pytest.raises(StoreUnavailableError, match="permission"):
            await log.unknown()


async def test_a_doubt_is_listed_resolved_and_shown_on_a_cluster():
    with run_cluster() as redis:
        ledger = {"store": redis.store | {"timeout": "5s"}}
        async with shop(Provider("lose reply"), ledger, charge()) as (*_, log):
            assert await doubts(log) == [("order-1", "OUTCOME_UNKNOWN")]
            assert await log.resolve("order-1", executed=True)
            assert [each.state for each in await log.history("order-1")] == ["done"]


async def test_a_missing_file_is_not_created_and_a_file_has_no_stream(tmp_path):
    async with AuditLog.from_dict({"once": {"file": tmp_path / "once.db"}}) as log:
        for act in (log.unknown(), log.history("a"), log.resolve("a", executed=True)):
            with pytest.raises(StoreUnavailableError, match="does not exist"):
                await act
        with pytest.raises(ConfigurationError, match="stream is kept in Redis"):
            log.consumer("billing", "one")
    assert list(tmp_path.iterdir()) == []


async def test_blocking_code_looks_up_with_its_functions_and_reads_the_stream(redis):
    def work(document):
        log = BlockingAuditLog.from_dict(document)
        lookups = {
            ("api", "charge"): lambda write: Found({"a": 1}) if write.once == "a" else ABSENT
        }
        with BlockingBroker.from_dict(document, lookups=lookups) as broker:
            assert [each.result for each in log.look_up(broker)] == ["EXECUTED", "NOT_SETTLED"]
        consumer = log.consumer("billing", "one")
        records = consumer.read()
        assert records == log.latest(100)
        assert next(log.follow(after=records[0].position)) == records[1]
        consumer.acknowledge(iter(records))
        assert consumer.read() == []

    provider = Provider("lose reply", "lose request")
    async with shop(provider, on_redis(redis), charge("a"), charge("b")) as (fleet, broker, _):
        await broker.close()
        api = fleet.configuration["profiles"]["api"]
        api["operations"] = {"charge": {"lookup": {"settle": "1h"}}}
        await asyncio.to_thread(work, fleet.configuration)


COMMAND = """
import sys
if sys.argv[1] == "gevent":
    import gevent.monkey; gevent.monkey.patch_all()
import django
from django.conf import settings
from django.core.management import BaseCommand, call_command
from django.utils.asyncio import async_unsafe
from broker.clients import BlockingAuditLog

class Reconcile(BaseCommand):
    def handle(self, **options):
        log = BlockingAuditLog.from_dict({ledger!r})
        for doubt in log.unknown(profile="api"):
            executed = async_unsafe(lambda: doubt.once == "a")()  # As the ORM is.
            log.resolve(doubt.call.id, executed=not executed)
            log.correct(doubt.once, executed=executed)
            self.stdout.write(log.history(doubt.once)[0].state)

settings.configure()
django.setup()
call_command(Reconcile())
"""


@pytest.mark.parametrize("threads", ["native", "gevent"])
async def test_a_management_command_resolves_doubts(ledger, threads):
    provider = Provider("lose reply", "lose request")
    async with shop(provider, ledger, charge("a"), charge("b")) as (*_, log):
        command = [sys.executable, "-c", COMMAND.format(ledger=ledger), threads]
        ran = await asyncio.to_thread(subprocess.run, command, capture_output=True, timeout=60)
        assert (ran.stderr, ran.stdout.split()) == (b"", [b"done", b"free"])
        assert await log.unknown() == []
