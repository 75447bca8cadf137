"""Failures that a vendor or its SDK passes off as something else."""

import binascii
import json
import struct
import uuid

import pytest

from tests.support import clients
from tests.support.outcomes import BACKOFF, outcome, wait
from tests.support.script import Script


def aws(url, service):
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1}, defaults_mode="legacy")
    return clients.aws_session().create_client(service, region_name="us-east-1", endpoint_url=url, config=config)


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        *[(400, code, "retried") for code in ("Throttling", "ThrottlingException", "RequestTimeout")],
        (403, "RequestThrottled", "retried"),
        (503, "SlowDown", "retried"),
        (400, "ValidationException", "final"),
        (500, "InternalFailure", "unsafe"),
    ],
)
def test_aws_codes(status, code, expected, server):
    url = server.url(server.reply(status, {"__type": code, "message": "no"}))
    assert outcome(clients.with_botocore, url, idempotent=False) == expected


def test_every_throttle_code_that_botocore_knows():
    from botocore.exceptions import ClientError
    from botocore.retries.standard import ThrottledRetryableChecker

    for code in ThrottledRetryableChecker._THROTTLED_ERROR_CODES:
        error = ClientError({"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": 400}}, "Op")
        assert outcome(Script(error), idempotent=False) == "retried", code


def aws_event(code):
    fields = {":message-type": "exception", ":exception-type": code, ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    payload = b'{"message": "no"}'
    message = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message += struct.pack(">I", binascii.crc32(message)) + headers + payload
    return message + struct.pack(">I", binascii.crc32(message))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("throttlingException", "retried"),
        ("serviceUnavailableException", "retried"),
        ("modelStreamErrorException", "retried"),
        ("validationException", "final"),
    ],
)
def test_bedrock_inside_a_stream(code, expected, server):
    client = aws(server.url(server.reply(200, aws_event(code))), "bedrock-runtime")
    assert outcome(lambda: list(client.converse_stream(modelId="m")["stream"])) == expected


@pytest.mark.parametrize(
    ("token", "expected"), [(lambda: None, "unsafe"), (lambda: "order-1", "retried"), (uuid.uuid4, "unsafe")]
)
def test_a_lost_reply_to_run_instances(token, expected, server):
    client = aws(server.url("drop"), "ec2")

    def launch():
        return client.run_instances(MinCount=1, MaxCount=1, **({"ClientToken": str(token())} if token() else {}))

    assert outcome(launch) == expected
    assert outcome(client.describe_instances) == "retried"


def test_a_lost_reply_to_an_aws_operation_that_delivers_something(server):
    sqs, functions = aws(url := server.url("drop"), "sqs"), aws(url, "lambda")
    message = {"QueueUrl": url, "MessageBody": "hello"}
    assert outcome(lambda: sqs.send_message(**message)) == "unsafe"
    assert outcome(lambda: functions.invoke(FunctionName="charge")) == "unsafe"
    assert outcome(lambda: sqs.send_message(**message, MessageDeduplicationId="order-1")) == "retried"
    assert outcome(lambda: sqs.receive_message(QueueUrl=url)) == "retried"
    assert outcome(lambda: aws(url, "bedrock-runtime").invoke_model(modelId="m", body=b"{}")) == "retried"


def stream(server, error, event=""):
    body = f"{event}data: {json.dumps({'type': 'error', 'error': error})}\n\n".encode()
    return server.url(server.reply(200, body, {"Content-Type": "text/event-stream"}))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ({"type": "service_unavailable_error", "code": "server_is_overloaded"}, BACKOFF),
        ({"type": "server_error"}, BACKOFF),
        ({"type": "tokens", "code": "rate_limit_exceeded", "message": "Please try again in 3s."}, 3),
        ({"code": 502, "message": "a gateway's"}, BACKOFF),
        ({"type": "insufficient_quota", "code": "insufficient_quota"}, "quota_spent"),
        ({"type": "invalid_request_error"}, "final"),
    ],
)
def test_openai_inside_a_stream(error, expected, server):
    import openai

    with openai.OpenAI(api_key="dummy", base_url=stream(server, error), max_retries=0) as client:
        assert wait(lambda: list(client.chat.completions.create(model="m", messages=[], stream=True))) == expected


@pytest.mark.parametrize(
    ("kind", "expected"),
    [*[(kind, "retried") for kind in ("timeout_error", "overloaded_error", "api_error")], ("not_found_error", "final")],
)
def test_anthropic_inside_a_stream(kind, expected, server):
    import anthropic

    url = stream(server, {"type": kind, "message": "no"}, "event: error\n")
    with anthropic.Anthropic(api_key="dummy", base_url=url, max_retries=0) as client:
        assert (
            outcome(lambda: list(client.messages.create(model="m", max_tokens=1, messages=[], stream=True))) == expected
        )


@pytest.mark.parametrize("call", [clients.with_openai, clients.with_anthropic])
def test_a_409_and_an_empty_balance_from_a_model(call, server):
    assert outcome(call, server.url("409")) == "retried"
    empty = server.reply(400, {"error": {"message": "Your credit balance is too low to access the API."}})
    assert outcome(call, server.url(empty)) == "quota_spent"


def slack(url, method):
    import slack_sdk

    client = slack_sdk.WebClient("dummy", base_url=url + "/", retry_handlers=[], timeout=clients.timeout(url))
    return client.chat_postMessage(channel="c", text="t") if method == "post" else client.conversations_list()


@pytest.mark.parametrize(
    ("error", "post", "read"),
    [
        ("ratelimited", 8, 8),
        ("service_unavailable", 8, 8),
        ("internal_error", "unsafe", 8),
        ("fatal_error", "unsafe", 8),
        ("channel_not_found", "final", "final"),
    ],
)
def test_slack_answers_200(error, post, read, server):
    url = server.url(server.reply(200, {"ok": False, "error": error}, {"Retry-After": "8"}))
    assert (wait(slack, url, "post"), wait(slack, url, "read")) == (post, read)


def test_a_slack_post_that_times_out_is_sent_once(server):
    assert (outcome(slack, server.url("stall"), "post"), outcome(slack, server.url("stall"), "read")) == (
        "unsafe",
        "retried",
    )


@pytest.mark.parametrize(("kind", "expected"), [("RATE_LIMITED", 50), ("FORBIDDEN", "final")])
def test_github_graphql(kind, expected, server):
    import github

    headers = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "50"}
    url = server.url(server.reply(200, {"errors": [{"type": kind, "message": "no"}]}, headers))
    with github.Github(base_url=url, retry=None, seconds_between_requests=None, seconds_between_writes=None) as client:
        assert wait(client.requester.graphql_query, "query", {}) == expected


def test_stripe_reads_and_fixed_keys_are_retried(server):
    import stripe

    client = stripe.StripeClient("sk_test_dummy", base_addresses={"api": server.url("drop")}, max_network_retries=0)
    assert outcome(client.v1.customers.list) == "retried"
    assert outcome(lambda: clients.with_stripe(server.url("drop"), "order-1")) == "retried"
    assert outcome(clients.with_stripe, server.url("drop")) == "unsafe"


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (502, b"<html><title>Error 502 (Server Error)!!1</title></html>", "retried"),
        (503, {"error": "temporarily_unavailable"}, "retried"),
        (400, {"error": "invalid_grant", "error_description": "revoked at 502"}, "final"),
    ],
)
def test_google_auth(status, body, expected, server, monkeypatch):
    from google.auth import _exponential_backoff
    from google.auth.transport.requests import Request
    from google.oauth2.credentials import Credentials

    monkeypatch.setattr(_exponential_backoff, "ExponentialBackoff", lambda: [1])
    url = server.url(server.reply(status, body))
    credentials = Credentials(None, refresh_token="r", token_uri=url, client_id="i", client_secret="s")
    assert outcome(credentials.refresh, Request(), idempotent=False) == expected


def test_google_api_core(server):
    from google.api_core import exceptions
    from google.rpc.error_details_pb2 import RetryInfo

    assert wait(Script(exceptions.ResourceExhausted("no", details=[RetryInfo(retry_delay={"seconds": 37})]))) == 37
    assert outcome(Script(exceptions.ServiceUnavailable("no")), idempotent=False) == "unsafe"
    info = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37s"}
    url = server.url(server.reply(429, {"error": {"code": 429, "message": "no", "details": [info]}}))
    assert wait(clients.with_google_core, url) == wait(clients.with_google_client, url) == 37
