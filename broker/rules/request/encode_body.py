"""Lays out a call's body: as bytes where it can, and else as pieces to read at each attempt."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from msgspec import UNSET

from broker.config.report import format_size
from broker.config.schema.profiles import RequestLimits
from broker.messages.body_types import (
    OCTETS,
    Content,
    File,
    Multipart,
    OneShot,
    Part,
    PartValue,
    Piece,
)
from broker.messages.call import Call
from broker.messages.content import media_type
from broker.messages.failure import FailureError, invalid_call
from broker.messages.freeze import plain_text
from broker.messages.request import Pairs, content_type_in
from broker.messages.vocabulary import Replayability
from broker.rules.request.encode_fields import as_text, encode_fields, header_value

Pieces = tuple[Piece, ...]

# As browsers do. Percent signs stay, since servers do not decode them.
_IN_QUOTES = str.maketrans({'"': "%22", "\r": "%0D", "\n": "%0A", "\\": "\\\\"})


def lay_out(
    call: Call[object], limits: RequestLimits
) -> tuple[bytes | str | Pieces | None, str | None]:
    """The body and its Content-Type. Text waits for the charset that the headers end up with."""
    body = call.body
    if (call.json is not UNSET) + (call.form is not None) + (body is not None) > 1:
        raise invalid_call("pass only one of json=, form= and body=")
    if call.json is not UNSET:
        return bytes(call.json), "application/json"
    if call.form is not None:
        form = encode_fields(call.form, indexed=limits.list_style == "indexed")
        return form.encode(), "application/x-www-form-urlencoded"
    if body is None:
        return None, None
    if isinstance(body, str):
        return body, "text/plain; charset=utf-8"
    if isinstance(body, bytes):
        return body, OCTETS
    if isinstance(body, Multipart):
        boundary = secrets.token_hex(16)  # Unguessable, so that no content can end its own part.
        pieces = tuple(_multipart(body, boundary))
        content_type = f"multipart/form-data; boundary={boundary}"
    else:
        pieces, content_type = (body,), header_value("Content-Type", body.content_type)
    in_memory = [piece.data for piece in pieces if isinstance(piece, Content)]
    return b"".join(in_memory) if len(in_memory) == len(pieces) else pieces, content_type


def _multipart(body: Multipart, boundary: str) -> Iterator[Piece]:
    for name, value in cast("Sequence[tuple[str, PartValue]]", body.parts):
        content, filename = (
            (value.content, value.filename) if isinstance(value, Part) else (value, None)
        )
        if isinstance(content, File) and filename is None:
            filename = Path(content.path).name
        head = (
            f'--{boundary}\r\nContent-Disposition: form-data; name="{name.translate(_IN_QUOTES)}"'
        )
        if isinstance(content, bytes):
            content = Content(content)
        if isinstance(content, Piece):
            if filename is not None or not isinstance(value, Content):
                head += f'; filename="{plain_text(filename or name).translate(_IN_QUOTES)}"'
            head += f"\r\nContent-Type: {header_value('Content-Type', content.content_type)}"
        else:
            content = Content(plain_text(as_text(content)).encode())
        yield from (Content(f"{head}\r\n\r\n".encode()), content, Content(b"\r\n"))
    yield Content(f"--{boundary}--\r\n".encode())


def with_own_type(
    headers: list[tuple[str, str]], content_type: str, body: object
) -> list[tuple[str, str]]:
    """A body's type wins over the profile's. The call's wins over both, but keeps the boundary."""
    others = [pair for pair in headers if pair[0].lower() != "content-type"]
    stated = next((value for name, value in headers if name.lower() == "content-type"), None)
    if stated is not None and isinstance(body, Multipart):
        if not stated.lower().startswith("multipart/") or "boundary=" in stated.lower():
            raise invalid_call("a Multipart's Content-Type is multipart/..., with no boundary")
        stated += f";{content_type.partition(';')[2]}"
    return [*others, ("Content-Type", content_type if stated is None else stated)]


def encode_text(text: str, headers: Pairs) -> bytes:
    try:
        return text.encode(media_type(content_type_in(headers)).charset)
    except LookupError:
        raise invalid_call("Content-Type names an unknown charset; pass bytes as body=") from None


def replayability_of(pieces: Pieces) -> Replayability:
    if any(isinstance(piece, OneShot) for piece in pieces):
        return Replayability.ONE_SHOT
    return Replayability.REOPENABLE if pieces else Replayability.REPLAYABLE


def too_large(limits: RequestLimits) -> FailureError:
    limit = format_size(limits.max_body_bytes)
    return invalid_call(f"the body is larger than request.max_body_bytes ({limit})")
