import asyncio
import copy
import functools
import inspect
import pickle
from datetime import timedelta

import pytest

from retry_policy import (
    TRANSIENT,
    CircuitBreaker,
    RateLimiter,
    RetryPolicy,
    TryAgain,
    exponential,
    failure_of,
    fixed,
    key_from_args,
    retry_policy,
)
from retry_policy.stores import MemoryStore
from retry_policy.testing import FakeClock
from tests.support.script import Script, caught


async def later(*args): ...


@pytest.mark.parametrize(
    ("option", "values"),
    {
        "max_tries": [0, -1, "3", 2.5, True],
        "max_time": [0, -1, float("nan"), float("inf"), "3", timedelta(days=-1), timedelta(days=366)],
        "max_retry_after": [-1, 1e18],
        "backoff": [3, None, "fixed", exponential, fixed, later],
        "retry_on": [
            42,
            99,
            600,
            "503",
            "6xx",
            "5xxx",
            None,
            int,
            KeyError(),
            [[KeyError]],
            True,
            later,
            KeyboardInterrupt,
        ],
        "never_on": [42, 5.5, b"5xx"],
        "retry_if_result": [1, later],
        "idempotency_key": ["key", later, key_from_args],
        "idempotent": [1, "yes"],
        "on_attempt": [1],
        "on_give_up": [[print]],
        "labels": [{"a": 1}],
        "fallback": [0, lambda: 0],
        "clock": [object(), FakeClock],
        "name": ["", " ", 3],
        "attempt_timeout": [0, "1"],
        "retry_exhausted": [None, 0],
        "limiter": [5, [5], RateLimiter],
        "concurrency": [5],
        "breaker": [CircuitBreaker],
        "budget": [0.1],
        "pending": [MemoryStore()],
        "ledger": [True],
        "verify": [True],
    }.items(),
)
def test_a_bad_value_names_its_option(option, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=option):
            retry_policy(**{option: value})
        with pytest.raises((TypeError, ValueError), match=option):
            retry_policy().replace(**{option: value})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: retry_policy(max_trys=3), "'max_trys'; did you mean max_tries"),
        (lambda: retry_policy(3), "max_tries=3"),
        (lambda: retry_policy(None), "callable"),
        (lambda: retry_policy(3, 4), "by name"),
        (lambda: retry_policy(ValueError), "retry_on="),
        (lambda: retry_policy(max_time=1, on_attempt=print).call(3), "function to call"),
        (lambda: TryAgain("soon"), "after"),
    ],
)
def test_other_mistakes(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_policy_is_an_immutable_value():
    rules = [TRANSIENT, KeyError, 409, "3xx"]
    policy = retry_policy(
        max_tries=3, retry_on=rules, backoff=fixed(2), idempotency_key=key_from_args("a", namespace="n")
    )
    rules.clear()
    assert isinstance(policy, RetryPolicy)
    assert (policy.max_tries, policy.max_retry_after, len(policy.retry_on)) == (3, 120, 4)
    assert (policy.replace(max_tries=9).max_tries, policy.replace(max_tries=9).backoff) == (9, fixed(2))
    assert pickle.loads(pickle.dumps(policy)) == copy.deepcopy(policy) == policy != policy.replace(max_tries=4)
    assert len({retry_policy(), retry_policy(max_tries=5)}) == 1
    assert repr(policy) == (
        "RetryPolicy(max_tries=3, retry_on=[TRANSIENT, KeyError, 409, '3xx'], backoff=fixed(2, jitter=None), "
        "idempotency_key=key_from_args('a', namespace='n'))"
    )
    for change in (lambda: setattr(policy, "max_tries", 1), lambda: delattr(policy, "max_tries"), lambda: policy.tries):
        with pytest.raises(AttributeError):
            change()


def test_defaults(fake_clock):
    error = caught(retry_policy(lambda: Script(TimeoutError)()))
    assert len(failure_of(error).attempts) == 5
    assert all(0 < wait < most for wait, most in zip(fake_clock.sleeps, [1, 2, 4, 8], strict=True))


def test_no_limit_on_tries(fake_clock):
    assert retry_policy(max_tries=None).call(Script(*[TimeoutError] * 300, "ok")) == "ok"


@retry_policy
def documented(a: int, *, b: str = "x") -> str:
    """Its docstring."""


def test_the_function_keeps_its_looks():
    assert (documented.__name__, documented.__doc__) == ("documented", "Its docstring.")
    assert str(inspect.signature(documented)) == "(a: int, *, b: str = 'x') -> str"
    assert pickle.loads(pickle.dumps(documented)) is documented
    assert not inspect.iscoroutinefunction(documented)
    assert inspect.iscoroutinefunction(retry_policy(later))
    assert inspect.iscoroutinefunction(retry_policy(functools.partial(later, 1)))


@pytest.mark.parametrize("options", [{}, {"labels": lambda call: call.arguments, "on_attempt": id}])
def test_the_users_keywords_are_never_ours(options):
    policy = retry_policy(**options)
    keywords = dict.fromkeys(["fn", "func", "self", "args", "kwargs", "policy", "run"], 1)

    async def echo(**kwargs):
        return kwargs

    def items(**kwargs):
        yield kwargs

    for _ in range(2):
        assert policy.call(dict, **keywords) == policy(lambda **kwargs: kwargs)(**keywords) == keywords
        assert asyncio.run(policy.acall(echo, **keywords)) == next(policy(items)(**keywords)) == keywords


def test_the_last_error_is_raised_as_it_was(fake_clock):
    errors = []

    def work():
        try:
            raise OSError("underneath")
        except OSError:
            errors.append(TimeoutError())
            raise errors[-1]  # noqa: B904

    try:
        raise KeyError("the caller is busy with this")
    except KeyError:
        with pytest.raises(TimeoutError) as raised:
            retry_policy(max_tries=3, backoff=fixed(1.5)).call(work)
    assert raised.value is errors[-1]
    assert raised.traceback[-1].name == "work"
    assert str(raised.value.__context__) == "underneath"
    assert raised.value.__notes__ == ["retry_policy: gave up after 3 tries: max_tries reached"]


def test_an_error_that_is_not_retried_gets_no_note():
    assert not hasattr(caught(retry_policy().call, Script(KeyError)), "__notes__")


def test_stop_iteration_stays_itself(fake_clock):
    assert type(caught(retry_policy().call, Script(TimeoutError, StopIteration))) is StopIteration


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, GeneratorExit, asyncio.CancelledError])
@pytest.mark.parametrize("before", [[], [TimeoutError]])
def test_interrupts_pass_through(kind, before):
    script, told = Script(*before, kind, "ok"), []
    with pytest.raises(kind):
        retry_policy(retry_on=BaseException, backoff=fixed(0), fallback=told.append, on_give_up=told.append).call(
            script
        )
    assert (script.calls, told) == (len(before) + 1, [])


def test_an_interrupt_survives_a_clean_up_that_fails(fake_clock):
    def work():
        try:
            raise KeyboardInterrupt
        finally:
            raise ConnectionError

    with pytest.raises(KeyboardInterrupt):
        retry_policy(work)()
    assert fake_clock.sleeps == []


class TestMaxTime:
    def test_the_attempts_own_time_counts(self, fake_clock):
        def slow():
            fake_clock.advance(4)
            raise TimeoutError

        failure = failure_of(caught(retry_policy(max_time=9.5, backoff=fixed(1)).call, slow))
        assert (failure.reason, fake_clock.monotonic(), fake_clock.sleeps) == ("max_time", 9, [1])

    def test_a_wait_may_end_on_the_deadline(self, fake_clock):
        assert retry_policy(max_time=2, backoff=fixed(1)).call(Script(TimeoutError, TimeoutError, "ok")) == "ok"

    def test_a_slow_hook_counts(self, fake_clock):
        policy = retry_policy(max_time=5, backoff=fixed(1), on_attempt=lambda _: fake_clock.advance(4.5))
        failure = failure_of(caught(policy.call, Script(TimeoutError)))
        assert (failure.reason, failure.attempts[0].wait, fake_clock.sleeps) == ("max_time", None, [])

    def test_no_attempt_starts_after_oversleeping(self):
        class Late(FakeClock):
            def sleep(self, seconds):
                self.advance(seconds + 10)

        with pytest.raises(TimeoutError, match="max_time") as raised:
            retry_policy(max_time=5, clock=Late()).call(Script(TimeoutError, "ok"))
        assert raised.traceback[-1].name == "__call__"

    def test_the_wall_clock_is_not_used(self):
        class Jumping(FakeClock):
            def time(self):
                return self.monotonic() * 1e6

        assert (
            retry_policy(max_time=5, backoff=fixed(1), clock=Jumping()).call(Script(TimeoutError, TimeoutError, 1)) == 1
        )
