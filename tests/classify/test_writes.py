"""The three outcomes of a failed attempt, and which requests are writes with no key."""

import contextlib
import functools
import logging
import multiprocessing
import urllib.request
import uuid
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import aiohttp
import httpx
import pytest
import requests
import urllib3
from botocore.config import Config
from botocore.exceptions import ClientError

from retry_policy import Ledger, LedgerError, TryAgain, current_key, fixed, key_from_args, random_key, retry_policy
from retry_policy.stores import MemoryStore
from tests.support import clients
from tests.support.drivers import LOOPS
from tests.support.script import Script, caught
from tests.support.server import ENVOY

POLICY = retry_policy(max_tries=2, backoff=fixed(0))
KEYED = POLICY.replace(idempotency_key=random_key)


@pytest.fixture
def sent(server):
    """The methods of the requests that reach the server when `send(url, ...)` is called under a policy."""

    def methods(script, send, *args, policy=POLICY, **kwargs):
        with contextlib.suppress(Exception):
            policy.call(send, url := server.url(script), *args, **kwargs)
        return " ".join(request.method for request in server.seen(url))

    return methods


@pytest.mark.parametrize("client", clients.PLAIN)
class TestPlainClients:
    @pytest.mark.parametrize("status", ["502", "504", "520", "524"])
    def test_a_gateways_status_is_a_lost_reply(self, client, status, sent):
        assert sent(f"{status},200", clients.PLAIN[client], "POST") == "POST"
        assert sent(f"{status},200", clients.PLAIN[client], "GET") == "GET GET"
        assert (
            sent(f"{status},200", clients.PLAIN[client], "POST", policy=POLICY.replace(idempotent=True)) == "POST POST"
        )

    @pytest.mark.parametrize(
        ("status", "not_idempotent"), [("500", "POST"), ("503", "POST POST"), ("429", "POST POST")]
    )
    def test_other_statuses_are_not(self, client, status, not_idempotent, sent):
        assert sent(f"{status},200", clients.PLAIN[client], "POST") == "POST POST"
        unsafe = POLICY.replace(idempotent=False)
        assert sent(f"{status},200", clients.PLAIN[client], "POST", policy=unsafe) == not_idempotent

    @pytest.mark.parametrize("step", ["503", "drop"])
    def test_a_write_that_was_answered_with_a_303_is_not_sent_again(self, client, step, sent):
        assert sent(f"moved,{step},200", clients.PLAIN[client], "POST").count("POST") == 1

    @pytest.mark.parametrize("header", ["PayPal-Request-Id", "X-Idempotency-Key", "x-payout-idempotency"])
    def test_the_known_key_headers(self, client, header, sent):
        assert sent("drop,200", clients.PLAIN[client], "POST", {header: "mine"}) == "POST POST"

    def test_a_random_key_counts_only_if_it_was_passed_in(self, client, sent):
        send = clients.PLAIN[client]
        assert sent("drop,200", send, "POST", {"Idempotency-Key": str(uuid.uuid4())}) == "POST POST"
        assert sent("drop,200", lambda url: send(url, "POST", {"Idempotency-Key": str(uuid.uuid4())})) == "POST"


@pytest.mark.parametrize("send", [requests.post, httpx.post, functools.partial(urllib3.request, "POST", retries=False)])
def test_a_returned_504_stops_with_one_warning(send, sent, caplog):
    assert sent("504,200", send) == "POST"
    ((_, level, message),) = [record for record in caplog.record_tuples if record[0] == "retry_policy"]
    assert (level, "may have been applied" in message, "idempotency_key=" in message) == (logging.WARNING, True, True)


def test_a_307_only_passes_a_write_on(sent):
    assert sent("again,429,200", requests.post) == "POST POST POST"


@pytest.mark.parametrize("script", ["drop,200", "moved,drop,200", "moved,503,200"])
def test_urlopen_with_data_is_a_post(script, sent):
    assert sent(script, urllib.request.urlopen, data=b"x").count("POST") == 1


def post_with(url, key):
    return requests.post(url, headers={"Idempotency-Key": key})


@pytest.mark.parametrize(
    "form", [str, lambda key: key.hex, lambda key: str(key).upper(), '"{}"'.format, "pay-{}".format]
)
class TestARandomKey:
    def test_made_inside_the_function_does_not_count(self, form, sent, caplog):
        assert sent("drop,200", lambda url: post_with(url, form(uuid.uuid4()))) == "POST"
        assert "was not passed in" in caplog.text

    def test_even_if_the_calls_key_was_read_for_something_else(self, form, sent):
        assert sent("504,200", lambda url: current_key() and post_with(url, form(uuid.uuid4())), policy=KEYED) == "POST"

    def test_that_was_passed_in_does(self, form, sent):
        assert sent("drop,200", lambda url, key: post_with(url, form(key)), uuid.uuid4()) == "POST POST"
        order = SimpleNamespace(key=uuid.uuid4())
        assert sent("drop,200", lambda url, order: post_with(url, form(order.key)), order) == "POST POST"

    def test_that_is_the_calls_own_does(self, form, sent):
        assert sent("drop,200", lambda url: post_with(url, form(uuid.UUID(current_key()))), policy=KEYED) == "POST POST"

    def test_that_the_function_put_into_an_argument_does_not(self, form, sent):
        def post(url, headers):
            headers["Idempotency-Key"] = form(uuid.uuid4())
            return requests.post(url, headers=headers)

        assert sent("drop,200", post, {}) == "POST"

    def test_counts_only_for_the_calls_that_were_given_it(self, form, sent):
        assert sent("drop", lambda url: POLICY.call(post_with, url, form(uuid.uuid4()))) == "POST POST"


def aws(service, url):
    config = Config(retries={"total_max_attempts": 1}, defaults_mode="legacy")
    return clients.aws_session().create_client(service, region_name="us-east-1", endpoint_url=url, config=config)


class TestOtherErrorsInTheChain:
    def test_an_sdks_error_does_not_excuse_a_later_write(self, sent, server):
        def create_if_missing(url):
            try:
                aws("kinesis", server.url("404")).list_streams()
            except ClientError:
                requests.post(url)

        assert sent("drop,200", create_if_missing) == "POST"

    def test_nor_does_another_requests_key(self, sent, server):
        def fall_back(url):
            try:
                post_with(server.refused, "mine")
            except requests.ConnectionError:
                requests.post(url)

        assert sent("drop,200", fall_back) == "POST"

    @pytest.mark.parametrize(("first", "reads"), [("404", "GET GET"), ("503", "GET GET"), ("drop", "GET")])
    def test_an_earlier_write_matters_only_if_its_reply_was_lost(self, first, reads, sent, server):
        def write_or_read(url):
            try:
                requests.post(server.url(first)).raise_for_status()
            except requests.RequestException:
                requests.get(url)

        assert sent("drop,200", write_or_read) == reads

    def test_an_earlier_status_does_not_make_a_refusal_final(self, sent, server):
        def work(url):
            try:
                httpx.get(url).raise_for_status()
            except httpx.HTTPStatusError:
                httpx.get(server.refused)

        assert sent("404", work) == "GET GET"

    @pytest.mark.parametrize("error", [TimeoutError, TryAgain])
    def test_a_lost_write_shows_through_the_programs_own_error(self, error, sent):
        def post(url):
            try:
                requests.post(url)
            except requests.ConnectionError:
                raise error from None

        assert sent("drop,200", post) == "POST"

    def test_an_sdks_wrapper_around_the_program_does_not_excuse_its_write(self, sent):
        from google.api_core.retry import Retry

        assert sent("drop,200", Retry(lambda error: False)(lambda url: requests.post(url))) == "POST"


@pytest.mark.parametrize("step", ["drop", "504"])
class TestSdks:
    def test_stripe(self, step, sent):
        import stripe

        def retrieve(url):
            client = stripe.StripeClient("sk_test_dummy", base_addresses={"api": url}, max_network_retries=0)
            return client.v1.customers.retrieve("1")

        assert sent(f"{step},200", retrieve) == "GET GET"
        assert sent(f"{step},200", lambda url: clients.with_stripe(url, "order-17")) == "POST POST"
        assert sent(f"{step},200", lambda url: current_key() and clients.with_stripe(url), policy=KEYED) == "POST"

    def test_slack(self, step, sent):
        import slack_sdk

        def slack(url):
            return slack_sdk.WebClient("dummy", base_url=url + "/", retry_handlers=[])

        assert sent(f"{step},200", lambda url: slack(url).chat_postMessage(channel="c", text="hello")) == "POST"
        assert sent(f"{step},200", lambda url: slack(url).conversations_list()) == "POST POST"

    def test_azure(self, step, sent):
        from azure.core import PipelineClient
        from azure.core.rest import HttpRequest

        def send(url, method):
            with PipelineClient(url, policies=[]) as client:
                client.send_request(HttpRequest(method, url)).raise_for_status()

        assert (sent(f"{step},200", send, "POST"), sent(f"{step},200", send, "PUT")) == ("POST", "PUT PUT")

    def test_botocores_client_tokens(self, step, sent):
        def create(url, **token):
            return aws("secretsmanager", url).create_secret(Name="name", **token)

        assert sent(f"{step},200", create) == "POST"
        assert (
            sent(f"{step},200", lambda url: create(url, ClientRequestToken=current_key()), policy=KEYED) == "POST POST"
        )

    @pytest.mark.parametrize("client", ["openai", "botocore"])
    def test_what_their_makers_retry(self, step, client, sent):
        assert sent(f"{step},200", clients.SDKS[client]) == "POST POST"


@pytest.mark.parametrize(("method", "expected"), [("GET", "GET GET"), ("POST", "POST")])
def test_a_streamed_body_that_breaks_off_is_traced_to_its_request(method, expected, sent):
    async def stream(url):
        async with aiohttp.ClientSession() as session, session.request(method, url) as response:
            return [chunk async for chunk in response.content.iter_any()]

    assert sent("truncate,200", lambda url: LOOPS["asyncio"](lambda: stream(url))) == expected
    assert sent("truncate,200", lambda url: urllib3.request(method, url, preload_content=False).read()) == expected


def test_a_request_whose_method_cannot_be_seen_is_taken_for_a_write(sent):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert sent("drop,200", lambda url: pool.submit(clients.with_aiohttp, url, "POST").result()) == "POST"


def test_but_an_error_that_a_test_made_up_is_no_request():
    assert POLICY.call(Script(httpx.ReadTimeout("made up"), "ok")) == "ok"


PAGE = '<iframe src="//www.herokucdn.com/error-pages/{}.html">'


@pytest.mark.parametrize(
    ("headers", "body", "lost"),
    [
        ({}, ENVOY + "connection termination", True),
        ({"server": "istio-envoy"}, ENVOY + "local reset", True),
        ({"Server": "Envoy"}, "", True),
        ({"server": "envoy"}, ENVOY + "remote connection failure", False),
        ({"server": "envoy"}, ENVOY + "overflow", False),
        ({"server": "envoy"}, "no healthy upstream", False),
        ({"server": "envoy", "x-envoy-overloaded": "true"}, "", False),
        ({"server": "envoy", "x-envoy-upstream-service-time": "3"}, "busy", False),
        ({"server": "Cowboy"}, PAGE.format("application-error"), True),
        ({"server": "Heroku"}, PAGE.format("maintenance-mode"), False),
        ({"via": "1.1 vegur"}, "", True),
        ({"via": "1.1 vegur", "content-type": "application/json"}, "{}", False),
        ({"server": "Varnish", "retry-after": "0"}, "Error 503 Backend fetch failed", True),
        ({"via": "1.1 varnish"}, "Error 503 first byte timeout", True),
        ({"server": "Varnish"}, "Error 503 Backend is unhealthy. Guru Mediation", False),
        ({}, '{"error": {"code": 503, "status": "UNAVAILABLE"}}', True),
        ({"server": "nginx"}, "Service Unavailable", False),
    ],
)
def test_a_proxys_503(headers, body, lost):
    script = Script(httpx.Response(503, headers=headers, text=body, request=httpx.Request("POST", "http://127.0.0.1")))
    POLICY.call(script)
    assert script.calls == (1 if lost else 2)


def test_googles_unavailable_may_have_been_applied():
    from google.api_core.exceptions import ServiceUnavailable

    caught(POLICY.replace(idempotent=False).call, script := Script(ServiceUnavailable("")))
    assert script.calls == 1


@pytest.mark.parametrize(
    ("client", "script", "posts"),
    [("requests", "envoy", 1), ("aiohttp", "garbage", 1), ("requests", "overflow", 4), ("aiohttp", "400", 2)],
)
def test_a_ledger_acts_on_the_same_outcomes(client, script, posts, server):
    once = POLICY.replace(ledger=Ledger(MemoryStore()), idempotency_key=key_from_args("url"))(clients.PLAIN[client])
    url = server.url(script)
    errors = [caught(once, url, "POST") for _ in range(2)]
    assert (len(server.seen(url)), type(errors[1]) is LedgerError) == (posts, posts == 1)


@pytest.mark.parametrize("base", [ConnectionError, TimeoutError, requests.ConnectionError, ValueError])
@pytest.mark.parametrize(("status", "waits"), [(429, [7]), (404, [])])
def test_an_error_that_carries_a_status_is_judged_by_it(base, status, waits, fake_clock):
    class ApiError(base):
        status_code, headers = status, (("Retry-After", "7"),)

    caught(POLICY.replace(idempotent=False).call, Script(ApiError))
    assert fake_clock.sleeps == waits


@pytest.mark.parametrize("policy", [POLICY, POLICY.replace(idempotent=False)])
@pytest.mark.parametrize("error", [TryAgain, TimeoutError])
def test_a_lost_write_shows_through_a_group(policy, error, sent):
    def post_in_a_group(url):
        try:
            raise ExceptionGroup("", [caught(requests.post, url)])
        except ExceptionGroup as group:
            raise error from group

    def fail_in_a_group(url):
        try:
            requests.post(url)
        except requests.ConnectionError as lost:
            raise ExceptionGroup("", [ConnectionRefusedError()]) from lost

    assert (
        sent("drop,200", post_in_a_group, policy=policy) == sent("drop,200", fail_in_a_group, policy=policy) == "POST"
    )


def test_a_redirect_is_remembered_while_the_body_is_read(sent):
    assert sent("moved,truncate,200", lambda url: requests.post(url, stream=True).content) == "POST GET"


def test_a_slack_webhooks_returned_504(sent):
    from slack_sdk.webhook import WebhookClient

    assert sent("504,200", lambda url: WebhookClient(url, retry_handlers=[]).send(text="hello")) == "POST"


def test_urlretrieve_is_a_read(sent, tmp_path):
    assert sent("truncate,200", urllib.request.urlretrieve, tmp_path / "download") == "GET GET"
