"""The SDKs of language models. Inference costs money, but changes nothing, and their makers retry it."""

import re
from collections.abc import Sequence
from typing import Any

from ..._runtime import chains
from .. import probe
from ..family import CUT_OFF, WRAPPER, ErrorKind, Family, Frames
from ..plain import ANY_PLAIN_CLIENT
from ..request import Request
from ..verdict import FAILED, Verdict

# The code or type of an error inside a 200 stream, and the status that it stands for.
_IN_A_STREAM = {
    "insufficient_quota": 429,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "api_error": 500,
    "internal_server_error": 500,
    "server_error": 500,
    "server_is_overloaded": 503,
    "service_unavailable_error": 503,
    "timeout_error": 504,
    "overloaded_error": 529,
}
_NO_CREDIT = (
    r"(?i)credit balance is too low|insufficient (?:balance|credits)|requires more credits|included credits"
    r"|reached your specified .{0,20}usage limits"
)
_HTTP_PACKAGES = ("httpx", "httpcore", "aiohttp")


class Llm(Family):
    """openai, anthropic and groq share their names. litellm's errors descend from openai's."""

    packages = ("openai", "anthropic", "groq", "mistralai", "cohere", "huggingface_hub", "litellm")
    client_classes = ("BaseClient", "BaseSDK", "BaseCohere", "InferenceClient", "AsyncInferenceClient")
    errors = {CUT_OFF: "APITimeoutError InferenceTimeoutError", WRAPPER: "APIConnectionError"}
    header_paths = (("litellm_response_headers",),)
    body_paths = (("body", "__dict__"), ("body", "__pydantic_extra__"))  # cohere parses it into a model

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        if type(error).__module__.startswith("litellm") and _hides_a_broken_exchange(error):
            return WRAPPER._replace(judged_by_status=False)  # it makes up a 500 or a 408 for these
        return by_class

    def status_of(self, error: Any) -> int | None:
        status = super().status_of(error)
        if type(error).__name__ == "OverloadedError" and status is None:
            return 503
        if (status or 200) != 200:
            return status
        code, kind = (probe.get(error, name) or probe.get(error, "body", name) for name in ("code", "type"))
        in_digits = probe.as_status(int(code)) if str(code).isdecimal() and len(str(code)) == 3 else None  # gateways
        return _IN_A_STREAM.get(str(code)) or _IN_A_STREAM.get(str(kind)) or in_digits or status

    def amend(self, error: Any, verdict: Verdict) -> None:
        if verdict.status in (400, 402) and re.search(_NO_CREDIT, self.body_of(error)):
            verdict.transient = verdict.quota_spent = True
        elif verdict.status == 409 and not _is_about_the_hub(error) and "x-should-retry" not in self.headers_of(error):
            verdict.transient, verdict.effect = True, FAILED  # a lock timeout, which the SDKs retry

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        if _is_about_the_hub(errors[0]):
            ANY_PLAIN_CLIENT.describe(request, errors, frames)


def _hides_a_broken_exchange(error: BaseException) -> bool:
    for link in chains.chain(error, None):
        if type(link).__module__.startswith(_HTTP_PACKAGES):
            return probe.get(link, "response") is None and probe.get(link, "status") is None
        if type(link).__name__ == "MaskedHTTPStatusError":
            break
    return False


def _is_about_the_hub(error: BaseException) -> bool:
    """huggingface_hub also makes commits and repositories, and those are ordinary requests."""
    modules = [str(frame.f_globals.get("__name__")) for frame in chains.frames(error)]
    hub = [module for module in modules if module.startswith("huggingface_hub")]
    return bool(hub) and not any(module.startswith("huggingface_hub.inference") for module in hub)
