"""The `[once]` table, and how an upstream is asked about a write in doubt."""

from pathlib import Path
from typing import Annotated

from msgspec import Struct

from broker.config.schema.secrets import Secret
from broker.config.schema.values import (
    Count,
    Duration,
    FieldPath,
    Scalar,
    Size,
    Text,
    integer,
    read_field_path,
)

WHOLE_REPLY = "."
"""As a look-up's `list`: the reply is itself the list of matches."""


class OnceSettings(Struct, frozen=True):
    file: Path | None = None
    keep: Duration = 7 * 86400.0
    max_reply_bytes: Size = 256 * 2**10
    max_open: Count = 100_000
    encryption_keys: tuple[Secret, ...] = ()


def _read_list_path(value: object) -> str:
    return WHOLE_REPLY if value in ("", WHOLE_REPLY) else read_field_path(value)


class Lookup(Struct, frozen=True):
    """With `settle` alone, a function makes the request."""

    settle: Duration
    template: Text | None = None
    query: dict[str, Scalar] = {}
    list: Annotated[str, _read_list_path] | None = None
    field: FieldPath | None = None
    ignore: dict[str, tuple[Scalar, ...]] | None = None
    """For fields of a record, the values that mark a try which had no effect.

    An empty table says that such a try leaves no record. None says nothing."""
    missing_status: tuple[Annotated[int, integer(400, 499)], ...] = ()
