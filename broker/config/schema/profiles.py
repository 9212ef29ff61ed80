"""The shape of a profile. Values come from the user and from `policies/`, never from here."""

import math
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Struct

from broker.config.schema.auth import Auth, Signing, StaticAuth
from broker.config.schema.networks import Cidr, HostPattern, NameServer
from broker.config.schema.once import OnceSettings
from broker.config.schema.operations import Metering, Operation, Route
from broker.config.schema.proxies import ProxySettings
from broker.config.schema.quotas import Name, Quota
from broker.config.schema.rate_limits import RateLimits
from broker.config.schema.secrets import Confidential
from broker.config.schema.store import StoreSettings
from broker.config.schema.tls import Tls
from broker.config.schema.values import (
    Amount,
    Count,
    CountOrZero,
    Duration,
    Flag,
    HeaderName,
    Host,
    MediaRange,
    Pause,
    Port,
    Scalar,
    Share,
    Size,
    SizeOrZero,
    Text,
    Url,
    integer,
)


class Timeouts(Struct, frozen=True):
    total: Duration
    min_attempt: Pause
    pool_acquire: Duration
    dns: Duration
    connect: Duration
    proxy_connect: Duration
    tls_handshake: Duration
    request_write_idle: Duration
    response_header: Duration
    read_idle: Duration
    shutdown: Pause
    attempt: Duration | None = None


STAGE_TIMEOUTS = (
    "attempt",
    "pool_acquire",
    "dns",
    "connect",
    "proxy_connect",
    "tls_handshake",
    "request_write_idle",
    "response_header",
    "read_idle",
)


class Retry(Struct, frozen=True):
    max_attempts: Annotated[int, integer(1, 1000)]
    base_backoff: Pause
    max_backoff: Pause
    jitter: Literal["full", "decorrelated"]
    max_retry_after: Duration | None = None
    owner: Literal["broker", "mesh", "sdk"] | None = None
    repeat_billed: Flag = True


class Budget(Struct, frozen=True):
    ratio: Amount
    min_per_second: Amount
    window: Duration

    def retries_allowed(self, calls: int) -> float:
        """In one window. The margin makes up for rounding, as in `budget.lua`."""
        return self.ratio * calls + self.min_per_second * self.window + 1e-9


class Hedge(Struct, frozen=True):
    extra_load: Share


class Partitions(Struct, frozen=True):
    max: Count
    share: Share

    def share_of(self, limit: int) -> int:
        return math.ceil(limit * self.share)


class Cooldown(Struct, frozen=True):
    max: Pause
    spread: Pause


class CircuitSettings(Struct, frozen=True):
    enabled: Flag
    failure_rate: Share
    min_calls: Annotated[int, integer(1, 100_000)]
    window_calls: Annotated[int, integer(1, 100_000)]
    first_open_for: Duration
    open_for: Duration
    half_open_probes: Count
    slow_call_rate: Share
    slow_call: Duration | None = None


class AdmissionSettings(Struct, frozen=True):
    max_active: Count
    max_waiting: CountOrZero


class BulkheadSettings(Struct, frozen=True):
    max_concurrent: Count
    learn: Flag
    max_wait: Pause | None = None


class PoolSettings(Struct, frozen=True):
    max_connections: Count
    max_pending: CountOrZero
    max_idle: Pause
    max_lifetime: Duration
    validate_after_inactivity: Pause
    eviction_interval: Duration
    tcp_keepalive: Duration
    max_streams: Count
    ping_after: Duration
    ping_timeout: Duration
    max_per_origin: Count | None = None


class RequestLimits(Struct, frozen=True):
    max_body_bytes: Size
    list_style: Literal["repeat", "indexed"]
    gzip_above: SizeOrZero | None = None
    expect_continue_above: SizeOrZero | None = None


class StreamSettings(Struct, frozen=True):
    idle: Duration
    max_duration: Duration
    max_event_bytes: Size
    reconnect_delay: Pause
    error_events: tuple[Text, ...]
    ignored_events: tuple[Text, ...]
    terminal_events: tuple[Text, ...]
    terminal_data: tuple[Text, ...]
    error_field: Text | None = None
    type_field: Text | None = None
    open_ended: tuple[Route, ...] = ()
    max_bytes: Size | None = None


class ResponseLimits(Struct, frozen=True):
    max_wire_bytes: Size
    max_decoded_bytes: Size
    allowed_content_types: tuple[MediaRange, ...]
    problem_extensions: tuple[Text, ...]
    first_bytes: SizeOrZero | None = None


class Redirect(Struct, frozen=True):
    max_hops: Annotated[int, integer(0, 20)]
    allow_cross_origin: Flag
    cross_origin_headers: tuple[HeaderName, ...]


class IdempotencyKeys(Struct, frozen=True):
    header: HeaderName
    automatic: Flag = False
    lifetime: Duration | None = None


class HeaderMatch(Struct, frozen=True):
    name: HeaderName
    value: Scalar | None = None


class BodyMatch(Struct, frozen=True):
    field: Text
    value: Scalar | None = None
    contains: Text | None = None


class DelaySource(Struct, frozen=True):
    header: HeaderName | None = None
    unit: Literal["seconds", "milliseconds", "epoch_seconds"] = "seconds"
    default: Duration | None = None


class Rule(Struct, frozen=True):
    """What an upstream's reply means. An effect left out keeps its usual value."""

    status: tuple[Annotated[int, integer(200, 599)], ...] | None = None
    header: HeaderMatch | None = None
    body: BodyMatch | None = None

    retry: Flag | None = None
    executed: Flag | None = None
    final: Flag | None = None
    circuit_failure: Flag | None = None
    cooldown: Flag | None = None
    delay: DelaySource | None = None
    fallback: Flag | None = None


RULE_EFFECTS = ("retry", "executed", "final", "circuit_failure", "cooldown", "delay", "fallback")

MethodKind = Literal["read_only", "idempotent", "non_idempotent"]
METHOD_KINDS: dict[str, MethodKind] = {
    **dict.fromkeys(("GET", "HEAD", "OPTIONS"), "read_only"),
    **dict.fromkeys(("PUT", "DELETE"), "idempotent"),
    **dict.fromkeys(("POST", "PATCH"), "non_idempotent"),
}


class Policy(Struct, frozen=True, kw_only=True):
    """What profiles and target policies have in common."""

    engine: Literal["aiohttp", "h2", "h3"]
    experimental: Flag = False
    when_refused: Literal["fail", "wait"]
    audit: Literal["off", "stream_only", "best_effort", "required"]
    tls: Tls
    timeout: Timeouts
    retry: Retry
    budget: Budget
    cooldown: Cooldown
    rate_limits: RateLimits
    circuit: CircuitSettings
    admission: AdmissionSettings
    bulkhead: BulkheadSettings
    partitions: Partitions
    pool: PoolSettings
    request: RequestLimits
    response: ResponseLimits
    stream: StreamSettings
    redirect: Redirect
    quota: Quota | None = None
    quotas: tuple[Name, ...] = ()
    operations: dict[str, Operation] = {}
    metering: Metering = Metering()
    idempotency: IdempotencyKeys | None = None
    hedge: Hedge | None = None
    proxy: ProxySettings | None = None
    signer: Signing | None = None
    headers: dict[str, Confidential] = {}
    rules: dict[str, Rule] = {}
    custom_methods: dict[str, MethodKind] = {}


class Profile(Policy, frozen=True):
    """One trusted upstream."""

    base_url: Url
    auth: Auth
    cookies: Flag = False
    fallback: tuple[Name, ...] = ()
    allowed_hosts: tuple[Host, ...] | None = None
    allowed_ports: tuple[Port, ...] | None = None
    allowed_networks: tuple[Cidr, ...] | None = None


class Target(Policy, frozen=True):
    """Where a URL from outside may lead."""

    allowed_hosts: tuple[HostPattern, ...]
    allowed_schemes: tuple[Literal["https", "http"], ...]
    allowed_ports: tuple[Port, ...]
    allowed_networks: tuple[Cidr, ...] = ()
    blocked_networks: tuple[Cidr, ...] = ()
    name_servers: tuple[NameServer, ...] = ()
    credentials: dict[str, StaticAuth] = {}


Deployment = Literal["production", "development"]
Key = tuple[str, ...]


class Settings(Struct, frozen=True):
    environment: Deployment
    profiles: dict[str, Profile]
    sources: dict[str, dict[Key, str]]
    """For each profile, where each of its values came from."""
    quotas: dict[str, Quota]
    store: StoreSettings | None
    targets: dict[str, Target]
    warnings: dict[str, tuple[str, ...]]
    """By profile."""
    files: frozenset[Path]
    """Every file that these settings were read from, or name."""
    once: OnceSettings | None = None
    """As stated. With a store and no table, the defaults apply."""

    @property
    def policies(self) -> dict[str, Profile | Target]:
        return {**self.profiles, **self.targets}

    def section_of(self, name: str) -> str:
        """The table of the file that holds this profile or target policy."""
        return "targets" if name in self.targets else "profiles"
