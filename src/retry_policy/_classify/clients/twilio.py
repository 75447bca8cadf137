"""Twilio's client."""

from typing import Any

from ..._runtime import chains
from .. import probe
from ..plain import PlainClient


class Twilio(PlainClient):
    """Its error leaves the headers behind, in the frame that raised it."""

    packages = ("twilio",)
    client_classes = ("ClientBase",)

    def headers_of(self, source: Any) -> dict[str, str]:
        frames = list(chains.frames(source))[-1:] if isinstance(source, BaseException) else []
        response = frames[0].f_locals.get("response") if frames else source
        return probe.headers(probe.get(response, "headers"))
