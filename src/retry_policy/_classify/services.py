"""Databases, caches, brokers, mail and SSH. An operation that is cut off is a write, unless it is seen to read."""

import re
from collections.abc import Sequence
from typing import Any

from . import probe
from .family import Family, Frames, functions
from .request import Request
from .verdict import LOST, NOT_APPLIED


class Service(Family):
    """The names are those of the client's own functions, which the traceback shows."""

    is_service = True
    connecting: frozenset[str] = frozenset({"connect"})  # a failure in these comes before anything is sent
    reading: frozenset[str] = frozenset()
    after_a_write: frozenset[str] = frozenset()  # these read back what has just been committed

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        request.to_a_service = request.ignores_our_key = True
        frames = [(family, frame) for family, frame in frames if family.is_service]
        if not self.after_a_write.isdisjoint(functions(frames)):
            request.known_effect, request.write_if_cut_off = LOST, True
        elif not self.connecting.isdisjoint(functions(frames)):
            request.known_effect = NOT_APPLIED
        else:
            request.write_if_cut_off = not self.is_read(errors, frames)

    def is_read(self, errors: Sequence[BaseException], frames: Frames) -> bool:
        return not self.reading.isdisjoint(functions(frames))


class SqlService(Service):
    """A SQL driver, or a library on top of one."""

    connecting = frozenset({"connect", "_connect", "_do_get", "_acquire", "getconn", "ensure_connection"})
    after_a_write = frozenset({"_load_expired", "refresh", "refresh_from_db"})

    def is_read(self, errors: Sequence[BaseException], frames: Frames) -> bool:
        found: list[Any] = [probe.get(error, "cursor", "query") for error in errors]
        for _, frame in frames:
            names = dict(frame.f_locals)
            found += [names.get(name) for name in ("query", "sql", "statement")]
        statements = [each for each in found if isinstance(each, str | bytes)]
        return bool(statements) and all(map(only_reads, statements))


_LONGEST_STATEMENT = 2**17
# Text, quoted names and comments. A backslash or dollar quote is left, and then makes the statement unreadable.
_QUOTED = r"""(?s)'[^'\\]*+'|"[^"\\]*+"|`[^`]*+`|--[^\n]*+|/\*(?![!*]).{0,4096}?\*/"""
_UNREADABLE_OR_WRITING = r"""['"`\\]|\$\w*\$|/\*|;\s*\S|\b(?:insert|delete|merge|into|(?<!for )(?<!key )update)\b"""
# What may stand before a bracket. Any other function could be one that writes.
_HARMLESS = """
    select from where and or not in exists as on join using over by having between like when then else case distinct
    union all except intersect any some filter within values with lateral limit offset is row array varchar char
    numeric decimal count sum min max avg coalesce nullif cast lower upper length abs round now extract date_trunc
    concat substring trim greatest least row_number rank array_agg string_agg json_agg jsonb_agg version sleep pg_sleep
"""


def only_reads(statement: str | bytes) -> bool:
    if len(statement) > _LONGEST_STATEMENT:
        return False
    text = statement.decode("latin-1") if isinstance(statement, bytes) else statement
    text = re.sub(_QUOTED, lambda quoted: " " if quoted[0][0] in "-/" else " quoted ", text.lower())
    if not re.match(r"[\s(]*+(?:select|show|with)\b", text) or re.search(_UNREADABLE_OR_WRITING, text):
        return False
    return set(re.findall(r"(?<![\w%.])([\w.]++)\s*+\(", text)) <= set(_HARMLESS.split())
