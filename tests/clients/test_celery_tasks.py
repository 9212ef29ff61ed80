"""When a task runs again. Celery's own tracer runs it, and a list stands in for the queue."""

import asyncio
import base64
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import pairwise
from types import SimpleNamespace

import pytest
import stripe
from celery import Celery
from celery.app.trace import build_tracer
from celery.exceptions import SoftTimeLimitExceeded

from broker import (
    AmbiguousExecutionError,
    Broker,
    BrokerError,
    Call,
    OutcomePendingError,
    RemoteError,
    StandardWebhooks,
    TargetRejectedError,
)
from broker.clients import BlockingBroker
from broker.clients import celery as module
from broker.clients.celery import BrokerTask, EndpointGoneError, WebhookTask
from broker.clients.stripe_adapter import BrokerStripeClient
from broker.testing import Reset, Respond, Stall
from tests.clients.support import serving
from tests.harness import NO_RETRY, profile
from tests.once.support import Provider, charge, with_lookup

MINUTE, HOUR, DAY = 60, 3600, 86400
SIGNER = StandardWebhooks("whsec_" + base64.b64encode(b"k" * 32).decode())
STEPS = {"/busy": Respond(503), "/lost": Reset(), "/declined": Respond(402), "/stall": Stall()}
KEYS = {"header": "Idempotency-Key", "lifetime": "24h", "automatic": True}


class Worker:
    """Delivers each message as JSON, and skips its countdown by moving the tasks' clock."""

    def __init__(self, stack, monkeypatch, folder):
        self._stack, self._folder, self._skipped = stack, folder, 0.0
        self.app = stack.enter_context(Celery(set_as_current=False, fixups=[]))
        self.queue, self.countdowns, self.runs = [], [], []
        self.app.send_task = lambda name, args, kwargs, **options: self.queue.append(options)
        clock = SimpleNamespace(time=lambda: time.time() + self._skipped)
        monkeypatch.setattr(module, "time", clock)

    def serve(self, *steps, **settings):
        steps = steps or [lambda request: STEPS.get(request.path, Respond(json={}))]
        self.server = server = self._stack.enter_context(serving(*steps))
        quiet = {**NO_RETRY, "circuit": {"enabled": False}}
        hooks = {"extends": "webhook", "allowed_schemes": ["http"], "allowed_ports": [server.port]}
        hooks |= {"allowed_networks": ["127.0.0.1/32"], **quiet, **settings.pop("hooks", {})}
        self.settings = {
            "environment": "development",
            "once": {"file": str(self._folder / "once.db")},
            "profiles": {
                "api": profile(server.url, **quiet, **settings),
                "keyed": profile(server.url, **quiet, idempotency=KEYS),
                "chain": profile(server.url, **quiet, idempotency=KEYS, fallback=["keyed"]),
            },
            "targets": {"hooks": hooks},
        }
        self.broker = self._stack.enter_context(BlockingBroker.from_dict(self.settings))
        return self.broker

    def task_for(self, call):
        @self.app.task(base=BrokerTask, shared=False, lazy=False)
        def submit():
            return self.broker.submit(call).status

        return submit

    def run(self, body, base=BrokerTask, **options):
        """What the task returns or raises in the end."""

        @self.app.task(base=base, bind=True, shared=False, lazy=False, **options)
        def task(task):
            self.runs.append(self._skipped)
            return body(task)

        trace = build_tracer(task.name, task, app=self.app, eager=True)
        self.queue.append({"task_id": "7"})
        while self.queue:
            message = self.queue.pop()
            self.countdowns.append(message.get("countdown", 0))
            self._skipped += self.countdowns[-1]
            request = {"id": message["task_id"], "retries": message.get("retries", 0)}
            request |= json.loads(json.dumps(message.get("headers") or {}))
            answer = trace(request["id"], (), {}, request).retval
        answer = getattr(answer, "exception", answer)
        return getattr(answer, "exc", answer) if hasattr(answer, "tb") else answer

    @property
    def waits(self):
        return [later - earlier for earlier, later in pairwise(self.runs)]


@pytest.fixture
def worker(monkeypatch, tmp_path):
    with ExitStack() as stack:
        yield Worker(stack, monkeypatch, tmp_path)


def call(method="POST", path="/first", profile="api", **options):
    return Call(profile, "test", method, path, **options)


BUSY = call("GET", "/busy")


@pytest.mark.parametrize(
    ("earlier", "runs"),
    [
        pytest.param(call("GET"), 2, id="a read"),
        pytest.param(call("PUT"), 2, id="an idempotent write"),
        pytest.param(call(once="a"), 2, id="once"),
        pytest.param(call(path="/lost", once="a"), 2, id="once, in doubt"),
        pytest.param(call(profile="keyed", idempotency_key="k"), 2, id="its own key"),
        pytest.param(call(path="/declined"), 2, id="a refused write"),
        pytest.param(call(), 1, id="a plain write"),
        pytest.param(call(path="/lost"), 1, id="a plain write in doubt"),
        pytest.param(call(profile="keyed"), 1, id="an automatic key"),
        pytest.param(call(profile="chain", idempotency_key="k"), 1, id="a key and a fallback"),
    ],
)
def test_a_retryable_error_reruns_the_task_unless_a_write_would_repeat(earlier, runs, worker):
    broker = worker.serve()

    def body(task):
        with suppress(BrokerError):
            broker.submit(earlier)
        broker.submit(BUSY)

    assert worker.run(body, max_retries=1).status == 503
    assert [each.path for each in worker.server.ledger].count("/busy") == runs


def in_a_thread(worker):
    with ThreadPoolExecutor() as pool:
        pool.submit(worker.broker.submit, call()).result()


def by_another_broker(worker):
    async def write():
        async with Broker.from_dict(worker.settings) as broker:
            await broker.submit(call())

    asyncio.run(write())


def by_a_stream(worker):
    with worker.broker.stream(call()):
        pass


def still_under_way(worker):
    worker.broker.start(call(path="/stall", timeout=0.5))


def in_a_task_called_directly(worker):
    worker.task_for(call())()


@pytest.mark.parametrize(
    "write",
    [in_a_thread, by_another_broker, by_a_stream, still_under_way, in_a_task_called_directly],
)
def test_a_write_is_seen_however_it_is_made(write, worker):
    broker = worker.serve()
    assert worker.run(lambda task: (write(worker), broker.submit(BUSY)), max_retries=1).retryable
    assert len(worker.runs) == 1


def test_another_tasks_write_does_not_stop_a_retry(worker):
    broker = worker.serve()
    other = worker.task_for(call())
    trace = build_tracer(other.name, other, app=worker.app, eager=True)

    def body(task):
        with ThreadPoolExecutor() as pool:
            assert pool.submit(trace, "8", (), {}, {"id": "8"}).result().retval == 200
        broker.submit(BUSY)

    assert worker.run(body, max_retries=1).status == 503
    assert len(worker.runs) == 2


def create_customer(worker, options):
    adapter, addresses = BrokerStripeClient(worker.broker, "keyed"), {"api": worker.server.url}
    client = stripe.StripeClient("unused", http_client=adapter, base_addresses=addresses)
    client.v1.customers.create({}, options)


@pytest.mark.parametrize(("options", "runs"), [({}, 1), ({"idempotency_key": "order-7"}, 2)])
def test_a_key_that_an_sdk_made_protects_nothing(options, runs, worker):
    broker = worker.serve()

    def body(task):
        create_customer(worker, options)
        broker.submit(BUSY)

    assert worker.run(body, max_retries=1).status == 503
    assert len(worker.runs) == runs


@pytest.mark.parametrize(
    ("earlier", "remembered"),
    [(call(profile="keyed", idempotency_key="k"), DAY), (call(once="a"), 7 * DAY)],
    ids=["key", "once"],
)
def test_retries_end_before_an_earlier_write_is_forgotten(earlier, remembered, worker):
    broker = worker.serve()
    delay = remembered / 10
    worker.run(lambda task: (broker.submit(earlier), broker.submit(BUSY)), retry_delays=[delay])
    assert remembered - 2 * delay < worker.runs[-1] < remembered


def test_an_operations_own_key_lifetime_ends_the_retries_sooner(worker):
    earlier = call(idempotency_key="k")
    broker = worker.serve(idempotency=KEYS, operations={earlier.operation: {"key_lifetime": "2h"}})
    worker.run(lambda task: (broker.submit(earlier), broker.submit(BUSY)), retry_delays=[600])
    assert HOUR < worker.runs[-1] < 2 * HOUR


@pytest.mark.parametrize(
    ("path", "kind"), [("/declined", RemoteError), ("/lost", AmbiguousExecutionError)]
)
def test_an_error_that_is_not_retryable_fails_the_task(path, kind, worker):
    broker = worker.serve()
    assert isinstance(worker.run(lambda task: broker.submit(call(path=path))), kind)
    assert len(worker.server.ledger) == 1


@pytest.mark.parametrize(("first", "runs"), [(Reset(), 2), (Respond(429), 1)])
def test_a_wrapped_error_is_retried_only_if_it_leaves_a_doubt(first, runs, worker):
    broker = worker.serve(first, Respond())

    def body(task):
        try:
            broker.submit(call(profile="keyed", once="a"))
        except BrokerError as error:
            raise ConnectionError from error

    worker.run(body)
    assert len(worker.server.ledger) == runs


def test_an_sdks_write_in_a_once_block_is_run_again_under_its_first_key(worker):
    broker = worker.serve(Reset(), Respond(json={}))

    def body(task):
        with broker.once("order-7"):
            create_customer(worker, {})

    assert worker.run(body) is None
    first, second = worker.server.ledger
    assert first.headers["Idempotency-Key"] == second.headers["Idempotency-Key"]


def test_retry_at_is_honoured_in_countdowns_within_the_visibility_timeout(worker):
    worker.app.conf.broker_transport_options = {"visibility_timeout": 600}
    broker = worker.serve(Respond(429, headers={"Retry-After": "7200"}))
    worker.run(lambda task: broker.submit(call()) if not task.request.retries else None)
    assert worker.waits == [pytest.approx(7200, abs=5)]
    assert max(worker.countdowns) == 300


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_pending_outcome_uses_up_no_retries(is_wrapped, worker):
    provider = Provider("lose reply")
    broker = worker.serve(provider, **with_lookup(settle="1h"))
    provider.lookup_steps += [Respond(500)] * 4

    def body(task):
        try:
            return broker.submit(charge()).body["id"]
        except OutcomePendingError as error:
            if is_wrapped:
                raise ConnectionError from error
            raise

    assert worker.run(body, max_retries=0) == "ch_1"
    assert (len(worker.runs), provider.executed) == (5, {"order-1": 1})


@pytest.mark.parametrize(
    ("stalled", "runs"),
    [(call("GET", "/stall"), 2), (call(path="/stall", once="a"), 2), (call(path="/stall"), 1)],
    ids=["read", "once", "plain write"],
)
@pytest.mark.parametrize("in_asyncio_run", [False, True])
def test_a_soft_time_limit_reruns_the_task_unless_a_write_would_repeat(
    stalled, runs, in_asyncio_run, worker
):
    def submit():
        return asyncio.run(broker.aio.submit(stalled)) if in_asyncio_run else broker.submit(stalled)

    def time_is_up(*_):
        raise SoftTimeLimitExceeded

    def interrupt(request):
        # Once the task is idle: asyncio swallows an exception that strikes one of its callbacks.
        main = threading.main_thread().ident
        asyncio.get_running_loop().call_later(0.2, signal.pthread_kill, main, signal.SIGUSR1)
        return Stall()

    broker, before = worker.serve(interrupt), signal.signal(signal.SIGUSR1, time_is_up)
    try:
        worker.run(lambda task: task.request.retries or submit())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (len(worker.runs), len(worker.server.ledger)) == (runs, 1)


@pytest.mark.parametrize(
    ("earlier", "error", "runs"),
    [
        (call(once="a"), SoftTimeLimitExceeded, 2),
        (call("GET"), SoftTimeLimitExceeded, 1),
        (call(once="a"), TimeoutError, 1),
        (call(once="a"), KeyError, 1),
    ],
)
def test_between_calls_only_a_time_limit_after_once_is_retried(earlier, error, runs, worker):
    broker = worker.serve()

    def body(task):
        broker.submit(earlier)
        raise error

    assert isinstance(worker.run(body, max_retries=1), error)
    assert (len(worker.runs), len(worker.server.ledger)) == (runs, 1)


def test_a_retry_that_cannot_be_queued_gives_the_message_back(worker):
    def refuse(*_, **__):
        raise ConnectionError

    broker, worker.app.send_task = worker.serve(), refuse
    assert worker.run(lambda task: broker.submit(BUSY)).requeue


def test_an_eager_task_is_not_retried_as_it_cannot_wait(worker):
    worker.serve()
    task = worker.task_for(BUSY)
    assert (task.apply().result.status, len(worker.server.ledger)) == (503, 1)


def notify(worker, url=None):
    def body(task):
        target = url or worker.server.url
        return task.deliver(worker.broker, "hooks", target, {"n": 1}, signer=SIGNER).status

    return worker.run(body, WebhookTask)


@pytest.mark.parametrize("step", [Respond(404), Reset()], ids=["refused", "unanswered"])
def test_a_webhook_follows_the_schedule_under_one_id(step, worker):
    worker.serve(step)
    assert isinstance(notify(worker), BrokerError)
    schedule = [5, 5 * MINUTE, 30 * MINUTE, *(n * HOUR for n in (2, 5, 10, 14, 20, 24))]
    stretches = [wait / due for wait, due in zip(worker.waits, schedule, strict=True)]
    assert 0.99 < min(stretches) < max(stretches) - 0.01 < 1.2
    assert max(worker.countdowns) == 15 * MINUTE
    sent = [(each.headers["webhook-id"], each.json()) for each in worker.server.ledger]
    assert sent == [("msg_7", {"n": 1})] * 10


@pytest.mark.parametrize(("asked", "waited"), [(HOUR, HOUR), (300 * DAY, 7 * DAY)])
def test_a_webhook_waits_for_retry_after_up_to_a_week(asked, waited, worker):
    slow_down = Respond(503, headers={"Retry-After": str(asked)})
    worker.serve(slow_down, Respond(204), hooks={"cooldown": {"max": "1ms", "spread": "1ms"}})
    assert notify(worker) == 204
    assert worker.waits == [pytest.approx(waited, abs=5)]


@pytest.mark.parametrize("attempts", [1, 3], ids=["in the next run", "in the same call"])
def test_a_410_is_final_and_says_so(attempts, worker):
    worker.serve(Reset(), Respond(410), hooks={"retry": {"max_attempts": attempts}})
    error = notify(worker)
    assert (type(error), error.status, error.retryable) == (EndpointGoneError, 410, False)
    assert len(worker.server.ledger) == 2


def test_an_earlier_tasks_sdk_call_does_not_stop_a_webhooks_retry(worker):
    worker.serve(Respond(json={}), Reset(), Respond(204))
    create_customer(worker, {})
    assert notify(worker) == 204


def test_a_url_that_the_policy_refuses_is_not_retried(worker):
    worker.serve()
    error = notify(worker, worker.server.url.replace("http", "ftp"))
    assert (type(error), len(worker.runs), worker.server.ledger) == (TargetRejectedError, 1, [])
