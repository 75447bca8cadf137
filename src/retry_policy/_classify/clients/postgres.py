"""psycopg, psycopg2 and asyncpg."""

import re
from typing import Any

from .. import probe
from ..family import AFTERMATH, CONFLICT, CUT_OFF, FINAL, UNSENT, ErrorKind
from ..services import SqlService

_SQLSTATES = {
    **dict.fromkeys(["40001", "40P01", "55P03"], CONFLICT),  # serialization, deadlock, lock timeout
    **dict.fromkeys(["08001", "08004", "53300", "57P03"], UNSENT),  # no connection, too many, starting up
    **dict.fromkeys(["08000", "08003", "08006", "08007", "40003", "57P01", "57P02"], CUT_OFF),
}
# libpq gives no code for a failure to connect or a lost connection. With several hosts, one text tells of them all.
_SETTINGS_ARE_WRONG = r"authentication failed|does not exist|pg_hba\.conf|no password supplied|certificate"
_NOT_CONNECTED = (
    r"Connection refused|timeout expired|could not translate host|failed to resolve host|No route to host"
    r"|Network is unreachable|No such file or directory|too many c|remaining connection slots"
    r"|the database system is|no more connections allowed"
)
_CONNECTION_LOST = (
    r"server closed the connection|terminating connection|SSL SYSCALL|SSL connection has been closed|bad record mac"
    r"|could not (?:receive|send) data|Connection (?:reset|timed out)|connection is lost"
)


class Postgres(SqlService):
    """An error is judged by its SQLSTATE, or else by its text."""

    packages = ("psycopg", "psycopg_binary", "psycopg_c", "psycopg_pool", "psycopg2", "asyncpg")
    errors = {UNSENT: "ConnectionTimeout PoolTimeout TooManyRequests"}

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        if code := probe.get(error, "sqlstate") or probe.get(error, "pgcode"):
            return _SQLSTATES.get(code, FINAL)
        if type(error).__name__ == "InterfaceError":
            return AFTERMATH
        if type(error).__name__ == "PoolError" and "exhausted" in str(error):
            return UNSENT
        if by_class or type(error).__name__ not in ("OperationalError", "DatabaseError"):
            return by_class
        text = str(error)[: probe.MAX_BODY]
        if re.search(_SETTINGS_ARE_WRONG, text):
            return FINAL
        if re.search(_CONNECTION_LOST, text):
            return CUT_OFF
        return UNSENT if re.search(_NOT_CONNECTED, text) else FINAL
