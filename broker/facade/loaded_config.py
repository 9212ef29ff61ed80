"""Settings, with all that they need from the disk. Making one blocks; using one does not."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from hashlib import file_digest
from importlib import import_module
from pathlib import Path

from broker.config.checks.auth import token_profile_name
from broker.config.checks.engines import CAPABILITIES
from broker.config.problems import Problems, suggest
from broker.config.schema.auth import CustomAuth, CustomSigning, OAuthClient
from broker.config.schema.operations import Operation
from broker.config.schema.profiles import Key, Profile, Settings, Target
from broker.config.schema.proxies import proxy_routes
from broker.engines.connect.tls import TlsContexts, client_contexts
from broker.engines.registry import EngineMaker, load_engine
from broker.facade.environment import BrokerOptions
from broker.messages.digest import digest
from broker.messages.freeze import plain_text

Digests = Mapping[Path, bytes | None]


def digests_of(paths: Iterable[Path]) -> Digests:
    """By content, since a swapped symlink or a copied file may keep its size and time."""
    digests: dict[Path, bytes | None] = dict.fromkeys(paths)
    for path in digests:
        with suppress(OSError):
            if path.is_file():  # Not a pipe, which could be read only once.
                with path.open("rb") as file:
                    digests[path] = file_digest(file, "sha256").digest()
    return digests


class LoadedConfig:
    def __init__(self, settings: Settings, parts: BrokerOptions) -> None:
        self.settings = settings
        self.digests = digests_of(settings.files)
        self.policies = policies = settings.policies
        self.proxies = {name: proxy_routes(policy.proxy) for name, policy in policies.items()}
        self.token_profiles = {
            token_profile_name(name, profile.auth)
            for name, profile in settings.profiles.items()
            if isinstance(profile.auth, OAuthClient)
        }
        if any(profile.cookies for profile in settings.profiles.values()):
            import_module("http.cookiejar")  # With all else that `Cookies` needs.
        if any(policy.cooldown.spread for policy in policies.values()):
            import_module("aiolimiter")
        self.tls: dict[str, TlsContexts] = {}
        self.engines: dict[str, EngineMaker] = {}
        problems, context_for = Problems(), cache(client_contexts)
        for name, policy in policies.items():
            at = (settings.section_of(name), name)
            _check_parts(at, policy, parts, problems)
            home = policy.base_url.origin if isinstance(policy, Profile) else None
            try:
                if home is None or home.scheme == "https" or policy.redirect.allow_cross_origin:
                    alpn = CAPABILITIES[policy.engine].alpn
                    self.tls[name] = TlsContexts(*context_for(policy.tls, alpn), home)
                self.engines[name] = load_engine(policy)
            except OSError:
                problems.add((*at, "tls"), "its files changed while they were read; try again")
        _check_lookups(settings, parts, problems)
        problems.raise_if_any("the configuration")

    def fingerprint(self, name: str) -> object:
        """Equal between two configurations if a profile would behave the same under both."""
        policy = self.policies[name]
        files = policy.tls.ca_file, policy.tls.cert_file, policy.tls.key_file
        contents = [self.digests.get(path) for path in files if path]
        users = (policy.quotas, *(each.quotas for each in policy.operations.values()))
        quotas = {quota: self.settings.quotas[quota] for names in users for quota in names}
        return policy, contents, self.proxies[name], quotas, name in self.token_profiles

    def certificate(self, name: str) -> str | None:
        return certificate_id(self.policies[name].tls.cert_file, self.digests)

    def tls_id(self, name: str) -> str:
        """Changes with the trust store or the certificate, and reveals neither."""
        tls = self.policies[name].tls
        authorities = tls.ca_file and self.digests.get(tls.ca_file)
        return digest(repr((tls.mode, tls.min_version, authorities, self.certificate(name))))[:12]


def certificate_id(path: Path | None, digests: Digests) -> str | None:
    """Stands for the client certificate that a profile presents."""
    return None if path is None else (digests.get(path) or b"").hex()


def _check_lookups(settings: Settings, parts: BrokerOptions, problems: Problems) -> None:
    policies = settings.policies
    for named, function in parts.get("lookups", {}).items():
        if not (isinstance(named, tuple) and len(named) == 2 and callable(function)):
            raise TypeError('lookups= takes functions, as in {("payments", "charge"): find}')
        name, operation = map(plain_text, named)
        if (policy := policies.get(name)) is None:
            problems.add(("profiles", name), f"is named in lookups=; {suggest(name, policies)}")
        elif policy.operations.get(operation, Operation()).lookup is None:
            at = (settings.section_of(name), name, "operations")
            problem = "is required with a function in lookups=; say how long the upstream can lag"
            problems.add((*at, operation, "lookup", "settle"), problem)


def _check_parts(
    at: Key, policy: Profile | Target, parts: BrokerOptions, problems: Problems
) -> None:
    auth, signer = policy.auth if isinstance(policy, Profile) else None, policy.signer
    if isinstance(auth, CustomAuth) and auth.provider not in parts.get("providers", {}):
        problem = "no such provider; pass it to the broker in providers="
        problems.add((*at, "auth", "provider"), problem)
    if isinstance(signer, CustomSigning) and signer.name not in parts.get("signers", {}):
        problems.add((*at, "signer", "name"), "no such signer; pass it to the broker in signers=")
