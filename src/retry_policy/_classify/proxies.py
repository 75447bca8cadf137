"""Telling a 503 that turns a request away from one that a proxy sends after it has passed the request on."""

import re
from collections.abc import Mapping

# Envoy and Istio, Heroku's router, Varnish and Fastly, and Google's front ends. `re` compiles these on first use.
_SERVER = r"envoy|heroku|varnish"
_VIA = r"vegur|heroku|varnish"
_OWN_PAGE = (
    r"disconnect/reset before headers|reset reason:|herokucdn\.com/error-pages|guru medi[a-z]*tion|varnish cache server"
    r'|backend fetch failed|backend read error|first byte timeout|"status"\s*:\s*"unavailable"'
)
_NEVER_PASSED_ON = (
    r"reset reason: (?:(?:local |remote )?connection failure|connection timeout|overflow|remote refused stream)"
    r"|no healthy (?:upstream|backends)|maintenance.mode"
    r"|backend is unhealthy|backend\.max_conn reached|503 connection (?:refused|timed out)"
)


def may_have_passed_on(headers: Mapping[str, str], body: str) -> bool:
    body = body.lower()
    if "x-envoy-overloaded" in headers or re.search(_NEVER_PASSED_ON, body):
        return False
    if re.search(_OWN_PAGE, body):
        return True
    if "x-envoy-upstream-service-time" in headers:  # the service itself answered
        return False
    if re.search(_SERVER, headers.get("server", "").lower()):
        return True
    came_through = "x-varnish" in headers or re.search(_VIA, headers.get("via", "").lower())
    return bool(came_through) and "json" not in headers.get("content-type", "").lower()  # their own pages are HTML
