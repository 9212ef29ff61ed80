"""A short way in: HTTP verbs on one profile. Each builds a `Call`, and does nothing else."""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar, Unpack, overload

from msgspec.structs import replace

from broker.config.loading import configuration_for
from broker.config.problems import suggest
from broker.config.schema.profiles import Profile, Settings
from broker.config.schema.values import BaseUrl
from broker.facade.broker import Broker
from broker.facade.caller import Caller
from broker.facade.environment import BrokerOptions
from broker.facade.sse import EventStream
from broker.facade.streams import StreamResponse
from broker.messages.call import ABSOLUTE_URL, Call, CallOptions, PlainPath
from broker.messages.errors import ConfigurationError, InvalidCallError
from broker.messages.failure import FailureError
from broker.messages.freeze import plain_text
from broker.messages.result import Result
from broker.rules.request.routes import Routes
from broker.rules.request.urls import build_target
from broker.rules.retry.circuit import UNNAMED

from .blocking.broker import BlockingBroker, BlockingCaller
from .blocking.views import BlockingEventStream, BlockingStreamResponse

T = TypeVar("T")
C = TypeVar("C", Caller, BlockingCaller)

_OTHER_LIBRARIES = {
    "params": "query=",
    "data": "form= or body=",
    "content": "body=",
    "files": "body=Multipart(...)",
    "auth": "the client's auth=",
    "cookies": "the client's cookies=True",
    "follow_redirects": "the client's redirect={'max_hops': 5}",
    "allow_redirects": "the client's redirect={'max_hops': 5}",
}


class VerbOptions(CallOptions, total=False):
    operation: str
    """By default, that of the route which matches, or else "request"."""


class _Verb(Protocol):
    @overload
    def __call__(
        self, template: str = "", /, **options: Unpack[VerbOptions]
    ) -> Coroutine[Any, Any, Result[bytes]]: ...
    @overload
    def __call__(
        self, template: str = "", /, *, returns: type[T], **options: Unpack[VerbOptions]
    ) -> Coroutine[Any, Any, Result[T]]: ...
    @overload
    def __call__(
        self, template: str = "", /, *, returns: object, **options: Unpack[VerbOptions]
    ) -> Coroutine[Any, Any, Result[Any]]: ...


class _BlockingVerb(Protocol):
    @overload
    def __call__(self, template: str = "", /, **options: Unpack[VerbOptions]) -> Result[bytes]: ...
    @overload
    def __call__(
        self, template: str = "", /, *, returns: type[T], **options: Unpack[VerbOptions]
    ) -> Result[T]: ...
    @overload
    def __call__(
        self, template: str = "", /, *, returns: object, **options: Unpack[VerbOptions]
    ) -> Result[Any]: ...


class _Client(Generic[C]):
    broker: C
    """For what takes a broker and a call, such as `paginate` and `submit_many`."""
    profile: str

    def _use(self, broker: C, profile: str) -> None:
        profiles = broker._settings().profiles
        if profile not in profiles:
            problem = f"there is no profile {profile!r}; {suggest(str(profile), profiles)}"
            raise ConfigurationError.unsent(problem)
        self.broker, self.profile = broker, profile
        self._loaded: Settings | None = None
        self._routing: tuple[Routes, BaseUrl] | None = None

    def _make_broker(self, make: Callable[..., C], base_url: str, settings: dict[str, Any]) -> C:
        parts = {key: settings.pop(key) for key in BrokerOptions.__annotations__ if key in settings}
        name, configuration = configuration_for(base_url, settings)
        self._use(make(configuration, **parts), name)
        return self.broker

    def call(self, method: str, template: str = "", /, **options: Any) -> Call[Any]:
        """The call that a verb would submit."""
        return self._call(method, template, options)

    def _call(self, method: str, template: str, options: dict[str, Any]) -> Call[Any]:
        if not isinstance(template, str):
            raise InvalidCallError.unsent("expected a path, as text")
        # People write ids into f-strings, so only a real template is fit for logs and labels.
        if not options.get("path"):
            if template[:1] != "/" and ABSOLUTE_URL.match(template) and "url" not in options:
                options["url"], template = template, ""
            else:
                template = PlainPath(plain_text(template))
        operation = options.pop("operation", None)
        try:
            call: Call[Any] = Call(self.profile, operation or UNNAMED, method, template, **options)
        except TypeError:
            for name in options.keys() & _OTHER_LIBRARIES.keys():
                raise TypeError(f"there is no {name}=; use {_OTHER_LIBRARIES[name]}") from None
            raise
        if (settings := self.broker._settings()) is not self._loaded:  # As after a reload.
            self._routing, self._loaded = _routing(settings.profiles.get(self.profile)), settings
        if self._routing is None or (found := _route_of(call, *self._routing)) is None:
            return call
        if isinstance(template, PlainPath):
            template.shown = found[1]
        return call if operation else replace(call, operation=found[0])

    def __repr__(self) -> str:
        return f"{type(self).__name__}(profile={self.profile!r})"


def _routing(profile: Profile | None) -> tuple[Routes, BaseUrl] | None:
    if profile is None or not (routes := Routes(profile)):
        return None
    return routes, profile.base_url


def _route_of(call: Call[Any], routes: Routes, base: BaseUrl) -> tuple[str, str] | None:
    """By the path as it is sent, since a `once=` id holds only within one operation."""
    try:
        return routes.first(call.method, build_target(base, call))
    except (FailureError, UnicodeError):  # Submitting it will say what is wrong.
        return None


class Client(_Client[Caller]):
    """Calls one upstream. The keywords are a profile's keys, and `Broker`'s own."""

    _own_broker: Broker | None = None

    def __init__(self, base_url: str, **settings: Any) -> None:
        broker = self._make_broker(Broker.from_dict, base_url, settings)
        assert isinstance(broker, Broker)
        self._own_broker = broker

    @classmethod
    def of(cls, broker: Caller | BlockingCaller, profile: str) -> Self:
        """On a configured profile of either kind of broker. Closing it leaves the broker open."""
        if isinstance(broker, BlockingCaller):
            broker = broker.aio
        if not isinstance(broker, Caller):
            raise TypeError("Client.of needs a Broker or a BlockingBroker")
        client = cls.__new__(cls)
        client._use(broker, profile)
        return client

    def request(self, method: str, template: str = "", /, **options: Any) -> Awaitable[Result[Any]]:
        return self.broker.submit(self._call(method, template, options))

    if TYPE_CHECKING:
        get: _Verb
        post: _Verb
        put: _Verb
        patch: _Verb
        delete: _Verb
        head: _Verb
        options: _Verb

    def stream(
        self, method: str, template: str = "", /, **options: Unpack[VerbOptions]
    ) -> AbstractAsyncContextManager[StreamResponse]:
        return self.broker.stream(self.call(method, template, **options))

    def sse(
        self, method: str, template: str = "", /, **options: Any
    ) -> AbstractAsyncContextManager[EventStream[Any]]:
        return self.broker.sse(self.call(method, template, **options))

    async def close(self) -> None:
        if self._own_broker is not None:
            await self._own_broker.close()

    async def __aenter__(self) -> Self:
        if self._own_broker is not None:
            await self._own_broker.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class BlockingClient(_Client[BlockingCaller]):
    """The same, for code that has no event loop."""

    _own_broker: BlockingBroker | None = None

    def __init__(self, base_url: str, **settings: Any) -> None:
        broker = self._make_broker(BlockingBroker.from_dict, base_url, settings)
        assert isinstance(broker, BlockingBroker)
        self._own_broker = broker

    @classmethod
    def of(cls, broker: BlockingCaller, profile: str) -> Self:
        """On a configured profile. Closing it leaves the broker open."""
        if not isinstance(broker, BlockingCaller):
            raise TypeError("BlockingClient needs a BlockingBroker; for a Broker use Client")
        client = cls.__new__(cls)
        client._use(broker, profile)
        return client

    def request(self, method: str, template: str = "", /, **options: Any) -> Result[Any]:
        return self.broker.submit(self._call(method, template, options))

    if TYPE_CHECKING:
        get: _BlockingVerb
        post: _BlockingVerb
        put: _BlockingVerb
        patch: _BlockingVerb
        delete: _BlockingVerb
        head: _BlockingVerb
        options: _BlockingVerb

    def stream(
        self, method: str, template: str = "", /, **options: Unpack[VerbOptions]
    ) -> AbstractContextManager[BlockingStreamResponse]:
        return self.broker.stream(self.call(method, template, **options))

    def sse(
        self, method: str, template: str = "", /, **options: Any
    ) -> AbstractContextManager[BlockingEventStream[Any]]:
        return self.broker.sse(self.call(method, template, **options))

    def close(self) -> None:
        if self._own_broker is not None:
            self._own_broker.close()

    def __enter__(self) -> Self:
        if self._own_broker is not None:
            self._own_broker.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _verb(method: str) -> Callable[..., Any]:
    def send(self: Client | BlockingClient, template: str = "", /, **options: Any) -> Any:
        return self.broker.submit(self._call(method, template, options))

    send.__name__, send.__doc__ = method.lower(), f"Submit a {method}. It takes `Call`'s keywords."
    return send


for _method in ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"):
    setattr(_Client, _method.lower(), _verb(_method))
