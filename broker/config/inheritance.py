"""`extends`: merges a chain of tables into one, remembering where each value came from.

- The nearest layer wins, key by key. The tables in `WHOLE_AT_DEPTH` are replaced whole.
- Credentials, signers, private headers and allowed networks are not inherited across origins.
- A client certificate, its key and its password all come from one layer.
"""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from msgspec import Struct

from broker.config.environment import FREE_TABLES, is_reference, read_setting
from broker.config.problems import WHOLE_AT_DEPTH, dotted, suggest
from broker.config.schema.profiles import Key
from broker.config.schema.tls import CLIENT_IDENTITY_KEYS
from broker.config.schema.values import read_base_url
from broker.messages.freeze import plain_text
from broker.messages.origin import Origin

Table = Mapping[str, Any]

MAX_CHAIN = 100
"""Each profile is merged from its whole chain, so a chain costs the square of its length."""
_MAX_DEPTH = 8
_TABLE = object()  # Stands for a nested table, whose own keys follow.
_PUBLIC_HEADERS = frozenset(
    {"accept", "accept-encoding", "accept-language", "content-type", "user-agent"}
)


class ChainTooLong(Exception):
    pass


class Layer(Struct, frozen=True):
    source: str
    table: Table


@cache
def shipped_policies() -> dict[str, Table]:
    return {
        file.name.removesuffix(".toml"): tomllib.loads(file.read_text("utf-8"))
        for file in Path(import_module("broker.policies").__path__[0]).iterdir()
        if file.name.endswith(".toml")
    }


def inheritance_chain(
    name: str, profiles: Mapping[str, Table], section: str = "profiles"
) -> list[Layer]:
    """The profile's own table, then each one that it extends."""
    layers = [Layer(dotted((section, name)), profiles[name])]
    in_policies, seen = False, {layers[0].source}
    while (parent := layers[-1].table.get("extends")) is not None:
        where = f"in {layers[-1].source}, " if len(layers) > 1 else ""
        if not isinstance(parent := read_setting(parent, lambda name: name), str):
            raise ValueError(f"{where}expected the name of one policy or profile")
        if parent in profiles and parent != name and not in_policies:
            layer = Layer(dotted((section, parent)), profiles[parent])
        elif parent in shipped_policies():
            layer, in_policies = Layer(f"policy {parent}", shipped_policies()[parent]), True
        else:
            choices = sorted({*shipped_policies(), *profiles.keys() - {name}})
            raise ValueError(f"{where}no such policy or profile; {suggest(parent, choices)}")
        if layer.source in seen:
            raise ValueError("goes round in a circle; end the chain with a policy")
        if len(layers) >= MAX_CHAIN and not in_policies:
            raise ChainTooLong
        seen.add(layer.source)
        layers.append(layer)
        name = parent
    return layers


def merge(layers: list[Layer]) -> tuple[dict[str, Any], dict[Key, str]]:
    """One table in which earlier layers win, and the source of each of its values."""
    merged: dict[str, Any] = {}
    sources: dict[Key, str] = {}
    origins, has_identity = _origins(layers), False
    for layer, origin in zip(layers, origins, strict=True):
        # A shipped policy holds no credentials, and a mock server needs its headers too.
        same_origin = layer.source.startswith("policy ") or origin in (origins[0], None)
        had_identity = has_identity
        for key, value in _leaves(layer.table):
            if had_identity and _is_client_identity(key):
                continue  # A certificate and its key come from one place.
            inherited = key != ("extends",) and (same_origin or not _stays_with_origin(key, value))
            if inherited and _set_if_absent(merged, sources, key, value):
                sources[key] = layer.source
                has_identity = has_identity or _is_client_identity(key)
    return merged, sources


def lost_auth(layers: list[Layer]) -> str | None:
    """The profile whose credentials stay behind with its origin, if no nearer one has `auth`."""
    origins = _origins(layers)
    for layer, origin in zip(layers, origins, strict=True):
        if isinstance(auth := layer.table.get("auth"), Mapping):
            stays = None not in (origin, origins[0]) and origin != origins[0]
            return layer.source if stays and auth.get("type") != "none" else None
    return None


def _origins(layers: list[Layer]) -> list[Origin | None]:
    """For each layer, the origin that it states or inherits."""
    origins: list[Origin | None] = []
    origin = None
    for layer in reversed(layers):
        if "base_url" in layer.table:
            origin = None
            with suppress(ValueError):
                origin = read_setting(layer.table["base_url"], read_base_url).origin
        origins.append(origin)
    return origins[::-1]


def _stays_with_origin(key: Key, value: object) -> bool:
    if key[0] == "headers" and len(key) > 1:
        # A header that is written inline may be a secret too: a mapping often holds the value.
        return isinstance(value, Mapping) or key[1] not in _PUBLIC_HEADERS
    if key == ("allowed_networks",):
        return bool(value)  # An empty list only narrows.
    return key in (("auth",), ("signer",)) or _is_client_identity(key)


def _is_client_identity(key: Key) -> bool:
    return len(key) == 2 and key[0] == "tls" and key[1] in CLIENT_IDENTITY_KEYS


def _leaves(table: Table, prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in table.items():
        key = (*prefix, plain_text(name).lower() if prefix == ("headers",) else plain_text(name))
        whole = (
            len(key) == WHOLE_AT_DEPTH.get(key[0])
            or prefix == ("headers",)
            or len(key) > _MAX_DEPTH
            or (is_reference(value) and key[-1] not in FREE_TABLES)
        )
        if isinstance(value, Mapping) and not whole:
            yield key, _TABLE
            yield from _leaves(value, key)
        elif value is not None:
            yield key, value


def _set_if_absent(merged: dict[str, Any], sources: dict[Key, str], key: Key, value: Any) -> bool:
    table = merged
    for name in key[:-1]:
        table = table[name]
        if not isinstance(table, dict):  # A nearer layer put something else here.
            return False
    if key in sources:
        return False
    table[key[-1]] = {} if value is _TABLE else value
    return True
