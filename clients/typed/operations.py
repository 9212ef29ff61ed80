"""One method of a typed client: checked against its profile once, then turned into calls."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_type_hints

import msgspec

from broker.config.checks.headers import owned_headers
from broker.config.overrides import tighten
from broker.config.problems import suggest
from broker.config.schema.profiles import Profile
from broker.facade.sse import EventOptions
from broker.messages.call import OPERATION_NAME, OPERATION_NAME_RULE, Call
from broker.messages.errors import InvalidCallError
from broker.messages.failure import FailureError
from broker.messages.freeze import freeze_fields, freeze_json, plain_text
from broker.messages.vocabulary import Idempotency
from broker.rules.reply.decode import decoder_for
from broker.rules.request.encode_fields import checked_headers
from broker.rules.request.idempotency import key_header, method_kind, resolve_idempotency
from broker.rules.request.plan import total_timeout
from broker.rules.request.routes import Routes, settings_for
from broker.rules.request.urls import TEMPLATE_VARIABLE, build_target

from .declarations import Declared, OperationOptions
from .signatures import Returns, Slot, read_returns, read_slots

_KEYED = Idempotency.IDEMPOTENCY_KEY_REQUIRED
_JOINED = ("query", "headers")
_MOST_SHAPES = 64


class Operation:
    """`problems` says what is wrong with the declaration. With any, it must not be used."""

    def __init__(self, profile: str, label: str, function: Callable[..., Any], declared: Declared):
        self.problems: list[str] = []
        options: dict[str, Any] = dict(declared.options)
        for unknown in options.keys() - (known := OperationOptions.__annotations__):
            self.problems.append(f"unknown option {unknown}; {suggest(unknown, known)}")
            del options[unknown]
        self.name = plain_text(options.pop("name", label.strip("_").lower().replace("_", "-")))
        self.events: EventOptions = options.pop("events", {})
        self._head = profile, self.name, declared.method, declared.template
        self._variables = set(TEMPLATE_VARIABLE.findall(declared.template))
        for option in options.keys() & _JOINED:
            with self._noting():
                options[option] = freeze_fields(option, options.pop(option))
        self._fixed = options

        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())[1:]
        self._signature = signature.replace(parameters=parameters)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self._valid_shapes: set[tuple[object, ...]] = set()
        self.returns: Returns | None = None
        slots = self._read(function)
        self._slots: tuple[Slot, ...] = tuple(slot for slot in slots if slot.option != "once")
        self.once = next((slot for slot in slots if slot.option == "once"), None)

        # An option that is made only of named parameters is one dict. Others may repeat a name.
        mixed = {*options, *(slot.option for slot in self._slots if slot.field is None)}
        self._other_slots: list[Slot] = [slot for slot in self._slots if slot.option in mixed]
        self._named: dict[str, list[tuple[str | None, str]]] = {}
        for parameter, option, field in self._slots:
            if option not in mixed:
                self._named.setdefault(option, []).append((field, parameter))

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call[Any]:
        # Binding is slow, and whether it succeeds depends only on the count and the names.
        if (shape := (len(arguments), *keywords)) not in self._valid_shapes:
            self._signature.bind(*arguments, **keywords)
            if len(self._valid_shapes) < _MOST_SHAPES:
                self._valid_shapes.add(shape)
        given = self._defaults | keywords
        for position, value in enumerate(arguments):
            given[self._positional[position]] = value
        options = self._fixed.copy()
        for option, fields in self._named.items():
            options[option] = {field: given[parameter] for field, parameter in fields}
        for parameter, option, field in self._other_slots:
            value = given[parameter]
            if field is not None:
                options[option] = [*options.get(option, ()), (field, value)]
            elif value is None or value is msgspec.UNSET:
                continue
            elif option in _JOINED or option == "form":
                options[option] = [*options.get(option, ()), *_fields(option, value)]
            else:
                options[option] = value
        if self.once is not None:
            options["once"] = _id_in(given[self.once.parameter], self.once)
        return Call(*self._head, **options)

    def fit(self, profile: Profile) -> None:
        """Try the declaration on the rules that every call will meet."""
        if not OPERATION_NAME.fullmatch(self.name):
            self.problems.append(f"{OPERATION_NAME_RULE}; set name=")
        with self._noting():
            sample = Call(*self._head, path=dict.fromkeys(self._variables, "x"), **self._fixed)
            named = [(s.field, "x") for s in self._slots if s.option == "headers" and s.field]
            checks: list[Callable[[], object]] = [
                lambda: build_target(profile.base_url, sample),
                lambda: checked_headers([*sample.headers, *named], owned_headers(profile)),
                lambda: total_timeout(sample, profile),
                lambda: sample.overrides and tighten(profile, sample.overrides),
                lambda: self._fit_idempotency(sample, profile),
            ]
            for check in checks:
                with self._noting():
                    check()

    def _fit_idempotency(self, sample: Call[object], profile: Profile) -> None:
        kind, stated = method_kind(sample.method, profile), sample.idempotency
        keyed = msgspec.structs.replace(sample, idempotency_key="x")
        resolve_idempotency(keyed, kind)
        automatic = profile.idempotency is not None and profile.idempotency.automatic
        if any(slot.option == "idempotency_key" for slot in self._slots):
            key_header(keyed, profile)
            # Or a key of None would quietly make it an unkeyed call.
            self._fixed["idempotency"] = stated or _KEYED
        elif self.once is not None:
            return  # The id says how it may be repeated, and gives it a key if it needs one.
        elif stated == _KEYED and not automatic:
            self.problems.append("it needs a key parameter, as in key: Annotated[str, Key]")
        elif self.returns and stated is None and kind == "non_idempotent" and not automatic:
            routed = Routes(profile).matching(sample.method, build_target(profile.base_url, sample))
            if settings_for(profile, sample.operation, routed).idempotency is not None:
                return
            self.problems.append(
                f"a {sample.method} must state its idempotency: give it a Key parameter, a Once, "
                "or idempotency=Idempotency.NON_IDEMPOTENT or CONTRACT_IDEMPOTENT"
            )

    def _read(self, function: Callable[..., Any]) -> tuple[Slot, ...]:
        try:
            hints = get_type_hints(function, include_extras=True)
        except Exception as error:
            self.problems.append(f"its annotations cannot be resolved: {error}")
            return ()
        slots = read_slots(self._signature, hints, self._variables, self.problems)
        if "return" not in hints:
            self.problems.append("it has no return type; use None to ignore the reply")
        is_coroutine = inspect.iscoroutinefunction(function)
        self.returns = returns = read_returns(hints.get("return"), is_coroutine)
        self._fixed["returns"] = returns.type
        try:
            decoder_for(returns.type)
        except FailureError:
            self.problems.append("its return type is not one that a reply can be decoded to")
        if is_coroutine and returns.shape in ("stream", "events"):
            self.problems.append("a stream is entered, not awaited; declare it with a plain def")
        if returns.shape in ("stream", "events") and any(slot.option == "once" for slot in slots):
            self.problems.append("Once keeps the reply for later submissions, so it cannot stream")
        if self._fixed.get("raise_for_status") is False and returns.shape in ("body", "events"):
            self.problems.append("raise_for_status=False needs a Result, to show the status")
        if self.events and returns.shape != "events":
            self.problems.append("events= is for a method that returns Events or BlockingEvents")
        for unknown in self.events.keys() - (known := EventOptions.__annotations__):
            self.problems.append(f"events= has no {unknown}; {suggest(unknown, known)}")
        if self.events.get("reconnect") and self._head[2] != "GET":
            self.problems.append("only a GET can reconnect; anything else would execute again")
        return slots

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except FailureError as fault:
            self.problems.append(fault.failure.detail)
        except InvalidCallError as error:
            self.problems.append(str(error))


def _id_in(value: object, slot: Slot) -> object:
    path = slot.field.split(".") if slot.field else []
    for name in path:
        value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
    if value is None or value is msgspec.UNSET:  # Or the write would quietly go unprotected.
        where = ".".join([slot.parameter, *path])
        raise InvalidCallError.unsent(f"{where} is marked as the Once id, but has no value")
    return value


def _fields(option: str, value: object) -> tuple[tuple[str, Any], ...]:
    if not isinstance(value, Mapping | list | tuple):
        # Through JSON, so that a model has the same names and omissions in a form as in a body.
        value = msgspec.json.decode(freeze_json(value, patch=False))
    return freeze_fields(option, value)
