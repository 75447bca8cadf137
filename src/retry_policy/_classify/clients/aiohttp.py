"""aiohttp's client."""

from collections.abc import Sequence
from typing import Any

from ..._runtime import chains
from .. import probe
from ..family import CUT_OFF, REJECTED, UNSENT, ErrorKind, Frames, tunnel_refused, variables
from ..plain import PlainClient
from ..request import Request
from ..verdict import LOST, Verdict

_WEBSOCKET_MODULES = ("aiohttp.client_ws", "aiohttp._websocket")


class Aiohttp(PlainClient):
    """Its errors for broken exchanges do not hold the request."""

    packages = ("aiohttp",)
    client_classes = ("ClientSession",)
    errors = {
        CUT_OFF: "ClientOSError ClientConnectionResetError ServerDisconnectedError "
        "ServerTimeoutError ClientPayloadError",
        UNSENT: "ClientConnectorError ConnectionTimeoutError",
        REJECTED: "ClientSSLError ServerFingerprintMismatch InvalidURL NonHttpUrlClientError",
    }

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        return tunnel_refused(error.status) if type(error).__name__ == "ClientHttpProxyError" else by_class

    def amend(self, error: Any, verdict: Verdict) -> None:
        if type(chains.cause_of(error)).__module__ == "aiohttp.http_exceptions":  # a 400 for a reply that it can't read
            verdict.effect = LOST

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        if any(frame.f_globals["__name__"].startswith(_WEBSOCKET_MODULES) for _, frame in frames):
            return
        super().describe(request, errors, frames)
        if request.methods:
            return
        # The stream of a body does not know its response, but the code that reads from it has both.
        readers = [names["self"] for names in variables(frames, self) if "self" in names]
        for frame in chains.frames(errors[0]):
            for value in list(frame.f_locals.values()):
                is_response = type(value).__name__ == "ClientResponse"
                if is_response and any(probe.get(value, "content") is reader for reader in readers):
                    request.see_response(value)
