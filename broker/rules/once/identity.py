"""Which write an id names, and whether two submissions of it are the same request."""

import re
from decimal import Decimal
from hashlib import blake2b
from urllib.parse import parse_qsl, unquote
from uuid import UUID

import msgspec
from msgspec import UNSET

from broker.messages.call import Call
from broker.messages.digest import digest
from broker.messages.failure import invalid_call
from broker.messages.freeze import Fields
from broker.messages.redacted import Redacted
from broker.messages.request import Request, content_type_in
from broker.rules.reply.problem_details import field_at

MAX_ID_LENGTH = 512

_BOUNDARY = re.compile(r'multipart/.*;\s*boundary="?([^";]+)', re.IGNORECASE)
_ACCOUNT = re.compile("account|tenant|organi[sz]ation|project|merchant|workspace|stripe-context")
_XML_TEXT = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_read_json = msgspec.json.Decoder(float_hook=Decimal).decode
_write_sorted = msgspec.json.Encoder(order="sorted", decimal_format="number").encode


class OnceId(Redacted, frozen=True):
    """A call's id, and what follows from its request. It is the same under every profile."""

    id: str
    scope: str
    """`id_prefix`, and a digest of the id with its operation, principal, partition and origin."""
    fingerprint: str
    secret: bytes
    """Seals the reply. Only those who have the request can make it."""
    lookup_name: str
    """The operation whose `lookup` applies, if it has one."""

    def key_for(self, profile: str, number: int = 0) -> str:
        """The idempotency key. An upstream would refuse a corrected request under the old one."""
        return str(UUID(digest(profile, self.scope, self.fingerprint, str(number)), version=4))


def identify(
    call: Call[object], request: Request, base_path: str | None, lookup_name: str
) -> OnceId:
    """`base_path` is None under a target policy, where the origin is part of the id."""
    once, principal = call.once, call.principal
    assert once is not None
    if not once.strip() or len(once) > MAX_ID_LENGTH:
        raise invalid_call(f"once= takes an id of 1 to {MAX_ID_LENGTH} characters")
    owner = (
        call.partition,
        principal and (principal.id, principal.tenant),
        request.origin.url("") if base_path is None else None,
    )
    try:
        named = msgspec.json.encode((call.operation, once, *owner))
    except UnicodeError:
        raise invalid_call("once=, partition= and principal= must be valid Unicode") from None
    path, _, query = request.target.removeprefix((base_path or "").rstrip("/")).partition("?")
    head = f"{request.method} {path}?".encode() + _by_name(query.encode())
    if call.headers and (account := _account_in(call.headers)):
        head += repr(account).encode()
    hashed = blake2b(b"%b\n%b\n%b" % (named, head, _canonical_body(call, request))).digest()
    scope = id_prefix(once) + blake2b(named, digest_size=16).hexdigest()
    return OnceId(once, scope, hashed[:16].hex(), hashed[32:], lookup_name)


def _account_in(headers: Fields) -> list[tuple[str, str]]:
    """Other headers, such as trace ids, may differ between two submissions of one write."""
    account = [
        (name.lower(), str(value))
        for name, value in headers
        if value is not None and _ACCOUNT.search(name.lower())
    ]
    account.sort()
    return account


def id_prefix(once: str) -> str:
    """What the keys of this id start with, under any profile and operation."""
    return blake2b(once.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def _canonical_body(call: Call[object], request: Request) -> bytes:
    """The order of fields and a multipart's boundary change with no change to the request."""
    body = request.body or b""
    assert isinstance(body, bytes)
    content_type = (
        "application/json" if call.json is not UNSET else content_type_in(request.headers)
    )
    if "json" in content_type:
        return body if (document := _json_or_none(body)) is None else _write_sorted(document)
    if "x-www-form-urlencoded" in content_type:
        return _by_name(body)
    boundary = _BOUNDARY.match(content_type)
    return body.replace(b"--" + boundary[1].encode(), b"--") if boundary else body


def _by_name(fields: bytes) -> bytes:
    """Fields with one name keep their order, which may be that of a list."""
    if not fields:  # As for most queries.
        return fields
    return b"&".join(sorted(fields.split(b"&"), key=lambda field: field.partition(b"=")[0]))


def mentions(request: Request, once: str, field: str | None = None) -> bool:
    """Whether the upstream is told the id as a whole value. A JSON body's `field` settles it."""
    body, content_type = request.body or b"", content_type_in(request.headers)
    assert isinstance(body, bytes)
    path, _, query = request.target.partition("?")
    values: list[object] = []
    if "x-www-form-urlencoded" in content_type:
        query += "&" + body.decode(errors="replace")
    elif (document := _json_or_none(body)) is not None:
        if field is not None and (stated := field_at(document, field)) is not None:
            return is_id(stated, once)
        values.append(document)
    else:  # XML, multipart or text, where no value can be told from its surroundings.
        for text in (once, once.translate(_XML_TEXT)):
            if re.search(rb"(?<![\w-])%b(?![\w-])" % re.escape(text.encode()), body):
                return True
    values += [
        *map(unquote, path.split("/")),
        *(v for _, v in (*parse_qsl(query), *request.headers)),
    ]
    while values:
        if isinstance(value := values.pop(), dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif is_id(value, once):
            return True
    return False


def is_id(value: object, once: str) -> bool:
    return type(value) in (str, int) and str(value) == once


def _json_or_none(body: bytes) -> object:
    try:
        return _read_json(body)
    except (ValueError, ArithmeticError, RecursionError, msgspec.DecodeError):
        return None
