"""What a write with `once=` waits for, how many a ledger takes, and that old ids slow neither."""

import argparse
import asyncio
import sqlite3
import tempfile
import time
from contextlib import closing
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

from msgspec.structs import replace

from benchmarks import jobs
from benchmarks.contenders import Server, once_broker
from benchmarks.report import Report
from broker import Broker, Call
from broker.config.loading import load_mapping
from broker.messages.digest import digest
from broker.store.ledger.factory import ledger_factory
from broker.store.ledger.protocol import Ledger, Write
from tests.support.delay_proxy import delayed
from tests.support.redis import run_redis

NEAR, FAR = 0.02, 0.1
MOST_TRIPS = 1.1
AT_ONCE = 64
_numbers = count()


def _config(url: str, ledger: dict[str, Any]) -> dict[str, Any]:
    return {**ledger, "profiles": {"shop": {"extends": "standard", "base_url": url}}}


async def _wait_before_sending(url: str, redis_port: int, round_trip: float, at_once: int) -> float:
    submitted, waits = {}, []

    async def note(intent: Any) -> None:
        waits.append(time.monotonic() - submitted.pop(intent.reference))

    async def work(offset: float) -> None:
        await asyncio.sleep(offset)
        for _ in range(20):
            submitted[once := f"order-{next(_numbers)}"] = time.monotonic()
            await broker.submit(
                Call("shop", "item", "POST", "/orders/", once=once, **jobs.POST.sends)
            )

    with delayed(redis_port, round_trip) as proxy:
        config = _config(url, {"store": {"url": proxy.url("redis"), "timeout": "5s"}})
        async with Broker.from_dict(config, before_send=[note]) as broker:
            await asyncio.gather(*(work(2 * round_trip * n / at_once) for n in range(at_once)))
    return median(waits)


async def _round_trips(report: Report, url: str, redis_port: int, at_once: int) -> None:
    """Only the part of the wait that grows with the distance to Redis is spent on round trips."""
    near, far = [await _wait_before_sending(url, redis_port, each, at_once) for each in (NEAR, FAR)]
    trips = (far - near) / (FAR - NEAR)
    case = f"before sending, {at_once} at once"
    report.row(f"Round trips to Redis {case}", f"{trips:.2f}", f"{MOST_TRIPS:.2f}")
    report.row(f"Wait {case}, with Redis {NEAR * 1000:.0f} ms away", f"{near * 1000:.0f} ms", "")
    report.require(trips <= MOST_TRIPS, "a write waits for more than one round trip")


async def _rate(url: str, ledger: dict[str, Any], seconds: float) -> float:
    async with once_broker(Server(url), jobs.POST, ledger) as send:

        async def work() -> int:
            done = 0
            while time.monotonic() < end:
                if await send(next(_numbers)) != jobs.ITEM:
                    raise RuntimeError("a new id was not sent")
                done += 1
            return done

        await send(next(_numbers))
        end = (began := time.monotonic()) + seconds
        done = sum(await asyncio.gather(*(work() for _ in range(AT_ONCE))))
        return done / (time.monotonic() - began)


def _open(ledger: dict[str, Any]) -> Ledger:
    settings = load_mapping(_config("http://127.0.0.1:1", ledger))
    factory = ledger_factory(settings.once, settings.store)
    assert factory is not None
    return factory()


async def _fill(ledger: dict[str, Any], ids: int, keep: float) -> None:
    """With copies of a real finished record, under keys as scattered as real ones."""
    opened = _open(ledger)
    [real, *_] = await opened.find("0")
    model = Write([], "filler", 1, (), real.value, "shop:item", False, int(1000 * keep))
    for start in range(0, ids, 5000):
        keys = (f"{digest(str(n))}{'0' * 16}:shop" for n in range(start, start + 5000))
        await opened.write([replace(model, keys=[key]) for key in keys])
    await opened.close()


async def _compare(
    report: Report, name: str, url: str, empty: dict[str, Any], full: dict[str, Any], ids: int
) -> None:
    await _rate(url, full, 0.5)
    await _fill(full, ids, keep=3600)
    rounds = [(await _rate(url, empty, 2), await _rate(url, full, 2)) for _ in range(5)]
    rates = [median(each) for each in zip(*rounds, strict=True)]
    ratio = median(crowded / fresh for fresh, crowded in rounds)
    report.row(f"{name}: writes a second", f"{rates[0]:,.0f}", "1,000")
    report.row(
        f"{name}: with {ids:,} finished ids", f"{rates[1]:,.0f}, {ratio:.2f} of that", "0.80"
    )
    report.require(min(rates) >= 1000, f"{name} takes under 1,000 writes a second")
    report.require(ratio >= 0.8, f"{name} is slowed by finished ids")


async def _sqlite_expiry(report: Report, url: str, file: Path, ids: int) -> None:
    def run(statement: str) -> Any:
        with closing(sqlite3.connect(file, isolation_level=None)) as db:
            return db.execute(statement).fetchone()

    run("UPDATE records SET expires = 1")  # As if `keep` had passed.
    rates = []
    while run("SELECT EXISTS (SELECT 1 FROM records WHERE expires = 1)")[0]:
        rates.append(await _rate(url, {"once": {"file": file}}, 5))
    report.row(
        f"SQLite: while {ids:,} ids expire, which took {5 * len(rates)} s",
        f"{min(rates):,.0f}",
        "1,000",
    )
    report.require(min(rates) >= 1000, "SQLite is slowed by expiring ids")


async def _run(ids: int, folder: Path) -> None:
    report = Report("Case", "Measured", "Target")
    with jobs.run_site() as site, run_redis() as one, run_redis() as other:
        for at_once in (1, AT_ONCE):
            await _round_trips(report, site.url, one.port, at_once)
        empty, full = ({"store": {"url": each.url, "timeout": "5s"}} for each in (one, other))
        await _compare(report, "Redis", site.url, empty, full, ids)
        counts = other.command("INFO", "keyspace")["db0"]
        report.require(counts["keys"] - counts["expires"] < 10, "a finished id has no expiry")
        each = other.command("INFO", "memory")["used_memory"] / counts["keys"]
        report.row("Redis: bytes for each finished id", f"{each:,.0f}", "")
        empty, full = ({"once": {"file": folder / name}} for name in ("empty.db", "full.db"))
        await _compare(report, "SQLite", site.url, empty, full, ids)
        await _sqlite_expiry(report, site.url, folder / "full.db", ids)
    report.conclude()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.once", description=__doc__)
    parser.add_argument("--ids", type=int, default=1_000_000)
    ids = parser.parse_args().ids
    # Here and not under /tmp, which may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir=".") as folder:
        asyncio.run(_run(ids, Path(folder).absolute()))


if __name__ == "__main__":
    main()
