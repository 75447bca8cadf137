"""SQLAlchemy, and Django's database layer."""

from typing import Any

from .. import probe
from ..family import UNSENT, WRAPPER, ErrorKind
from ..services import SqlService


class Orms(SqlService):
    """Their errors have the driver's as their cause, and that one decides."""

    packages = ("sqlalchemy", "django.db")
    errors = {UNSENT: "TimeoutError"}  # SQLAlchemy's, for a pool with no connection free

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        return WRAPPER if probe.get(error, "connection_invalidated") is True else by_class
