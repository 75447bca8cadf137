"""Stripe's SDK."""

from collections.abc import Sequence
from typing import Any

from .. import probe
from ..family import WRAPPER, Family, Frames, variables
from ..request import Request, key_in
from ..verdict import LOST, Verdict


class Stripe(Family):
    """It makes a new key for each call, unless it is given one."""

    packages = ("stripe",)
    client_classes = ("StripeClient",)
    errors = {WRAPPER: "APIConnectionError"}
    status_paths = (("http_status",),)
    body_paths = (("http_body",),)

    def amend(self, error: Any, verdict: Verdict) -> None:
        if (verdict.status or 0) >= 500:  # Stripe says that the outcome is unknown
            verdict.effect = LOST

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        seen = variables(frames, self)
        methods = [names["method"] for names in seen if isinstance(names.get("method"), str)]
        request.see(methods[-1] if methods else "POST")
        for names in seen:
            request.key = request.key or probe.get(names, "options", "idempotency_key")
            request.key = request.key or key_in(probe.get(names, "options", "headers"))
        request.ignores_our_key = request.key is None
