"""Settings that are valid, but have no effect or allow more than they seem to.

`setting_warnings` needs a configuration that has passed its checks, and never refuses one.
Only `retry_owner_warning` becomes an error, under `strict`.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from broker.config.problems import dotted
from broker.config.schema.auth import NoAuth, OAuthClient, StaticAuth
from broker.config.schema.networks import bound_origin, host_matches
from broker.config.schema.profiles import Key, Profile, Target
from broker.config.schema.proxies import proxy_routes
from broker.config.schema.quotas import REQUESTS, Quota
from broker.config.schema.values import Findings
from broker.messages.freeze import plain_text
from broker.messages.request import OWNED_HEADERS

_NOT_IN_ENGINE = {
    "aiohttp": ("max_streams", "ping_after", "ping_timeout"),
    "h3": ("tcp_keepalive",),
}

_MESH_ANNOTATION = re.compile(
    r"^(?:sidecar\.istio\.io/status|linkerd\.io/proxy-version|kuma\.io/sidecar-injected"
    r"|consul\.hashicorp\.com/connect-inject-status)=",
    re.MULTILINE,
)


def setting_warnings(
    document: Mapping[str, Any],
    policies: Mapping[str, Profile | Target],
    sources: Mapping[str, Mapping[Key, str]],
    quotas: Mapping[str, Quota],
) -> Iterator[tuple[str, str]]:
    """Each warning, after the name of its profile or target policy."""
    has_store = document.get("store") is not None
    for name, policy in policies.items():
        section = "targets" if isinstance(policy, Target) else "profiles"
        table = document[section].get(name, {})
        # An inherited key may serve the profile that states it, so only the policy's own count.
        unused = (each for each in _unused_keys(policy, has_store) if _states(table, each[0]))
        found = [(key, f"has no effect {why}") for key, why in unused]
        found += [*_repeated_headers(table), *_proxy_variables(policy), *_unmetered(policy, quotas)]
        if isinstance(policy, Target):
            found += _target_warnings(policy)
        else:
            found += _inherited_cleartext(policy, sources[name], policies)
        yield from ((name, f"{dotted(key)}: {warning}") for key, warning in found)
    users = (user for each in policies.values() for user in (each, *each.operations.values()))
    for quota in sorted(set(quotas).difference(*(user.quotas for user in users))):
        warning = f"quotas: [quotas.{quota}] limits nothing; list it here or in another profile"
        yield next(iter(policies)), warning


def _states(table: Any, key: Key) -> bool:
    for name in key:
        table = table.get(name) if isinstance(table, Mapping) else None
    return table is not None


def _unused_keys(policy: Profile | Target, has_store: bool) -> Findings:
    """The keys that this policy does not read, each with the reason."""
    for name in _NOT_IN_ENGINE.get(policy.engine, ()):
        yield ("pool", name), f"with the {policy.engine} engine"
    if policy.audit != "off" and not has_store:
        yield ("audit",), "without a [store]"
    if policy.circuit.slow_call is None:
        yield ("circuit", "slow_call_rate"), "without circuit.slow_call"
    redirect = policy.redirect
    if not redirect.allow_cross_origin:
        yield ("redirect", "cross_origin_headers"), "without redirect.allow_cross_origin"
    for name in redirect.cross_origin_headers:
        if name.lower() in OWNED_HEADERS:
            yield ("redirect", "cross_origin_headers"), f"on {name}, which never follows"
    if isinstance(policy, Target):
        yield ("stream",), "on a target policy, which has no streams"
    else:
        yield from _unused_in_a_profile(policy)


def _unused_in_a_profile(profile: Profile) -> Findings:
    auth, cross_origin = profile.auth, profile.redirect.allow_cross_origin
    if profile.allowed_networks and not cross_origin:
        yield ("allowed_networks",), "without redirect.allow_cross_origin"
    if isinstance(auth, NoAuth | StaticAuth) and auth.rejects_before_effect:
        yield ("auth", "rejects_before_effect"), "with credentials that cannot be renewed"
    if isinstance(auth, OAuthClient) and not auth.signs_assertions:
        for name in ("key_id", "algorithm", "assertion_audience"):
            yield ("auth", name), 'without client_auth = "private_key_jwt"'
    token_over_tls = isinstance(auth, OAuthClient) and auth.token_url.origin.scheme == "https"
    if profile.base_url.origin.scheme == "http" and not token_over_tls:
        for name in ("cert_file",) if cross_origin else ("cert_file", "ca_file"):
            yield ("tls", name), "with a plain http base_url"


def _unmetered(policy: Profile | Target, quotas: Mapping[str, Quota]) -> Findings:
    """Where costs are estimated nobody passes `cost=`, so another unit is most likely a slip."""
    names = {name for user in (policy, *policy.operations.values()) for name in user.quotas}
    used = {("quotas", name): quotas[name] for name in sorted(names)} | {("quota",): policy.quota}
    for key, quota in used.items():
        if (units := policy.metering.units) and quota and quota.unit not in (REQUESTS, *units):
            yield (
                key,
                f"counts {quota.unit}, which only a call with cost= spends; "
                f"this profile estimates {', '.join(units)}",
            )


def _repeated_headers(table: Mapping[str, Any]) -> Findings:
    for name, count in Counter(
        plain_text(each).lower() for each in table.get("headers") or ()
    ).items():
        if count > 1:
            yield ("headers", name), "is written in more than one case; only the first is sent"


def _proxy_variables(policy: Profile | Target) -> Findings:
    if policy.proxy is None or not policy.proxy.from_environment:
        return
    routes, key = proxy_routes(policy.proxy), ("proxy", "from_environment")
    used = (
        [policy.base_url.origin.scheme] if isinstance(policy, Profile) else policy.allowed_schemes
    )
    for scheme in used:
        if scheme not in routes.by_scheme:
            yield key, f"neither {scheme.upper()}_PROXY nor ALL_PROXY is set, so calls go direct"
    if routes.unread_entries:
        yield key, "NO_PROXY has an entry that is no name, address or CIDR, and exempts nothing"


def _target_warnings(target: Target) -> Findings:
    if target.proxy is not None and target.proxy.url is not None:
        for name in ("blocked_networks", "name_servers"):
            if getattr(target, name):
                yield (name,), "does not apply to host names, which the proxy resolves"
    hosts = set(target.allowed_hosts)
    patterns = [each for each in hosts if each.startswith("*")]
    for name, auth in target.credentials.items():
        origin = bound_origin(name)
        # The name is left out, since `health()` shows warnings and holds no host.
        if not (
            origin.scheme in target.allowed_schemes
            and origin.port in target.allowed_ports
            and (origin.host in hosts or any(host_matches(origin.host, each) for each in patterns))
        ):
            yield ("credentials",), "has a binding for an origin that the policy does not allow"
        if auth.rejects_before_effect:
            yield ("credentials",), "rejects_before_effect has no effect in a binding"


def _inherited_cleartext(
    profile: Profile, sources: Mapping[Key, str], policies: Mapping[str, Profile | Target]
) -> Findings:
    origin, source = profile.base_url.origin, sources["tls", "mode"]
    if profile.tls.mode == "sidecar" and origin.is_remote_http:
        parent = policies.get(source.removeprefix("profiles."))
        if isinstance(parent, Profile) and parent.base_url.origin != origin:
            yield (
                ("tls", "mode"),
                f'"sidecar" comes from {source}, and allows plain http to another origin; '
                "state it here if the mesh encrypts this one too",
            )


def runs_in_a_mesh(annotations: Path) -> bool:
    """From a pod's annotations, as Kubernetes's downward API writes them."""
    try:
        return bool(_MESH_ANNOTATION.search(annotations.read_text("utf-8-sig", errors="replace")))
    except OSError as error:
        raise ValueError(f"cannot read {annotations}: {error.strerror}") from None


def retry_owner_warning(profile: Profile, *, in_mesh: bool) -> str | None:
    # A mesh cannot see into our own TLS, and leaves loopback alone unless it is the one called.
    origin = profile.base_url.origin
    intercepted = profile.tls.mode == "sidecar" or (in_mesh and not origin.is_loopback)
    meshed = intercepted and origin.scheme == "http"
    if meshed and profile.retry.owner is None and profile.retry.max_attempts > 1:
        return (
            'a service mesh may retry these calls too; turn its retries off and set "broker", '
            'or leave retrying to it with "mesh"'
        )
    return None
