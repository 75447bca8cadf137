"""smtplib."""

from collections.abc import Sequence
from typing import Any

from .. import probe
from ..family import CUT_OFF, FINAL, UNSENT, ErrorKind, Frames, functions
from ..request import Request
from ..services import Service
from ..verdict import LOST


class Mail(Service):
    """In SMTP it is 4xx that means "try later", and 5xx that is final."""

    packages = ("smtplib",)
    client_classes = ("SMTP",)
    errors = {CUT_OFF: "SMTPServerDisconnected", FINAL: "SMTPException"}
    connecting = frozenset({"connect", "ehlo", "helo", "starttls", "login", "mail", "rcpt"})

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        refusals = probe.get(error, "recipients")
        codes = [code for code, _ in refusals.values()] if refusals else [probe.get(error, "smtp_code") or 0]
        return UNSENT if all(400 <= code < 500 for code in codes) else by_class

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        super().describe(request, errors, frames)
        names = functions(frames)
        if names & {"quit", "__exit__"} and not names & {"sendmail", *self.connecting}:  # the message has gone by then
            request.known_effect = LOST
