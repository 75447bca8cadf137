"""Each feature through each interface, on a small argument and on one ten times larger. In nanoseconds."""

import logging

import httpx
import httpx_retries
import requests
import urllib3
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from retry_policy import (
    CircuitBreaker,
    ConcurrencyLimit,
    PendingQueue,
    RateLimiter,
    RetryBudget,
    key_from_args,
    random_key,
    retry_policy,
)
from retry_policy.integrations.aiohttp import retry_middleware
from retry_policy.integrations.httpx import AsyncRetryTransport, RetryTransport
from retry_policy.integrations.opentelemetry import instrument
from retry_policy.integrations.requests import RetryAdapter
from retry_policy.stores import MemoryStore
from tests.benchmarks.measure import best, loop_of, table
from tests.support.server import Server


class Canned(httpx.BaseTransport, httpx.AsyncBaseTransport):
    response = httpx.Response(200)

    def handle_request(self, request):
        return self.response

    async def handle_async_request(self, request):
        return self.response


def added(title, peer, bare, ours, theirs, **options):
    times = best({"bare": bare, "ours": ours, "theirs": theirs}, **options)
    one, other = times["ours"] - times["bare"], times["theirs"] - times["bare"]
    return title, times["bare"], one, peer, other


def clients():
    request = httpx.Request("GET", "http://127.0.0.1/")
    for title, ours, method in [
        ("sync", RetryTransport, "handle_request"),
        ("async", AsyncRetryTransport, "handle_async_request"),
    ]:
        transports = Canned(), ours(None, Canned()), httpx_retries.RetryTransport(Canned())
        yield added(
            f"httpx, {title}",
            "httpx-retries",
            *(loop_of(getattr(each, method), request, awaited=title == "async") for each in transports),
        )

    def adapters():
        retry = urllib3.Retry(4, backoff_factor=1, status_forcelist=[408, 429, *range(500, 600)])
        return requests.adapters.HTTPAdapter(), RetryAdapter(), requests.adapters.HTTPAdapter(max_retries=retry)

    with Server() as server:
        prepared = requests.Request("GET", server.url("200")).prepare()
        loops = [loop_of(lambda adapter=adapter: adapter.send(prepared).content) for adapter in adapters()]
        yield added("requests, on loopback", "urllib3 Retry", *loops, rounds=60)

    # With the socket taken out, the difference stands clear of the noise.
    def canned(pool, connection, method, url, **options):
        pool._put_conn(connection)
        return urllib3.HTTPResponse(b"", status=200)

    urllib3.HTTPConnectionPool._make_request = canned
    yield added(
        "requests, no socket", "urllib3 Retry", *(loop_of(adapter.send, prepared) for adapter in adapters()), rounds=60
    )

    async def handler(request):
        return response

    response, request = (
        type("Response", (), {"status": 200, "headers": {}})(),
        type("Request", (), {"method": "GET", "response": None})(),
    )
    times = best({"bare": loop_of(handler, request), "ours": loop_of(retry_middleware(), request, handler)})
    yield "aiohttp", times["bare"], times["ours"] - times["bare"], "", ""


def echo(order):
    return 1


async def async_echo(order):
    return 1


def items(order):
    yield 1


def through_everything(policy, order):
    def block():
        for attempt in policy:
            with attempt:
                pass

    def mapped(count):
        for _ in policy.map(echo, [order] * count):
            pass

    async def amapped(count):
        async for _ in policy.amap(async_echo, [order] * count):
            pass

    async def acall(count):
        for _ in range(count):
            await policy.acall(async_echo, order)

    loops = {"sync": loop_of(policy(echo), order), "async": loop_of(policy(async_echo), order)}
    loops |= {"call": loop_of(lambda: policy.call(echo, order)), "acall": acall, "map": mapped, "amap": amapped}
    if policy.pending is None:
        generator = policy(items)
        loops["generator"] = loop_of(lambda: list(generator(order)))
        loops |= {} if policy.idempotency_key not in (None, random_key) else {"block": loop_of(block)}
    return best(loops, seconds=0.005, rounds=7)


FEATURES = {
    "bare": dict,
    "max_time": lambda: {"max_time": 60},
    "on_attempt": lambda: {"on_attempt": id},
    "limiter, breaker, budget": lambda: {
        "limiter": RateLimiter(10**9),
        "breaker": CircuitBreaker(),
        "budget": RetryBudget(),
    },
    "limiter with cost and by": lambda: {"limiter": RateLimiter(10**9, cost=lambda call: 1, by=lambda call: "one")},
    "concurrency": lambda: {"concurrency": ConcurrencyLimit(4)},
    "key_from_args": lambda: {"idempotency_key": key_from_args("order")},
    "random_key": lambda: {"idempotency_key": random_key},
    "pending, in memory": lambda: {"pending": PendingQueue(MemoryStore())},
}
INTERFACES = ["sync", "async", "call", "acall", "map", "amap", "generator", "block"]


def features():
    def row(title, options):
        small, large = ({"id": 1, "lines": [{"sku": f"s{n}", "count": n} for n in range(size)]} for size in (3, 30))
        times, larger = (through_everything(retry_policy(**options()), order) for order in (small, large))
        return title, *(times.get(name, "") for name in INTERFACES), larger["sync"]

    yield from (row(title, options) for title, options in FEATURES.items())
    with instrument(MeterProvider([InMemoryMetricReader()])):
        yield row("OpenTelemetry", dict)


if __name__ == "__main__":
    logging.disable()
    table(["Client", "Bare request", "We add", "Peer", "Peer adds"], clients())
    table(["Feature", *INTERFACES, "sync, 10x argument"], features())
