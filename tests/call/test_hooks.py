"""What hooks see of an attempt, `before_retry`, `reset_after` and `raise_failure`."""

import asyncio
import copy
import dataclasses
import pickle

import pytest
import requests

from retry_policy import (
    CallParked,
    ConcurrencyLimit,
    Ledger,
    LedgerError,
    PendingQueue,
    RetryPolicyError,
    add_listener,
    exponential,
    failure_of,
    fixed,
    key_from_args,
    raise_failure,
    random_key,
    retry_policy,
)
from retry_policy.stores import MemoryStore
from retry_policy.testing import FakeResponse
from tests.support import drivers
from tests.support.script import Script, StatusError, caught

pytestmark = pytest.mark.usefixtures("fake_clock")


@pytest.mark.parametrize("option", ["on_attempt", "before_retry", "backoff"])
def test_an_attempt_has_its_details_only_while_a_hook_runs(option):
    seen, kept, error, response = [], [], TimeoutError(), FakeResponse(503)

    def hook(attempt):
        seen.append((attempt.error, attempt.result, attempt.call.arguments["order"]))
        kept.extend([attempt, copy.copy(attempt), dataclasses.replace(attempt)])
        return 0

    script = Script(error, response, "ok")
    assert retry_policy(lambda order: script(), **{option: hook})(17) == "ok"
    assert seen[:2] == [(error, None, 17), (None, response, 17)]
    assert seen[2:] == ([(None, "ok", 17)] if option == "on_attempt" else [])
    assert {(attempt.error, attempt.result, attempt.call) for attempt in kept} == {(None, None, None)}
    assert not {"error", "result", "call"} & dataclasses.asdict(kept[0]).keys()
    assert pickle.loads(pickle.dumps(kept[0])) == kept[0]


def test_a_listener_sees_the_details_of_a_first_success():
    seen = []
    with add_listener(on_attempt=lambda attempt: seen.append((attempt, attempt.result, attempt.call.arguments))):
        retry_policy(lambda order: "ok")(17)
    ((attempt, result, arguments),) = seen
    assert (result, arguments, attempt.result) == ("ok", {"order": 17}, None)


@pytest.mark.parametrize("driver", drivers.ALL)
def test_before_retry_runs_after_each_wait(driver, fake_clock):
    seen, script = [], Script(TimeoutError, ConnectionResetError, TimeoutError)

    def hook(attempt):
        seen.append((attempt.number, type(attempt.error), fake_clock.monotonic(), script.calls))

    caught(drivers.ALL[driver], retry_policy(max_tries=3, backoff=fixed(5), before_retry=hook), script)
    assert seen == [(1, TimeoutError, 5, 1), (2, ConnectionResetError, 10, 2)]


@pytest.mark.parametrize("driver", drivers.ALL)
@pytest.mark.parametrize("option", ["before_retry", "backoff"])
def test_an_error_in_before_retry_or_backoff_ends_the_call(option, driver):
    failures, script = [], Script(first := TimeoutError(), "ok")
    policy = retry_policy(on_give_up=failures.append, **{option: Script(ConnectionResetError)})
    error = caught(drivers.ALL[driver], policy, script)
    assert (type(error), error.__context__, script.calls) == (ConnectionResetError, first, 1)
    assert [failure.reason for failure in failures] == [failure_of(error).reason] == ["hook_failed"]


def test_before_retry_may_raise_the_attempts_own_error_and_no_fallback_hides_it():
    def abort(attempt):
        raise attempt.error

    error = caught(retry_policy(before_retry=abort, fallback=id).call, Script(TimeoutError))
    assert (type(error), error.__context__, error.__cause__) == (TimeoutError, None, None)


def test_an_async_before_retry_is_awaited_and_holds_no_slot(run):
    policy = retry_policy(concurrency=ConcurrencyLimit(1))
    renewals = Script("token")

    async def renew(attempt):
        await policy.acall(drivers.later, renewals)

    work = Script(TimeoutError, "ok")
    assert run(lambda: policy.replace(before_retry=renew).acall(drivers.later, work)) == "ok"
    assert renewals.calls == 1
    with pytest.raises(TypeError, match="before_retry is async"):
        retry_policy(print, before_retry=renew)


def test_no_attempt_starts_past_max_time_after_a_slow_hook(fake_clock):
    policy = retry_policy(max_time=10, before_retry=lambda attempt: fake_clock.advance(11))
    error = caught(policy.call, script := Script(TimeoutError, "ok"))
    assert (failure_of(error).reason, script.calls) == ("max_time", 1)


def test_an_outer_policy_does_not_repeat_a_write_because_the_hook_failed():
    inner = retry_policy(idempotency_key=random_key, before_retry=Script(ConnectionRefusedError))
    error = caught(retry_policy().call, inner.call, script := Script(TimeoutError))
    assert (failure_of(error).reason, script.calls) == ("unsafe", 1)


def test_a_replay_whose_hook_fails_stays_parked(fake_clock):
    queue, script = PendingQueue(MemoryStore()), Script(*[TimeoutError] * 3, "ok")

    @retry_policy(pending=queue, max_tries=2, before_retry=Script(None, KeyError))
    def send():
        return script()

    assert type(caught(send)) is CallParked
    assert queue.replay().parked == 1
    fake_clock.advance(30)
    assert queue.replay().sent == 1


@pytest.mark.parametrize("driver", drivers.ALL)
def test_an_attempt_that_lasted_counts_as_the_first(driver, fake_clock):
    lengths, attempts = iter([0, 0, 60, 0, 0, 59]), []

    def work():
        fake_clock.advance(next(lengths))
        raise ConnectionResetError

    policy = retry_policy(max_tries=4, backoff=exponential(jitter=None), reset_after=60, on_attempt=attempts.append)
    assert failure_of(caught(drivers.ALL[driver], policy, work)).reason == "max_tries"
    assert [(each.number, each.wait) for each in attempts] == [(1, 1), (2, 2), (1, 1), (2, 2), (3, 4), (4, None)]


def test_max_time_bounds_attempts_that_last(fake_clock):
    work = lambda: fake_clock.advance(60) or Script(TimeoutError)()  # noqa: E731
    failure = failure_of(caught(retry_policy(reset_after=60, max_time=600, backoff=fixed(0)).call, work))
    assert (failure.reason, len(failure.attempts)) == ("max_time", 11)


def test_an_attempt_that_timed_out_does_not_count_as_the_first(fake_clock):
    policy = retry_policy(reset_after=10, attempt_timeout=20, max_tries=3)
    error = caught(asyncio.run, policy.acall(fake_clock.asleep, 100))
    assert [attempt.number for attempt in failure_of(error).attempts] == [1, 2, 3]


LOUD = retry_policy(max_tries=2, fallback=raise_failure)


@pytest.mark.parametrize("driver", drivers.WITH_RESULTS)
def test_raise_failure(driver):
    call = drivers.WITH_RESULTS[driver]
    assert caught(call, LOUD, Script(last := StatusError(503))) is last
    error = caught(call, LOUD, Script(FakeResponse(503), response := FakeResponse(429, {"Retry-After": "9"})))
    assert (type(error), error.result, error.retry_after, response.closed) == (RetryPolicyError, response, 9, False)
    assert failure_of(error).reason == "max_tries"
    assert call(LOUD, Script(FakeResponse(404))).status_code == 404  # an answer, which no rule retries


def test_raise_failure_is_loud_about_a_write_in_doubt(server):
    error = caught(retry_policy().call, LOUD.call, requests.post, url := server.url("504"))
    assert (error.result.status_code, len(server.seen(url))) == (504, 1)


def test_raise_failure_does_not_hide_that_a_call_is_parked():
    @LOUD.replace(pending=PendingQueue(MemoryStore()))
    def send():
        raise TimeoutError

    assert type(caught(send)) is CallParked


def test_raise_failure_inside_a_fallback_of_ones_own_keeps_the_value_out_of_its_message():
    policy = retry_policy(retry_if_result=bool, fallback=lambda failure: raise_failure(failure))
    error = caught(policy.call, Script("hunter2"))
    assert (error.result, "hunter2" in repr(error)) == ("hunter2", False)


@pytest.mark.parametrize(
    "options",
    [{"before_retry": Script(ConnectionRefusedError)}, {"backoff": Script(ConnectionRefusedError)}, {}],
    ids=["hook", "backoff", "last attempt"],
)
def test_a_harmless_last_error_does_not_hide_an_inner_attempt_that_may_have_been_applied(options):
    script = Script(TimeoutError, ConnectionRefusedError)

    @retry_policy(ledger=Ledger(MemoryStore()), idempotency_key=key_from_args("order"), fallback=id)
    def job(order):
        retry_policy(max_tries=2, **options).call(script)

    assert failure_of(caught(job, 1)).reason == "unsafe"
    assert (type(caught(job, 1)), script.calls) == (LedgerError, 1 if options else 2)


@pytest.mark.parametrize(("error", "state"), [(ConnectionRefusedError, "parked"), (KeyError, "dead")])
def test_a_pending_call_outlasts_a_transient_error_in_its_hook(error, state):
    @retry_policy(pending=(queue := PendingQueue(MemoryStore())), retry_on=401, before_retry=Script(error))
    def send():
        return FakeResponse(401)

    assert type(caught(send)) is (CallParked if state == "parked" else error)
    assert [(call.state, call.reason) for call in queue.list()] == [(state, "hook_failed")]


def test_outer_policies_judge_the_error_of_raise_failure_by_its_response():
    assert retry_policy().call(LOUD.call, Script(*[FakeResponse(503)] * 3, "ok")) == "ok"
