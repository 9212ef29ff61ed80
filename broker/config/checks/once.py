"""Start-up checks of `[once]` and of look-ups."""

from broker.config.checks.auth import short_keys
from broker.config.schema.once import Lookup, OnceSettings
from broker.config.schema.operations import ROUTE_VARIABLE
from broker.config.schema.values import FIELD_PATH, FIELD_PATH_RULE, Findings, has_dot_segment
from broker.messages.call import ABSOLUTE_URL

# Each says that the look-up was not answered, so none can say that a record is missing.
_NO_ANSWER = frozenset({401, 403, 407, 408, 421, 425, 429})


def check_once(once: OnceSettings, *, has_store: bool) -> Findings:
    for problem in short_keys(once.encryption_keys):
        yield ("encryption_keys",), problem
    if once.file is None and not has_store:
        yield ("file",), 'is required without a [store]; add file = "once.db"'
    elif once.file is not None and has_store:
        yield ("file",), "would give each host its own ledger; remove it, as the [store] has one"
    elif once.file is not None and not once.file.parent.is_dir():
        yield ("file",), f"its folder does not exist; create {once.file.parent}"
    elif once.file is not None and once.file.is_dir():
        yield ("file",), 'is a folder; name a file, such as "once.db"'


def check_lookup(lookup: Lookup) -> Findings:
    if lookup.template is None:
        if lookup.query or lookup.list or lookup.field or lookup.missing_status or lookup.ignore:
            yield ("template",), "is required; add it, or keep only `settle` and pass a function"
        return
    literal = ROUTE_VARIABLE.sub("x", lookup.template)
    if ABSOLUTE_URL.match(literal) or has_dot_segment(literal) or set(literal) & set("{}#"):
        yield ("template",), 'expected a path under base_url, such as "/charges/{once}"'
    if not any("{once}" in str(text) for text in (lookup.template, *lookup.query.values())):
        yield ("query",), 'does not ask for the id; add, say, query = { reference = "{once}" }'
    if lookup.field is None:
        yield ("field",), "is required; name the field of a record that holds the id"
    for path in lookup.ignore or ():
        if not FIELD_PATH.fullmatch(path):
            yield ("ignore", path), FIELD_PATH_RULE
    if not _NO_ANSWER.isdisjoint(lookup.missing_status):
        yield ("missing_status",), "401, 403, 407, 408, 421, 425 and 429 say nothing about a record"
