"""The LLM policies finish their work through errors, and keep to token quotas. In virtual time."""

import asyncio
import random

import pytest

from broker import RateLimitRejectedError
from broker.testing import Respond
from tests.harness import call, rig

PATHS = {"openai": "/chat/completions", "anthropic": "/v1/messages"}
vendors = pytest.mark.parametrize("vendor", PATHS)
OK = Respond(json={}, delay=0.05)
TOKENS = {"unit": "tokens", "rate": 1000, "per": "1m"}


def prompt(vendor="openai", tokens=10, max_tokens=0, **options):
    body = {"model": "m", "messages": [{"content": "abcd" * tokens}], "max_tokens": max_tokens}
    return call("POST", PATHS[vendor], json=body, **options)


def used(tokens):
    return Respond(json={"usage": {"total_tokens": tokens}}, delay=0.05)


async def send_all(r, vendor, count, at_once):
    async def worker():
        for _ in range(count // at_once):
            await r.submit(prompt(vendor))

    clock = asyncio.get_running_loop().time
    began = clock()
    await asyncio.gather(*(worker() for _ in range(at_once)))
    return clock() - began


@vendors
@pytest.mark.parametrize(("status", "at_once"), [(500, 1), (500, 20), (503, 20), (503, 200)])
async def test_a_blip_of_one_second_fails_no_prompt(vendor, status, at_once):
    def blip(request):
        return Respond(status) if request.at - r.ledger[0].at < 1 else OK

    count = min(600, 30 * at_once)
    async with rig(blip, extends=vendor, virtual=True) as r:
        took = await send_all(r, vendor, count, at_once)
    assert len(r.ledger) > count
    assert took < 15


@vendors
async def test_three_percent_of_errors_fail_no_prompt(vendor):
    chance = random.Random(vendor)

    def flaky(_):
        return Respond(chance.choice([500, 502, 503, 529])) if chance.random() < 0.03 else OK

    async with rig(flaky, extends=vendor, virtual=True) as r:
        await send_all(r, vendor, 2000, 20)
    assert 2030 < len(r.ledger) < 2100


@pytest.mark.parametrize(("tokens", "real"), [(100, 100), (10, 100), (400, 100), (50_000, 100)])
async def test_a_token_quota_passes_what_was_really_used(tokens, real):
    async with rig(used(real), extends="openai", quota=TOKENS, virtual=True) as r:
        for _ in range(40):
            await r.submit(prompt(tokens=tokens))
    # The last call goes once its estimate fits beside the 3,900 tokens that were used.
    expected = (39 * real + min(tokens, 1000) - 1000) * 60 / 1000
    assert r.ledger[-1].at - r.ledger[0].at == pytest.approx(expected, rel=0.03)


async def test_waiting_calls_gain_from_an_estimate_that_was_too_high():
    async with rig(used(20), extends="openai", quota=TOKENS, virtual=True) as r:
        answers = await r.all([prompt(max_tokens=490)] * 200)
    assert [getattr(each, "status", each) for each in answers] == [200] * 200
    # They use 4,000 tokens. By their estimates, nine in ten would miss the deadline.
    assert 180 < r.ledger[-1].at - r.ledger[0].at < 220


@pytest.mark.parametrize("cost", [None, {"tokens": 900}])
async def test_a_refused_attempt_spends_no_tokens(cost):
    steps = Respond(529), Respond(529), OK
    async with rig(*steps, extends="openai", quota=TOKENS, virtual=True) as r:
        await r.submit(prompt(tokens=900, cost=cost))
        assert r.ledger[2].at - r.ledger[0].at < 10
        # The reply had no usage, so the estimate stands.
        await r.fails(prompt(tokens=900, timeout=20), RateLimitRejectedError)


async def test_calls_that_really_cannot_fit_are_refused_unsent():
    async with rig(used(500), extends="openai", quota=TOKENS, virtual=True) as r:
        answers = await r.all([prompt(tokens=500, timeout=100)] * 20)
    refused = [each for each in answers if isinstance(each, RateLimitRejectedError)]
    assert (len(r.ledger), len(refused)) == (5, 15)


async def test_a_stated_cost_is_left_for_the_application_to_settle():
    async with rig(used(1), extends="openai", quota=TOKENS, virtual=True) as r:
        result = await r.submit(prompt(cost={"tokens": 900}))
        await r.fails(prompt(tokens=900, timeout=5), RateLimitRejectedError)
        assert r.broker.settle(result, {"tokens": 1})
        await r.submit(prompt(tokens=900, timeout=5))


async def test_a_quota_that_nothing_spends_is_reported(caplog):
    async with rig(OK, quota=TOKENS, virtual=True) as r:
        await r.all([call()] * 30)
        (warning,) = r.broker.health()["profiles"]["api"]["warnings"]
        assert "no call has spent any tokens" in warning
        assert caplog.text.count(warning) == 1
        await r.submit(call(cost={"tokens": 1}))
        assert r.broker.health()["profiles"]["api"]["warnings"] == []


async def test_a_unit_that_the_policy_does_not_estimate_is_reported_at_start_up():
    async with rig(extends="openai", quota=TOKENS | {"unit": "token"}, virtual=True) as r:
        (warning,) = r.broker.health()["profiles"]["api"]["warnings"]
    assert warning.endswith("this profile estimates tokens")


async def crawl(r, paths):
    async def worker():
        for path in paths:
            answers.extend(await r.all([call("GET", path)]))

    answers = []
    await asyncio.gather(*(worker() for _ in range(4)))
    return [answer.status for answer in answers]


async def test_a_broken_repository_holds_up_a_github_crawl_only_for_its_own_retries():
    def answer(request):
        return Respond(500) if "broken" in request.path else OK

    paths = (f"/{name}/{n}" for name in ("first", "broken", "last") for n in range(100))
    async with rig(answer, extends="github", virtual=True) as r:
        statuses = await crawl(r, paths)
    assert (statuses.count(200), len(r.ledger)) == (200, 600)
    assert r.ledger[-1].at - r.ledger[0].at < 70


async def test_a_github_crawl_with_a_long_deadline_waits_out_the_hourly_limit():
    def answer(request):
        left = 3600 - (request.at - r.ledger[0].at)
        if len(r.ledger) <= 50 or left <= 0:
            return OK
        headers = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(int(now() + left) + 1)}
        return Respond(403, headers=headers)

    async with rig(answer, extends="github", timeout={"total": "65m"}, virtual=True) as r:
        now = r.broker._on_this_loop().environment.wall_clock
        statuses = await crawl(r, (f"/items/{n}" for n in range(200)))
    assert statuses == [200] * 200
    assert len(r.ledger) <= 204
