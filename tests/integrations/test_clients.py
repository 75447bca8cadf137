"""One table of scenarios, for every client."""

import asyncio
import contextlib
import contextvars
import functools
import gzip
import io
import os
import pickle
import random
import uuid

import aiohttp
import httpx
import httpx2
import pytest
import requests

from retry_policy import (
    CircuitBreaker,
    CircuitOpenError,
    Ledger,
    PendingQueue,
    RateLimiter,
    RetryBudget,
    TryAgain,
    failure_of,
    fixed,
    key_from_args,
    random_key,
    retry_policy,
)
from retry_policy.integrations import httpx as for_httpx
from retry_policy.integrations import httpx2 as for_httpx2
from retry_policy.integrations.aiohttp import retry_middleware
from retry_policy.integrations.requests import RetryAdapter
from retry_policy.stores import MemoryStore
from tests.support.script import Script, caught

PLAIN = retry_policy(max_tries=3, backoff=fixed(0))
KEYED = PLAIN.replace(idempotency_key=random_key)


class Answer(int):
    """A status, with the body that the caller received."""

    @classmethod
    def of(cls, response):
        answer = cls(response.status_code)
        answer.received = response.content
        return answer


async def as_async(chunks):
    for chunk in iter(lambda: chunks.read(4), b"") if hasattr(chunks, "read") else chunks:
        yield chunk


@contextlib.contextmanager
def with_requests(policy, **options):
    with requests.Session() as session:
        session.mount("http://", RetryAdapter(policy, pool_maxsize=2, pool_block=True, **options))
        yield lambda method, url, body=None, **rest: Answer.of(session.request(method, url, data=body, **rest))


@contextlib.contextmanager
def with_httpx(client, ours, policy, **options):
    inner = client.HTTPTransport(limits=client.Limits(max_connections=2), verify=False)
    transport = ours.RetryTransport(policy, inner, **options)
    with client.Client(transport=transport, follow_redirects=True) as session:

        def send(method, url, body=None, **rest):
            response = session.request(method, url, content=body, **rest)
            assert response.elapsed is not None
            return Answer.of(response)

        yield send


@contextlib.contextmanager
def on_a_loop(opened, send):
    """Each request runs in its caller's context, so that it is inside the caller's policy."""
    with asyncio.Runner() as runner:
        session = runner.run(opened())
        yield lambda *args, **rest: runner.run(send(session, *args, **rest), context=contextvars.copy_context())
        runner.run(session.__aexit__(None, None, None))


def with_async_httpx(client, ours, policy, **options):
    async def opened():
        inner = client.AsyncHTTPTransport(limits=client.Limits(max_connections=2), verify=False)
        return await client.AsyncClient(
            transport=ours.AsyncRetryTransport(policy, inner, **options), follow_redirects=True
        ).__aenter__()

    async def send(session, method, url, body=None, **rest):
        if hasattr(body, "read"):  # async httpx takes no files
            body = body.read()
        content = body if isinstance(body, bytes | None) else as_async(body)
        return Answer.of(await session.request(method, url, content=content, **rest))

    return on_a_loop(opened, send)


def with_aiohttp(policy, **options):
    async def opened():
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=2), middlewares=[retry_middleware(policy, **options)]
        )
        return await session.__aenter__()

    async def send(session, method, url, body=None, files=None, **rest):
        data = files or (body if isinstance(body, bytes | io.IOBase | None) else as_async(body))
        async with session.request(method, url, data=data, **rest) as response:
            answer = Answer(response.status)
            answer.received = await response.content.read()
            return answer

    return on_a_loop(opened, send)


CLIENTS = {
    "requests": with_requests,
    "httpx": functools.partial(with_httpx, httpx, for_httpx),
    "httpx2": functools.partial(with_httpx, httpx2, for_httpx2),
    "httpx-async": functools.partial(with_async_httpx, httpx, for_httpx),
    "httpx2-async": functools.partial(with_async_httpx, httpx2, for_httpx2),
    "aiohttp": with_aiohttp,
}


@pytest.fixture(params=CLIENTS)
def client(request):
    with contextlib.ExitStack() as stack:
        yield lambda policy, **options: stack.enter_context(CLIENTS[request.param](policy, **options))


def outcome(send, *args, **kwargs):
    try:
        return send(*args, **kwargs)
    except Exception as error:
        return failure_of(error).reason


@pytest.mark.parametrize(
    ("policy", "method", "script", "ending", "sent"),
    [
        (PLAIN, "GET", "503,drop,200", 200, 3),
        (PLAIN, "PUT", "reset,500,200", 200, 3),
        (PLAIN, "GET", "503", 503, 3),
        (PLAIN, "GET", "400,200", 400, 1),
        (PLAIN, "GET", "quota,200", 429, 1),
        (PLAIN, "GET", "google403,403", 403, 2),
        (PLAIN, "POST", "drop,200", "unsafe", 1),
        (PLAIN, "PATCH", "500,200", 500, 1),
        (PLAIN, "POST", "envoy,200", 503, 1),
        (PLAIN, "POST", "overflow,200", 200, 2),
        (PLAIN, "GET", "envoy,200", 200, 2),
        (PLAIN.replace(rewind=False), "POST", "503,200", 200, 2),
        (PLAIN, "POST", "429,503,200", 200, 3),
        (PLAIN, "POST", "again,503,200", 200, 3),
        (PLAIN.replace(idempotent=True), "POST", "drop,200", 200, 2),
        (PLAIN.replace(idempotent=False), "PUT", "500,200", 500, 1),
        (PLAIN.replace(idempotent=False), "PUT", "drop,200", "unsafe", 1),
        (PLAIN, "GET", "drop", "max_tries", 3),
        (KEYED, "POST", "drop,reset,200", 200, 3),
        (KEYED, "POST", "drop,inuse,200", 200, 3),
        (KEYED, "PATCH", "again,drop,200", 200, 3),
    ],
)
def test_table(client, policy, method, script, ending, sent, server):
    url = server.url(script)
    assert outcome(client(policy), method, url, b"body") == ending
    assert [request.body for request in server.seen(url)] == [b"body"] * sent
    assert policy is not KEYED or server.times_applied(url) == 1


def test_each_write_has_its_own_key_and_a_header_already_set_wins(client, server):
    send, url = client(KEYED), server.url("200")
    send("POST", url), send("POST", url), send("GET", url), send("POST", url, headers={"idempotency-key": "mine"})
    first, second, *rest = [request.key for request in server.seen(url)]
    assert (len({first, second, None}), rest) == (3, [None, "mine"])
    assert client(PLAIN)("POST", server.url("drop,200"), headers={"Idempotency-Key": "also mine"}) == 200


def test_a_provider_sees_the_request(client, server):
    send, url = client(PLAIN.replace(idempotency_key=key_from_args("method", "url", "body"))), server.url("200")
    for body in (b"a", b"a", b"b"):
        send("POST", url, body)
    assert server.times_applied(url) == 2


@pytest.mark.parametrize(
    "make", [lambda data: {"body": io.BytesIO(data)}, lambda data: {"files": {"f": io.BytesIO(data)}}]
)
def test_different_uploads_never_share_a_key(client, make, server):
    send, url, uploads = client(PLAIN), server.url("200"), [b"AAA", b"BBB"]

    @KEYED
    def job():
        for upload in uploads:
            send("POST", url, **make(upload))
        if len(server.seen(url)) == 2:
            uploads.reverse()
            raise TryAgain

    job()
    keys = [request.key for request in server.seen(url)]
    assert keys[0] == keys[3] != keys[1] == keys[2]
    hashing = client(PLAIN.replace(idempotency_key=key_from_args("method", "url", "body")))
    for data in (b"AAA", b"BBB"):
        with contextlib.suppress(TypeError):  # a stream can't be hashed
            hashing("POST", url, **make(data))
    assert server.times_applied(url) == len(server.seen(url)) - 2
    assert [b"AAA" in request.body for request in server.seen(url)[:2]] == [True, False]


def test_a_key_cannot_smuggle_a_header(client, server):
    with pytest.raises(ValueError, match="printable ASCII"):
        client(PLAIN.replace(idempotency_key=lambda call: "a\r\nX: y"))("POST", server.url("200"))


@pytest.mark.parametrize("policy", [PLAIN, KEYED])
@pytest.mark.parametrize("make", [lambda: {"body": b"same"}, lambda: {"files": {"f": io.BytesIO(b"same")}}])
def test_two_posts_inside_a_retried_keyed_call(client, policy, make, server):
    send, url = client(policy), server.url("200")

    @KEYED
    def checkout():
        send("POST", url, **make()), send("POST", url, **make())
        if len(server.seen(url)) < 6:
            raise TryAgain

    checkout()
    keys = [request.key for request in server.seen(url)]
    assert (keys, len({*keys, None})) == (keys[:2] * 3, 3)


@pytest.mark.parametrize("policy", [PLAIN, KEYED])
@pytest.mark.parametrize("script", ["drop,200", "200"])
def test_an_unkeyed_outer_policy_does_not_repeat_a_write(client, policy, script, server):
    send, url = client(policy.replace(max_tries=1)), server.url(script)
    assert outcome(PLAIN.call, lambda: send("POST", url) and Script(TimeoutError)()) == "unsafe"
    assert len(server.seen(url)) == 1


@pytest.mark.parametrize("outer", [PLAIN, KEYED])
def test_nor_one_whose_random_key_it_was_not_given(client, outer, server):
    send = client(PLAIN.replace(max_tries=1))

    def post(url, key=None):
        return send("POST", url, headers={"Idempotency-Key": key or str(uuid.UUID(bytes=os.urandom(16), version=4))})

    assert outcome(outer.call, post, server.url("drop,200")) == "unsafe"
    assert outer.call(post, server.url("drop,200"), str(uuid.uuid4())) == 200


@pytest.mark.parametrize("request_at", [lambda url, now: (url, now.encode()), lambda url, now: (f"{url}?at={now}",)])
def test_a_write_with_a_timestamp_is_not_sent_again_under_a_new_key(client, request_at, server):
    send, url, clock = client(PLAIN.replace(max_tries=1)), server.url("drop,200"), iter("12345")
    assert outcome(KEYED.call, lambda: send("POST", *request_at(url, next(clock)))) == "unsafe"
    assert len(server.seen(url)) == 1


def test_a_client_that_is_opened_in_each_attempt_sends_the_same_key(client, server):
    KEYED.call(lambda url: client(KEYED.replace(max_tries=1))("POST", url, b"body"), url := server.url("drop,200"))
    assert (len(server.seen(url)), server.times_applied(url)) == (2, 1)


def test_other_key_headers_count(client, server):
    assert client(PLAIN)("POST", server.url("drop,200"), headers={"PayPal-Request-Id": "mine"}) == 200


def test_a_ledgers_key_is_not_taken_for_the_servers(client, server):
    send, url = client(PLAIN), server.url("drop,200")
    caught(KEYED.replace(ledger=Ledger(MemoryStore())).call, send, "POST", url)
    assert [request.key for request in server.seen(url)] == [None]


@pytest.mark.parametrize("method", ["PUT", "POST"])
class TestBodies:
    def test_a_file_is_resent_whole(self, client, method, server, tmp_path):
        (tmp_path / "body").write_bytes(body := bytes(range(256)) * 1000)
        with (tmp_path / "body").open("rb") as file:
            assert client(KEYED)(method, url := server.url("503,drop,200"), file) == 200
        assert [request.body == body for request in server.seen(url)] == [True] * 3

    def test_multipart_is_resent_whole(self, client, method, server):
        assert client(PLAIN)(method, url := server.url("503,200"), files={"f": io.BytesIO(b"contents")}) == 200
        first, second = server.seen(url)
        assert b"contents" in first.body == second.body

    def test_a_stream_is_not_resent(self, client, method, server):
        assert client(PLAIN)(method, url := server.url("503,200"), (chunk for chunk in (b"a", b"b"))) == 503
        assert [request.body for request in server.seen(url)] == [b"ab"]

    def test_a_stream_that_never_left_is(self, client, method, server):
        assert outcome(client(PLAIN), method, server.refused, (chunk for chunk in (b"a", b"b"))) == "max_tries"


def test_a_pool_of_two(client, server):
    assert client(PLAIN.replace(max_tries=102))("GET", server.url("big,429," * 50 + "200")) == 200


@pytest.mark.parametrize("framing", ["length", "chunked", "close"])
@pytest.mark.parametrize("compressed", [False, True])
class TestErrorBodies:
    @pytest.fixture
    def reply(self, framing, compressed, server):
        headers = {"Content-Encoding": "gzip"} if compressed else {}
        return lambda status, body: server.reply(status, gzip.compress(body) if compressed else body, headers, framing)

    def test_a_small_one_is_read(self, client, reply, server):
        send, url = client(KEYED), server.url(reply(429, body := b'{"code": "insufficient_quota"}'))
        assert (send("GET", url).received, len(server.seen(url))) == (body, 1)
        assert send("POST", server.url(reply(409, b'{"code": "idempotency_key_in_use"}') + ",200")) == 200

    @pytest.mark.parametrize("size", [0, 65536, 65537, 300_000])
    def test_any_reaches_the_caller_whole(self, client, reply, size, server):
        url = server.url(reply(503, body := random.Random(0).randbytes(size)))
        assert client(PLAIN.replace(max_tries=4))("GET", url).received == body  # more tries than the pool has room for


def test_a_broken_error_body_frees_its_connection(client, server):
    broken = server.reply(503, b"9\r\nshort", {"Transfer-Encoding": "chunked"}, "close")
    assert client(PLAIN.replace(max_tries=5))("GET", server.url(f"{broken}," * 4 + "200")) == 200


def test_a_throttle_whose_body_breaks_off_is_still_a_throttle(client, server, fake_clock):
    broken = server.reply(429, b"9\r\nshort", {"Transfer-Encoding": "chunked", "Retry-After": "7"}, "close")
    assert client(PLAIN.replace(max_tries=5))("POST", server.url(f"{broken}," * 4 + "200")) == 200
    assert fake_clock.sleeps == [7] * 4
    assert isinstance(caught(client(PLAIN), "POST", server.url(broken)), Exception)  # when the body is read


def test_the_key_can_go_in_another_header(client, server):
    assert client(KEYED, key_header="X-Request-Key")("POST", url := server.url("drop,200")) == 200
    first, second = server.seen(url)
    assert (first.key, len(first.headers["X-Request-Key"])) == (None, 36)
    assert first.headers["X-Request-Key"] == second.headers["X-Request-Key"]
    send = client(PLAIN, key_header="X-Request-Key")
    assert send("POST", server.url("drop,200"), headers={"x-request-key": "order-1"}) == 200
    assert outcome(send, "POST", server.url("drop,200")) == "unsafe"


@pytest.mark.parametrize("name", ["", "two words", "A\r\nB", None])
def test_a_key_header_must_be_a_name(client, name):
    assert "key_header" in str(caught(client, KEYED, key_header=name))


def test_guards_hooks_and_the_fake_clock(client, server, fake_clock):
    attempts = []
    policy = retry_policy(
        backoff=fixed(1),
        limiter=RateLimiter(41, per=120),
        breaker=CircuitBreaker(3),
        budget=RetryBudget(0, reserve=2),
        labels=lambda call: {"method": call.arguments["method"]},
        on_attempt=attempts.append,
    )
    send = client(policy)
    assert (send("GET", server.url("429+9,500")), fake_clock.sleeps) == (500, pytest.approx([9, 1, 2], rel=0.05))
    assert [(a.status, a.host, a.labels) for a in attempts[:1]] == [(429, "127.0.0.1", {"method": "GET"})]
    assert type(caught(send, "GET", server.url("500"))) is CircuitOpenError
    assert type(caught(send, "GET", server.url("200"))) is CircuitOpenError


def test_options_that_make_no_sense_are_refused(client):
    store = MemoryStore()
    for option, value in {
        "fallback": id,
        "verify": id,
        "pending": PendingQueue(store),
        "ledger": Ledger(store),
    }.items():
        with pytest.raises(TypeError, match=f"{option} can't serve a whole client"):
            client(retry_policy(**{option: value}))
    with pytest.raises(TypeError, match="policy must be"):
        client(retry_policy)


def test_other_mistakes():
    for make, message in [
        (lambda: for_httpx.RetryTransport().handle_request(httpx2.Request("GET", "http://127.0.0.1")), "is for httpx:"),
        (lambda: RetryAdapter(max_retries=3), "max_tries"),
        (lambda: for_httpx.RetryTransport(retry_policy(attempt_timeout=1)), "attempt_timeout"),
        (lambda: for_httpx.RetryTransport(transport=httpx2.MockTransport(id)), "a sync httpx transport"),
        (lambda: for_httpx2.AsyncRetryTransport(transport=httpx.MockTransport(id)), "an async httpx2 transport"),
    ]:
        with pytest.raises(TypeError, match=message):
            make()


def test_a_session_still_pickles(server):
    with requests.Session() as session:
        session.mount("http://", RetryAdapter(PLAIN))
        assert pickle.loads(pickle.dumps(session)).get(server.url("503,200")).ok


def test_a_mock_transport_and_a_body_that_was_peeked_at(server, fake_clock):
    answers = [httpx.Response(200), httpx.Response(429, text="slow down")]
    with httpx.Client(
        transport=for_httpx.RetryTransport(None, httpx.MockTransport(lambda request: answers.pop()))
    ) as client:
        assert client.get(server.refused).status_code == 200
    client = httpx.Client(transport=for_httpx.RetryTransport())
    assert client.get(server.url("quota")).json()["error"]["type"] == "insufficient_quota"
    client.close()


def test_the_openai_sdk_over_the_transport(server):
    import openai

    url = server.url("429,drop,200")
    options = {"api_key": "dummy", "base_url": url, "max_retries": 0}
    with openai.OpenAI(**options, http_client=httpx2.Client(transport=for_httpx2.RetryTransport(KEYED))) as client:
        assert client.embeddings.with_raw_response.create(input="x", model="m").status_code == 200
    assert (len(server.seen(url)), server.times_applied(url)) == (3, 1)

    async def main():
        http = httpx2.AsyncClient(transport=for_httpx2.AsyncRetryTransport(KEYED))
        client = openai.AsyncOpenAI(**options | {"base_url": server.url("503,200")}, http_client=http)
        try:
            return await client.embeddings.with_raw_response.create(input="x", model="m")
        finally:
            await client.close()

    assert asyncio.run(main()).status_code == 200
