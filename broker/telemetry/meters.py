"""The instruments of one meter provider.

Counts are kept here and read when the SDK collects, as an SDK counter's `add` costs many times
what a dict's does. An SDK keeps only the first callback of an instrument, so all the brokers of
a provider share one `Meters`.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from threading import Lock
from weakref import WeakKeyDictionary, WeakSet

from opentelemetry.metrics import CallbackOptions, Meter, MeterProvider, Observation

from broker.messages.vocabulary import Stage
from broker.telemetry.gauges import GAUGES, BrokerState, read_gauge
from broker.telemetry.labels import (
    CLIENT,
    EVIDENCE,
    OPERATION,
    OUTCOME,
    RETRY_REASON,
    STATE,
    TIMEOUT_TYPE,
    TRANSPORT,
    LabelLimiter,
)

SCOPE = "call-broker"
# OpenTelemetry's advice for HTTP, and both ends widened. Each alert's threshold is an edge.
SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60)

_STAGES = {
    Stage.COOLDOWN: ("cooldown.wait", "Waits for a cooldown to end"),
    Stage.QUOTA: ("quota.wait", "Time to be granted quota, or refused it"),
    Stage.BULKHEAD: ("bulkhead.wait", "Waits at a full bulkhead"),
    Stage.POOL_ACQUIRE: ("pool.acquire", "Waits at a full connection pool"),
    Stage.DNS: ("dns", "Name lookups"),
    Stage.CONNECT: ("connect", "TCP connects"),
    Stage.PROXY_CONNECT: ("proxy", "Opening a tunnel through a proxy"),
    Stage.TLS_HANDSHAKE: ("tls", "TLS handshakes"),
}
TIMED_STAGES = frozenset(_STAGES)

_COUNTERS = {
    "attempts": ("Attempts that reached the engine", CLIENT, OPERATION, TRANSPORT, EVIDENCE),
    "retry.count": ("Retries scheduled", CLIENT, OPERATION, RETRY_REASON),
    "retry.denied": ("Failures that no retry followed", CLIENT, OPERATION, RETRY_REASON),
    "retry.exhausted": ("Calls out of attempts, time or budget", CLIENT, OPERATION),
    "retry.budget.empty": ("Retries that the budget refused", CLIENT),
    "fallback": ("Calls whose last attempt was made by a fallback profile", CLIENT, OPERATION),
    "once.replayed": ("Writes answered from the ledger or by a look-up", CLIENT, OPERATION),
    "ambiguous": ("Writes that may have executed", CLIENT, OPERATION),
    "timeout": ("Time limits that passed, by stage", CLIENT, OPERATION, TIMEOUT_TYPE),
    "request.bytes": ("Bytes of request bodies", CLIENT),
    "response.bytes": ("Bytes of reply bodies, on the wire and decoded", CLIENT, STATE),
    "bulkhead.rejected": ("Attempts that the bulkhead refused", CLIENT),
    "rate_limit.rejected": ("Attempts that a quota or a cooldown refused", CLIENT),
    "store.rejected": ("Attempts refused for want of the store", CLIENT),
    "oauth.refresh": ("Requests for a token", CLIENT, OUTCOME),
    "ssrf.rejected": ("Calls whose target was refused", CLIENT),
}
_ACTIVE = "active"

_by_provider: "WeakKeyDictionary[MeterProvider, Meters]" = WeakKeyDictionary()
_providers_lock = Lock()


def meters_of(provider: MeterProvider) -> "Meters":
    with _providers_lock:
        if (meters := _by_provider.get(provider)) is None:
            meters = _by_provider[provider] = Meters(provider.get_meter(SCOPE))
        return meters


def _after_fork() -> None:
    global _providers_lock
    _providers_lock = Lock()
    for meters in _by_provider.values():
        meters.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Meters:
    def __init__(self, meter: Meter) -> None:
        self.limiter = LabelLimiter()
        self._lock = Lock()
        self._brokers: WeakSet[BrokerState] = WeakSet()
        self._counts: dict[str, dict[tuple[str, ...], int]] = {
            name: defaultdict(int) for name in (*_COUNTERS, _ACTIVE)
        }
        timer = partial(
            meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=SECONDS
        )
        self.calls = timer("http.client.logical.calls", description="Calls, as callers see them")
        self.requests = timer("http.client.request.duration", description="Attempts and hops")
        self.stages = {
            stage: timer(f"http.client.{name}.duration", description=description)
            for stage, (name, description) in _STAGES.items()
        }
        for name, (description, *labels) in _COUNTERS.items():
            read, unit = partial(self._read, name, labels), "By" if "bytes" in name else ""
            meter.create_observable_counter(f"http.client.{name}", [read], unit, description)
        read = partial(self._read, _ACTIVE, [CLIENT])
        meter.create_observable_up_down_counter(
            "http.client.active", [read], description="Requests in the engine now"
        )
        for name, (description, _) in GAUGES.items():
            read = partial(self._read_gauge, name)
            meter.create_observable_gauge(f"http.client.{name}", [read], description=description)

    def count(self, name: str, *values: str, by: int = 1) -> None:
        """`values` are those of the counter's labels, in order, and already limited."""
        with self._lock:
            self._counts[name][values] += by

    def count_request(self, client: str, sent: int, wire: int, decoded: int) -> None:
        """A request has ended, with these bytes of body. One call, as every request makes it."""
        counts = self._counts
        with self._lock:
            counts[_ACTIVE][client,] -= 1
            if sent:
                counts["request.bytes"][client,] += sent
            if wire:
                counts["response.bytes"][client, "wire"] += wire
                counts["response.bytes"][client, "decoded"] += decoded

    def after_fork(self) -> None:
        """Forget the parent's brokers and requests, and a lock that one of its threads may hold."""
        self._lock, self._brokers = Lock(), WeakSet()
        self._counts[_ACTIVE].update(dict.fromkeys(self._counts[_ACTIVE], 0))
        self.limiter.after_fork()

    def watch(self, state: BrokerState) -> None:
        with self._lock:
            self._brokers.add(state)

    def forget(self, state: BrokerState) -> None:
        with self._lock:
            self._brokers.discard(state)

    def _read(self, name: str, labels: list[str], _: CallbackOptions) -> Iterable[Observation]:
        with self._lock:
            counts = self._counts[name].copy()
        return [
            Observation(count, dict(zip(labels, map(str, values), strict=True)))
            for values, count in counts.items()
        ]

    def _read_gauge(self, name: str, _: CallbackOptions) -> Iterable[Observation]:
        with self._lock:
            brokers = list(self._brokers)
        return read_gauge(name, brokers, self.limiter)
