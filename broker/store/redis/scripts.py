"""Loads the Lua scripts, and checks that their replies have the shape that they promise."""

import math
from functools import cache
from hashlib import sha1
from importlib.resources import files
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Struct

from broker.store.errors import UNEXPECTED_REPLY, Incompatible

T = TypeVar("T")

pack = msgspec.msgpack.encode
"""For a script's argument that holds JSON texts, which more JSON would have to escape."""


def expect(reply: object, shape: type[T]) -> T:
    try:
        return cast("T", msgspec.convert([reply], _holder_of(shape)).reply)  # type: ignore[arg-type]
    except msgspec.ValidationError:
        raise Incompatible(UNEXPECTED_REPLY) from None


@cache
def _holder_of(shape: Any) -> Any:
    """msgspec analyses a bare type at each use, and a Struct's only once."""
    return msgspec.defstruct("Holder", [("reply", shape)], array_like=True)


class Script(Struct, frozen=True):
    source: str
    sha: str


def load_script(*names: str) -> Script:
    """Reads files, so call it on import. Each script starts with `prelude.lua`."""
    folder = files("broker.store.redis") / "lua"
    source = "".join((folder / f"{part}.lua").read_text("utf-8") for part in ("prelude", *names))
    return Script(source, sha1(source.encode(), usedforsecurity=False).hexdigest())


def milliseconds(seconds: float) -> int:
    """A duration as the scripts take it: whole, rounded up and never negative."""
    return max(0, math.ceil(seconds * 1000))
