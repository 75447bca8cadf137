"""python-telegram-bot."""

from collections.abc import Sequence
from typing import Any

from ..._runtime import chains
from .. import probe
from ..family import FINAL, WRAPPER, Family, Frames, variables
from ..request import Request


class Telegram(Family):
    """Its errors have no status, but the frame that raised them does. Everything is sent as a POST."""

    packages = ("telegram",)
    client_classes = ("Bot",)
    errors = {WRAPPER: "NetworkError", FINAL: "BadRequest"}

    def status_of(self, error: Any) -> int | None:
        if type(error).__name__ == "RetryAfter":
            return 429
        frames = [frame for frame in chains.frames(error) if frame.f_code.co_name == "_request_wrapper"]
        return probe.as_status(frames[-1].f_locals.get("code")) if frames else None

    def headers_of(self, source: Any) -> dict[str, str]:
        wait = probe.get(source, "_retry_after", "total_seconds")  # reading `retry_after` gives a warning
        return {"retry-after": str(wait())} if callable(wait) else {}

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        if frames:
            endpoint = next((names["endpoint"] for names in variables(frames, self) if "endpoint" in names), "")
            downloads = any(frame.f_code.co_name == "retrieve" for _, frame in frames)
            request.see("GET" if downloads or str(endpoint).startswith("get") else "POST")
