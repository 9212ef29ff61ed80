"""Turns plain tables into the schema's Structs.

msgspec's own conversion stops at the first problem; this one goes on and notes them all. A value
that is wrong becomes `INVALID`, so that the checks across keys still run on the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Final, Literal, Union, get_args, get_origin

from msgspec import Struct
from msgspec.structs import FieldInfo, fields

from broker.config.environment import read_setting
from broker.config.problems import Problems, suggest
from broker.config.schema.profiles import Key, Target
from broker.config.schema.secrets import Secret, StandIn, read_path, read_secret
from broker.messages.freeze import plain_text


class InvalidValueUsed(Exception):
    """A check read a value whose problem is already reported."""


class _Invalid:
    """Any use raises `InvalidValueUsed`, which skips the check that used it."""

    def _refuse(self, *_: object) -> Any:
        raise InvalidValueUsed

    __getattr__ = __bool__ = __iter__ = __contains__ = __format__ = __str__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __mul__ = __rmul__ = __int__ = __fspath__ = _refuse


INVALID: Final[Any] = _Invalid()

_NO_UNVERIFIED_TLS = "certificate checks cannot be turned off; trust a private CA with tls.ca_file"
_NO_FORCED_RETRY = (
    "a write is retried only when that is safe; set idempotency.header if the upstream honours "
    "keys, or add a rule with executed = false"
)
# Settings of other HTTP clients that we refuse, each with the reason.
_FORBIDDEN = {
    **dict.fromkeys(
        ("verify", "insecure", "trust_all", "verify_hostname", "check_hostname", "verify_ssl"),
        _NO_UNVERIFIED_TLS,
    ),
    **dict.fromkeys(("follow_redirects", "allow_redirects"), "set redirect.max_hops, such as to 5"),
    "plaintext_fallback": "https never falls back to http",
    **dict.fromkeys(("methods", "allowed_methods", "non_idempotent"), _NO_FORCED_RETRY),
}


@cache
def fields_of(shape: type[Struct]) -> dict[str, FieldInfo]:
    return {field.name: field for field in fields(shape)}


def alternatives(hint: Any) -> list[Any]:
    """The members of a union other than None, or the hint alone."""
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return [member for member in members if member is not NoneType]


class Builder:
    def __init__(self, problems: Problems, directory: Path, *, inline_secrets: bool) -> None:
        self._problems = problems
        self._directory = directory
        self._inline_secrets = inline_secrets
        self.files: set[Path] = set()

    def build(self, hint: Any, given: object, key: Key) -> Any:
        try:
            return self._convert(hint, given, key)
        except ValueError as error:
            self._problems.add(key, str(error))
            return INVALID

    def _convert(self, hint: Any, given: object, key: Key) -> Any:
        hint, *others = shapes = alternatives(hint)
        if others:
            return self._tagged_table(shapes, given, key)
        generic, arguments = get_origin(hint), get_args(hint)
        if generic is Annotated:
            read: Callable[[object], object] = arguments[1]
            return read_setting(given, read)
        if generic is Literal:
            return read_setting(given, partial(_choice, choices=arguments))
        if generic is tuple:
            items = given if isinstance(given, list | tuple) else [given]
            return tuple(self._convert(arguments[0], item, key) for item in items)
        if generic is dict:
            entries = _table(given).items()
            return {name: self.build(arguments[1], item, (*key, name)) for name, item in entries}
        if hint is Path:
            return read_setting(given, self._path)
        if issubclass(hint, Secret):
            if isinstance(given, Mapping) and "file" in given and not isinstance(given, StandIn):
                self._path(given["file"])
            return read_secret(hint, given, self._directory, inline=self._inline_secrets)
        return self._struct(hint, _table(given, "with keys such as", [*fields_of(hint)][:3]), key)

    def _path(self, given: object) -> Path:
        self.files.add(path := read_path(given, self._directory))
        return path

    def _tagged_table(self, shapes: list[Any], given: object, key: Key) -> Any:
        by_tag = {shape.__struct_config__.tag: shape for shape in shapes}
        example = 'as in {"type": "bearer", "token": ...}, ' if "bearer" in by_tag else ""
        table = _table(given, f"{example}with a `type` among", [*by_tag])
        try:
            shape = by_tag[
                read_setting(table.pop("type", None), partial(_choice, choices=(*by_tag,)))
            ]
        except ValueError as error:
            self._problems.add((*key, "type"), str(error))
            return INVALID
        return self._struct(shape, table, key)

    def _struct(self, shape: type[Struct], table: dict[str, object], key: Key) -> Struct:
        known = fields_of(shape)
        values = {}
        for name, given in table.items():
            if name in known:
                values[name] = self.build(known[name].type, given, (*key, name))
            elif shape is Target and name in ("auth", "cookies", "base_url"):
                hint = "a target policy goes to any host, so it has none; see `credentials`"
                self._problems.add((*key, name), f"unknown key; {hint}")
            else:
                hint = _FORBIDDEN.get(name) or suggest(name, known)
                self._problems.add((*key, name), f"unknown key; {hint}")
        for name, field in known.items():
            if field.required and name not in values:
                self._problems.add((*key, name), "is required; add it")
                values[name] = INVALID
        return shape(**values)


def _table(given: object, holding: str = "", examples: Sequence[str] = ()) -> dict[str, object]:
    if not isinstance(given, Mapping):
        hint = f", {holding} {', '.join(examples)}" if examples else ""
        raise ValueError(f"expected a table of keys and values{hint}")
    return {plain_text(name): value for name, value in given.items() if value is not None}


def _choice(given: object, choices: tuple[str, ...]) -> str:
    if not isinstance(given, str) or given not in choices:
        raise ValueError("expected " + " or ".join(f'"{choice}"' for choice in choices))
    return given
