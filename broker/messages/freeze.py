"""Immutable copies of a caller's values, taken when a call is built."""

import math
from collections.abc import Iterable, Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any
from uuid import UUID

import msgspec

from broker.messages.errors import InvalidCallError
from broker.messages.principal import Principal


def _plain(value: Any, *, patch: bool) -> object:
    """What msgspec cannot encode by itself. In a PATCH, a model's unset fields stay unsaid."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=patch)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"objects of type {type(value).__name__} are not JSON")


_HOOKS = {patch: partial(_plain, patch=patch) for patch in (False, True)}
_ENCODERS = {patch: msgspec.json.Encoder(enc_hook=hook).encode for patch, hook in _HOOKS.items()}


def freeze_json(value: object, *, patch: bool) -> msgspec.Raw:
    try:
        try:
            encoded = _ENCODERS[patch](value)
        except TypeError:
            value = _without_unset(value)
            encoded = _ENCODERS[patch](value)
        # msgspec writes NaN and infinity as null, which would change the request's meaning.
        if encoded.find(b"null") < 0 or _is_finite(_builtins(value, patch)):
            return msgspec.Raw(encoded)
        problem = "holds NaN or infinity, which JSON cannot express"
    except RecursionError:
        problem = "is nested too deeply, or holds itself"
    except UnicodeError:
        problem = "holds text that is not valid Unicode"
    except TypeError as error:  # Names a type, never a value.
        problem = f"cannot be encoded: {error}"
    except (ValueError, OverflowError, msgspec.EncodeError):
        problem = "holds a value that JSON cannot express"
    raise InvalidCallError.unsent(f"json= {problem}")


def _without_unset(value: object) -> object:
    """msgspec leaves UNSET out of Structs and dataclasses, but not out of dicts."""
    if isinstance(value, Mapping):
        return {
            key: _without_unset(item) for key, item in value.items() if item is not msgspec.UNSET
        }
    return [_without_unset(item) for item in value] if isinstance(value, list | tuple) else value


def _builtins(value: object, patch: bool) -> object:
    def hook(other: object) -> object:
        return None if isinstance(other, msgspec.Raw) else _HOOKS[patch](other)

    return msgspec.to_builtins(value, builtin_types=(bytes, bytearray, memoryview), enc_hook=hook)


def _is_finite(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_finite, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)


class Fields(tuple[tuple[str, Any], ...]):
    """A frozen mapping, as pairs. A frozen list is a plain tuple."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"Fields(<{len(self)} hidden>)"


NO_FIELDS = Fields()
MAX_AMOUNT = 2**53 - 1
_MAX_DEPTH = 32
_SCALARS = (int, float, bytes, Decimal, UUID, date, time, Enum)


def freeze_fields(argument: str, given: Any, depth: int = 0) -> Fields:
    """Copy a mapping, or a list of pairs, and everything in it."""
    if given is None:
        return NO_FIELDS
    if type(given) is Fields:
        return given
    if type(given) is dict:
        given = given.items()
    elif isinstance(given, Mapping):
        given = all_items(given)
    elif not isinstance(given, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in given
    ):
        raise InvalidCallError.unsent(f"{argument}= takes a mapping or a list of pairs")
    pairs = []
    for name, value in given:
        if type(name) is not str:
            name = freeze_text(f"each name in {argument}=", name)
        if value is msgspec.UNSET:
            continue
        if value is not None and type(value) is not str and type(value) is not int:
            value = _freeze_value(argument, value, depth + 1)
        pairs.append((name, value))
    return Fields(pairs)


def all_items(given: Any) -> Iterable[tuple[Any, Any]]:
    """`items` gives just one value of a repeated name in other libraries' query parameters."""
    if hasattr(type(given), "multi_items"):  # httpx and Starlette
        return list(given.multi_items())
    if hasattr(type(given), "lists"):  # Django and Werkzeug
        return [(name, value) for name, values in given.lists() for value in values]
    return list(given.items())


def _freeze_value(argument: str, value: object, depth: int) -> object:
    if isinstance(value, str):
        return plain_text(value)
    if value is None or isinstance(value, _SCALARS):
        return value
    if depth > _MAX_DEPTH:
        raise InvalidCallError.unsent(f"{argument}= is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, Mapping | Fields):
        return freeze_fields(argument, value, depth)
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(_freeze_value(argument, item, depth + 1) for item in value)
    raise InvalidCallError.unsent(
        f"{argument}= cannot send a {type(value).__name__}; convert it to text"
    )


def freeze_cost(cost: object) -> Fields:
    """A bare number is a weight in requests."""
    frozen = freeze_fields("cost", {"requests": cost} if isinstance(cost, int | float) else cost)
    if not all(type(amount) is int and 0 <= amount <= MAX_AMOUNT for _, amount in frozen):
        raise InvalidCallError.unsent("a cost is a whole number, from 0 to 2**53 - 1")
    return frozen


def freeze_principal(given: object) -> Principal:
    principal = Principal(given) if isinstance(given, str) else given
    if not (
        isinstance(principal, Principal)
        and isinstance(principal.id, str)
        and principal.id
        and all(isinstance(part, str | None) for part in (principal.tenant, principal.token))
    ):
        raise InvalidCallError.unsent(
            "principal= takes a non-empty id, or a Principal made of strings"
        )
    tenant = None if principal.tenant is None else plain_text(principal.tenant)
    user = plain_text(principal.id)
    is_plain = user is principal.id and tenant is principal.tenant
    return principal if is_plain else msgspec.structs.replace(principal, id=user, tenant=tenant)


def plain_text(value: object) -> str:
    """Like `str`, but a subclass of str gives its own characters, whatever it prints as.

    A member of `class Name(str, Enum)` equals "bank", yet `str` and f-strings give "Name.BANK".
    """
    return str.__str__(value) if isinstance(value, str) else str(value)


def freeze_text(argument: str, text: object) -> str:
    if not isinstance(text, str):
        raise InvalidCallError.unsent(f"{argument} must be a string")
    return plain_text(text)


def freeze_key(key: object, argument: str = "idempotency_key") -> str:
    # The text of any other object, such as `uuid4` left uncalled, may be the same for every call.
    if not isinstance(key, str | UUID) and type(key) is not int:
        raise InvalidCallError.unsent(f"{argument}= takes a string, a UUID or a whole number")
    return plain_text(key)
