"""botocore, and so boto3, and aiobotocore."""

import re
from collections.abc import Sequence
from typing import Any

from .. import probe
from ..family import CONNECTING, CUT_OFF, SUSPECT, UNSENT, Family, Frames, variables
from ..request import Request
from ..verdict import NOT_APPLIED, Verdict

# In lower case, as errors inside an event stream start with a small letter.
_THROTTLES = """
    bandwidthlimitexceeded ec2throttledexception limitexceededexception priorrequestnotcomplete
    provisionedthroughputexceededexception requestlimitexceeded requestthrottled requestthrottledexception slowdown
    throttledexception throttling throttlingexception toomanyrequestsexception transactioninprogressexception
"""
_STATUSES = dict.fromkeys(_THROTTLES.split(), 429) | {"requesttimeout": 408, "requesttimeoutexception": 408}
_IN_A_STREAM = {
    "internalserverexception": 500,
    "modelstreamerrorexception": 500,
    "modeltimeoutexception": 504,
    "serviceunavailableexception": 503,
}
# These take no token, and deliver or run something each time: messages, mail, records, events and functions.
_DELIVERS = r"(?:Send|Publish|PutRecord)\w*|PutEvents|Invoke|InvokeAsync|InvokeWithResponseStream|StartExecution"
_OWN_KEYS = ("MessageDeduplicationId", "name")  # of a FIFO queue or topic, and of a workflow's execution


def _code(error: Any) -> str:
    return str(probe.get(error, "response", "Error", "Code")).lower()


class Aws(Family):
    """An error's code says more than its status, which for a throttle is often 400."""

    packages = ("botocore", "aiobotocore", "boto3", "s3transfer")
    client_classes = ("BaseClient",)
    errors = {
        CUT_OFF: "ReadTimeoutError ConnectionClosedError IncompleteReadError ResponseStreamingError",
        UNSENT: "EndpointConnectionError ConnectTimeoutError",
        SUSPECT: "SSLError HTTPClientError S3UploadFailedError",
        CONNECTING: "ProxyConnectionError",
    }
    status_paths = (("response", "ResponseMetadata", "HTTPStatusCode"),)
    header_paths = (("response", "ResponseMetadata", "HTTPHeaders"),)
    body_paths = (("response", "Error", "Message"),)

    def status_of(self, error: Any) -> int | None:
        status = super().status_of(error)
        if status is None or status < 500:
            return _STATUSES.get(_code(error)) or (_IN_A_STREAM.get(_code(error)) if status is None else status)
        return status

    def amend(self, error: Any, verdict: Verdict) -> None:
        if stands_for := _STATUSES.get(_code(error)):  # AWS's timeout is for a request that did not arrive whole
            verdict.effect = NOT_APPLIED
            verdict.throttled = stands_for == 429 and not verdict.quota_spent

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        """It fills in a new random token for each call of an operation that takes one, unless it is given one."""
        for names in variables(frames, self):
            members = probe.get(names, "operation_model", "idempotent_members") or ()
            if not members and re.fullmatch(_DELIVERS, str(probe.get(names, "operation_model", "name"))):
                members = _OWN_KEYS
            for member in members:
                request.see("POST")
                request.key = request.key or probe.get(names, "api_params", member)
                request.ignores_our_key = request.key is None
