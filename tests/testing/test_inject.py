import asyncio

import aiohttp
import httpx
import httpx2
import pytest
import requests

from retry_policy import CircuitBreaker, current_key, failure_of, fixed, random_key, retry_policy
from retry_policy.integrations import httpx as for_httpx
from retry_policy.integrations import httpx2 as for_httpx2
from retry_policy.integrations.aiohttp import retry_middleware
from retry_policy.integrations.requests import RetryAdapter
from retry_policy.testing import LOST_REPLY, FakeResponse, inject
from tests.support import drivers
from tests.support.script import Script, caught

pytestmark = pytest.mark.usefixtures("fake_clock")
POLICY = retry_policy(backoff=fixed(1))
KEYED = POLICY.replace(idempotency_key=random_key)


def block(policy, work):
    for attempt in policy:
        with attempt:
            value = work()
    return value


async def async_block(policy, work):
    async for attempt in policy:
        with attempt:
            value = work()
    return value


ALL = drivers.ALL | drivers.table([block], [async_block])  # these blocks have no `return` inside


@pytest.mark.parametrize("driver", ALL)
def test_faults_take_the_functions_place_in_turn(driver, fake_clock):
    with inject(503, TimeoutError, ConnectionResetError("reset"), FakeResponse(429, {"Retry-After": "30"})):
        assert ALL[driver](POLICY, script := Script("ok")) == "ok"
    assert (script.calls, fake_clock.sleeps) == (1, [1, 1, 1, 30])


@pytest.mark.parametrize("driver", ALL)
def test_a_lost_reply_doubles_an_unkeyed_write_and_not_a_keyed_one(driver):
    rows, by_key = [], {}
    with inject(LOST_REPLY):
        assert ALL[driver](POLICY, lambda: rows.append(1) or len(rows)) == 2
    with inject(LOST_REPLY, LOST_REPLY):
        assert ALL[driver](KEYED, lambda: by_key.setdefault(current_key(), "row")) == "row"
    assert len(by_key) == 1


@pytest.mark.parametrize("driver", drivers.ALL)
def test_a_lost_reply_stops_what_must_not_be_repeated(driver):
    with inject(LOST_REPLY):
        error = caught(drivers.ALL[driver], POLICY.replace(idempotent=False), script := Script("ok"))
    assert (type(error), failure_of(error).reason, script.calls) == (TimeoutError, "unsafe", 1)


def test_a_generators_fallback_takes_the_place_of_a_lost_item():
    with inject(LOST_REPLY):
        assert drivers.generator(POLICY.replace(max_tries=1, fallback=lambda _: ["spare"]), Script("lost")) == "spare"


def test_a_lost_response_shows_its_write_as_a_real_timeout_would(server):
    with inject(LOST_REPLY):
        assert failure_of(caught(POLICY.call, requests.post, url := server.url("200"))).reason == "unsafe"
    assert server.times_applied(url) == 1
    with inject(LOST_REPLY):
        assert POLICY.call(Script(first := FakeResponse(200), "ok")) == "ok"
    assert first.closed


def test_a_block_that_returns_cannot_lose_its_reply_unnoticed():
    with pytest.raises(AssertionError, match="return or break"), inject(LOST_REPLY):
        drivers.block(POLICY, Script("ok"))


def through_httpx(module, integration):
    def send(policy, method, url):
        with module.Client(transport=integration.RetryTransport(policy)) as client:
            return client.request(method, url).status_code

    return send


def through_async_httpx(policy, method, url):
    async def main():
        async with httpx.AsyncClient(transport=for_httpx.AsyncRetryTransport(policy)) as client:
            return (await client.request(method, url)).status_code

    return asyncio.run(main())


def through_requests(policy, method, url):
    with requests.Session() as session:
        session.mount("http://", RetryAdapter(policy))
        return session.request(method, url).status_code


def through_aiohttp(policy, method, url):
    async def main():
        async with aiohttp.ClientSession(middlewares=[retry_middleware(policy)]) as session:
            try:
                async with session.request(method, url) as response:
                    return response.status
            except aiohttp.ClientResponseError as error:
                return error.status

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("send", "timeout"),
    [
        (through_httpx(httpx, for_httpx), httpx.ReadTimeout),
        (through_httpx(httpx2, for_httpx2), httpx2.ReadTimeout),
        (through_async_httpx, httpx.ReadTimeout),
        (through_requests, requests.ReadTimeout),
        (through_aiohttp, aiohttp.SocketTimeoutError),
    ],
)
def test_transports(send, timeout, server, fake_clock):
    with inject(LOST_REPLY):
        assert type(caught(send, POLICY, "POST", unkeyed := server.url("200"))) is timeout
    with inject(LOST_REPLY):
        assert send(POLICY.replace(idempotent=True), "POST", doubled := server.url("200")) == 200
    with inject(LOST_REPLY, 503, FakeResponse(429, {"Retry-After": "30"})):
        assert send(KEYED, "POST", keyed := server.url("200")) == 200
    assert [server.times_applied(url) for url in (unkeyed, doubled, keyed)] == [1, 2, 1]
    assert (len(server.seen(keyed)), fake_clock.sleeps) == (2, [1, 1, 1, 30])
    with inject(FakeResponse(429, json={"error": {"code": "insufficient_quota"}})):
        assert send(POLICY, "GET", unsent := server.url("200")) == 429
    assert server.seen(unsent) == []


def test_a_name_picks_the_policy():
    inner, calls = POLICY.replace(name="shop", max_tries=1), Script("ok")
    with inject(TimeoutError, TimeoutError, name="shop"):
        assert POLICY.call(lambda: (calls(), inner.call(int))) == ("ok", 0)
    assert calls.calls == 3
    with inject(404, FakeResponse(404), name=f"{__name__}.block"):
        assert caught(POLICY.call, block, POLICY, int).response.status_code == 404
        assert POLICY.call(block, POLICY, int).status_code == 404


def test_faults_that_reach_nobody_fail_the_test():
    with pytest.raises(AssertionError, match="named 'shp' made an attempt, only shop"), inject(503, name="shp"):
        retry_policy(name="shop").call(int)


def test_guards_hear_of_faults_and_nothing_lingers():
    work = retry_policy(lambda: "ok", breaker=(breaker := CircuitBreaker(2)))
    assert work() == "ok"
    with inject(*[503] * 5):
        caught(work)
    assert (breaker.state, POLICY.call(int)) == ("open", 0)


@pytest.mark.parametrize(
    ("fault", "message"), [("503", "a fault must be"), (42, "status"), (httpx.HTTPStatusError, "needs arguments")]
)
def test_bad_faults(fault, message):
    with pytest.raises((TypeError, ValueError), match=message), inject(fault):
        pass


def test_a_fake_response_has_a_body_and_raises_for_its_status():
    assert FakeResponse(200, json={"a": [1]}).raise_for_status().json() == {"a": [1]}
    assert (FakeResponse(200, json=None).text, FakeResponse(200, text="é").content) == ("null", "é".encode())
    assert FakeResponse(200, json=1).headers["content-type"] == FakeResponse(200, json=1).headers.get("CONTENT-TYPE")
    script = Script(FakeResponse(429, text="try again in 20s"), FakeResponse(404))
    error = caught(POLICY.call, lambda: script().raise_for_status())
    assert (error.response.status_code, [attempt.wait for attempt in failure_of(error).attempts]) == (404, [20, None])
    with pytest.raises(TypeError, match="not both"):
        FakeResponse(200, json=1, text="1")
