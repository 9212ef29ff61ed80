"""Reads a whole configuration, from a TOML file or a mapping.

Every problem is collected and reported in one error. The work is bounded, whatever the file holds.
"""

import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from broker.config.builder import INVALID, Builder, InvalidValueUsed, fields_of
from broker.config.checks.auth import check_token_profile, token_profile_name
from broker.config.checks.fallback import check_fallback
from broker.config.checks.general import Check, P, policy_checks, profile_checks
from broker.config.checks.once import check_once
from broker.config.checks.targets import target_checks
from broker.config.checks.warnings import retry_owner_warning, runs_in_a_mesh, setting_warnings
from broker.config.environment import is_reference, read_setting
from broker.config.problems import SECTIONS, Problems, StopChecking, invalid_configuration, suggest
from broker.config.profiles import build_policy, build_token_profile
from broker.config.schema.auth import OAuthClient
from broker.config.schema.once import OnceSettings
from broker.config.schema.profiles import Deployment, Key, Profile, Settings, Target
from broker.config.schema.quotas import NAME, NAME_RULE, Quota, check_quota
from broker.config.schema.store import StoreSettings, check_store
from broker.config.schema.values import Findings, Flag, read_base_url, read_duration
from broker.messages.digest import digest
from broker.messages.freeze import plain_text

DEFAULT_FILE = "broker.toml"

_PROJECT_FILE = "pyproject.toml"
_MAX_FILE_CHARACTERS = 4 * 2**20
_MOST_PROBLEMS = 200
_LONGEST_NAME = 63
# tomllib takes time and memory by the square of the number of parts in a dotted key.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_DOTTED_KEY = re.compile(rf"(?m)(?:^|[{{,])[ \t\[]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{100}}")
_TOP_LEVEL = ("environment", "strict", "pod_annotations", "store", "once", "quotas", *SECTIONS)


def load_file(path: str | PathLike[str], *, stores_only: bool = False) -> Settings:
    """With `stores_only` it has no profiles, and reads no secret but those of `[store]`."""
    path = find_file(Path(path))
    document, whole = read_document(path), path.absolute()
    return load_document(document, str(path), whole.parent, whole, stores_only=stores_only)


def find_file(path: Path) -> Path:
    """With no `broker.toml`, a `pyproject.toml` in its folder may have the configuration."""
    project = path.with_name(_PROJECT_FILE) if path.name == DEFAULT_FILE else path
    with suppress(OSError):
        if project != path and not path.exists() and b"tool.broker" in project.read_bytes():
            return project
    return path


def read_document(path: Path) -> dict[str, Any]:
    document = _read_toml(path)
    if path.name != _PROJECT_FILE:
        return document
    match document:
        case {"tool": {"broker": dict(table)}}:
            return table
    raise invalid_configuration(str(path), ["it has no [tool.broker.profiles.NAME] table"])


def _read_toml(path: Path) -> dict[str, Any]:
    text = ""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_CHARACTERS + 1)
        if len(text) > _MAX_FILE_CHARACTERS:
            raise invalid_configuration(str(path), ["it is larger than 4 MiB"])
        if _LONG_DOTTED_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except OSError as error:
        problem = f"it cannot be read: {error.strerror}"
    except UnicodeError:
        problem = "it is not UTF-8; save it as UTF-8"
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = f"it is not valid TOML: {error}{_toml_hint(str(error), text)}"
    raise invalid_configuration(str(path), [problem])


def _toml_hint(message: str, text: str) -> str:
    at = re.search(r"line (\d+), column (\d+)", message)
    found = at and text.split("\n")[int(at[1]) - 1][int(at[2]) - 1 :][:1]
    if found and not found.isprintable():
        return f"; remove the invisible character U+{ord(found):04X} there"
    if "\\" in message or "hex value" in message:
        return "; write a Windows path in single quotes, or with forward slashes"
    if message.startswith(("Invalid value", "Expected newline", "Unclosed inline")):
        return '; text, durations and sizes go in straight quotes, as in total = "4s"'
    return ""


def load_mapping(
    document: Mapping[str, Any], directory: Path | None = None, *, stores_only: bool = False
) -> Settings:
    """Paths are relative to the working directory, and a secret may be given as it is."""
    if not isinstance(document, Mapping):
        raise invalid_configuration("the configuration", ["expected a mapping"])
    directory = directory or Path.cwd()
    return load_document(document, "the configuration", directory, None, stores_only=stores_only)


def configuration_for(base_url: str, settings: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name of a profile for this URL, and a configuration that has it."""
    profile = {"extends": "standard", "base_url": base_url, **settings}
    timeout = profile.get("timeout", {})
    if timeout is None:
        problem = "timeout: every call has a deadline, so it cannot be None; give a long one"
        raise invalid_configuration("the configuration", [problem])
    if is_reference(timeout) or not isinstance(timeout, Mapping):
        profile["timeout"] = {"total": timeout}
        with suppress(ValueError):  # Loading will say what is wrong with it, once.
            read_setting(timeout, read_duration)
            profile["timeout"]["response_header"] = timeout  # As in httpx, a reply may take it all.
    top: dict[str, Any] = {
        key: profile.pop(key) for key in ("environment", "once", "store") if key in profile
    }
    name = _profile_name(base_url, is_stored=bool(top.get("once") or top.get("store")))
    return name, {**top, "profiles": {name: profile}}


def _profile_name(base_url: str, *, is_stored: bool) -> str:
    """The host's. A ledger tells writes apart by it, so there it must stand for the whole URL."""
    try:
        base = read_setting(base_url, read_base_url)
    except ValueError:  # Loading will say what is wrong with it.
        return "api"
    host = re.sub("[^a-z0-9]+", "-", base.origin.authority).strip("-")
    name = host if host[:1].isalpha() else f"host-{host}"
    # A digest, as the path of a webhook is its secret.
    suffix = f"-{digest(base.origin.url(base.path.rstrip('/')))[:12]}" if is_stored else ""
    return name[: _LONGEST_NAME - len(suffix)] + suffix


def load_document(
    document: Mapping[str, Any],
    source: str,
    directory: Path,
    path: Path | None,
    *,
    stores_only: bool = False,
) -> Settings:
    problems = Problems(_MOST_PROBLEMS)
    sources: dict[str, dict[Key, str]] = {}
    try:
        wanted = _store_tables(document) if stores_only else document
        return _load(wanted, source, directory, path, problems, sources, stores_only)
    except StopChecking:
        problems.drop_inherited(sources)
    raise invalid_configuration(f"{source}, as far as it was checked,", problems.lines)


def _store_tables(document: Mapping[str, Any]) -> dict[str, Any]:
    tables = {name: document[name] for name in ("environment", "store", "once") if name in document}
    if isinstance(once := tables.get("once"), Mapping):
        tables["once"] = {key: value for key, value in once.items() if key != "encryption_keys"}
    return tables


def _load(
    document: Mapping[str, Any],
    source: str,
    directory: Path,
    path: Path | None,
    problems: Problems,
    sources: dict[str, dict[Key, str]],
    stores_only: bool,
) -> Settings:
    for name in map(plain_text, document):
        if name in _TOP_LEVEL:
            continue
        if name in fields_of(Profile) or name == "extends":
            prefix = "tool.broker." if path and path.name == _PROJECT_FILE else ""
            problems.add((name,), f"belongs in a profile; put it under [{prefix}profiles.NAME]")
        else:
            problems.add((name,), f"unknown key; {suggest(name, _TOP_LEVEL)}")

    stated = document.get("environment", "production")
    strict = Builder(problems, directory, inline_secrets=False)
    if (environment := strict.build(Deployment, stated, ("environment",))) is INVALID:
        environment = "production"
    inline_secrets = path is None or environment == "development"
    builder = Builder(problems, directory, inline_secrets=inline_secrets)

    if (store := document.get("store")) is not None:
        store = builder.build(StoreSettings, store, ("store",))
        _add_findings(check_store(store), ("store",), problems)
    if (once := document.get("once")) is not None:
        once = builder.build(OnceSettings, once, ("once",))
        _add_findings(check_once(once, has_store=store is not None), ("once",), problems)
    quotas = _named_quotas(document.get("quotas") or {}, builder, problems)
    common = policy_checks(quotas, has_store=store is not None)

    def build_all(shape: type[P], section: str, own: list[Check[P]]) -> dict[str, P]:
        built, tables = {}, _policy_tables(section, document.get(section), problems)
        for name in tables:
            if name in sources:
                problems.add((section, name), "has the name of a profile; rename one")
            built[name], sources[name] = build_policy(
                shape, name, tables, [*own, *common], builder, problems
            )
        return built

    if not (stores_only or any(document.get(section) for section in SECTIONS)):
        problems.add(("profiles",), "expected at least one [profiles.NAME] or [targets.NAME] table")
    for_profiles = profile_checks(environment, has_store=store is not None)
    profiles = build_all(Profile, "profiles", for_profiles)
    targets = build_all(Target, "targets", target_checks(environment))
    for name, profile in profiles.items():
        # A second key or region often extends the first, and so inherits the list that it is in.
        with suppress(InvalidValueUsed):
            if name in profile.fallback and "fallback" not in document["profiles"].get(name, ()):
                profiles[name] = replace(profile, fallback=())
                del sources[name]["fallback",]
    for name, profile in profiles.items():
        _add_findings(check_fallback(name, profiles), ("profiles", name), problems)
        _add_findings(check_token_profile(profile, profiles), ("profiles", name), problems)
    warnings = _warnings(document, profiles, builder, problems)
    problems.drop_inherited(sources)
    problems.raise_if_any(source)
    for name, warning in setting_warnings(document, {**profiles, **targets}, sources, quotas):
        warnings[name] = (*warnings.get(name, ()), warning)
    for name, profile in list(profiles.items()):
        if isinstance(auth := profile.auth, OAuthClient) and auth.token_profile is None:
            derived = token_profile_name(name, auth)
            profiles[derived], sources[derived] = build_token_profile(
                name, profile, auth, builder, problems
            )
    problems.raise_if_any(source)
    # Not the ledger. It changes all the time, and opening it would drop SQLite's locks on it.
    files = frozenset((builder.files | ({path} if path else set())) - {once and once.file})
    return Settings(environment, profiles, sources, quotas, store, targets, warnings, files, once)


def _warnings(
    document: Mapping[str, Any], profiles: dict[str, Profile], builder: Builder, problems: Problems
) -> dict[str, tuple[str, ...]]:
    strict = builder.build(Flag, document.get("strict", False), ("strict",)) is True
    in_mesh, key = False, ("pod_annotations",)
    if (given := document.get("pod_annotations")) is not None:
        try:
            in_mesh = runs_in_a_mesh(builder.build(Path, given, key))
        except InvalidValueUsed:
            pass
        except ValueError as error:
            problems.add(key, str(error))
    warnings: dict[str, tuple[str, ...]] = {}
    for name, profile in profiles.items():
        with suppress(InvalidValueUsed):
            if warning := retry_owner_warning(profile, in_mesh=in_mesh):
                warnings[name] = (f"retry.owner: {warning}",)
                if strict:
                    problems.add(("profiles", name, "retry", "owner"), warning)
    return warnings


def _named_quotas(given: object, builder: Builder, problems: Problems) -> dict[str, Quota]:
    quotas: dict[str, Quota] = builder.build(dict[str, Quota], given, ("quotas",))
    if quotas is INVALID:
        return {}
    for name, quota in quotas.items():
        if not NAME.fullmatch(name):
            problems.add(("quotas", name), NAME_RULE)
        _add_findings(check_quota(quota), ("quotas", name), problems)
    return quotas


def _add_findings(findings: Findings, at: Key, problems: Problems) -> None:
    with suppress(InvalidValueUsed):
        for key, problem in findings:
            problems.add((*at, *key), problem)


def _policy_tables(section: str, given: object, problems: Problems) -> dict[str, Mapping[str, Any]]:
    if given and not isinstance(given, Mapping):
        problems.add((section,), f"expected at least one [{section}.NAME] table")
    tables = {}
    for name, table in given.items() if isinstance(given, Mapping) else ():
        key = (section, plain_text(name))
        if not isinstance(table, Mapping):
            problems.add(key, f"expected a table; settings go under [{section}.NAME]")
            continue
        if not NAME.fullmatch(plain_text(name)):
            problems.add(key, NAME_RULE)
        tables[plain_text(name)] = table
    return tables
