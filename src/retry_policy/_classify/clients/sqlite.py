"""The sqlite3 module."""

from typing import Any

from .. import probe
from ..family import CONFLICT, ErrorKind
from ..services import SqlService

_BUSY, _LOCKED = 5, 6


class Sqlite(SqlService):
    """A locked file is a conflict, and nothing else is worth a retry."""

    packages = ("sqlite3",)

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        return CONFLICT if (probe.get(error, "sqlite_errorcode") or 0) & 0xFF in (_BUSY, _LOCKED) else by_class
