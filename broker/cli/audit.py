"""`broker audit`: follow the stream; list, show, look up and resolve the writes in doubt."""

import asyncio
import json
import re
import sys
from collections.abc import Callable, Coroutine, Iterator
from datetime import UTC, datetime
from functools import wraps
from math import ceil, inf
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from typer import Argument, Option

from broker import Broker, StoreUnavailableError
from broker.audit import (
    AuditedCall,
    AuditLog,
    Doubt,
    Ended,
    History,
    Intent,
    LookedUp,
    LookupResult,
    Lost,
    Record,
    Resolved,
)
from broker.audit.envelope import Payload
from broker.audit.reader import START
from broker.cli.common import (
    DEFAULT_CONFIG,
    CommandError,
    ConfigFile,
    Exit,
    Screen,
    UsageError,
    stop_background_lookups,
)
from broker.config.loading import find_file, read_document
from broker.config.problems import SECTIONS, suggest

audit = typer.Typer(help="Read the audit of writes, and resolve doubts.", no_args_is_help=True)

AsJson = Annotated[bool, Option("--json", help="One JSON object a line.")]
OfProfile = Annotated[str | None, Option(metavar="NAME", help="Only writes of this profile.")]
OfOperation = Annotated[str | None, Option(metavar="NAME", help="Only writes of this operation.")]
OnceFile = Annotated[
    Path | None, Option(metavar="FILE", help="A SQLite ledger, in place of a configuration.")
]
Executed = Annotated[
    bool, Option("--executed/--not-executed", help="What the upstream's records say.")
]
Note = Annotated[
    str | None, Option(metavar="TEXT", help="Kept in the stream and the id's history.")
]

_RETRY_AFTER = 0.5
_PLAIN = re.compile(r"[\w.:-]+")
_NOT_IN_DOUBT = "is not in doubt; if you resolved it the wrong way, use `broker audit correct`"
_ANSWERED = (LookupResult.EXECUTED, LookupResult.NOT_EXECUTED)
_EXPLANATIONS = {
    LookupResult.EXECUTED: "it is done, and will not be sent again",
    LookupResult.NOT_EXECUTED: "its next submission sends it",
    LookupResult.NOT_SETTLED: "it is absent so far, but may yet appear",
    LookupResult.NO_LOOKUP: "it needs once= and a lookup table; a function runs only from code",
    LookupResult.NEEDS_SUBMITTER: "its look-up needs parts of the call; submit that again",
    LookupResult.FAILED: "the look-up failed, or its answer proves nothing",
    LookupResult.RESUBMITTED: "a submission has taken it meanwhile",
}


class _Feed(Screen):
    def on_broken_pipe(self) -> None:
        # The reader has all it wants, as with `| head`, so stop following.
        super().on_broken_pipe()
        sys.exit(Exit.SUCCESS)


def _command(work: Callable[..., Coroutine[Any, Any, Exit]]) -> Callable[..., None]:
    """Registers a coroutine as a command that exits with the code that it returns."""

    @audit.command()
    @wraps(work)
    def run(**options: object) -> None:
        try:
            code = asyncio.run(work(**options))
        except StoreUnavailableError as error:
            raise CommandError(str(error)) from None
        except KeyboardInterrupt:
            code = Exit.INTERRUPTED
        raise typer.Exit(code)

    return run


@_command
async def tail(
    config: ConfigFile = DEFAULT_CONFIG,
    lines: Annotated[
        int, Option("--lines", "-n", min=0, max=10_000, help="Start with this many entries.")
    ] = 10,
    after: Annotated[
        str | None, Option(metavar="POSITION", help="Resume here instead; 0-0 is the start.")
    ] = None,
    follow: Annotated[bool, Option(help="Wait for new entries.")] = True,
    as_json: AsJson = False,
) -> Exit:
    """Print the newest entries, and follow the stream."""
    screen = _Feed()

    def say(records: list[Record]) -> None:
        for record in records:
            fields = {"position": record.position, "entry": record.entry}
            screen.say(_json(fields) if as_json else _record_line(record))

    async with AuditLog.from_file(config) as log:
        if after is None:
            records = await log.latest(max(lines, 1))
            say(records if lines else [])
        else:
            try:
                records = await log.read(after=after)
            except ValueError as error:
                raise UsageError(f"--after: {error}") from None
            say(records)
        position = records[-1].position if records else after or START
        while records := await (_next(log, position) if follow else log.read(after=position)):
            say(records)
            position = records[-1].position
        return Exit.SUCCESS


async def _next(log: AuditLog, position: str) -> list[Record]:
    """Wait for new entries, retrying through an outage. The `broker` logger reports that."""
    while True:
        try:
            return await log.read(after=position, wait=inf)
        except StoreUnavailableError as error:
            if error.code == "STORE_INCOMPATIBLE":
                raise
            await asyncio.sleep(_RETRY_AFTER)


@_command
async def unknown(
    config: ConfigFile = DEFAULT_CONFIG,
    once_file: OnceFile = None,
    profile: OfProfile = None,
    reference: Annotated[
        str | None, Option(metavar="LABEL", help="Only writes with this reference.")
    ] = None,
    as_json: AsJson = False,
) -> Exit:
    """List the writes in doubt, oldest first. Exits with 3 if there are any."""
    if once_file is None:
        _check_profile(config, profile)
    async with _open(config, once_file) as log:
        doubts, screen = await log.unknown(profile=profile, reference=reference), Screen()
        for doubt in doubts:
            screen.say(_json(doubt) if as_json else _doubt_line(doubt))
        Screen(stderr=True).say(f"Writes in doubt: {len(doubts)}")
        return Exit.OUTCOME_UNKNOWN if doubts else Exit.SUCCESS


@_command
async def show(
    once: Annotated[str, Argument(metavar="ID", help="The id that was given as once=.")],
    config: ConfigFile = DEFAULT_CONFIG,
    once_file: OnceFile = None,
    profile: OfProfile = None,
    operation: OfOperation = None,
    as_json: AsJson = False,
) -> Exit:
    """Show the history of a write with once=."""
    async with _open(config, once_file) as log:
        writes, screen = await log.history(once, profile=profile, operation=operation), Screen()
    if not writes:
        raise CommandError(
            f"the ledger has no write with the id {once!r}; "
            "a finished one is found by its once= id, not its call's, and only for once.keep"
        )
    for write in writes:
        for line in [_json(write)] if as_json else _history_lines(write):
            screen.say(line)
    return Exit.SUCCESS


@_command
async def lookup(
    ids: Annotated[
        list[str] | None, Argument(metavar="[ID]...", help="Call ids or once= ids. Default: all.")
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    profile: OfProfile = None,
    operation: OfOperation = None,
    as_json: AsJson = False,
) -> Exit:
    """Ask the upstreams about writes in doubt. Exits with 3 if any is left in doubt."""
    _check_profile(config, profile)
    broker, screen = Broker.from_file(config), Screen()
    async with AuditLog(broker._settings()) as log:
        stop_background_lookups(broker)
        async with broker:
            results = await log.look_up(broker, *ids or (), profile=profile, operation=operation)
    for each in results:
        screen.say(_json(each) if as_json else _lookup_line(each))
    found = {name for each in results for name in (each.doubt.call.id, each.doubt.once)}
    if missing := [name for name in ids or () if name not in found]:
        Screen(stderr=True).say(f"error: not in doubt: {', '.join(map(repr, missing))}", "red")
    left = sum(each.result not in _ANSWERED for each in results)
    Screen(stderr=True).say(f"Resolved: {len(results) - left}. Still in doubt: {left}")
    return Exit.OUTCOME_UNKNOWN if left else Exit.FAILURE if missing else Exit.SUCCESS


@_command
async def resolve(
    ids: Annotated[list[str], Argument(metavar="ID...", help="Call ids or once= ids.")],
    executed: Executed,
    note: Note = None,
    config: ConfigFile = DEFAULT_CONFIG,
    once_file: OnceFile = None,
    profile: OfProfile = None,
    operation: OfOperation = None,
) -> Exit:
    """Record what became of writes in doubt, and take them off the list."""
    async with _open(config, once_file) as log:
        code = Exit.SUCCESS
        for name in ids:
            try:
                is_resolved = await log.resolve(
                    name, executed=executed, note=note, profile=profile, operation=operation
                )
                problem = None if is_resolved else f"{name!r} {_NOT_IN_DOUBT}"
            except ValueError as error:
                problem = f"{name!r}: {error}"
            if problem is None:
                Screen().say(f"{name if _PLAIN.fullmatch(name) else repr(name)} is resolved")
            else:
                Screen(stderr=True).say(f"error: {problem}", "red")
                code = Exit.FAILURE
        return code


@_command
async def correct(
    once: Annotated[str, Argument(metavar="ID", help="A once= id.")],
    executed: Executed,
    note: Note = None,
    config: ConfigFile = DEFAULT_CONFIG,
    once_file: OnceFile = None,
    profile: OfProfile = None,
    operation: OfOperation = None,
    call_id: Annotated[
        str | None, Option(metavar="ID", help="Only the write of this call, as `show` lists it.")
    ] = None,
) -> Exit:
    """Reverse a mistaken `resolve`."""
    async with _open(config, once_file) as log:
        try:
            call = await log.correct(
                once,
                executed=executed,
                note=note,
                profile=profile,
                operation=operation,
                call_id=call_id,
            )
        except ValueError as error:
            Screen(stderr=True).say(f"error: {once!r}: {error}", "red")
            return Exit.FAILURE
    Screen().say(f"{_call(call)}{_once(once)}  is now {'executed' if executed else 'not executed'}")
    return Exit.SUCCESS


def _open(config: Path, once_file: Path | None) -> AuditLog:
    if once_file is None:
        return AuditLog.from_file(config)
    if config != DEFAULT_CONFIG:
        raise UsageError("give only one of --config and --once-file")
    return AuditLog.from_dict({"once": {"file": str(once_file)}})


def _check_profile(config: Path, profile: str | None) -> None:
    """A misspelt name must not pass for "no doubts". But a removed profile may still have some."""
    if profile is None:
        return
    document = read_document(config := find_file(config))
    tables = [document.get(section) for section in SECTIONS]
    names = [name for table in tables if isinstance(table, dict) for name in table]
    if names and profile not in names:
        note = f"warning: {config} has no such profile; {suggest(profile, names)}"
        Screen(stderr=True).say(note, "yellow")


def _json(value: object) -> str:
    # In ASCII, so that it is both valid JSON and harmless to a terminal.
    return json.dumps(msgspec.to_builtins(value)).replace("\x7f", "\\u007f")


def _record_line(record: Record) -> str:
    if (entry := record.entry) is None:
        return f"{record.position}  an entry that this version cannot read"
    call = "" if entry.call is None else f"{_call(entry.call)}  "
    return f"{record.position}  {_time(entry.at)}  {call}{_payload(entry.payload)}"


def _doubt_line(doubt: Doubt) -> str:
    return f"{_time(doubt.at)}  {_call(doubt.call)}  {doubt.reason}{_once(doubt.once)}"


def _lookup_line(each: LookedUp) -> str:
    doubt, why = each.doubt, _EXPLANATIONS[each.result]
    wait = "" if each.settles_in is None else f"; ask again in {ceil(each.settles_in)}s"
    return f"{_call(doubt.call)}{_once(doubt.once)}  {each.result}: {why}{wait}"


def _history_lines(write: History) -> Iterator[str]:
    yield f"{_call(write.call)}{_once(write.once)}  {write.state}"
    for change in write.changes:
        note = f"  {change.note!r}" if change.note else ""
        yield f"  {_time(change.at)}  {change.state:<7}  {change.call_id}{note}"


def _once(once: str | None) -> str:
    return "" if once is None else f"  once={once!r}"


def _time(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def _call(call: AuditedCall) -> str:
    # A user's text is quoted, here and in a note, so that it cannot pass for another line.
    reference = "-" if call.reference is None else repr(call.reference)
    return f"{call.id}  {call.profile} {call.operation} {call.method}  {reference}"


def _payload(payload: Payload) -> str:
    match payload:
        case Intent():
            return f"intent, attempt {payload.attempt}"
        case Ended():
            facts = (payload.status, payload.error_code, payload.cancelled and "cancelled")
            return ", ".join([f"ended {payload.outcome}", *(str(fact) for fact in facts if fact)])
        case Resolved():
            note = f": {payload.note!r}" if payload.note else ""
            return f"resolved as {'executed' if payload.executed else 'not executed'}{note}"
        case Lost():
            return f"entries lost: {payload.count}"
