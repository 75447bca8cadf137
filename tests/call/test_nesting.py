"""Policies inside policies."""

import asyncio
import contextlib
import functools
import gc
import os
import uuid
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest
import requests

from retry_policy import (
    Applied,
    Ledger,
    PendingQueue,
    RetryPolicyError,
    TryAgain,
    current_key,
    failure_of,
    fixed,
    key_from_args,
    random_key,
    retry_policy,
    time_left,
)
from retry_policy.integrations.httpx import RetryTransport
from retry_policy.stores import MemoryStore
from retry_policy.testing import FakeResponse
from tests.support.script import Script, StatusError, caught

OUTER = retry_policy(max_tries=3, backoff=fixed(0))
ONCE = OUTER.replace(max_tries=1)


def direct(inner):
    return inner()


def swallowed(inner):
    with contextlib.suppress(Exception):
        inner()
    raise TryAgain


def threaded(inner):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(inner).result()


def grouped(inner):
    with ThreadPoolExecutor(1) as pool:
        raise ExceptionGroup("", [pool.submit(inner).exception() or TimeoutError()])


@pytest.mark.parametrize(
    ("step", "way"),
    [(step, way) for step in (TimeoutError, FakeResponse(500)) for way in (direct, swallowed, threaded)]
    + [(TimeoutError, grouped), (KeyError, direct), (KeyError, swallowed)],
)
def test_what_is_unsafe_stops_every_outer_policy(step, way):
    inner, reasons = OUTER.replace(idempotent=False)(script := Script(step)), []
    outer = OUTER.replace(idempotent=True, retry_on=[Exception, 500], on_give_up=lambda f: reasons.append(f.reason))
    with contextlib.suppress(Exception):
        outer.call(outer.call, way, inner)
    assert (script.calls, reasons) == (1, ["unsafe", "unsafe"])


def test_an_old_unsafe_failure_does_not_stop_a_new_call():
    error = TimeoutError()
    caught(OUTER.replace(idempotent=False).call, Script(error))
    assert OUTER.call(Script(error, "ok")) == "ok"


def test_an_outer_timeout_does_not_repeat_what_is_unsafe(fake_clock, run):
    calls = []

    @retry_policy(attempt_timeout=1)
    @retry_policy(idempotent=False)
    async def pay():
        calls.append(await fake_clock.asleep(0))
        await fake_clock.asleep(60)

    assert (failure_of(caught(run, pay)).reason, len(calls)) == ("unsafe", 1)


@pytest.mark.parametrize("inner", [{"idempotent": True}, {"idempotency_key": key_from_args("url")}])
def test_a_write_that_the_inner_policy_found_safe_is_safe_outside(inner, server):
    @OUTER
    @ONCE.replace(**inner)
    def post(url, idempotency_key=None):
        return requests.post(url, data=idempotency_key)

    assert post(server.url("drop,200")).ok


def test_an_inner_write_is_keyed_only_if_it_got_the_outer_key(server):
    outer = OUTER.replace(idempotency_key=random_key)
    reading, given = OUTER(lambda url: requests.post(url, current_key())), OUTER(requests.post)
    assert outer.call(reading, server.url("drop,200")).ok
    assert outer.call(lambda url: given(url, current_key()), server.url("drop,200")).ok
    caught(outer.call, lambda url: current_key() and given(url), url := server.url("drop,200"))
    assert len(server.seen(url)) == 1


@pytest.mark.parametrize("step", [TimeoutError, FakeResponse(503)])
@pytest.mark.parametrize(("retry_exhausted", "calls"), [(True, 27), (False, 3)])
def test_three_layers(step, retry_exhausted, calls):
    policy = OUTER.replace(retry_exhausted=retry_exhausted)
    with contextlib.suppress(TimeoutError):
        policy(policy(policy(script := Script(step))))()
    assert script.calls == calls


def test_retry_exhausted_still_retries_what_the_inner_policy_did_not():
    outer = OUTER.replace(retry_exhausted=False, retry_on=KeyError)
    assert outer.call(OUTER.call, Script(KeyError, "ok")) == "ok"


def test_layers_leave_one_note():
    assert len(caught(OUTER.call, OUTER.call, Script(TimeoutError)).__notes__) == 1


def test_an_outer_policy_that_does_nothing_leaves_the_inner_failure():
    error = caught(OUTER.replace(retry_on=KeyError).call, OUTER.call, Script(TimeoutError))
    assert failure_of(error).reason == "max_tries"


def test_an_outer_deadline_binds_inner_policies(fake_clock):
    inner = retry_policy(max_tries=None, max_time=100, backoff=fixed(2))
    error = caught(retry_policy(max_time=5, backoff=fixed(2)).call, inner.call, Script(StatusError(500)))
    assert (failure_of(error).reason, fake_clock.sleeps) == ("max_time", [2, 2])
    assert retry_policy(max_time=5).call(inner.call, time_left) == 5
    assert retry_policy(max_time=5).call(lambda: fake_clock.advance(9) or time_left()) == 0


def test_a_deadline_on_the_fast_path():
    assert 0 < retry_policy(max_time=600).call(time_left) <= 600
    inner = retry_policy(backoff=fixed(700))
    assert failure_of(caught(retry_policy(max_time=600, max_tries=1).call, inner.call, Script(TimeoutError)))


@pytest.mark.parametrize(
    ("inner", "outer", "calls"),
    [({}, {}, 3), ({"idempotent": False}, {}, 1), ({"idempotent": False}, {"idempotent": True}, 3)],
)
def test_unsafe_work_that_succeeded_is_not_repeated_unless_the_outer_policy_vouches(inner, outer, calls):
    pay = OUTER.replace(**inner)(script := Script("paid"))
    caught(OUTER.replace(**outer).call, lambda: pay() and Script(TimeoutError)())
    assert script.calls == calls


def test_unsafe_work_that_was_turned_away_may_be_repeated():
    pay = ONCE.replace(idempotent=False)(Script(ConnectionRefusedError, "paid"))
    assert OUTER.call(pay) == "paid"


def test_unsafe_work_in_a_sibling_task_stops_the_outer_policy(run):
    pay, calls = OUTER.replace(idempotent=False), []

    @OUTER
    async def job():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pay.acall, lambda: calls.append(1) or anyio.sleep_forever())
            await anyio.wait_all_tasks_blocked()
            raise ConnectionResetError

    assert (failure_of(caught(run, job)).reason, calls) == ("unsafe", [1])


def test_an_unkeyed_post_in_a_child_task_that_times_out_is_not_repeated(server):
    @OUTER.replace(attempt_timeout=1)
    async def job(url):
        async with httpx.AsyncClient() as client, asyncio.TaskGroup() as tasks:
            tasks.create_task(OUTER.acall(client.post, url))

    assert failure_of(caught(asyncio.run, job(server.url("stall,200")))).reason == "unsafe"


@pytest.mark.parametrize("keyed", [False, True])
def test_a_cancelled_inner_write_stops_the_outer_policy_unless_it_had_a_key(keyed, fake_clock):
    sent = []

    @retry_policy(idempotency_key=key_from_args("order") if keyed else None)
    async def post(order):
        async def hang(request):
            sent.append(keyed and current_key())
            await fake_clock.asleep(60)

        await httpx.AsyncClient(transport=httpx.MockTransport(hang)).post("http://127.0.0.1")

    @OUTER.replace(attempt_timeout=1, max_tries=2)
    async def job():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(post(1))

    assert "attempt_timeout (1 s)" in str(caught(asyncio.run, job()))
    assert len(sent) == 1 + keyed


def test_a_cancelled_inner_read_does_not(fake_clock):
    error = caught(asyncio.run, OUTER.replace(attempt_timeout=1).acall(OUTER.acall, fake_clock.asleep, 60))
    assert failure_of(error).reason == "max_tries"


def test_an_inner_policys_word_carries_through_a_wrapping_error(server):
    post = ONCE.replace(idempotent=True)(requests.post)

    def wrapped(url):
        try:
            return post(url)
        except requests.ConnectionError as error:
            raise RuntimeError from error

    assert OUTER.call(wrapped, server.url("drop,200")).ok


def test_a_callers_own_key_counts_without_a_provider(server):
    assert OUTER.call(lambda url, idempotency_key: requests.post(url), server.url("drop,200"), "mine").ok


def test_unsafe_work_that_verify_rules_out_is_not_held_against_the_outer_call():
    pay = ONCE.replace(idempotent=False, verify=lambda call: None)(Script(TimeoutError, "paid"))
    assert OUTER.call(pay) == "paid"


@pytest.mark.parametrize("step", ["hang", ConnectionRefusedError])
def test_unsafe_work_stops_the_outer_policy_while_it_runs_and_between_its_tries(step, fake_clock):
    async def pay():
        await fake_clock.asleep(60 * (Script(step)() == "hang"))

    @OUTER.replace(attempt_timeout=1)
    async def job():
        await asyncio.shield(retry_policy(idempotent=False, backoff=fixed(60)).acall(pay))

    assert failure_of(caught(asyncio.run, job())).reason == "unsafe"


def own_key(call):
    return str(uuid.uuid4())


BY_ORDER = key_from_args("order", namespace="test")
INNER_POLICIES = {
    "bare": (dict, True),
    "idempotent": (lambda: {"idempotent": True, "idempotency_key": random_key}, True),
    "not idempotent": (lambda: {"idempotent": False, "idempotency_key": BY_ORDER}, False),
    "key_from_args": (lambda: {"idempotency_key": BY_ORDER}, True),
    "random key": (lambda: {"idempotency_key": random_key}, False),
    "custom key": (lambda: {"idempotency_key": own_key}, False),
    "pending": (lambda: {"pending": PendingQueue(MemoryStore())}, False),
    "ledger": (lambda: {"ledger": Ledger(MemoryStore()), "idempotency_key": BY_ORDER}, True),
    "ledger with a random key": (lambda: {"ledger": Ledger(MemoryStore()), "idempotency_key": random_key}, False),
}


def outer_tries(inner, outer=OUTER):
    """How often an outer call runs, which ignores what becomes of `inner` and then fails harmlessly."""
    tries = []

    def job():
        tries.append(1)
        with contextlib.suppress(Exception):
            inner()
        raise ConnectionRefusedError

    caught(outer.call, job)
    return len(tries)


def order_function(script):
    def send(order, idempotency_key=None):
        return script()

    return send


@pytest.mark.parametrize("name", INNER_POLICIES)
def test_what_is_safe_to_repeat_from_outside(name):
    options, safe = INNER_POLICIES[name]
    inner = ONCE.replace(**options())(order_function(Script("ok")))
    assert outer_tries(lambda: inner(1)) == (3 if safe else 1)
    assert outer_tries(lambda: inner(2), OUTER.replace(idempotent=True)) == 3


@pytest.mark.parametrize("name", ["not idempotent", "random key", "custom key"])
@pytest.mark.parametrize(("step", "tries"), [(ConnectionRefusedError, 3), (StatusError(404), 3), (StatusError(500), 1)])
@pytest.mark.parametrize("fallback", [None, id])
def test_an_unsafe_call_that_failed_counts_if_it_may_have_been_applied(name, step, tries, fallback):
    inner = ONCE.replace(**INNER_POLICIES[name][0](), fallback=fallback)(order_function(Script(step)))
    assert outer_tries(lambda: inner(1), OUTER.replace(idempotent=True)) == tries


def test_doubt_from_an_earlier_attempt_counts_too():
    inner = OUTER.replace(idempotency_key=random_key)(Script(TimeoutError, ConnectionRefusedError))
    assert outer_tries(inner) == 1


def test_so_does_a_key_that_was_used_before_a_read_was_refused(server):
    @ONCE.replace(idempotency_key=random_key)
    def charge_and_fetch_receipt(url):
        requests.post(url, headers={"Idempotency-Key": current_key()})
        requests.get(server.refused)

    assert outer_tries(lambda: charge_and_fetch_receipt(server.url("200"))) == 1


def test_the_callers_own_key_is_safe():
    inner = ONCE.replace(idempotency_key=random_key)(order_function(Script(TimeoutError)))
    assert outer_tries(lambda: inner(1, idempotency_key="mine")) == 3


@pytest.mark.parametrize(("provider", "tries"), [(None, 1), (BY_ORDER, 3)])
def test_a_parked_call_stops_the_outer_policy_unless_its_key_repeats(provider, tries):
    policy = ONCE.replace(pending=PendingQueue(MemoryStore()), idempotency_key=provider, fallback=id)
    inner = policy(order_function(Script(ConnectionRefusedError)))
    assert outer_tries(lambda: inner(1), OUTER.replace(verify=lambda call: None)) == tries


@pytest.mark.parametrize(("middle", "tries"), [("bare", 1), ("key_from_args", 1), ("idempotent", 3), ("ledger", 3)])
def test_unsafe_work_shows_through_a_call_in_between_unless_that_answers_for_it(middle, tries):
    pay = ONCE.replace(idempotent=False)(Script("paid"))
    between = ONCE.replace(**INNER_POLICIES[middle][0]())(order_function(pay))
    assert outer_tries(lambda: between(1)) == tries


@pytest.mark.parametrize(
    ("method", "headers", "tries"), [("GET", {}, 3), ("POST", {}, 1), ("POST", {"Idempotency-Key": "k"}, 3)]
)
def test_a_returned_response_shows_a_write_that_succeeded(method, headers, tries, server):
    assert outer_tries(lambda: OUTER.call(requests.request, method, server.url("200"), headers=headers)) == tries


def test_but_not_one_that_the_inner_policy_vouched_for(server):
    log_in = OUTER.replace(idempotent=True)(requests.post)
    assert outer_tries(lambda: OUTER.call(log_in, server.url("200"))) == 3


@pytest.mark.parametrize(("step", "calls"), [(TimeoutError, 3), ("paid", 1)])
def test_the_outer_verify_can_rule_out_a_doubt_but_not_a_success(step, calls):
    pay = ONCE.replace(idempotent=False)(script := Script(step))
    assert outer_tries(pay, OUTER.replace(verify=lambda call: None)) == script.calls == calls


def test_a_doubt_that_verify_has_confirmed_counts_as_a_success():
    pay = ONCE.replace(idempotent=False)(script := Script(TimeoutError))
    between = ONCE.replace(verify=lambda call: Applied())(pay)
    assert outer_tries(between, OUTER.replace(verify=lambda call: None)) == script.calls == 1


def test_what_verify_itself_sends_is_not_held_against_the_call():
    search = ONCE.replace(idempotent=False)(Script(None))
    assert OUTER.replace(idempotent=False, verify=search).call(Script(TimeoutError, "ok")) == "ok"


def test_unsafe_work_that_a_leftover_task_begins_during_the_wait_stops_the_retry(fake_clock):
    pay = ONCE.replace(idempotent=False)(script := Script("paid"))

    async def pay_later():
        await fake_clock.asleep(1)
        pay()

    async def fail():
        raise ConnectionResetError

    @retry_policy(backoff=fixed(5))
    async def job():
        await asyncio.gather(fail(), pay_later())

    error = caught(asyncio.run, job())
    assert (type(error), failure_of(error).reason, script.calls) == (RetryPolicyError, "unsafe", 1)


def test_a_task_that_outlives_its_call_still_reports_to_the_calls_around_that():
    async def pay(): ...

    @OUTER
    async def start():
        return [asyncio.create_task(ONCE.replace(idempotent=False).acall(pay))]

    @OUTER
    async def job():
        await (await start())[0]
        raise ConnectionResetError

    assert failure_of(caught(asyncio.run, job())).reason == "unsafe"


def test_a_cancelled_pending_call_is_not_replayed_if_it_has_done_unsafe_work(fake_clock):
    queue, pay = PendingQueue(MemoryStore()), ONCE.replace(idempotent=False)(script := Script("paid"))

    @retry_policy(pending=queue)
    async def checkout():
        pay()
        await fake_clock.asleep(60)

    async def main():
        with contextlib.suppress(TimeoutError):
            await ONCE.replace(attempt_timeout=1).acall(checkout)
        for _ in range(1000):  # the record is brought up to date in the store's thread
            if not await asyncio.to_thread(len, queue):
                break

    asyncio.run(main())
    assert [(call.state, call.reason, call.in_doubt) for call in queue] == [("dead", "unsafe", True)]
    assert (queue.replay().sent, script.calls) == (0, 1)


def test_an_unkeyed_outer_call_keeps_nothing_of_inner_calls():
    class Message: ...

    inner = ONCE.replace(idempotency_key=random_key)

    @OUTER
    def consume():
        alive = weakref.ref(message := Message())
        inner.call(lambda _: FakeResponse(404), message)
        del message
        gc.collect()
        return alive()

    assert consume() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_outside_any_call():
    @retry_policy(idempotency_key=random_key, max_time=60)
    def fork():
        if (child := os.fork()) == 0:
            try:
                os._exit(0 if time_left() is None and type(caught(current_key)) is LookupError else 1)
            finally:
                os._exit(2)
        return os.waitpid(child, 0)[1]

    assert fork() == 0


@pytest.mark.parametrize("options", [{}, {"on_attempt": id}])
def test_a_transports_write_in_a_thread_without_the_context_is_not_repeated(options, server):
    transport = RetryTransport(ONCE.replace(retry_on=503, **options))
    with httpx.Client(transport=transport) as client:
        caught(OUTER.call, threaded, functools.partial(client.post, url := server.url("drop,200")))
    assert len(server.seen(url)) == 1


def test_nor_one_whose_random_key_only_the_inner_call_was_given(server):
    pay, url = ONCE(lambda key: requests.post(url, headers={"Idempotency-Key": key})), server.url("drop,200")
    caught(OUTER.call, threaded, lambda: pay(str(uuid.uuid4())))
    assert len(server.seen(url)) == 1


def test_a_task_that_outlives_a_keyed_call_reports_to_outer_calls_but_gets_no_key_from_them():
    async def leftover():
        ONCE.replace(idempotent=False).call(int)
        return caught(current_key)

    @OUTER.replace(idempotency_key=BY_ORDER)
    async def start(order):
        return [asyncio.create_task(leftover())]

    @OUTER.replace(idempotency_key=random_key)
    async def job():
        assert type(await (await start(1))[0]) is LookupError
        raise ConnectionResetError

    assert failure_of(caught(asyncio.run, job())).reason == "unsafe"


def test_a_coroutine_that_is_never_started_is_no_unsafe_work():
    pay = ONCE.replace(idempotent=False)(lambda: asyncio.sleep(0))
    with warnings.catch_warnings(action="ignore"):
        assert outer_tries(lambda: pay().close()) == 3
        assert outer_tries(lambda: asyncio.run(pay())) == 1
        gc.collect()
