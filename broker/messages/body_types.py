"""Request bodies that are not simply bytes, text, JSON or a form."""

import os
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, ClassVar
from xml.etree import ElementTree

from msgspec import field
from msgspec.structs import force_setattr

from broker.messages.errors import InvalidCallError
from broker.messages.freeze import all_items, plain_text
from broker.messages.redacted import Redacted
from broker.messages.vocabulary import Replayability

OCTETS = "application/octet-stream"
MAX_PARTS = 1000

Chunks = AsyncIterable[bytes] | Iterable[bytes] | IO[bytes]
"""A synchronous source is read in a thread."""


class Content(Redacted, frozen=True):
    """Bytes with their type."""

    data: bytes
    content_type: str = OCTETS

    replayability: ClassVar = Replayability.REPLAYABLE

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes | bytearray | memoryview):
            raise InvalidCallError.unsent("Content takes bytes")
        force_setattr(self, "data", bytes(self.data))


class File(Redacted, frozen=True):
    """A file that each attempt opens afresh. It must not change while the call runs."""

    path: str | os.PathLike[str]
    content_type: str = OCTETS

    replayability: ClassVar = Replayability.REOPENABLE

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise InvalidCallError.unsent("File takes a path; for an open file use OneShot")
        force_setattr(self, "path", Path(self.path).absolute())


class StreamFactory(Redacted, frozen=True):
    """A function that gives the same bytes from their start each time it is called."""

    open: Callable[[], Chunks | Awaitable[Chunks]]
    length: int | None = None
    content_type: str = OCTETS

    replayability: ClassVar = Replayability.REOPENABLE

    def __post_init__(self) -> None:
        if not callable(self.open):
            raise InvalidCallError.unsent(
                "StreamFactory takes a function; for a stream use OneShot"
            )
        _check_length(self.length)


class Consumption:
    consumed = False


class OneShot(Redacted, frozen=True):
    """A stream that can be read once. Nothing is retried after it has been touched."""

    source: Chunks
    length: int | None = None
    content_type: str = OCTETS
    consumption: Consumption = field(default_factory=Consumption)

    replayability: ClassVar = Replayability.ONE_SHOT

    def __post_init__(self) -> None:
        is_stream = isinstance(self.source, AsyncIterable | Iterable) or hasattr(
            self.source, "read"
        )
        if not is_stream or isinstance(self.source, bytes | bytearray | memoryview | str):
            raise InvalidCallError.unsent(
                "OneShot takes an iterable of bytes, or a file opened as binary"
            )
        _check_length(self.length)


Piece = Content | File | StreamFactory | OneShot


class Part(Redacted, frozen=True):
    """A part of a multipart body that has a file name of your choosing."""

    content: bytes | Piece
    filename: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.content, Piece | bytes | bytearray | memoryview):
            raise InvalidCallError.unsent("Part takes bytes, or a body such as File(path)")
        if not isinstance(self.content, Piece):
            force_setattr(self, "content", Content(self.content))


PartValue = str | int | float | bytes | Piece | Part | None


class Multipart(Redacted, frozen=True):
    """multipart/form-data. It can be sent again only if every part can."""

    parts: Mapping[str, PartValue] | Sequence[tuple[str, PartValue]]

    def __post_init__(self) -> None:
        try:
            given = all_items(self.parts) if isinstance(self.parts, Mapping) else self.parts
            pairs = tuple((name, value) for name, value in given if value is not None)
        except (TypeError, ValueError):
            pairs = ()
        if not 0 < len(pairs) <= MAX_PARTS or not all(isinstance(name, str) for name, _ in pairs):
            raise InvalidCallError.unsent(
                f"Multipart takes 1 to {MAX_PARTS} named parts: text, numbers, bytes or bodies"
            )
        for _, value in pairs:
            if not isinstance(value, PartValue):
                raise InvalidCallError.unsent(
                    f"Multipart cannot send a {type(value).__name__}; use File(path) for a file, "
                    "Part(data, filename) for named bytes, and a list of pairs to repeat a name"
                )
        force_setattr(self, "parts", tuple((plain_text(n), value) for n, value in pairs))


Body = Piece | Multipart


def freeze_body(given: object) -> bytes | Body:
    if isinstance(given, Body):
        return given
    if isinstance(given, bytearray | memoryview):
        return bytes(given)
    if not isinstance(given, ElementTree.Element):
        raise InvalidCallError.unsent(
            "body= takes bytes, text, an XML Element, File, StreamFactory, OneShot or Multipart; "
            "use json= or form= for data"
        )
    try:
        return Content(
            ElementTree.tostring(given, "utf-8", xml_declaration=True), "application/xml"
        )
    except (TypeError, ValueError, RecursionError):
        pass  # Its message quotes the value.
    raise InvalidCallError.unsent(
        "the XML holds something other than text, or is nested too deeply"
    )


def _check_length(length: object) -> None:
    if length is not None and (type(length) is not int or length < 0):
        raise InvalidCallError.unsent("length= is a whole number of bytes")
