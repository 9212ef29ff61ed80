"""`broker call --once`, `broker audit` and `broker status`, on both ledgers."""

import json

import pytest

from broker import Broker
from broker.audit import AuditLog
from broker.testing import FaultServer
from tests.audit.support import becomes, doubts
from tests.harness import until
from tests.once.support import Provider, charge, failure

PROFILE = """
[profiles.api]
extends = "standard"
base_url = "{url}"
auth = {{ type = "bearer", token = {{ file = "token" }} }}
"""
LOOKUP = """
[profiles.api.operations.charge.lookup]
template = "/charges"
query = { reference = "{once}" }
list = "data"
field = "reference"
settle = "1h"
"""
KEYS = 'once.encryption_keys = [{ file = "token" }]\n'
CHARGE = "call", "api", "POST", "/charges", "--operation", "charge"


@pytest.fixture(params=["redis", "sqlite"])
def kind(request):
    return request.param


@pytest.fixture
async def provider(kind, request, tmp_path):
    ledger = 'once.file = "once.db"\n'
    if kind == "redis":
        ledger = f'store = {{ url = "{request.getfixturevalue("redis").url}", timeout = "5s" }}\n'
    async with FaultServer(provider := Provider()) as server:
        (tmp_path / "token").write_text("hush" * 10)
        (tmp_path / "broker.toml").write_text(ledger + KEYS + PROFILE.format(url=server.url))
        yield provider


def add_lookup(cli):
    file = cli.folder / "broker.toml"
    file.write_text(file.read_text() + LOOKUP)


async def test_a_killed_workers_write_is_listed_looked_up_and_replayed(cli, provider, kind):
    provider.faults.append(("slow", 60))
    order = *CHARGE, "--once", "order-1", "-j", '{"reference": "order-1"}'
    worker = await cli.start(*order)
    async with AuditLog.from_file(cli.folder / "broker.toml") as log:
        await until(lambda: provider.posts)
        assert await doubts(log) == []
        worker.kill()
        await cli.finish(worker)
        await becomes([("order-1", "WORKER_LOST")], doubts, log)

    status = json.loads((await cli("status", "--json")).out)["once"]
    assert (status["ledger"], status["open"], status["doubts"]) == (kind, 1, 1)
    assert ["appendonly" in each for each in status["warnings"]] == [True] * (kind == "redis")

    add_lookup(cli)
    code, out, _ = await cli("audit", "lookup")
    assert (code, len(provider.lookups)) == (0, 1)
    assert b"once='order-1'  EXECUTED" in out
    code, out, err = await cli(*order)
    assert (code, json.loads(out)["id"], len(provider.posts)) == (0, "ch_1", 1)
    assert "look-up: attempt 1 started" in err
    assert "the reply is replayed" in err.splitlines()[-1]


async def test_doubts_are_handled_without_secrets_and_ids_stay_text(cli, provider):
    odd = "[red]\x1b[2J\nforged"
    provider.faults.extend(["lose request", "lose request"])
    async with Broker.from_file(cli.folder / "broker.toml") as broker:
        for order in (odd, "plain"):
            await failure(broker, charge(order))
    add_lookup(cli)
    early = await cli("audit", "lookup", odd, "no-such")
    assert (early.code, len(provider.lookups)) == (3, 1)
    assert b"NOT_SETTLED: it is absent so far, but may yet appear; ask again in 3" in early.out
    assert "not in doubt: 'no-such'" in early.err

    (cli.folder / "token").unlink()
    listed = await cli("audit", "unknown", "--profile", "api", "--reference", odd)
    assert listed.code == 3
    assert listed.out.decode().endswith(f"{odd!r}  OUTCOME_UNKNOWN  once={odd!r}\n")
    resolved = await cli("audit", "resolve", odd, "--not-executed", "--note", odd)
    assert (resolved.code, resolved.out.decode()) == (0, f"{odd!r} is resolved\n")
    shown = await cli("audit", "show", odd)
    assert [line.split()[1] for line in shown.out.splitlines()[1:]] == [
        b"claimed",
        b"doubt",
        b"free",
    ]
    assert [each.out.count(b"\n") for each in (early, listed, shown)] == [1, 1, 4]
    assert b"\x1b" not in early.out + shown.out


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_ledger_file_needs_no_configuration(cli, provider):
    provider.faults.append("lose reply")
    assert (await cli(*CHARGE, "-j", '{"reference": "o-1"}', "--once", "o-1"))[0] == 3
    (cli.folder / "broker.toml").unlink()
    file = "--once-file", "once.db"
    code, out, _ = await cli("audit", "unknown", "--profile", "api", *file)
    assert (code, b"once='o-1'" in out) == (3, True)
    assert (await cli("audit", "resolve", "o-1", "--executed", *file))[0] == 0
    assert b"done" in (await cli("audit", "show", "o-1", *file))[1]
    code, _, err = await cli("audit", "resolve", "o-1", "--not-executed", *file)
    assert (code, "broker audit correct" in err) == (1, True)
    code, _, err = await cli("audit", "correct", "o-1", "--executed", *file)
    assert (code, "already recorded as executed" in err) == (1, True)
    call_id = out.split()[1].decode()
    wrong = "audit", "correct", "o-1", "--not-executed", *file, "--call-id"
    assert (await cli(*wrong, "another")).code == 1
    code, out, _ = await cli(*wrong, call_id)
    assert (code, out.split()[0].decode()) == (0, call_id)
    assert out.endswith(b"once='o-1'  is now not executed\n")
    assert (await cli("audit", "show", "o-1", *file)).out.splitlines()[0].endswith(b"free")


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_profile_is_checked_against_pyproject_toml(cli, provider):
    await cli(*CHARGE, "-j", '{"reference": "o-1"}', "--once", "o-1")
    settings = (file := cli.folder / "broker.toml").read_text()
    file.unlink()
    settings = "[tool.broker]\n" + settings.replace("[profiles.", "[tool.broker.profiles.")
    (cli.folder / "pyproject.toml").write_text(settings)
    for command, code in (("audit unknown --profile apl", 0), ("call apl GET /", 2)):
        given, _, err = await cli(*command.split())
        assert (given, "pyproject.toml has no such profile" in err) == (code, True)


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_missing_file_does_not_pass_for_no_doubts(cli, provider):
    add_lookup(cli)
    for command in (("audit", "unknown", "--profile", "apl"), ("audit", "lookup"), ("status",)):
        code, out, err = await cli(*command)
        assert (code, out) == (1, b"")
        assert "once.file does not exist" in err
        assert ("did you mean api?" in err) == ("apl" in command)
    assert not (cli.folder / "once.db").exists()
    code, _, err = await cli("audit", "tail")
    assert (code, "stream is kept in Redis" in err) == (2, True)
