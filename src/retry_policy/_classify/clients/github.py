"""PyGithub."""

from types import FrameType
from typing import Any

from .. import probe
from ..plain import PlainClient
from ..request import Request


class GitHub(PlainClient):
    """It makes up a 400 for any error in a GraphQL answer."""

    packages = ("github",)
    client_classes = ("Github",)
    body_paths = (("data",),)

    def status_of(self, error: Any) -> int | None:
        status = super().status_of(error)
        return 429 if status == 400 and '"RATE_LIMIT' in probe.as_text(probe.get(error, "data", "errors")) else status

    def see_frame(self, request: Request, frame: FrameType) -> None:
        request.see(frame.f_locals.get("verb"))
