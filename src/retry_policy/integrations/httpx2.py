"""A policy for every request of an httpx2 client."""

import httpx2

from . import _httpx

__all__ = ["AsyncRetryTransport", "RetryTransport"]


class RetryTransport(_httpx.Sync, httpx2.BaseTransport):
    """For `httpx2.Client(transport=...)`. Give it your own `transport` to set TLS, proxy and pool options."""

    _client = httpx2


class AsyncRetryTransport(_httpx.Async, httpx2.AsyncBaseTransport):
    """For `httpx2.AsyncClient(transport=...)`. Give it your own `transport` to set TLS, proxy and pool options."""

    _client = httpx2
