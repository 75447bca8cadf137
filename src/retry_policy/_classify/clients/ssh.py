"""paramiko."""

import re
from typing import Any

from ..family import CUT_OFF, FINAL, UNSENT, ErrorKind
from ..services import Service


class Ssh(Service):
    """Most of its failures are a bare `SSHException`, told apart by their text."""

    packages = ("paramiko",)
    client_classes = ("SSHClient", "SFTPClient")
    errors = {UNSENT: "NoValidConnectionsError", FINAL: "SSHException"}
    connecting = frozenset({"connect", "start_client", "open_session"})
    reading = frozenset({"get", "getfo", "listdir", "listdir_attr", "stat", "lstat"})

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        if re.match(r"Authentication (?:timeout|failed: transport shut down)", str(error)):
            return UNSENT
        if type(error).__name__ != "SSHException":
            return by_class
        if re.match(r"Error reading SSH protocol banner|No existing session", str(error)):
            return UNSENT
        return CUT_OFF if str(error).startswith("Server connection dropped") else by_class
