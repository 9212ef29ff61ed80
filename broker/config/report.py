"""Every effective setting as safe text, with where it came from."""

from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

import msgspec

from broker.config.builder import alternatives, fields_of
from broker.config.problems import WHOLE_AT_DEPTH, dotted
from broker.config.profiles import DEFAULT
from broker.config.schema.profiles import Key, Settings
from broker.config.schema.values import (
    DURATION_UNITS,
    SIZE_UNITS,
    BaseUrl,
    read_duration,
    read_pause,
    read_size,
)


class Setting(NamedTuple):
    table: str
    key: str
    value: str
    origin: str

    @property
    def is_stated(self) -> bool:
        """The configuration sets it, or sets something that moved it."""
        is_inherited = self.origin.startswith(("policy ", DEFAULT, "derived from "))
        return not is_inherited or (", " in self.origin and not self.table.endswith(".token"))


def effective_settings(settings: Settings) -> Iterator[Setting]:
    quotas = {f"quotas.{name}": quota for name, quota in settings.quotas.items()}
    shared = {"store": settings.store, "once": settings.once, **quotas}
    for table, struct in shared.items():
        if struct is not None:
            defaults = {name: field.default for name, field in fields_of(struct.__class__).items()}
            for key, value in _describe(struct, type(struct), ()):
                is_default = getattr(struct, key[0]) == defaults[key[0]]
                yield Setting(table, dotted(key), value, DEFAULT if is_default else table)
    for name, profile in settings.policies.items():
        sources = settings.sources[name]
        section = "targets" if name in settings.targets else "profiles"
        for key, value in _describe(profile, type(profile), ()):
            source = sources.get(key[: WHOLE_AT_DEPTH.get(key[0])], DEFAULT)
            yield Setting(f"{section}.{name}", dotted(key), value, source)


def _describe(value: Any, hint: Any, key: Key) -> Iterator[tuple[Key, str]]:
    if isinstance(value, dict):
        [table] = alternatives(hint)
        if not value and table is not hint:  # It may be left out, so an empty one says something.
            yield key, "{}"
        for name, item in value.items():
            yield from _describe(item, get_args(table)[1], (*key, name))
    elif isinstance(value, msgspec.Struct) and not isinstance(value, BaseUrl):
        if tag := value.__struct_config__.tag:
            yield (*key, "type"), str(tag)
        for name, field in fields_of(type(value)).items():
            yield from _describe(getattr(value, name), field.type, (*key, name))
    elif value is not None:
        yield key, _as_text(value, get_args(alternatives(hint)[0]))


def _as_text(value: Any, readers: tuple[object, ...]) -> str:
    if read_duration in readers or read_pause in readers:
        return format_duration(value)
    if read_size in readers:
        return format_size(value)
    if isinstance(value, bool | tuple):
        return msgspec.json.encode(value, enc_hook=str).decode()
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def format_duration(seconds: float) -> str:
    for unit, length in DURATION_UNITS.items():
        if seconds >= length and (unit == "s" or seconds % length == 0):
            return f"{round(seconds / length, 3):.15g}{unit}"
    return f"{seconds * 1000:.4g}ms"


def format_size(size: int) -> str:
    return next(f"{size // each}{unit}" for unit, each in SIZE_UNITS.items() if size % each == 0)
