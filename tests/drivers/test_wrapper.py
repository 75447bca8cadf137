"""The wrapper has its function's parameters, and must pass every call on as the function would take it."""

import asyncio
import inspect
import io
import itertools
import traceback
from unittest import mock

import pytest

from retry_policy import PendingQueue, RetryPolicy, add_listener, fixed, retry_policy
from retry_policy._call.run import Run
from retry_policy.stores import MemoryStore
from retry_policy.testing import FakeClock
from tests.support.script import Script, caught

POLICY = retry_policy(backoff=fixed(0))
SIGNATURES = [
    "",
    "a",
    "a, b=2, c=3",
    "a, /, b=2",
    "a=1, /, **rest",
    "*, a, b=2",
    "a, b=2, *rest, c=3, **more",
    "*rest",
    "fn, type=2, *, value=3, link=4, p0=5",  # names that the wrapper uses too
    "a, idempotency_key=None",
]
CALLS = [
    (args, dict.fromkeys(names, "named"))
    for args in [(), ("x",), ("x", "y"), ("x", "y", "z")]
    for names in [(), ("a",), ("b",), ("c",), ("a", "c"), ("value", "p0")]
]


def result_of(call, args, kwargs):
    try:
        result = call(*args, **kwargs)
        return asyncio.run(result) if inspect.iscoroutine(result) else result
    except TypeError as error:
        return str(error)


@pytest.mark.parametrize("signature", SIGNATURES)
@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("failures", [0, 1])
def test_arguments_arrive_as_they_would_without_a_policy(signature, kind, failures):
    fails = itertools.cycle([True] * failures + [False])
    names = {"check": lambda: None}
    exec(f"{kind} work({signature}):\n    check()\n    return dict(locals())", names)
    expected = [result_of(names["work"], *call) for call in CALLS]
    names["check"] = lambda: next(fails) and Script(TimeoutError)()
    for policy in (POLICY, POLICY.replace(on_attempt=id)):
        assert [result_of(policy(names["work"]), *call) for call in CALLS] == expected


def test_a_record_holds_the_arguments_that_were_passed_even_if_they_equal_the_defaults():
    queue = PendingQueue(MemoryStore())

    @retry_policy(pending=queue, max_tries=1)
    def send(order, currency="EUR", speed="slow"):
        raise ConnectionRefusedError

    caught(send, 1, speed="slow")
    assert [call.arguments for call in queue] == [{"order": 1, "speed": "slow"}]


def test_a_traceback_shows_the_wrappers_line():
    error = caught(POLICY(lambda order: 1 / order), 0)
    assert "value = fn(p0)" in "".join(traceback.format_exception(error))


def test_the_fake_clock_takes_productions_path():
    work = POLICY(lambda body: 1)
    with mock.patch.object(Run, "start", wraps=Run.start) as start:
        for _ in range(2):
            with FakeClock():
                work(b"")
            work(b"")
        assert start.call_count == 0
        work(io.BytesIO())
        assert start.call_count == 1


def test_a_wrapper_follows_listeners_and_clocks_that_come_and_go():
    heard, work = [], retry_policy(backoff=fixed(600))(lambda script: script())
    work(int)
    with add_listener(on_attempt=heard.append):
        work(int)
    with FakeClock() as clock:
        work(Script(TimeoutError, "ok"))
    assert (len(heard), clock.sleeps) == (1, [600])


@pytest.mark.parametrize("method", ["call", "acall"])
def test_call_and_acall_stay_ordinary_methods(method):
    policy = retry_policy()
    signature = inspect.signature(getattr(policy, method))
    assert result_of(getattr(policy, method), [int], {}) == 0
    with mock.patch.object(RetryPolicy, method, return_value="patched"):
        assert result_of(getattr(policy, method), [int], {}) == "patched"
    assert inspect.signature(getattr(policy, method)) == signature
