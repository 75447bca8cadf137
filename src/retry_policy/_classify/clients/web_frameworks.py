"""Web frameworks. A route's own response or HTTP error is an answer to its caller, not a failure to retry."""

from ..family import OWN_ANSWER, Family


class WebFrameworks(Family):
    """Starlette and FastAPI, Flask, Django and others."""

    packages = (
        "aiohttp.web_exceptions", "aiohttp.web_fileresponse", "aiohttp.web_response", "aiohttp.web_ws", "bottle",
        "django", "falcon", "litestar", "quart", "rest_framework", "sanic", "starlette", "tornado.web", "werkzeug",
    )  # fmt: skip
    makes_requests = False
    serves = True
    errors = {OWN_ANSWER: "HTTPException HTTPError SanicException APIException"}
