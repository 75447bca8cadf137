import errno
import socket
import ssl
from types import SimpleNamespace

import httpx
import pytest
import requests
import urllib3

from retry_policy import TRANSIENT, CallParked, CircuitBreaker, CircuitOpenError, TryAgain, fixed, retry_policy
from retry_policy.testing import FakeClock, FakeResponse
from tests.support.script import Script, StatusError, caught


def waits(step, **options):
    clock = FakeClock()
    try:
        retry_policy(max_tries=2, clock=clock, backoff=fixed(1), **options).call(Script(step))
    except Exception as error:
        assert error is step
    return clock.sleeps


def retried(step, **options):
    return bool(waits(step, **options))


def linked(error, cause=None, context=None):
    error.__cause__, error.__context__ = cause, context
    return error


class Mine(Exception):
    pass


@pytest.mark.parametrize("make", [StatusError, FakeResponse])
def test_transient_statuses(make):
    assert [status for status in range(100, 600) if retried(make(status))] == [408, 429, *range(500, 600)]


@pytest.mark.parametrize(
    "error",
    [
        ConnectionError(),
        BrokenPipeError(),
        TimeoutError(),
        socket.gaierror(),
        ssl.SSLEOFError(),
        OSError(errno.ENETUNREACH, "unreachable"),
        TryAgain(),
        requests.ConnectionError(),
        linked(requests.ConnectionError(), context=KeyError()),
        httpx.ConnectError("no request is set"),
        httpx.PoolTimeout(""),
        urllib3.exceptions.NameResolutionError("host", None, socket.gaierror()),
        linked(httpx.ConnectError(""), cause=FileNotFoundError()),
        linked(Mine(), cause=ConnectionResetError()),
        linked(Mine(), cause=StatusError(503)),
        linked(TryAgain(), cause=StatusError(401)),
        ExceptionGroup("", [TimeoutError(), ExceptionGroup("", [StatusError(503)])]),
    ],
    ids=repr,
)
def test_transient_errors(error):
    assert retried(error)


@pytest.mark.parametrize(
    "error",
    [
        ValueError(),
        OSError(),
        FileNotFoundError(),
        PermissionError(),
        OSError(errno.ENOSPC, "full"),
        TimeoutError(errno.ETIMEDOUT, "timed out", "/a/file"),
        ssl.SSLCertVerificationError(),
        requests.JSONDecodeError("", "", 0),
        httpx.LocalProtocolError(""),
        CircuitOpenError(),
        linked(KeyError(), context=ConnectionResetError()),
        linked(KeyError(), cause=ConnectionResetError()),
        linked(Mine(), context=ConnectionResetError()),
        linked(httpx.ConnectError(""), cause=TypeError()),
        ExceptionGroup("", [TimeoutError(), KeyError()]),
    ],
    ids=repr,
)
def test_final_errors(error):
    assert not retried(error)


@pytest.mark.parametrize("status", [400, 401])
class TestBadRequestAndUnauthorized:
    @pytest.mark.parametrize("rule", [Exception, BaseException, StatusError, "4xx", [TRANSIENT, 403]])
    def test_stay_shut(self, status, rule):
        for step in (StatusError(status), FakeResponse(status), linked(Mine(), cause=StatusError(status))):
            assert not retried(step, retry_on=rule)
        assert not retried(ExceptionGroup("", [StatusError(status)]), retry_on=rule)

    def test_open_to_the_exact_number_or_a_predicate(self, status):
        assert retried(StatusError(status), retry_on=status)
        assert retried(FakeResponse(status), retry_on=[status])
        assert retried(StatusError(status), retry_on=lambda error: error.status_code == status)
        assert retried(FakeResponse(status), retry_if_result=lambda response: True)
        assert not retried(StatusError(status), retry_on=status, never_on="4xx")


def test_retry_on_replaces_the_default():
    assert retried(KeyError(), retry_on=LookupError)
    assert not retried(TimeoutError(), retry_on=LookupError)
    assert not retried(FakeResponse(503), retry_on=Exception)
    assert not retried(TimeoutError(), retry_on=[])
    assert all(retried(error, retry_on={TRANSIENT, KeyError, Mine}) for error in (KeyError(), Mine(), TimeoutError()))


def test_a_status_class_is_exactly_its_hundred():
    assert [status for status in range(100, 600) if retried(FakeResponse(status), retry_on=" 3XX ")] == [
        *range(300, 400)
    ]


@pytest.mark.parametrize("rule", [503, "5xx", StatusError, TRANSIENT, lambda error: error.status_code == 503])
def test_never_on_wins(rule):
    assert not retried(StatusError(503), never_on=rule)
    assert not retried(ExceptionGroup("", [TimeoutError(), StatusError(503)]), never_on=rule)


def test_never_on_beats_polling():
    assert not retried(FakeResponse(404), never_on=404, retry_if_result=bool)
    assert retried(FakeResponse(410), never_on=404, retry_if_result=bool)


def test_groups():
    group = ExceptionGroup(
        "", [KeyError(), StatusError(429, {"Retry-After": "9"}), StatusError(503, {"Retry-After": "4"})]
    )
    assert waits(group, retry_on=ExceptionGroup) == [9]
    assert retried(group, retry_on=lambda error: isinstance(error, ExceptionGroup))
    assert not retried(group, retry_on=Exception, never_on=ExceptionGroup)
    assert retried(ExceptionGroup("", [ConnectionRefusedError()]), idempotent=False)
    assert not retried(ExceptionGroup("", [ConnectionRefusedError(), TimeoutError()]), idempotent=False)
    assert not retried(ExceptionGroup("", [TimeoutError(), ConnectionRefusedError()]), idempotent=False)


@pytest.mark.parametrize(
    "error", [CallParked(), linked(Mine(), context=CallParked()), ExceptionGroup("", [CallParked()])]
)
def test_a_parked_call_is_never_retried(error):
    assert not retried(error, retry_on=Exception)


def test_a_refusal_that_is_retried_is_waited_out():
    assert waits(CircuitOpenError("", 17), retry_on=CircuitOpenError) == [17]


def test_a_predicate_that_raises_does_not_match_and_is_logged(caplog):
    assert retried(TimeoutError(), retry_on=[lambda error: error.missing, lambda error: True])
    assert not retried(TimeoutError(), retry_on=lambda error: error.missing)
    assert "a predicate in retry_on raised AttributeError" in caplog.text


def test_predicates_see_only_exceptions():
    assert not retried(FakeResponse(404), retry_on=lambda error: True)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        *[(step, True) for step in (ConnectionRefusedError(), socket.gaierror(), httpx.ConnectTimeout(""), TryAgain())],
        *[(make(status), True) for make in (StatusError, FakeResponse) for status in (429, 503)],
        *[(make(status), False) for make in (StatusError, FakeResponse) for status in (408, 500, 502, 504)],
        (TimeoutError(), False),
        (requests.ConnectionError(), False),
        (linked(httpx.ReadTimeout(""), context=ConnectionRefusedError()), False),
        (linked(TryAgain(), context=TimeoutError()), False),
        (linked(TryAgain(), context=KeyError()), True),
        (SimpleNamespace(status=503, headers={}, history=[FakeResponse(303)]), False),
    ],
    ids=repr,
)
def test_what_is_not_idempotent_is_repeated_only_if_it_was_not_applied(step, expected):
    assert retried(step, idempotent=False) == expected
    assert retried(step, idempotent=True)


@pytest.mark.parametrize(
    "value",
    [
        {"status": 503, "headers": {}},
        SimpleNamespace(status=503),
        SimpleNamespace(status="503", headers={}),
        SimpleNamespace(status=True, headers={}),
        SimpleNamespace(status=5030, headers={}),
    ],
)
def test_values_that_are_not_responses(value):
    assert not retried(value)


def test_a_web_frameworks_own_answer_is_not_retried():
    import aiohttp.web
    import django.conf
    import django.http
    import fastapi
    import flask
    import werkzeug.exceptions

    django.conf.settings.configured or django.conf.settings.configure()
    answers = [
        fastapi.Response(status_code=503),
        flask.Response(status=503),
        django.http.HttpResponse(status=503),
        aiohttp.web.Response(status=503),
        linked(fastapi.HTTPException(503), cause=TimeoutError()),
        linked(werkzeug.exceptions.ServiceUnavailable(), cause=TimeoutError()),
        aiohttp.web.HTTPServiceUnavailable(),
    ]
    assert [retried(answer) for answer in answers] == [False] * len(answers)


def test_errors_inside_a_200_stream():
    import anthropic
    import httpx2
    import openai

    request = httpx2.Request("POST", "http://127.0.0.1")
    response = httpx2.Response(200, request=request)
    assert retried(anthropic.APIStatusError("", response=response, body={"error": {"type": "overloaded_error"}}))
    assert retried(openai.APIError("", request, body={"type": "server_error"}))
    assert not retried(openai.APIError("", request, body={"type": "invalid_request_error"}))


def test_githubs_secondary_limit_means_a_minute():
    import github

    assert waits(
        github.RateLimitExceededException(403, {"message": "You have exceeded a secondary rate limit"}, {})
    ) == [60]


def test_googles_errors_without_a_response():
    from google.api_core import exceptions

    assert retried(exceptions.ServiceUnavailable(""))
    assert retried(exceptions.RetryError("", exceptions.TooManyRequests("")))
    assert not retried(exceptions.NotFound(""))


class TestHostileObjects:
    def test_attributes_that_raise(self):
        class Hostile(Exception):
            def __getattr__(self, name):
                raise RuntimeError

            def __str__(self):
                raise RuntimeError

        class Value:
            __getattr__ = Hostile.__getattr__

        assert not retried(Hostile())
        assert retried(Hostile(), retry_on=Hostile)
        for _ in range(2):
            assert isinstance(retry_policy().call(Value), Value)

    def test_a_chain_that_loops(self):
        first, second = Mine(), requests.ConnectionError()
        linked(first, second, second)
        linked(second, first, first)
        assert retried(first)

    def test_headers_without_end(self):
        endless = SimpleNamespace(items=lambda: iter(lambda: ("a", "b"), None))
        assert retried(SimpleNamespace(status=503, headers=endless))

    def test_an_error_that_is_falsy_or_frozen(self):
        class Odd(ConnectionError):
            def __bool__(self):
                return False

            def __setattr__(self, name, value):
                raise AttributeError

        with pytest.raises(Odd, match="gave up after 2 tries"):
            retry_policy(max_tries=2, backoff=fixed(0), max_time=60).call(Script(Odd))


def test_every_predicate_counts_and_sees_each_leaf():
    rules = [lambda error: isinstance(error, KeyError), lambda error: isinstance(error, Mine)]
    assert retried(ExceptionGroup("", [KeyError(), Mine()]), retry_on=rules)


def test_status_rules_end_where_they_should():
    assert retried(FakeResponse(100), retry_on=100)
    assert not retried(FakeResponse(500), retry_on="4xx")


@pytest.mark.parametrize("order", [1, -1])
def test_one_leaf_is_enough_to_make_a_group_unsafe_or_a_throttle(order):
    post = httpx.ReadTimeout("", request=httpx.Request("POST", "http://127.0.0.1"))
    assert not retried(ExceptionGroup("", [post, TimeoutError()][::order]))
    breaker = CircuitBreaker(1)
    assert waits(
        ExceptionGroup("", [StatusError(429, {"Retry-After": "0.5"}), TimeoutError()][::order]), breaker=breaker
    ) == [0.5]


def test_what_the_caller_was_handling_is_not_the_attempts_failure():
    def work():
        raise requests.ConnectionError

    for earlier, idempotent, expected in [(ConnectionRefusedError, False, []), (CallParked, None, [1])]:
        try:
            raise earlier
        except earlier:
            caught(
                retry_policy(max_tries=2, clock=(clock := FakeClock()), backoff=fixed(1), idempotent=idempotent)(work)
            )
        assert clock.sleeps == expected
