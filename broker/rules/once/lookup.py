"""The request that asks an upstream about a write, and what its reply proves."""

from enum import Enum
from typing import Final

import msgspec
from msgspec.structs import replace

from broker.config.schema.once import WHOLE_REPLY, Lookup
from broker.config.schema.values import BaseUrl
from broker.messages.call import Call
from broker.messages.errors import BrokerError
from broker.messages.evidence import Reply, is_success
from broker.messages.failure import FailureError, invalid_call
from broker.messages.freeze import freeze_json
from broker.messages.headers import Headers
from broker.messages.origin import split_url
from broker.messages.principal import Principal
from broker.messages.redacted import Redacted
from broker.messages.request import Request
from broker.messages.result import Result
from broker.messages.vocabulary import Outcome
from broker.rules.once.identity import is_id, mentions
from broker.rules.once.record import Owner, Record
from broker.rules.reply.decode import decoder_for
from broker.rules.reply.problem_details import field_at
from broker.rules.request.encode_fields import as_text
from broker.rules.request.urls import TEMPLATE_VARIABLE, build_target

# These describe one request or its client. Any other header may choose the account that is asked.
_NOT_ABOUT_THE_ACCOUNT = (
    *("accept", "content-", "if-", "range", "prefer", "user-agent", "x-stainless-", "x-stripe-"),
    *("x-request-id", "request-id", "x-correlation-id", "cache-control"),
)
_MAY_BE_A_DECLINE = (
    "found a record, which may be that of an earlier 402; in the look-up's table, say how to tell "
    'one, as in ignore = { status = "failed" }, or set ignore = {} if a 402 leaves no record'
)
_JSON = Headers({"Content-Type": "application/json"})


class LookupRequest(Redacted, frozen=True):
    """The write that a look-up function is asked about."""

    once: str
    reference: str
    profile: str
    """The one that received the write."""
    operation: str
    partition: str | None
    principal: Principal | None
    origin: str | None
    """Under a target policy, as in "https://example.com"."""

    _shown = ("profile", "operation")


class Found(Redacted, frozen=True):
    """The upstream has the write. `record` stands for its reply: bytes, or a value for JSON."""

    record: object


class Absent(Enum):
    ABSENT = "ABSENT"


ABSENT: Final = Absent.ABSENT
"""The upstream has no trace of the write."""

Verdict = Reply | Absent | None
"""The record as a reply, its absence, or None if the look-up cannot tell."""


def check_call(lookup: Lookup, call: Call[object], request: Request) -> None:
    """Refuse a write that its look-up would take for absent, and so send twice."""
    assert call.once is not None
    if lookup.template is None:
        return
    if not mentions(request, call.once, lookup.field):
        raise invalid_call(
            "the request does not hold its once= id, so the look-up could never find it; "
            "send the id in the field that the look-up names"
        )
    if _variables(lookup) - {"once", *(name for name, _ in (*call.path, *call.query))}:
        raise invalid_call("the look-up has a {variable} that is not {once}, or in path= or query=")
    is_embedded = any("{once}" in str(each) != "{once}" for each in lookup.query.values())
    if is_embedded and set(call.once) & set("'\"\\"):
        raise invalid_call("a quote or backslash in once= would change the look-up's search")


def owner_of(call: Call[object], request: Request, lookup: Lookup | None) -> Owner:
    assert call.once is not None
    principal = call.principal
    needs_call = bool(
        call.signer is not None
        or (principal is not None and principal.token is not None)
        or (call.headers and account_headers(call))
        or ((call.path or call.query) and lookup is not None and _variables(lookup) != {"once"})
        # A look-up that is added later must not take it for absent.
        or (lookup is None and not _holds_id(request, call.once))
    )
    user, tenant = (None, None) if principal is None else (principal.id, principal.tenant)
    origin = None if call.url is None else request.origin.url("")
    return Owner(call.partition, user, tenant, origin, needs_call)


def _holds_id(request: Request, once: str) -> bool:
    body = request.body
    return (isinstance(body, bytes) and f'"{once}"'.encode() in body) or mentions(request, once)


def _variables(lookup: Lookup) -> set[str]:
    texts = (lookup.template or "", *map(str, lookup.query.values()))
    return {name for text in texts for name in TEMPLATE_VARIABLE.findall(text)}


def account_headers(call: Call[object]) -> list[tuple[str, object]]:
    return [each for each in call.headers if not each[0].lower().startswith(_NOT_ABOUT_THE_ACCOUNT)]


def describe(record: Record, call: Call[object] | None) -> LookupRequest:
    """`call` is the submission that asks, or None in the background."""
    owner = record.owner or Owner()
    principal = None if owner.principal is None else Principal(owner.principal, owner.tenant)
    partition, origin = owner.partition, owner.origin
    if call is not None:
        principal, partition = call.principal, call.partition
        origin = origin or (None if call.url is None else split_url(call.url)[0].url(""))
    reference = record.reference_or_id
    return LookupRequest(
        record.id, reference, record.sent_to, record.operation, partition, principal, origin
    )


def lookup_call(
    lookup: Lookup, asked: LookupRequest, call: Call[object] | None, timeout: float
) -> Call[bytes]:
    """It is made as the same client as the write, or it would search another account."""
    assert lookup.template is not None
    values = {**dict((*call.query, *call.path) if call else ()), "once": asked.once}

    def fill(text: object) -> object:
        if not isinstance(text, str):
            return text
        return TEMPLATE_VARIABLE.sub(lambda found: str(as_text(values[found[1]])), text)

    return Call(
        asked.profile,
        f"{asked.operation[:120]}.lookup",
        "GET",
        lookup.template,
        path={name: values[name] for name in TEMPLATE_VARIABLE.findall(lookup.template)},
        query={name: fill(text) for name, text in lookup.query.items()},
        # A cache's old "nothing here" would cause a second write.
        headers=[
            *(account_headers(call) if call else ()),
            ("Accept", "application/json"),
            ("Cache-Control", "no-cache"),
        ],
        timeout=timeout,
        partition=asked.partition,
        principal=asked.principal,
        signer=None if call is None else call.signer,
        reference=asked.reference,
        raise_for_status=False,
    )


def aimed_at(origin: str, call: Call[bytes]) -> Call[bytes]:
    """The same look-up under a target policy, which takes a whole URL."""
    base = BaseUrl(split_url(origin)[0], "")
    url = base.origin.url(build_target(base, call))
    return replace(call, url=url, template="", path=None, query=None)


def read_reply(lookup: Lookup, record: Record, result: Result[bytes]) -> Reply | Absent | str:
    """Text says why it proves nothing."""
    if result.status in lookup.missing_status:
        return _absent(result)
    if not is_success(result.status) or result.outcome is not Outcome.SUCCEEDED or result.cut:
        hint = "; if that means absent, list it in missing_status" * (result.status == 404)
        return f"got a {result.status}{hint}"
    try:
        matches = [(raw, msgspec.json.decode(raw)) for raw in _matches(lookup, result)]
    except (FailureError, KeyError, msgspec.DecodeError, RecursionError):
        return "got a reply that is not JSON, or has no list where `list` says"
    ours = [each for each in matches if is_id(field_at(each[1], lookup.field or ""), record.id)]
    if found := [raw for raw, match in ours if not _is_ignored(lookup, match)]:
        if record.was_declined and lookup.ignore is None:
            return _MAY_BE_A_DECLINE
        return Reply(200, _JSON, bytes(found[0]))
    return (
        _absent(result)
        if len(ours) == len(matches)
        else f"got no record whose `{lookup.field}` is the id"
    )


def _absent(result: Result[bytes]) -> Absent | str:
    return ABSENT if result.url is None else "was redirected, perhaps to another page"


def _matches(lookup: Lookup, result: Result[bytes]) -> list[msgspec.Raw]:
    """Each as the upstream wrote it, so that no number loses a digit."""
    document = decoder_for(msgspec.Raw)[0](result.body, result.headers.get("Content-Type", ""))
    assert isinstance(document, msgspec.Raw)
    if lookup.list is None:
        return [document]
    for name in () if lookup.list == WHOLE_REPLY else lookup.list.split("."):
        document = msgspec.json.decode(document, type=dict[str, msgspec.Raw])[name]
    return msgspec.json.decode(document, type=list[msgspec.Raw])


def _is_ignored(lookup: Lookup, match: object) -> bool:
    ignored = lookup.ignore or {}
    return any(field_at(match, path) in values for path, values in ignored.items())


def read_answer(answer: object) -> Verdict | str:
    """Of a look-up function. Text says why it proves nothing."""
    if not isinstance(answer, Found):
        return answer if answer is ABSENT or answer is None else "returned neither Found nor ABSENT"
    # As in `Found(search())` when the search has found nothing.
    if not (record := answer.record):
        return "returned Found with an empty record"
    if isinstance(record, bytes):
        return Reply(200, _JSON, record)
    try:
        plain = record.to_dict() if hasattr(record, "to_dict") else record  # An SDK's object.
        return Reply(200, _JSON, bytes(freeze_json(plain, patch=False)))
    except BrokerError:
        return f"returned Found with a {type(record).__name__}, which is not bytes or JSON"
