"""The shipped provider policies, each at a scripted server."""

import time

import pytest

from broker import Outcome, RateLimitRejectedError, ResponseTruncatedError, StreamEventError
from broker.testing import Disconnect, Respond
from tests.harness import NO_RETRY, QUICK_RETRY, call, rig

OK = Respond(json={})
REJECTED, UNKNOWN, SUCCEEDED = Outcome.REJECTED, Outcome.UNKNOWN, Outcome.SUCCEEDED
LINK = "https://docs.github.com/{}/rate-limits-for-the-rest-api#about-secondary-rate-limits"
SECTIONS = ("rest/overview", "free-pro-team@latest/rest/overview", "rest/using-the-rest-api")


def says(status, name, value):
    return Respond(status, headers={name: value})


def coded(status, code, **headers):
    return Respond(status, json={"error": {"code": code}}, headers=headers)


MODELS = [
    ("POST", [Disconnect()], 1, UNKNOWN),
    ("POST", [Respond(500)], 1, UNKNOWN),
    ("POST", [says(503, "x-should-retry", "true")], 1, UNKNOWN),
    ("POST", [says(429, "x-should-retry", "false")], 1, REJECTED),
    ("POST", [says(400, "x-should-retry", "true")], 2, SUCCEEDED),
    ("POST", [Respond(429)], 2, SUCCEEDED),
    ("POST", [Respond(529)], 2, SUCCEEDED),
    ("POST", [Respond(409)], 2, SUCCEEDED),
    ("GET", [Respond(500)], 2, SUCCEEDED),
]
REPLAYED = says(400, "Idempotent-Replayed", "true")


@pytest.mark.parametrize(
    ("policy", "method", "steps", "requests", "outcome"),
    [
        *((policy, *row) for policy in ("openai", "anthropic") for row in MODELS),
        ("stripe", "POST", [Respond(500), Respond(409)], 3, SUCCEEDED),
        ("stripe", "POST", [says(500, "Stripe-Should-Retry", "false")], 1, UNKNOWN),
        ("stripe", "POST", [says(400, "Stripe-Should-Retry", "true")], 2, SUCCEEDED),
        ("stripe", "POST", [Disconnect(), Respond(402)], 2, REJECTED),
        ("stripe", "POST", [Disconnect(), REPLAYED], 2, REJECTED),
        ("stripe", "POST", [Disconnect(), Respond(401)], 2, UNKNOWN),
        ("github", "GET", [says(403, "x-ratelimit-remaining", "41")], 1, REJECTED),
        ("github", "POST", [says(403, "retry-after", "0.01")], 2, SUCCEEDED),
        ("github", "GET", [Respond(403, json={"message": "Forbidden"})], 1, REJECTED),
        ("github", "GET", [Respond(403, json={"message": ["secondary rate limit"]})], 1, REJECTED),
        ("github", "POST", [Respond(502)], 1, UNKNOWN),
        ("github", "POST", [Respond(500)], 1, UNKNOWN),
        ("github", "GET", [Respond(500)] * 3, 4, SUCCEEDED),
        ("github", "GET", [says(301, "Location", "/moved")], 2, SUCCEEDED),
    ],
)
async def test_reply_is_read_as_its_provider_means_it(policy, method, steps, requests, outcome):
    async with rig(*steps, OK, extends=policy, **QUICK_RETRY) as r:
        (answer,) = await r.all([call(method)])
    assert (len(r.ledger), answer.outcome) == (requests, outcome)


@pytest.mark.parametrize(
    ("policy", "error"),
    [
        ("openai", {"code": "insufficient_quota"}),
        ("anthropic", {"details": {"error_code": "enforced_spend_limit_reached"}}),
    ],
)
async def test_lack_of_credit_is_permanent_and_pauses_nobody(policy, error):
    headers = {"x-should-retry": "true", "retry-after": "30"}
    async with rig(Respond(429, json={"error": error}, headers=headers), OK, extends=policy) as r:
        failure = await r.fails(call("POST"))
        assert (len(r.ledger), failure.outcome, failure.retryable) == (1, REJECTED, False)
        assert (await r.submit(call(timeout=10))).status == 200


@pytest.mark.parametrize("policy", ["openai", "anthropic"])
async def test_delay_in_milliseconds_outranks_the_one_in_seconds(policy):
    limited = Respond(429, headers={"retry-after-ms": "150", "retry-after": "3600"})
    async with rig(limited, OK, extends=policy, **QUICK_RETRY) as r:
        await r.submit(call("POST"))
    assert r.ledger[1].at - r.ledger[0].at >= 0.14


async def test_stripe_writes_get_one_key_each_and_bracketed_forms():
    form = {"items": [{"price": "p"}], "expand": ["a"], "live": True, "note": None}
    async with rig(Disconnect(), OK, extends="stripe", **QUICK_RETRY) as r:
        for each in (call("POST", form=form), call("POST", form=form), call()):
            await r.submit(each)
    first, again, second, read = (each.headers.get("Idempotency-Key") for each in r.ledger)
    assert first == again != second
    assert read is None
    assert r.ledger[0].form() == [("items[0][price]", "p"), ("expand[0]", "a"), ("live", "true")]


@pytest.mark.parametrize(
    "reply", [Respond(402), coded(429, "lock_timeout", **{"Retry-After": "50"})]
)
async def test_stripe_declines_and_locks_do_not_hold_other_calls(reply):
    async with rig(reply, extends="stripe", circuit={"min_calls": 2}, **NO_RETRY) as r:
        for _ in range(5):
            await r.fails(call("POST", timeout=10))
    assert len(r.ledger) == 5


def used_up(_):
    reset = str(int(time.time()) + 900)
    return Respond(403, headers={"x-ratelimit-remaining": "0", "x-ratelimit-reset": reset})


@pytest.mark.parametrize(
    ("step", "wait"),
    [
        (used_up, 900),
        (Respond(429), 60),
        (Respond(403, json={"message": "You have exceeded a Secondary Rate Limit."}), 60),
        *((Respond(403, json={"documentation_url": LINK.format(each)}), 60) for each in SECTIONS),
    ],
)
async def test_github_limit_says_when_to_return_and_pauses_other_calls(step, wait):
    async with rig(step, extends="github", timeout={"total": "30s"}) as r:
        error = await r.fails(call())
        await r.fails(call(), RateLimitRejectedError)
    assert (error.code, error.retryable) == ("RATE_LIMIT_EXCEEDED", True)
    assert error.retry_at.timestamp() - time.time() == pytest.approx(wait, abs=20)
    (request,) = r.ledger
    assert request.headers["Accept"] == "application/vnd.github+json"


@pytest.mark.parametrize(
    ("policy", "ending", "error"),
    [
        ("openai", "data: [DONE]\n\n", None),
        ("openai", "event: response.completed\ndata: {}\n\n", None),
        ("openai", 'data: {"error": {"code": "x"}}\n\n', StreamEventError),
        ("openai", "event: response.failed\ndata: {}\n\n", StreamEventError),
        ("openai", "", ResponseTruncatedError),
        ("anthropic", "event: message_stop\ndata: {}\n\n", None),
        ("anthropic", "event: error\ndata: {}\n\n", StreamEventError),
        ("anthropic", "", ResponseTruncatedError),
    ],
)
async def test_stream_is_whole_only_with_its_terminal_event(policy, ending, error):
    body = "event: ping\ndata: {}\n\ndata: first\n\n" + ending
    reply, seen, raised = (
        Respond(body=body, headers={"Content-Type": "text/event-stream"}),
        [],
        None,
    )
    async with rig(reply, extends=policy) as r:
        try:
            async with r.broker.sse(call("POST")) as events:
                async for event in events:
                    seen.append(event.data)
        except Exception as failure:
            raised = type(getattr(failure, "failure", failure))
    assert (seen[0], raised, len(r.ledger)) == ("first", error, 1)
