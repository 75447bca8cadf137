"""Each row of docs/migrating.md: the other library and a policy meet the same failures, and are compared."""

import asyncio
import logging
import re
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import backoff
import pytest
import requests
import stamina
import tenacity
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from retry_policy import (
    TRANSIENT,
    CallParked,
    PendingQueue,
    RateLimiter,
    RetryPolicyError,
    TryAgain,
    add_listener,
    exponential,
    fixed,
    raise_failure,
    random_key,
    retry_policy,
)
from retry_policy.integrations.requests import RetryAdapter
from retry_policy.stores import MemoryStore
from retry_policy.testing import FakeClock, FakeResponse, no_retries
from tests.support.script import Script, StatusError, caught

PAGE = Path(__file__).parents[2] / "docs" / "migrating.md"
LOGGER = logging.getLogger("migrating")
SEED = 7
TESTED = []


def row(library, left_cell):
    """Marks the test of one row."""
    TESTED.append((library, left_cell))
    return lambda test: test


def rows_of_the_page():
    for section in PAGE.read_text(encoding="utf-8").split("\n## From ")[1:]:
        library = re.match(r"\w+", section)[0]
        _heading, _rule, *cells = re.findall(r"^\|(.*?)\|", section, re.MULTILINE)
        yield from ((library, cell.strip()) for cell in cells)


def test_each_row_has_a_test_and_each_test_a_row():
    assert sorted(TESTED) == sorted(rows_of_the_page())


class Run(NamedTuple):
    tries: int
    waits: list[float]  # without those of no length, which some libraries skip
    outcome: Any  # the result, or the class of the error


@pytest.fixture(autouse=True)
def quiet_stamina():
    """Its default hooks would register Prometheus metrics for the whole process."""
    stamina.instrumentation.set_on_retry_hooks([])
    yield
    stamina.instrumentation.set_on_retry_hooks(None)


def observe(call):
    """The waits and outcome of `call`. All libraries get one fake clock, and draw the same random numbers."""
    with FakeClock(SEED) as clock, pytest.MonkeyPatch.context() as patch:
        for module in ("tenacity", "tenacity.nap", "backoff._common", "backoff._sync", "urllib3.util.retry"):
            patch.setattr(f"{module}.time", clock)
        for module in ("tenacity.wait", "backoff._jitter", "stamina._core", "urllib3.util.retry"):
            patch.setattr(f"{module}.random", Random(SEED))
        patch.setattr("stamina._core._smart_sleep", clock.asleep)
        try:
            outcome = call()
        except Exception as error:
            outcome = type(error)
    return [round(wait, 6) for wait in clock.sleeps if wait], outcome


def play(decorator, *steps):
    """Calls a decorated function that follows these steps."""
    script = Script(*steps)

    @decorator
    def fetch(item, size):
        return script()

    waits, outcome = observe(lambda: fetch("a", size=2))
    return Run(script.calls, waits, outcome)


def same(theirs, ours, *steps):
    """Both decorators do the same on these steps. Returns what that is."""
    run = play(theirs, *steps)
    assert play(ours, *steps) == run
    return run


def fails(times):
    return [*[KeyError] * times, "ok"]


def is_key_error(error):
    return isinstance(error, KeyError)


def is_running(state):
    return state == "running"


def as_block(attempts):
    """A decorator that runs the function in a `for attempt in attempts` loop."""

    def decorate(fn):
        def loop(*args, **kwargs):
            for attempt in attempts:
                with attempt:
                    result = fn(*args, **kwargs)
            return result

        return loop

    return decorate


def through(call, *first):
    """A decorator that hands the function to `call`."""
    return lambda fn: lambda *args, **kwargs: call(*first, fn, *args, **kwargs)


def logged(caplog):
    records = [(record.levelname, record.getMessage()) for record in caplog.records if record.name == LOGGER.name]
    caplog.clear()
    return [level for level, _ in records], "\n".join(message for _, message in records)


# tenacity

LIKE_TENACITY = retry_policy(retry_on=Exception, max_tries=None, backoff=fixed(0))
THREE_TRIES = tenacity.stop_after_attempt(3)


def same_waits(wait, schedule, count=8):
    run = same(tenacity.retry(wait=wait), LIKE_TENACITY.replace(backoff=schedule), *fails(count))
    assert (run.tries, len(run.waits), run.outcome) == (count + 1, count, "ok")
    return run.waits


@row("tenacity", "`@retry`: any exception, for ever, no wait")
def test_tenacity_defaults():
    assert same(tenacity.retry, LIKE_TENACITY, ValueError, *fails(200)) == (202, [], "ok")


@row("tenacity", "`stop_after_attempt(n)`")
def test_stop_after_attempt():
    theirs = tenacity.retry(stop=THREE_TRIES, reraise=True)
    assert same(theirs, LIKE_TENACITY.replace(max_tries=3), KeyError) == (3, [], KeyError)


@row("tenacity", "`stop_before_delay(s)`")
def test_stop_before_delay():
    def theirs(seconds):
        return tenacity.retry(stop=tenacity.stop_before_delay(seconds), wait=tenacity.wait_fixed(3), reraise=True)

    ours = retry_policy(retry_on=Exception, backoff=fixed(3), max_tries=None)
    assert same(theirs(20), ours.replace(max_time=20), KeyError) == (7, [3] * 6, KeyError)
    assert play(theirs(21), KeyError) == (7, [3] * 6, KeyError)
    assert play(ours.replace(max_time=21), KeyError) == (8, [3] * 7, KeyError)


@row("tenacity", "`stop_after_delay(s)`")
def test_stop_after_delay():
    theirs = tenacity.retry(stop=tenacity.stop_after_delay(20), wait=tenacity.wait_fixed(3), reraise=True)
    ours = retry_policy(retry_on=Exception, backoff=fixed(3), max_time=20, max_tries=None)
    assert play(theirs, KeyError) == (8, [3] * 7, KeyError)
    assert play(ours, KeyError) == (7, [3] * 6, KeyError)


@row("tenacity", "`wait_fixed(s)`")
def test_wait_fixed():
    assert same_waits(tenacity.wait_fixed(40), fixed(40)) == [40] * 8


@row("tenacity", "`wait_random(a, b)`")
def test_wait_random():
    waits = same_waits(tenacity.wait_random(2, 5), fixed(2, jitter=5 - 2), count=50)
    assert 2 <= min(waits) < 2.5 and 4.5 < max(waits) <= 5


@row("tenacity", "`wait_exponential(multiplier=m, max=c, exp_base=b)`")
def test_wait_exponential():
    theirs = tenacity.wait_exponential(multiplier=2, max=60, exp_base=3)
    assert same_waits(theirs, exponential(2, cap=60, factor=3, jitter=None), count=6) == [2, 6, 18, 54, 60, 60]


@row("tenacity", "`wait_random_exponential(m, c)`")
def test_wait_random_exponential():
    same_waits(tenacity.wait_random_exponential(3, 60), exponential(3, cap=60))


@row("tenacity", "`wait_exponential_jitter(multiplier=m, max=c, jitter=j)`")
def test_wait_exponential_jitter():
    same_waits(tenacity.wait_exponential_jitter(multiplier=3, max=60, jitter=2), exponential(3, cap=60, jitter=2))


@row("tenacity", "`min=f` in these three")
def test_min():
    plain = same_waits(tenacity.wait_exponential(min=4, max=10), exponential(floor=4, cap=10, jitter=None), count=5)
    assert plain == [4, 4, 4, 8, 10]
    assert min(same_waits(tenacity.wait_random_exponential(min=4, max=10), exponential(floor=4, cap=10))) == 4

    theirs = play(tenacity.retry(wait=tenacity.wait_exponential_jitter(min=4, max=10, jitter=1)), *fails(5))
    ours = play(LIKE_TENACITY.replace(backoff=exponential(floor=4, cap=10, jitter=1)), *fails(5))
    assert theirs.waits[:2] == [4, 4]
    assert all(4 < wait < 5 for wait in ours.waits[:2])
    assert ours.waits[2:] == theirs.waits[2:]


@row("tenacity", "No `max` in these three")
def test_no_max():
    assert same_waits(tenacity.wait_exponential(), exponential(cap=3600, jitter=None))[-3:] == [32, 64, 128]
    assert play(LIKE_TENACITY.replace(backoff=exponential(jitter=None)), *fails(8)).waits[-3:] == [32, 32, 32]


@row("tenacity", "`wait_incrementing(a, d)`")
def test_wait_incrementing():
    waits = same_waits(tenacity.wait_incrementing(2, 3), lambda attempt: 2 + 3 * (attempt.number - 1), count=4)
    assert waits == [2, 5, 8, 11]


@row("tenacity", "`wait_chain(wait_fixed(a), wait_fixed(b))`")
def test_wait_chain():
    theirs = tenacity.wait_chain(tenacity.wait_fixed(2), tenacity.wait_fixed(9))
    assert same_waits(theirs, lambda attempt: 2 if attempt.number == 1 else 9, count=3) == [2, 9, 9]


@row("tenacity", "`retry_if_exception_type(E)`, `retry_if_exception(p)`")
@pytest.mark.parametrize(
    ("retry", "rule"),
    [(tenacity.retry_if_exception_type(KeyError), KeyError), (tenacity.retry_if_exception(is_key_error), is_key_error)],
)
def test_retry_if_exception(retry, rule):
    run = same(tenacity.retry(retry=retry), LIKE_TENACITY.replace(retry_on=rule), KeyError, ConnectionError, "ok")
    assert run == (2, [], ConnectionError)


@row("tenacity", "`retry_if_not_exception_type(E)`")
def test_retry_if_not_exception_type():
    theirs = tenacity.retry(retry=tenacity.retry_if_not_exception_type(KeyError))
    ours = LIKE_TENACITY.replace(retry_on=Exception, never_on=KeyError)
    assert same(theirs, ours, ValueError, KeyError, "ok") == (2, [], KeyError)


@row("tenacity", "`retry_if_result(p)`")
def test_retry_if_result():
    theirs = tenacity.retry(retry=tenacity.retry_if_result(is_running), stop=THREE_TRIES, reraise=True)
    ours = LIKE_TENACITY.replace(retry_if_result=is_running, retry_on=[], fallback=raise_failure, max_tries=3)
    assert same(theirs, ours, "running", "done") == (2, [], "done")
    assert same(theirs, ours, "running", ConnectionError, "done") == (2, [], ConnectionError)
    assert play(theirs, "running") == (3, [], tenacity.RetryError)
    assert play(ours, "running") == (3, [], RetryPolicyError)
    assert play(ours.replace(fallback=None), "running") == (3, [], "running")


@row("tenacity", "`raise TryAgain`")
def test_try_again():
    theirs = tenacity.retry(retry=tenacity.retry_if_exception_type(KeyError))
    assert play(theirs, tenacity.TryAgain, "ok") == (2, [], "ok")
    assert play(retry_policy(backoff=fixed(0)), TryAgain, "ok") == (2, [], "ok")
    assert play(LIKE_TENACITY.replace(retry_on=[KeyError, TryAgain]), TryAgain, "ok") == (2, [], "ok")
    assert play(LIKE_TENACITY.replace(retry_on=KeyError), TryAgain, "ok") == (1, [], TryAgain)


@row("tenacity", "`reraise=True`")
def test_reraise():
    theirs, ours = tenacity.retry(stop=THREE_TRIES, reraise=True), LIKE_TENACITY.replace(max_tries=3)
    assert same(theirs, ours, KeyError, KeyError, ValueError) == (3, [], ValueError)
    assert play(tenacity.retry(stop=THREE_TRIES), KeyError) == (3, [], tenacity.RetryError)


@row("tenacity", "`before_sleep`")
def test_before_sleep():
    def theirs(hook):
        return tenacity.retry(before_sleep=hook, stop=THREE_TRIES, wait=tenacity.wait_fixed(2), reraise=True)

    def ours(hook):
        return LIKE_TENACITY.replace(before_retry=hook, max_tries=3, backoff=fixed(2))

    their_hook, our_hook = Script(None), Script(None)
    assert same(theirs(their_hook), ours(our_hook), KeyError) == (3, [2, 2], KeyError)
    assert their_hook.calls == our_hook.calls == 2
    assert play(theirs(Script(ValueError)), KeyError) == (1, [], ValueError)
    assert play(ours(Script(ValueError)), KeyError) == (1, [2], ValueError)


@row("tenacity", "`after`")
def test_after(caplog):
    their_hook, attempts = Script(None), []
    same(tenacity.retry(after=their_hook), LIKE_TENACITY.replace(on_attempt=attempts.append), *fails(2))
    assert their_hook.calls == 2
    assert [attempt.ok for attempt in attempts] == [False, False, True]

    assert play(tenacity.retry(after=Script(ValueError)), *fails(2)) == (1, [], ValueError)
    assert play(LIKE_TENACITY.replace(on_attempt=Script(ValueError)), *fails(2)) == (3, [], "ok")
    assert "on_attempt" in caplog.text


@row("tenacity", "`before_sleep_log(logger, level)`")
def test_before_sleep_log(caplog):
    caplog.set_level(logging.INFO, LOGGER.name)
    hook = tenacity.before_sleep_log(LOGGER, logging.INFO)
    theirs = play(tenacity.retry(before_sleep=hook, stop=THREE_TRIES, reraise=True), KeyError("private"))
    levels, text = logged(caplog)
    assert levels == ["INFO"] * 2 and "private" in text

    assert play(LIKE_TENACITY.replace(logger=LOGGER, max_tries=3), KeyError("private")) == theirs
    levels, text = logged(caplog)
    assert levels == ["WARNING"] * 3 and "KeyError" in text and "gave up" in text and "private" not in text


@row("tenacity", "`retry_state.outcome.exception()`, `.result()`")
def test_outcome():
    theirs = tenacity.retry(wait=lambda state: state.outcome.exception().args[0] if state.outcome.failed else 0)
    ours = LIKE_TENACITY.replace(backoff=lambda attempt: attempt.error.args[0])
    assert same(theirs, ours, KeyError(4), KeyError(9), "ok") == (3, [4, 9], "ok")

    seen = []
    theirs = tenacity.retry(
        retry=tenacity.retry_if_result(is_running), before_sleep=lambda state: seen.append(state.outcome.result())
    )
    ours = LIKE_TENACITY.replace(retry_if_result=is_running, before_retry=lambda attempt: seen.append(attempt.result))
    same(theirs, ours, "running", "done")
    assert seen == ["running", "running"]


@row("tenacity", "`retry_state.args`, `.kwargs`")
def test_arguments():
    seen = []
    theirs = tenacity.retry(before_sleep=lambda state: seen.append((state.args, state.kwargs)))
    ours = LIKE_TENACITY.replace(before_retry=lambda attempt: seen.append(attempt.call.arguments))
    same(theirs, ours, *fails(1))
    assert seen == [(("a",), {"size": 2}), {"item": "a", "size": 2}]


@row("tenacity", "`retry_error_callback`")
def test_retry_error_callback():
    theirs = tenacity.retry(
        retry=tenacity.retry_if_exception_type(KeyError),
        stop=THREE_TRIES,
        retry_error_callback=lambda state: state.outcome.exception().args[0],
    )
    ours = LIKE_TENACITY.replace(retry_on=KeyError, max_tries=3, fallback=lambda failure: failure.error.args[0])
    assert same(theirs, ours, KeyError("spare")) == (3, [], "spare")
    assert same(theirs, ours, ValueError) == (1, [], ValueError)


@row("tenacity", "`for attempt in Retrying(...)`")
def test_retrying():
    theirs = as_block(tenacity.Retrying(stop=THREE_TRIES, wait=tenacity.wait_fixed(2), reraise=True))
    ours = as_block(retry_policy(retry_on=Exception, max_tries=3, backoff=fixed(2)))
    assert same(theirs, ours, *fails(2)) == (3, [2, 2], "ok")
    assert same(theirs, ours, KeyError) == (3, [2, 2], KeyError)


@row("tenacity", "`fn.retry_with(...)(x)`")
def test_retry_with():
    def theirs(fn):
        return tenacity.retry(wait=tenacity.wait_fixed(2), reraise=True)(fn).retry_with(stop=THREE_TRIES)

    def ours(fn):
        policy = LIKE_TENACITY.replace(backoff=fixed(2))
        return through(policy.replace(max_tries=3).call)(policy(fn).__wrapped__)

    assert same(theirs, ours, *fails(5)) == (3, [2, 2], KeyError)


# backoff

LIKE_BACKOFF = retry_policy(retry_on=KeyError, max_tries=None)


def on_key_error(wait=backoff.expo, **options):
    return backoff.on_exception(wait, KeyError, **options)


@row("backoff", "`on_exception(expo, E)`: for ever, no cap")
def test_backoff_defaults():
    assert same(on_key_error(), LIKE_BACKOFF, *fails(6)).outcome == "ok"
    assert same(on_key_error(), LIKE_BACKOFF, ConnectionError) == (1, [], ConnectionError)
    uncapped = same(on_key_error(), LIKE_BACKOFF.replace(backoff=exponential(cap=3600)), *fails(12))
    capped = play(LIKE_BACKOFF, *fails(12))
    assert capped.tries == uncapped.tries == 13
    assert max(capped.waits) <= 32 < max(uncapped.waits)


@row("backoff", "`max_tries=n`")
def test_max_tries():
    run = same(on_key_error(max_tries=3), LIKE_BACKOFF.replace(max_tries=3), KeyError)
    assert (run.tries, run.outcome) == (3, KeyError)


@row("backoff", "`max_time=s`")
def test_max_time():
    theirs = on_key_error(backoff.constant, interval=3, jitter=None, max_time=20)
    ours = retry_policy(retry_on=KeyError, backoff=fixed(3), max_time=20, max_tries=None)
    assert play(theirs, KeyError) == (8, [3] * 6 + [2], KeyError)
    assert play(ours, KeyError) == (7, [3] * 6, KeyError)


@row("backoff", "`expo` with `factor=m, base=b, max_value=c`")
def test_expo():
    ours = LIKE_BACKOFF.replace(backoff=exponential(2, factor=3, cap=60))
    assert len(same(on_key_error(factor=2, base=3, max_value=60), ours, *fails(8)).waits) == 8


@row("backoff", "`constant` with `interval=s`")
def test_constant():
    ours = LIKE_BACKOFF.replace(backoff=fixed(5, jitter="full"))
    waits = same(on_key_error(backoff.constant, interval=5), ours, *fails(50)).waits
    assert min(waits) < 1 and 4 < max(waits) <= 5


@row("backoff", "`jitter=None`")
def test_no_jitter():
    ours = LIKE_BACKOFF.replace(backoff=exponential(jitter=None))
    assert same(on_key_error(jitter=None), ours, *fails(3)) == (4, [1, 2, 4], "ok")
    ours = LIKE_BACKOFF.replace(backoff=fixed(5, jitter=None))
    assert same(on_key_error(backoff.constant, interval=5, jitter=None), ours, *fails(2)) == (3, [5, 5], "ok")


@row("backoff", "`on_predicate(..., p)`")
def test_on_predicate():
    theirs = backoff.on_predicate(backoff.expo, is_running)
    ours = retry_policy(retry_if_result=is_running, retry_on=[], max_tries=None)
    assert same(theirs, ours, *["running"] * 6, "done").outcome == "done"
    assert same(theirs, ours, ConnectionError, "done") == (1, [], ConnectionError)
    theirs = backoff.on_predicate(backoff.expo, is_running, max_tries=3)
    assert same(theirs, ours.replace(max_tries=3), "running").outcome == "running"


@row("backoff", "`runtime` with `value=f`")
def test_runtime():
    theirs = backoff.on_predicate(
        backoff.runtime,
        lambda response: response.status_code == 429,
        value=lambda response: int(response.headers["Retry-After"]),
        jitter=None,
    )
    throttled, ok = FakeResponse(429, {"Retry-After": "7"}), FakeResponse(200)
    assert same(theirs, retry_policy(backoff=fixed(1)), throttled, ok) == (2, [7], ok)

    theirs = on_key_error(backoff.runtime, value=lambda error: error.args[0], jitter=None)
    ours = LIKE_BACKOFF.replace(backoff=lambda attempt: attempt.error.args[0])
    assert same(theirs, ours, KeyError(4), KeyError(9), "ok") == (3, [4, 9], "ok")

    theirs = backoff.on_predicate(backoff.runtime, is_running, value=len, jitter=None)
    ours = retry_policy(retry_if_result=is_running, backoff=lambda attempt: len(attempt.result))
    assert same(theirs, ours, "running", "done") == (2, [len("running")], "done")


@row("backoff", "`giveup=p`")
def test_giveup():
    def is_fatal(error):
        return error.args == ("fatal",)

    run = same(on_key_error(giveup=is_fatal), LIKE_BACKOFF.replace(never_on=is_fatal), KeyError, KeyError("fatal"), 1)
    assert (run.tries, run.outcome) == (2, KeyError)


@row("backoff", "`on_backoff`")
def test_on_backoff():
    details, attempts = [], []
    ours = LIKE_BACKOFF.replace(on_attempt=attempts.append, max_tries=3)
    same(on_key_error(on_backoff=details.append, max_tries=3), ours, KeyError)
    retried = [attempt for attempt in attempts if attempt.wait is not None]
    assert [attempt.number for attempt in retried] == [each["tries"] for each in details] == [1, 2]
    assert [attempt.wait for attempt in retried] == pytest.approx([each["wait"] for each in details])

    assert play(on_key_error(on_backoff=Script(ValueError), logger=None), *fails(1)).outcome is ValueError
    assert play(LIKE_BACKOFF.replace(on_attempt=Script(ValueError)), *fails(1)).outcome == "ok"
    assert play(LIKE_BACKOFF.replace(before_retry=Script(ValueError)), *fails(1)).outcome is ValueError


@row("backoff", "`on_success`")
def test_on_success():
    details, attempts = [], []
    same(on_key_error(on_success=details.append), LIKE_BACKOFF.replace(on_attempt=attempts.append), *fails(2))
    assert [attempt.number for attempt in attempts if attempt.ok] == [each["tries"] for each in details] == [3]


@row("backoff", "`on_giveup`")
@pytest.mark.parametrize(("error", "their_calls"), [(KeyError, 1), (ValueError, 0)])
def test_on_giveup(error, their_calls):
    details, failures = [], []
    ours = LIKE_BACKOFF.replace(on_give_up=failures.append, max_tries=3)
    assert same(on_key_error(on_giveup=details.append, max_tries=3), ours, error).outcome is error
    assert (len(details), len(failures)) == (their_calls, 1)


@row("backoff", '`details["exception"]`')
def test_details_exception():
    errors, their_errors, our_errors = [KeyError(1), KeyError(2)], [], []

    def their_hook(details):
        their_errors.append(details["exception"])

    ours = LIKE_BACKOFF.replace(
        before_retry=lambda attempt: our_errors.append(attempt.error),
        on_give_up=lambda failure: our_errors.append(failure.error),
        max_tries=2,
    )
    same(on_key_error(on_backoff=their_hook, on_giveup=their_hook, max_tries=2), ours, *errors)
    assert our_errors == their_errors == errors


@row("backoff", "`raise_on_giveup=False`")
def test_raise_on_giveup():
    theirs = on_key_error(raise_on_giveup=False, max_tries=3)
    ours = LIKE_BACKOFF.replace(fallback=lambda failure: None, max_tries=3)
    assert same(theirs, ours, KeyError).outcome is None
    assert same(theirs, ours, ValueError) == (1, [], ValueError)
    assert play(on_key_error(raise_on_giveup=False, giveup=is_key_error), KeyError) == (1, [], None)
    assert play(ours.replace(never_on=is_key_error), KeyError) == (1, [], KeyError)


@row("backoff", "`logger=`")
def test_logger(caplog):
    caplog.set_level(logging.INFO, LOGGER.name)
    theirs = play(on_key_error(logger=LOGGER.name, max_tries=2), KeyError)
    assert logged(caplog)[0] == ["INFO", "ERROR"]
    assert play(LIKE_BACKOFF.replace(logger=LOGGER, max_tries=2), KeyError) == theirs
    assert logged(caplog)[0] == ["WARNING", "WARNING"]
    same(on_key_error(logger=None, max_tries=2), LIKE_BACKOFF.replace(logger=None, max_tries=2), KeyError)
    assert caplog.records == []
    assert isinstance(caught(retry_policy, logger=LOGGER.name), TypeError)


# stamina

LIKE_STAMINA = retry_policy(retry_on=KeyError, max_tries=10, max_time=45, backoff=exponential(0.1, cap=5, jitter=1))


@row("stamina", "`@retry(on=E)`")
def test_stamina_defaults():
    assert same(stamina.retry(on=KeyError), LIKE_STAMINA, KeyError).tries == 10
    assert same(stamina.retry(on=KeyError), LIKE_STAMINA, ConnectionError) == (1, [], ConnectionError)
    slow = stamina.retry(on=KeyError, attempts=None, wait_initial=1, wait_max=2, wait_jitter=0)
    ours = LIKE_STAMINA.replace(max_tries=None, backoff=exponential(1, cap=2, jitter=None))
    assert sum(play(slow, KeyError).waits) == 43  # the next would end at exactly 45 s
    assert sum(play(ours, KeyError).waits) == 45


@row("stamina", "`on=p`, a predicate")
def test_on_a_predicate():
    run = same(stamina.retry(on=is_key_error), LIKE_STAMINA.replace(retry_on=is_key_error), KeyError, ConnectionError)
    assert (run.tries, run.outcome) == (2, ConnectionError)


@row("stamina", "`on=` a hook that returns a wait `s`")
def test_a_hook_that_returns_a_wait():
    theirs, ours = stamina.retry(on=lambda error: 7.0), LIKE_STAMINA.replace(retry_on=lambda error: TryAgain(after=7))
    assert same(theirs, ours.replace(backoff=fixed(1)), *fails(2)) == (3, [7, 7], "ok")
    built_in = retry_policy(backoff=fixed(1))
    assert same(theirs, built_in, StatusError(429, {"Retry-After": "7"}), "ok") == (2, [7], "ok")
    assert [7 < wait <= 7.7 for wait in play(ours, *fails(5)).waits] == [True] * 5
    assert play(ours.replace(max_retry_after=6), *fails(1)) == (1, [], KeyError)
    assert play(ours.replace(retry_on=lambda error: 7.0, backoff=fixed(1)), *fails(2)) == (3, [1, 1], "ok")


@row("stamina", "`attempts=n, timeout=s`")
@pytest.mark.parametrize(("attempts", "timeout", "tries"), [(3, 100, 3), (None, 12, 7), (12, None, 12)])
def test_attempts_and_timeout(attempts, timeout, tries):
    theirs = stamina.retry(on=KeyError, attempts=attempts, timeout=timeout)
    assert same(theirs, LIKE_STAMINA.replace(max_tries=attempts, max_time=timeout), KeyError).tries == tries


@row("stamina", "`wait_initial=m, wait_max=c, wait_jitter=j, wait_exp_base=b`")
def test_stamina_waits():
    theirs = stamina.retry(on=KeyError, wait_initial=0.5, wait_max=9, wait_jitter=2, wait_exp_base=3)
    ours = LIKE_STAMINA.replace(backoff=exponential(0.5, cap=9, jitter=2, factor=3))
    assert same(theirs, ours, *fails(5)).waits[3:] == [9, 9]


@row("stamina", "`retry_context(...)`")
@pytest.mark.parametrize(("failures", "outcome"), [(2, "ok"), (10, KeyError)])
def test_retry_context(failures, outcome):
    run = same(as_block(stamina.retry_context(on=KeyError)), as_block(LIKE_STAMINA), *fails(failures))
    assert run.outcome == outcome


@row("stamina", "`RetryingCaller`, `AsyncRetryingCaller`")
def test_callers():
    def awaited(acall, *first):
        async def call(fn, *args, **kwargs):
            return fn(*args, **kwargs)

        return through(lambda *args, **kwargs: asyncio.run(acall(*first, call, *args, **kwargs)))

    run = same(through(stamina.RetryingCaller(), KeyError), through(LIKE_STAMINA.call), *fails(2))
    assert same(awaited(stamina.AsyncRetryingCaller(), KeyError), awaited(LIKE_STAMINA.acall), *fails(2)) == run
    assert (run.tries, run.outcome) == (3, "ok")


@row("stamina", "`set_active(False)`, `set_testing(True)`")
def test_switching_off():
    with no_retries(), stamina.set_testing(True):
        assert same(stamina.retry(on=KeyError), LIKE_STAMINA, *fails(1)) == (1, [], KeyError)
    stamina.set_active(False)
    try:
        assert play(stamina.retry(on=KeyError), *fails(1)) == (1, [], KeyError)
    finally:
        stamina.set_active(True)


@row("stamina", "`set_testing(True, attempts=n)`")
def test_testing_with_attempts(fake_clock):
    theirs, ours = Script(KeyError), Script(KeyError)
    with stamina.set_testing(True, attempts=3):
        assert isinstance(caught(stamina.RetryingCaller(), KeyError, theirs), KeyError)
    assert isinstance(caught(LIKE_STAMINA.call, ours), KeyError)
    assert (theirs.calls, ours.calls, len(fake_clock.sleeps)) == (3, 10, 9)


@row("stamina", "`set_on_retry_hooks`")
def test_on_retry_hooks():
    details, attempts = [], []
    stamina.instrumentation.set_on_retry_hooks([details.append])
    with add_listener(on_attempt=attempts.append):
        same(stamina.retry(on=KeyError), LIKE_STAMINA, *fails(2))
    retried = [attempt for attempt in attempts if attempt.wait is not None]
    assert [attempt.number for attempt in retried] == [each.retry_num for each in details] == [1, 2]
    assert [attempt.wait for attempt in retried] == pytest.approx([each.wait_for for each in details])


@row("stamina", "A generator restarts from its beginning")
def test_generators():
    def items(decorator, *steps):
        script, seen = Script(*steps), []

        @decorator
        def pages():
            yield script()
            yield script()

        _, error = observe(lambda: seen.extend(pages()))
        return seen, error

    theirs = stamina.retry(on=KeyError)
    assert items(theirs, KeyError, 1, 2) == items(LIKE_STAMINA, KeyError, 1, 2) == ([1, 2], None)
    assert items(theirs, 1, KeyError, 1, 2) == ([1, 1, 2], None)
    assert items(LIKE_STAMINA, 1, KeyError, 1, 2) == ([1], KeyError)


# urllib3

LIKE_URLLIB3 = retry_policy(max_tries=11, backoff=fixed(0))


@pytest.fixture
def send(server):
    """Sends one request to a scripted URL, under a `Retry` or a policy."""

    def send(retry, script, method="GET", then=lambda response: response.status_code):
        url = server.url(script)
        with requests.Session() as session:
            session.trust_env = False
            session.mount("http://", HTTPAdapter(max_retries=retry) if type(retry) is Retry else RetryAdapter(retry))
            waits, outcome = observe(lambda: then(session.request(method, url, timeout=10)))
        return Run(len(server.seen(url)), waits, outcome)

    return send


@row("urllib3", "`HTTPAdapter(max_retries=Retry())`")
def test_urllib3_defaults(send):
    assert send(Retry(), "drop") == send(LIKE_URLLIB3, "drop") == (11, [], requests.ConnectionError)
    assert send(Retry(), "404,200") == send(LIKE_URLLIB3, "404,200") == (1, [], 404)
    for status in (408, 429, 500, 503):
        assert send(Retry(), f"{status},200") == (1, [], status)
        assert send(LIKE_URLLIB3, f"{status},200") == (2, [], 200)


@row("urllib3", "`total=n`")
def test_total(send):
    ours = LIKE_URLLIB3.replace(max_tries=2 + 1)
    assert send(Retry(total=2), "drop") == send(ours, "drop") == (3, [], requests.ConnectionError)


@row("urllib3", "`backoff_factor=m, backoff_max=c, backoff_jitter=j`")
def test_backoff_factor(send):
    script = "drop,drop,drop,drop,200"
    assert send(Retry(backoff_factor=2, backoff_max=10), script) == (5, [4, 8, 10], 200)
    assert send(LIKE_URLLIB3.replace(backoff=exponential(2, cap=10, jitter=0)), script) == (5, [2, 4, 8, 10], 200)

    theirs = send(Retry(backoff_factor=2, backoff_max=10, backoff_jitter=1), script).waits
    first, *ours = send(LIKE_URLLIB3.replace(backoff=exponential(2, cap=10, jitter=1)), script).waits
    assert 2 < first < 3
    for second, third, fourth in (theirs, ours):
        assert 4 < second < 5 and 8 < third < 9 and fourth == 10


@row("urllib3", "`status_forcelist=[409]`")
def test_status_forcelist(send):
    theirs, ours = Retry(status_forcelist=[409]), LIKE_URLLIB3.replace(retry_on=[TRANSIENT, 409])
    assert send(theirs, "409,drop,200") == send(ours, "409,drop,200") == (3, [], 200)


@row("urllib3", "`allowed_methods` without POST, the default")
def test_post_by_default(send):
    theirs = Retry(status_forcelist=[429, 500, 503])
    lost = (1, [], requests.ConnectionError)
    assert send(theirs, "drop,200", "POST") == send(LIKE_URLLIB3, "drop,200", "POST") == lost
    assert send(theirs, "500,200", "POST") == send(LIKE_URLLIB3, "500,200", "POST") == (1, [], 500)
    for status in (429, 503):
        assert send(theirs, f"{status},200", "POST") == (1, [], status)
        assert send(LIKE_URLLIB3, f"{status},200", "POST") == (2, [], 200)


@row("urllib3", "`allowed_methods` with POST")
@pytest.mark.parametrize("options", [{"idempotency_key": random_key}, {"idempotent": True}])
def test_post_allowed(send, options):
    theirs, ours = Retry(allowed_methods=["POST"]), LIKE_URLLIB3.replace(**options)
    assert send(theirs, "drop,200", "POST") == send(ours, "drop,200", "POST") == (2, [], 200)


@row("urllib3", "`respect_retry_after_header`")
def test_retry_after(send):
    assert send(Retry(), "429+7,503+120,200") == send(LIKE_URLLIB3, "429+7,503+120,200") == (3, [7, 120], 200)
    patient = LIKE_URLLIB3.replace(max_retry_after=300)
    assert send(Retry(), "429+121,200") == send(patient, "429+121,200") == (2, [121], 200)
    assert send(LIKE_URLLIB3, "429+121,200") == (1, [], 429)
    assert send(LIKE_URLLIB3, "413+7,200") == (1, [], 413)
    with_413 = LIKE_URLLIB3.replace(retry_on=[TRANSIENT, 413])
    assert send(Retry(), "413+7,200") == send(with_413, "413+7,200") == (2, [7], 200)


@row("urllib3", "`raise_on_status=True`, the default")
def test_raise_on_status(send):
    theirs, ours = Retry(total=2, status_forcelist=[503]), LIKE_URLLIB3.replace(max_tries=3)
    assert send(theirs, "503") == (3, [], requests.exceptions.RetryError)
    assert send(ours, "503", then=requests.Response.raise_for_status) == (3, [], requests.HTTPError)
    assert send(theirs, "404") == (1, [], 404)
    assert send(ours, "404", then=requests.Response.raise_for_status) == (1, [], requests.HTTPError)
    assert isinstance(caught(RetryAdapter, ours.replace(fallback=raise_failure)), TypeError)


@row("urllib3", "`raise_on_status=False`")
def test_no_raise_on_status(send):
    theirs = Retry(total=2, status_forcelist=[503], raise_on_status=False)
    assert send(theirs, "503") == send(LIKE_URLLIB3.replace(max_tries=3), "503") == (3, [], 503)


# n8n can't be run, so these show only that our side does what the row says.


@row("n8n", "Retry On Fail")
def test_retry_on_fail():
    assert play(retry_policy, ConnectionError, StatusError(503), "ok").outcome == "ok"
    any_error = retry_policy(retry_on=[Exception, "4xx", "5xx", 400, 401])
    for failure in (KeyError, StatusError(400), *map(FakeResponse, (400, 401, 404, 501))):
        assert play(any_error, failure, "ok").outcome == "ok"


@row("n8n", "Max Tries")
def test_n8n_max_tries():
    assert play(retry_policy(max_tries=3), ConnectionError).tries == 3


@row("n8n", "Wait Between Tries (ms)")
def test_wait_between_tries():
    assert play(retry_policy(backoff=fixed(1500 / 1000)), ConnectionError) == (5, [1.5] * 4, ConnectionError)


@row("n8n", "On Error: continue")
def test_continue_on_error():
    assert [outcome.ok for outcome in retry_policy().map(int, ["1", "x", "3"])] == [True, False, True]
    policy = retry_policy(fallback=lambda failure: "spare")
    assert play(policy, ConnectionError).outcome == "spare"
    assert play(policy, ValueError).outcome is ValueError


@row("n8n", "Loop Over Items with Wait, or batching")
def test_batches(fake_clock):
    policy = retry_policy(limiter=RateLimiter(3, per=10, burst=3))
    times = [outcome.value for outcome in policy.map(lambda item: fake_clock.monotonic(), range(7))]
    assert times == pytest.approx([0, 0, 0, 10, 10, 10, 20], abs=0.5)


def book(order):
    raise ConnectionRefusedError


@row("n8n", "An error workflow")
def test_an_error_workflow(fake_clock):
    failures = []
    with MemoryStore() as store:
        queue = PendingQueue(store)
        assert isinstance(caught(retry_policy(book, on_give_up=failures.append, pending=queue), "A-1"), CallParked)
        assert len(queue) == len(failures) == 1
