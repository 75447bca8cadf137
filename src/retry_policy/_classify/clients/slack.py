"""slack-sdk."""

from collections.abc import Sequence
from typing import Any

from .. import probe
from ..family import Family, Frames, variables
from ..request import Request

# Errors that come with a 200. After the last two, Slack says, a part of the operation may have succeeded.
_STATUSES = {
    "ratelimited": 429,
    "service_unavailable": 503,
    "request_timeout": 408,
    "internal_error": 502,
    "fatal_error": 502,
}


class Slack(Family):
    """It sends everything as a POST, but its methods say which of them only read."""

    packages = ("slack_sdk",)
    client_classes = ("BaseClient", "AsyncBaseClient")

    def status_of(self, error: Any) -> int | None:
        status = super().status_of(error)
        return _STATUSES.get(str(probe.get(error, "response", "data", "error")), status) if status == 200 else status

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        request.see(next((names["http_verb"] for names in variables(frames, self) if "http_verb" in names), "POST"))

    def describe_response(self, request: Request, response: Any) -> None:
        request.see(probe.get(response, "http_verb") or "POST")  # a webhook's has no verb
