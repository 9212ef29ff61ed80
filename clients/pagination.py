"""Follows a list from page to page. It ends at the last page or raises; it never just stops."""

import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, ClassVar, TypeVar, overload

import msgspec
from msgspec.structs import replace

from broker.facade.caller import Caller
from broker.messages.call import Call
from broker.messages.errors import BrokerError, InvalidCallError
from broker.messages.freeze import NO_FIELDS, Fields, plain_text
from broker.messages.result import Result
from broker.rules.reply.problem_details import field_at
from broker.rules.request.urls import resolve_link

from .blocking.broker import BlockingCaller
from .blocking.inline import InlineIterator
from .follow_up import (
    CONDITIONAL_HEADERS,
    as_bytes,
    check_arguments,
    decoded,
    error_after,
    json_of,
    submit,
    url_of,
    without_headers,
)

_TARGET = re.compile(r"[\s,]*+<([^>]*+)>")
_PARAMETER = re.compile(r'\s*+;\s*+([^\s=;,]*+)\s*+(?:=\s*+(?:"((?:[^"\\]|\\.)*+)"|([^;,"]*+)))?')


def next_link(headers: Iterable[str], base: str) -> str | None:
    """Raises `ValueError` for a header that cannot be read, since it may hide a next page."""
    for header in headers:
        at, end = 0, len(header.rstrip(" \t,"))
        while at < end:
            if (target := _TARGET.match(header, at)) is None:
                raise ValueError
            at, parameters = target.end(), dict[str, str]()
            while parameter := _PARAMETER.match(header, at):
                at = parameter.end()
                parameters.setdefault(parameter[1].lower(), parameter[2] or parameter[3] or "")
            # With an anchor, it is the next of something else.
            if "next" in parameters.get("rel", "").lower().split() and not parameters.get("anchor"):
                return resolve_link(base, target[1].partition("#")[0].strip() or base)
    return None


T = TypeVar("T")
Cursor = Callable[[Result[T]], str | int | None]

_LONGEST_PATH = 32


class PaginationError(BrokerError):
    """There may be more pages, but following them stopped. `code` says why."""

    code = "PAGINATION_LIMIT"
    pages: int = 0
    next_call: Call[Any] | None = None
    """At the page cap, the call to go on with."""
    page: Result[Any] | None = None
    """The page that was not yielded, as it seems to repeat an earlier one."""

    _portable: ClassVar[Mapping[str, Any]] = {**BrokerError._portable, "pages": int}
    _holds_calls = ("next_call", "page")


# fmt: off
@overload
def paginate(caller: Caller, call: Call[T], *, cursor: Cursor[T] | str | None = None,
             parameter: str = "cursor", more: str | None = None,
             max_pages: int = 1000) -> AsyncIterator[Result[T]]: ...
@overload
def paginate(caller: BlockingCaller, call: Call[T], *, cursor: Cursor[T] | str | None = None,
             parameter: str = "cursor", more: str | None = None,
             max_pages: int = 1000) -> Iterator[Result[T]]: ...
# fmt: on
def paginate(
    caller: Caller | BlockingCaller,
    call: Call[T],
    *,
    cursor: Cursor[T] | str | None = None,
    parameter: str = "cursor",
    more: str | None = None,
    max_pages: int = 1000,
) -> AsyncIterator[Result[T]] | Iterator[Result[T]]:
    """Each page, fetched when it is asked for: by `Link` header, or by what `cursor` finds.

    `cursor` is a dotted path into the reply's JSON, or a function of the page. With a path, `more`
    may be that of a flag that is false on the last page. A cursor is sent as `parameter`: a dotted
    path into the call's JSON body if it has one, else a name in the query.
    """
    check_arguments(caller, call)
    if type(max_pages) is not int or max_pages < 1:
        raise InvalidCallError.unsent("max_pages= is a whole number, at least 1")
    if call.idempotency_key is not None:
        raise InvalidCallError.unsent(
            "pages cannot share an idempotency key: each would be the first"
        )
    if call.once is not None:
        raise InvalidCallError.unsent("once= names one write, so pages cannot share it")
    if more is not None and not (isinstance(cursor, str) and _is_path(more)):
        raise InvalidCallError.unsent("more= is a dotted path, and needs cursor= to be one too")
    if cursor is not None:
        if not (callable(cursor) or _is_path(cursor)) or not _is_path(parameter):
            raise InvalidCallError.unsent(
                'cursor= is a function or a path, as in "meta.next"; parameter= is a name or a path'
            )
        _with_cursor(call, parameter, "")  # Refused now, and not after the first page.
    first = replace(call, raise_for_status=True)
    pages = _Pages(caller, first, cursor, parameter, more, max_pages)
    return pages if isinstance(caller, Caller) else InlineIterator(pages)


def _is_path(path: object) -> bool:
    return isinstance(path, str) and all(path.split(".")) and path.count(".") < _LONGEST_PATH


def _value_at(document: object, path: str) -> object:
    """The step -1 is a list's last item, whose id is the cursor in APIs such as Stripe's."""
    for step in path.split("."):
        if step == "-1" and isinstance(document, list):
            document = document[-1] if document else None
        else:
            document = field_at(document, step)
    return document


def _why_no_page(reply: Result[bytes], document: object, path: str) -> str | None:
    """Some failures come with a 200, as GraphQL's do. Like an error status, they are no page."""
    if reply.status in (204, 304):
        return None
    if not isinstance(document, dict | list):
        return "the page is not a JSON object or list"
    holder = _value_at(document, path.rpartition(".")[0]) if "." in path else document
    if holder is None and field_at(document, "errors"):
        return "the page has errors in place of a cursor"
    return None


def _with_cursor(call: Call[T], name: str, cursor: str | int) -> Call[T]:
    if call.json is not msgspec.UNSET:
        return replace(call, json=_placed(call.json, name, cursor))
    if call.url is not None:
        raise InvalidCallError.unsent(
            "url= is sent as it is, so it takes no cursor; use a template"
        )
    others = (pair for pair in call.query if pair[0] != name)
    return replace(call, query=Fields((*others, (plain_text(name), cursor))))


def _placed(document: msgspec.Raw, path: str, cursor: str | int) -> msgspec.Raw:
    """The other values stay undecoded, so that no number loses a digit."""
    try:
        fields = msgspec.json.decode(document, type=dict[str, msgspec.Raw] | None) or {}
    except msgspec.DecodeError:
        raise InvalidCallError.unsent(
            "a cursor can go only into a JSON body that is an object, and into objects within it"
        ) from None
    name, _, rest = (path, "", "") if path in fields else path.partition(".")
    value = _placed(fields.get(name, msgspec.Raw(b"null")), rest, cursor) if rest else cursor
    return msgspec.Raw(msgspec.json.encode({**fields, name: value}))


def _digest(content: object) -> bytes:
    data = content if isinstance(content, bytes) else ascii(content).encode()
    return blake2b(data, digest_size=16).digest()


@dataclass(eq=False, repr=False)
class _Pages(AsyncIterator[Result[T]]):
    _caller: Caller | BlockingCaller
    _call: Call[T]
    _cursor: Cursor[T] | str | None
    _parameter: str
    _more: str | None
    _max_pages: int
    _page: Result[T] | None = None
    _document: object = None
    """The page's JSON, if the cursor is a path. `returns=` may leave that field out."""
    _count: int = 0
    _seen: dict[bytes, int] = field(default_factory=dict)
    """The calls that were made, with their places in the list."""
    _bodies: set[bytes] = field(default_factory=set)

    async def __anext__(self) -> Result[T]:
        # Nothing moves until a page has arrived, so asking again after an error resumes.
        call = self._call if self._page is None else self._follow(self._page)
        if isinstance(self._cursor, str):
            raw = await submit(self._caller, as_bytes(self._caller, call))
            document, body = json_of(raw), _digest(raw.body)
            if (problem := _why_no_page(raw, document, self._cursor)) is not None:
                raise self._stopped(raw, "PAGINATION_CURSOR_INVALID", problem, body=raw.body)
            page = decoded(call, raw)
        else:
            page = await submit(self._caller, call)
            document, body = None, _digest(page.body)
        if self._count and self._is_repeat(call, page, document, body in self._bodies):
            detail = "the upstream sent a page again, one that was read; check parameter="
            raise self._stopped(page, "PAGINATION_LOOP", detail, page=page)
        self._call, self._page, self._document = call, page, document
        self._seen[self._identity(call)] = self._count
        self._count += 1
        self._bodies.add(body)
        return page

    def _is_repeat(self, call: Call[T], page: Result[T], document: object, is_alike: bool) -> bool:
        """Whether it leads where an earlier page led, and is that page again.

        A timestamp can make a repeat's body differ, so a second page that leads to itself counts
        too. The application's function may depend on its having seen the page, so that is asked
        early only about a body that was seen.
        """
        if not is_alike and (self._count > 1 or callable(self._cursor)):
            return False
        try:
            following = self._next(call, page, document)
        except PaginationError:  # It is raised when the next page is asked for.
            return False
        if following is None:
            return False
        identity = self._identity(following)
        was_led_to = self._seen.get(identity, 0) > 0  # No page has led to the first.
        return identity == self._identity(call) or (is_alike and was_led_to)

    def _follow(self, page: Result[T]) -> Call[T]:
        if (call := self._next(self._call, page, self._document)) is None:
            raise StopAsyncIteration
        # They describe the first page. A 304 or a 412 for a later one would end the list early.
        call = without_headers(call, CONDITIONAL_HEADERS)
        if self._identity(call) in self._seen:
            raise self._stopped(page, "PAGINATION_LOOP", "the next page is one that was read")
        if self._count >= self._max_pages:
            detail = f"there are more pages than max_pages ({self._max_pages})"
            raise self._stopped(page, "PAGINATION_LIMIT", detail, next_call=call)
        return call

    def _next(self, call: Call[T], page: Result[T], document: object) -> Call[T] | None:
        if self._cursor is None:
            return self._by_link(call, page)
        if page.status == 304:  # The caller's copy is good, and there is no body to read.
            return None
        if isinstance(self._cursor, str):
            cursor = self._cursor_in(page, document, self._cursor)
        else:
            cursor = self._cursor(page)
        if cursor is None or cursor == "":
            return None
        if isinstance(cursor, bool) or not isinstance(cursor, str | int):
            raise InvalidCallError.unsent(
                "cursor= must give text, a whole number, or None at the end"
            )
        return _with_cursor(call, self._parameter, cursor)

    def _by_link(self, call: Call[T], page: Result[T]) -> Call[T] | None:
        try:
            link = next_link(page.headers.get_all("Link"), url_of(self._caller, call, page))
        except ValueError:
            pass  # Its message may quote the link.
        else:
            if link is None:
                return None
            return replace(call, url=link, template="", path=NO_FIELDS, query=NO_FIELDS)
        raise self._stopped(page, "PAGINATION_LINK_INVALID", "the Link header cannot be read")

    def _cursor_in(self, page: Result[T], document: object, path: str) -> str | int | None:
        cursor = _value_at(document, path)
        is_absent = cursor is None or cursor == ""
        more = not is_absent if self._more is None else _value_at(document, self._more)
        if page.status == 204:
            return None
        if not isinstance(more, bool):
            problem = "the page has neither true nor false at more="
        elif not more:
            return None
        elif is_absent or isinstance(cursor, bool) or not isinstance(cursor, str | int):
            problem = "the page has no text or whole number at cursor="
        else:
            return cursor
        raise self._stopped(page, "PAGINATION_CURSOR_INVALID", problem)

    def _identity(self, call: Call[T]) -> bytes:
        if self._cursor is None:
            return _digest(url_of(self._caller, call))
        body = b"" if call.json is msgspec.UNSET else bytes(call.json)
        return _digest((sorted(map(repr, call.query)), body))

    def _stopped(
        self, last: Result[Any], code: str, detail: str, **facts: object
    ) -> PaginationError:
        return error_after(
            PaginationError, self._call, last, detail, code=code, pages=self._count, **facts
        )
