"""PyMySQL, and the drivers that have the same errors."""

from typing import Any

from ..family import AFTERMATH, CONFLICT, CONNECTING, CUT_OFF, FINAL, UNSENT, ErrorKind
from ..services import SqlService

_CODES = {
    0: AFTERMATH,  # the connection is closed already
    **dict.fromkeys([1205, 1213], CONFLICT),  # lock wait timeout, deadlock
    **dict.fromkeys([2002, 2003, 2005], CONNECTING),
    **dict.fromkeys([1040, 1203], UNSENT),  # too many connections
    **dict.fromkeys([1053, 1927, 2006, 2013, 2055, 4031], CUT_OFF),  # shut down, killed, gone away, lost, idle too long
}


class MySql(SqlService):
    """An error's first argument is MySQL's or MariaDB's code."""

    packages = ("pymysql", "MySQLdb", "aiomysql", "asyncmy")

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        code = error.args[0] if error.args else None
        return _CODES.get(code, FINAL) if type(code) is int else by_class
