"""requests, and its fork niquests."""

from types import FrameType

from ..family import CUT_OFF, REJECTED, SUSPECT, UNSENT, WRAPPER
from ..plain import PlainClient
from ..request import Request


class Requests(PlainClient):
    """Most of its errors wrap urllib3's."""

    packages = ("requests", "niquests")
    client_classes = ("Session",)
    errors = {
        CUT_OFF: "Timeout ChunkedEncodingError",
        UNSENT: "ConnectTimeout",
        WRAPPER: "ConnectionError RetryError",
        SUSPECT: "SSLError",
        REJECTED: "InvalidSchema MissingSchema InvalidURL InvalidHeader URLRequired",
    }

    def see_frame(self, request: Request, frame: FrameType) -> None:
        super().see_frame(request, frame)
        if frame.f_code.co_name == "resolve_redirects":
            request.see_redirect()
