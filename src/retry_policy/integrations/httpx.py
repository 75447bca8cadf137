"""A policy for every request of an httpx client."""

import httpx

from . import _httpx

__all__ = ["AsyncRetryTransport", "RetryTransport"]


class RetryTransport(_httpx.Sync, httpx.BaseTransport):
    """For `httpx.Client(transport=...)`. Give it your own `transport` to set TLS, proxy and pool options."""

    _client = httpx


class AsyncRetryTransport(_httpx.Async, httpx.AsyncBaseTransport):
    """For `httpx.AsyncClient(transport=...)`. Give it your own `transport` to set TLS, proxy and pool options."""

    _client = httpx
