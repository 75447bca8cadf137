"""Real clients against a loopback server."""

import asyncio
import ssl
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import pytest
import requests
import trustme
import urllib3

from retry_policy import current_key, failure_of, fixed, random_key, retry_policy
from tests.support import clients
from tests.support.script import caught
from tests.support.server import Server

ALL = clients.PLAIN | clients.SDKS


@pytest.fixture(scope="module")
def untrusted():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    with Server(context) as server:
        yield server


def attempts_of(client, url):
    attempts = []
    policy = retry_policy(max_tries=2, backoff=fixed(1), idempotent=True, on_attempt=attempts.append)
    try:
        policy.call(ALL[client], url)
    except Exception as error:
        assert failure_of(error).error is error
    return [(attempt.ok, attempt.status if not attempt.ok else None, attempt.wait) for attempt in attempts]


@pytest.mark.parametrize("client", ALL)
class TestEveryClient:
    @pytest.mark.parametrize(("step", "status", "wait"), [("429+7", 429, 7), ("503", 503, 1)])
    def test_a_passing_status_is_retried(self, client, step, status, wait, server, fake_clock):
        assert attempts_of(client, server.url(f"{step},200")) == [(False, status, wait), (True, None, None)]

    @pytest.mark.parametrize("status", [400, 401, 404])
    def test_a_final_status_is_not(self, client, status, server, fake_clock):
        assert attempts_of(client, server.url(f"{status}+1,200")) == [(False, status, None)]

    @pytest.mark.parametrize("step", ["stall", "drop", "reset", "truncate"])
    def test_a_broken_exchange_is_retried(self, client, step, server, fake_clock):
        assert attempts_of(client, server.url(step)) == [(False, None, 1), (False, None, None)]

    def test_a_refused_connection_is_retried(self, client, server, fake_clock):
        assert attempts_of(client, server.refused) == [(False, None, 1), (False, None, None)]

    def test_a_bad_certificate_is_not(self, client, untrusted, fake_clock):
        assert attempts_of(client, untrusted.url("200")) == [(False, None, None)]

    def test_tls_to_a_plain_port_is_not(self, client, server, fake_clock):
        assert attempts_of(client, server.url("200").replace("http:", "https:")) == [(False, None, None)]

    @pytest.mark.parametrize("url", ["nope://127.0.0.1:9/0/200", "http://127.0.0.1:port/0/200"])
    def test_a_bad_url_is_not(self, client, url, fake_clock):
        assert attempts_of(client, url) == [(False, None, None)]


@pytest.mark.parametrize(
    ("client", "step", "retried"),
    [
        *[(client, "quota", False) for client in ("openai", "requests", "httpx", "urllib3", "curl-cffi")],
        *[(client, "inuse", True) for client in ("stripe", "requests", "httpx")],
        *[(client, "google403", True) for client in ("google-api-client", "google-api-core", "gspread")],
        *[(client, step, False) for client in ("stripe", "httpx", "github") for step in ("403", "409")],
    ],
)
def test_the_body_can_decide(client, step, retried, server, fake_clock):
    assert len(attempts_of(client, server.url(f"{step},200"))) == 1 + retried


@pytest.mark.parametrize("client", clients.PLAIN)
class TestWrites:
    @pytest.mark.parametrize("step", ["drop", "reset", "stall", "truncate"])
    @pytest.mark.parametrize("method", ["POST", "PATCH"])
    def test_an_unkeyed_write_whose_reply_is_lost_is_not_sent_again(self, client, method, step, server, fake_clock):
        url = server.url(f"{step},200")
        error = caught(retry_policy(clients.PLAIN[client]), url, method)
        assert len(server.seen(url)) == 1
        assert failure_of(error).reason == "unsafe"
        assert "idempotency_key=" in error.__notes__[0]

    def test_nor_one_that_was_answered_with_a_redirect_to_nowhere(self, client, server, fake_clock):
        url = server.url("away")
        caught(retry_policy(clients.PLAIN[client]), url, "POST")
        assert len(server.seen(url)) == 1

    @pytest.mark.parametrize(("method", "headers"), [("PUT", {}), ("POST", {"idempotency-key": "mine"})])
    def test_a_repeatable_write_is(self, client, method, headers, server, fake_clock):
        url = server.url("drop,200")
        retry_policy(clients.PLAIN[client])(url, method, headers)
        assert len(server.seen(url)) == 2

    @pytest.mark.parametrize("idempotent", [None, False])
    def test_a_write_that_never_left_is(self, client, idempotent, server, fake_clock):
        error = caught(retry_policy(idempotent=idempotent)(clients.PLAIN[client]), server.refused, "POST")
        assert failure_of(error).reason == "max_tries"

    def test_a_key_that_is_never_read_protects_nothing(self, client, server, fake_clock):
        url = server.url("drop,200")
        caught(retry_policy(idempotency_key=random_key)(clients.PLAIN[client]), url, "POST")
        assert len(server.seen(url)) == 1


def test_an_unkeyed_write_cut_off_by_attempt_timeout_is_not_sent_again(server):
    async def main():
        async with httpx.AsyncClient() as client:
            await retry_policy(attempt_timeout=1, backoff=fixed(0)).acall(client.post, server.url("stall,200"))

    assert failure_of(caught(asyncio.run, main())).reason == "unsafe"


@pytest.mark.parametrize("step", ["drop", "500"])
def test_stripe_is_repeated_only_with_a_key(step, server, fake_clock):
    assert failure_of(caught(retry_policy(clients.with_stripe), server.url(f"{step},200"))).reason == "unsafe"
    url = server.url(f"{step},200")
    retry_policy(idempotency_key=random_key).call(lambda: clients.with_stripe(url, current_key()))
    assert (len(server.seen(url)), server.times_applied(url)) == (2, 1)


@pytest.mark.parametrize("client", ["openai", "botocore"])
def test_other_sdks_writes_are_retried_as_they_would_themselves(client, server, fake_clock):
    retry_policy(ALL[client])(url := server.url("drop,200"))
    assert [request.method for request in server.seen(url)] == ["POST", "POST"]


@pytest.mark.parametrize("client", ["requests", "httpx"])
def test_200_orders_through_lost_replies(client, server, fake_clock):
    @retry_policy(idempotency_key=random_key)
    def order(url):
        return clients.PLAIN[client](url, "POST", {"Idempotency-Key": current_key()})

    scripts = ["drop,200", "reset,503,drop,200", "truncate,429+1,200", "200"]
    urls = [server.url(scripts[number % 4]) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert [response.status_code for response in pool.map(order, urls)] == [200] * 200
    assert [server.times_applied(url) for url in urls] == [1] * 200


def test_the_status_survives_urllib3s_own_retries(server, fake_clock):
    with requests.Session() as session:
        session.mount(
            "http://", requests.adapters.HTTPAdapter(max_retries=urllib3.Retry(0, status_forcelist=[503, 404]))
        )
        failures = [failure_of(caught(retry_policy(session.get), server.url(status))) for status in ("503", "404")]
    assert [(failure.reason, failure.attempts[0].status) for failure in failures] == [
        ("max_tries", 503),
        ("final", 404),
    ]


class TestAPoolOfTwoSurvives100DiscardedStreams:
    policy = retry_policy(max_tries=101, backoff=fixed(0))
    script = "big," * 100 + "200"

    @pytest.mark.parametrize("raising", [False, True])
    def test_requests(self, raising, server):
        def get(url):
            response = session.get(url, stream=True)
            return response.raise_for_status() or response if raising else response

        with requests.Session() as session:
            session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=2, pool_block=True))
            assert self.policy.call(get, server.url(self.script)).json()["id"] == "1"

    def test_urllib3(self, server):
        with urllib3.PoolManager(maxsize=2, block=True) as pool:
            response = self.policy.call(
                pool.request, "GET", server.url(self.script), preload_content=False, pool_timeout=5
            )
            assert response.json()["id"] == "1"

    def test_httpx(self, server):
        with httpx.Client(limits=httpx.Limits(max_connections=2)) as client:
            response = self.policy.call(client.send, client.build_request("GET", server.url(self.script)), stream=True)
            assert b'"id"' in response.read()

    def test_async_httpx(self, server, run):
        async def main():
            async with httpx.AsyncClient(limits=httpx.Limits(max_connections=2)) as client:
                request = client.build_request("GET", server.url(self.script))
                return await (await self.policy.acall(client.send, request, stream=True)).aread()

        assert b'"id"' in run(main)

    def test_aiohttp(self, server):
        async def main():
            async with (
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=2)) as session,
                self.policy(session.get)(server.url(self.script)) as response,
            ):
                return await response.json()

        assert asyncio.run(main())["id"] == "1"
