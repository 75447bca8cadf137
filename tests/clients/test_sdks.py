"""SDKs over HTTP, against a server that imitates their vendors."""

import asyncio
import functools
import socket
import threading

import h2.config
import h2.connection
import h2.events
import httpx
import pytest

from tests.clients import sdks
from tests.support.clients import timeout
from tests.support.outcomes import BACKOFF, outcome, wait
from tests.support.script import Script

MODELS = {
    **{name: getattr(sdks, name) for name in ("groq", "mistral", "cohere", "huggingface", "genai")},
    "litellm-anthropic": sdks.litellm,
    "litellm-openai": functools.partial(sdks.litellm, route="openai"),
}
OTHERS = ("tornado", "elasticsearch", "twilio", "kubernetes", "docker", "sendgrid", "aiobotocore")
READS = MODELS | {name: getattr(sdks, name) for name in OTHERS} | {"telegram": sdks.telegram}
WRITES = {name: functools.partial(getattr(sdks, name), method="POST") for name in OTHERS}
WRITES["telegram"] = lambda url: sdks.telegram(url, "send_message", 1, "text")


def failing(server, status, headers=None):
    body = {"error": {"message": "no", "code": status}, "message": "no", "code": status, "description": "no"}
    if headers:
        body["parameters"] = {"retry_after": int(headers["Retry-After"])}  # where Telegram has it
    return server.url(server.reply(status, body, headers))


@pytest.mark.parametrize("name", READS)
class TestReads:
    @pytest.mark.parametrize(("status", "expected"), [(429, BACKOFF), (500, BACKOFF), (502, BACKOFF), (404, "final")])
    def test_statuses(self, name, status, expected, server):
        assert wait(READS[name], failing(server, status)) == expected

    def test_a_hint(self, name, server):
        assert wait(READS[name], failing(server, 429, {"Retry-After": "30"}), idempotent=False) == 30

    @pytest.mark.parametrize("script", ["drop", "stall"])
    def test_a_lost_reply(self, name, script, server):
        assert outcome(READS[name], server.url(script)) == "retried"
        assert outcome(READS[name], server.url(script), idempotent=False) == "unsafe"

    def test_refused(self, name, server):
        assert outcome(READS[name], server.refused, idempotent=False) == "retried"


@pytest.mark.parametrize("name", WRITES)
class TestWrites:
    @pytest.mark.parametrize("script", ["drop", "stall", "502"])
    def test_a_lost_reply(self, name, script, server):
        url = failing(server, 502) if script == "502" else server.url(script)
        assert (outcome(WRITES[name], url), len(server.seen(url))) == ("unsafe", 1)

    def test_turned_away(self, name, server):
        assert outcome(WRITES[name], failing(server, 429)) == outcome(WRITES[name], server.refused) == "retried"


@pytest.mark.parametrize(("quota", "expected", "sent"), [("PerMinute", 37, 2), ("PerDay", "quota_spent", 1)])
def test_genai_quotas(quota, expected, sent, server):
    details = [{"violations": [{"quotaId": f"GenerateRequests{quota}PerProject"}]}, {"retryDelay": "37s"}]
    url = server.url(server.reply(429, {"error": {"code": 429, "message": "no", "details": details}}))
    assert (wait(sdks.genai, url), len(server.seen(url))) == (expected, sent)


def test_telegrams_own_error():
    from telegram.error import BadRequest, RetryAfter

    assert (wait(Script(RetryAfter(30))), wait(Script(BadRequest("no")))) == (30, "final")


@pytest.mark.parametrize(
    ("script", "expected"),
    [("429", "retried"), ("502", "unsafe"), ("drop", "unsafe"), ("reset", "unsafe"), ("stall", "unsafe")],
)
def test_a_post_by_tornados_async_client(script, expected, server):
    from tornado.httpclient import AsyncHTTPClient

    async def post(url):
        await AsyncHTTPClient().fetch(url, method="POST", body=b"", request_timeout=timeout(url))

    assert outcome(lambda: asyncio.run(post(server.url(script)))) == expected


def test_a_commit_to_the_hub_is_no_inference(server):
    from huggingface_hub import HfApi

    assert outcome(HfApi(endpoint=server.url("drop"), token="dummy").create_repo, "a/b") == "unsafe"


@pytest.mark.parametrize(
    ("refuse", "expected"),
    [
        (lambda http: http.reset_stream(1, 7), "retried"),
        (lambda http: http.close_connection(last_stream_id=0), "retried"),
        (lambda http: http.reset_stream(1, 2), "unsafe"),
        (lambda http: http.close_connection(last_stream_id=1), "unsafe"),
    ],
)
def test_http2_refuses_a_posts_stream(refuse, expected):
    def serve(listener):
        http = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        http.initiate_connection()
        with listener.accept()[0] as connection:
            while not any(isinstance(each, h2.events.StreamEnded) for each in http.receive_data(connection.recv(9999))):
                pass
            refuse(http)
            connection.sendall(http.data_to_send())
            while connection.recv(9999):
                pass

    def post():
        with socket.create_server(("127.0.0.1", 0)) as listener, httpx.Client(http1=False, http2=True) as client:
            threading.Thread(target=serve, args=(listener,), daemon=True).start()
            client.post(f"http://127.0.0.1:{listener.getsockname()[1]}")

    assert outcome(post) == expected


@pytest.mark.parametrize(
    ("name", "status", "message", "expected"),
    [
        ("cohere", 429, "Please try again in 20s.", 20),
        ("cohere", 429, "Monthly quota exceeded", "quota_spent"),
        ("huggingface", 402, "You have exceeded your monthly included credits", "quota_spent"),
        ("groq", 400, "You have reached your specified API usage limits", "quota_spent"),
    ],
)
def test_what_a_body_says(name, status, message, expected, server):
    assert wait(MODELS[name], server.url(server.reply(status, {"message": message}))) == expected


@pytest.mark.parametrize(("code", "expected"), [("server_error", "retried"), ("invalid_request_error", "final")])
def test_an_error_inside_groqs_stream(code, expected, server):
    from groq import Groq

    event = b'data: {"error": {"message": "no", "type": "%s"}}\n\n' % code.encode()
    url = server.url(server.reply(200, event, {"Content-Type": "text/event-stream"}))
    with Groq(api_key="dummy", base_url=url, max_retries=0) as client:
        assert outcome(lambda: [*client.chat.completions.create(model="m", messages=[], stream=True)]) == expected


@pytest.mark.parametrize(("status", "expected"), [(503, "retried"), (403, "final")])
def test_boto3s_upload_of_a_file(status, expected, server):
    import boto3
    from botocore.config import Config

    url = server.url(server.reply(status, b"<Error><Code>No</Code></Error>"))
    login = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "us-east-1"}
    client = boto3.client("s3", endpoint_url=url, config=Config(retries={"total_max_attempts": 1}), **login)
    assert outcome(client.upload_file, __file__, "bucket", "key") == expected
