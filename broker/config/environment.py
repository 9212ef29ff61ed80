"""Settings that come from the environment: `{ env = "NAME" }`, with or without a `default`."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeGuard, TypeVar

from broker.config.schema.values import is_set
from broker.messages.freeze import plain_text

T = TypeVar("T")

FREE_TABLES = ("headers", "parameters", "query", "only_if", "ignore", "custom_methods")
"""Their keys are the user's own words, and one may happen to be "env"."""

_FLAGS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def is_reference(given: object) -> TypeGuard[Mapping[str, Any]]:
    return (
        isinstance(given, Mapping)
        and isinstance(given.get("env"), str)
        and given.keys() <= {"env", "default"}
    )


def read_setting(given: object, read: Callable[[object], T]) -> T:
    """Read a value, or the variable that it names. Raises `ValueError` without quoting either."""
    if not is_reference(given):
        return read(plain_text(given) if isinstance(given, str) else given)
    name = given["env"]
    if not is_set(given):
        if "default" not in given:
            raise ValueError(
                f"the environment variable {name} is not set; set it, or add a default"
            )
        return read(given["default"])
    text = os.environ[name].strip()
    try:
        return read(text)
    except ValueError as error:
        problem = str(error).removesuffix(", without quotes").removesuffix(", in quotes")
    for value in _other_readings(text):
        with suppress(ValueError):
            return read(value)
    raise ValueError(f"from the environment variable {name}: {problem}")


def _other_readings(text: str) -> list[object]:
    """The environment has only text, which a setting may need as a number or a flag."""
    readings: list[object] = []
    for number in (int, float):
        with suppress(ValueError):
            readings.append(number(text))
    flag = _FLAGS.get(text.lower())
    return readings if flag is None else [*readings, flag]
