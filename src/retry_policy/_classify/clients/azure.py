"""azure-core. Its own retries would not repeat a POST or PATCH whose reply is lost, so it counts as plain."""

from ..family import CUT_OFF, WRAPPER
from ..plain import PlainClient


class Azure(PlainClient):
    """Its errors keep the original in `inner_exception`."""

    packages = ("azure",)
    client_classes = ("PipelineClientBase",)
    errors = {
        CUT_OFF: "ServiceResponseTimeoutError IncompleteReadError",
        WRAPPER: "ServiceRequestError ServiceResponseError",
    }
