"""dnspython."""

from ..family import FINAL, UNSENT
from ..services import Service


class Dns(Service):
    """A name that does not exist is an answer, and final."""

    packages = ("dns",)
    errors = {UNSENT: "Timeout NoNameservers", FINAL: "DNSException"}
    reading = frozenset({"resolve"})
