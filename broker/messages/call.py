"""The message that an application submits."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, Unpack, overload
from uuid import UUID
from xml.etree.ElementTree import Element

from msgspec import UNSET, Raw, UnsetType
from msgspec.structs import force_setattr

from broker.messages.body_types import Body, freeze_body
from broker.messages.freeze import (
    NO_FIELDS,
    Fields,
    freeze_cost,
    freeze_fields,
    freeze_json,
    freeze_key,
    freeze_principal,
    freeze_text,
)
from broker.messages.principal import Principal
from broker.messages.redacted import Redacted
from broker.messages.signing import Signer
from broker.messages.vocabulary import Idempotency

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
FieldsLike = Mapping[str, Any] | Sequence[tuple[str, Any]]

OPERATION_NAME = re.compile(r"[a-z][a-z0-9._-]{0,127}")
OPERATION_NAME_RULE = "an operation's name is a-z, then up to 127 of a-z, 0-9, ., - and _"
ABSOLUTE_URL = re.compile(r"\s*(?:(?:[a-z][a-z0-9+.-]*:)?[/\\]{2}|https?:)", re.IGNORECASE)


class PlainPath(str):
    """A template with no variables, which may hold an id, and so is reported as `shown`."""

    shown = "{link}"


class CallOptions(TypedDict, total=False):
    """The keywords of `Call` as they are passed; `_Frozen` has them as they are kept."""

    path: FieldsLike | None
    query: FieldsLike | None
    url: str | None
    headers: FieldsLike | None
    json: object
    form: FieldsLike | None
    body: bytes | bytearray | memoryview | str | Element | Body | None
    idempotency: Idempotency | None
    idempotency_key: str | UUID | int | None
    once: str | UUID | int | None
    timeout: float | None
    overrides: Mapping[str, Any] | None
    cost: int | Mapping[str, int] | None
    partition: str | None
    principal: str | Principal | None
    signer: Signer | None
    reference: str | None
    raise_for_status: bool


class _Frozen(Redacted, frozen=True, kw_only=True):
    path: Fields = NO_FIELDS
    query: Fields = NO_FIELDS
    url: str | None = None
    headers: Fields = NO_FIELDS
    json: Raw | UnsetType = UNSET
    form: Fields | None = None
    body: bytes | str | Body | None = None
    returns: Any = bytes
    idempotency: Idempotency | None = None
    idempotency_key: str | None = None
    once: str | None = None
    timeout: float | None = None
    overrides: Fields = NO_FIELDS
    cost: Fields = NO_FIELDS
    partition: str | None = None
    principal: Principal | None = None
    signer: Signer | None = None
    reference: str | None = None
    raise_for_status: bool = True


class Call(_Frozen, Generic[T_co], frozen=True):
    """One logical request to a profile's upstream.

    Every value is copied when the call is built, so later changes to a dict change nothing that
    is sent. A value that cannot be copied raises `InvalidCallError` here; all else is checked by
    `Broker.submit`.
    """

    profile: str
    operation: str
    method: str
    template: str = ""

    _shown = ("profile", "operation", "method", "route")

    if TYPE_CHECKING:
        # fmt: off
        @overload
        def __init__(self: "Call[bytes]", profile: str, operation: str, method: str,
                     template: str = "", **options: Unpack[CallOptions]) -> None: ...
        @overload
        def __init__(self: "Call[None]", profile: str, operation: str, method: str,
                     template: str = "", *, returns: None,
                     **options: Unpack[CallOptions]) -> None: ...
        @overload
        def __init__(self: "Call[T]", profile: str, operation: str, method: str,
                     template: str = "", *, returns: type[T],
                     **options: Unpack[CallOptions]) -> None: ...
        @overload
        def __init__(self: "Call[Any]", profile: str, operation: str, method: str,
                     template: str = "", *, returns: object,
                     **options: Unpack[CallOptions]) -> None: ...
        def __init__(self, *arguments: Any, **options: Any) -> None: ...
        # fmt: on

    def __post_init__(self) -> None:
        if not (type(self.profile) is type(self.operation) is type(self.method) is str):
            for name in ("profile", "operation", "method"):
                force_setattr(self, name, freeze_text(name, getattr(self, name)))
        if type(self.template) is not str and type(self.template) is not PlainPath:
            force_setattr(self, "template", freeze_text("template", self.template))
        if self.reference is not None:
            force_setattr(self, "reference", freeze_text("reference=", self.reference))
        if self.idempotency_key is not None and not isinstance(self.idempotency_key, str):
            force_setattr(self, "idempotency_key", freeze_key(self.idempotency_key))
        if self.once is not None:
            force_setattr(self, "once", freeze_key(self.once, "once"))
            if self.reference is None:
                force_setattr(self, "reference", self.once)
        if not self.method.isupper():
            force_setattr(self, "method", self.method.upper())
        if self.path is not NO_FIELDS:
            force_setattr(self, "path", freeze_fields("path", self.path))
        if self.query is not NO_FIELDS:
            force_setattr(self, "query", freeze_fields("query", self.query))
        if self.headers is not NO_FIELDS:
            force_setattr(self, "headers", freeze_fields("headers", self.headers))
        if self.overrides is not NO_FIELDS:
            force_setattr(self, "overrides", freeze_fields("overrides", self.overrides))
        if self.cost is not NO_FIELDS:
            force_setattr(self, "cost", freeze_cost(self.cost))
        if self.partition is not None:
            force_setattr(self, "partition", freeze_text("partition=", self.partition))
        if self.principal is not None:
            force_setattr(self, "principal", freeze_principal(self.principal))
        if self.form is not None:
            force_setattr(self, "form", freeze_fields("form", self.form))
        if self.json is not UNSET:
            # As with the other bodies, None means no body. Send null as msgspec.Raw(b"null").
            force_setattr(
                self,
                "json",
                UNSET
                if self.json is None
                else freeze_json(self.json, patch=self.method == "PATCH"),
            )
        if self.body is not None and not isinstance(self.body, bytes | str):
            force_setattr(self, "body", freeze_body(self.body))

    @property
    def route(self) -> str:
        """The template as events and errors report it, with no query and no foreign URL."""
        if self.url is not None:
            return "{link}"
        if type(self.template) is PlainPath:
            return self.template.shown
        route = self.template.partition("?")[0].partition("#")[0]
        return route if route.isprintable() and not ABSOLUTE_URL.match(route) else "{invalid}"
