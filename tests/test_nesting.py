"""Policies inside policies."""

import asyncio
import contextlib
import contextvars
import uuid
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest
import requests

from retry_policy import TryAgain, current_key, failure_of, fixed, key_from_args, random_key, retry_policy, time_left
from retry_policy._ambient import ambient
from retry_policy.testing import FakeResponse
from tests.support.script import Script, StatusError, caught

# On the real clock, so that the outer calls take the fast path.
OUTER = retry_policy(max_tries=3, backoff=fixed(0))
ONCE = OUTER.replace(max_tries=1)


class Shop:
    """Records each charge's argument and key, and fails the first few charges of some orders."""

    def __init__(self, provider=random_key, **failures):
        self.seen, self.failures = [], failures
        self.charge = ONCE.replace(idempotency_key=provider)(self.send)

    def send(self, order, *more):
        self.seen.append((order, current_key()))
        if self.failures.get(order):
            self.failures[order] -= 1
            raise TimeoutError

    def keys(self, order):
        return len({key for seen, key in self.seen if seen == order})


def fresh_key(call):
    return random_key(call)


@pytest.mark.parametrize("provider", [random_key, fresh_key, key_from_args("order")])
@pytest.mark.parametrize("layers", [1, 2])
def test_an_inner_call_that_gave_up_keeps_its_key(provider, layers):
    shop, client = Shop(provider, a=2), object()
    call = OUTER(lambda: shop.charge("a", client, {"cents": 5}))
    (call if layers == 1 else OUTER(ONCE(call.__wrapped__)))()
    assert (len(shop.seen), shop.keys("a")) == (3, 1)


def test_even_if_its_failure_was_swallowed_or_returned():
    shop = Shop(a=2)

    @OUTER
    def outer():
        try:
            return shop.charge("a")
        except TimeoutError:
            pass
        return FakeResponse(503)

    outer()
    assert (len(shop.seen), shop.keys("a")) == (3, 1)


def test_even_if_it_ran_in_another_task():
    shop = Shop(a=1, b=1)

    @OUTER
    async def outer():
        await asyncio.gather(*(asyncio.to_thread(shop.charge, order) for order in "ab"), return_exceptions=True)
        if len(shop.seen) == 2:
            raise TryAgain

    asyncio.run(outer())
    assert (len(shop.seen), shop.keys("a"), shop.keys("b")) == (4, 1, 1)


def test_a_call_with_other_arguments_gets_another_key():
    for arguments in ([1, 2], [range(1), range(2)], [object(), range(2)], [httpx.URL("/a"), httpx.URL("/b")]):
        shop = Shop(a=1)
        OUTER.call(lambda shop=shop, arguments=arguments: shop.charge("a", arguments.pop()))
        assert shop.keys("a") == 2


def test_a_later_outer_call_gets_new_keys():
    shop = Shop(a=3)
    outer = OUTER(lambda: shop.charge("a"))
    caught(outer)
    outer()
    assert shop.keys("a") == 2


def test_lambdas_are_told_apart_by_what_they_close_over():
    shop, inner = Shop(b=1), ONCE.replace(idempotency_key=random_key)

    @OUTER
    def outer():
        for order in "ab":
            inner.call(lambda: shop.send(order))  # noqa: B023

    outer()
    assert (shop.keys("a"), shop.keys("b"), len({key for _, key in shop.seen})) == (2, 1, 3)


@pytest.mark.parametrize("provider", [random_key, fresh_key])
@pytest.mark.parametrize("outermost", [False, True])
def test_under_a_keyed_call_successes_keep_their_keys_too(provider, outermost):
    shop = Shop(provider, b=2)
    keyed = (ONCE if outermost else OUTER).replace(idempotency_key=random_key)
    call = keyed(lambda: [shop.charge(order) for order in "aab"])
    OUTER.call(call) if outermost else call()
    assert (len(shop.seen), shop.keys("a"), shop.keys("b")) == (9, 2, 1)


def test_inner_random_keys_follow_from_the_outer_key():
    shop = Shop()
    outer = retry_policy(idempotency_key=key_from_args("job", namespace="n"))(lambda job: shop.charge("a"))
    for job in (1, 1, 2):
        outer(job)
    assert shop.seen[0] == shop.seen[1] != shop.seen[2]


def test_a_key_that_cannot_be_remembered_stops_the_outer_policy():
    """A plain thread does not inherit the outer call's context."""
    shop = Shop(a=1)
    with ThreadPoolExecutor(1) as pool:
        error = caught(OUTER.call, lambda: pool.submit(contextvars.Context().run, shop.charge, "a").result())
    assert (failure_of(error).reason, len(shop.seen)) == ("unsafe", 1)


@pytest.mark.parametrize(("provider", "calls"), [(None, 1), (random_key, 2)])
def test_a_keyed_block_is_repeated_only_under_a_keyed_call(provider, calls):
    shop = Shop(a=1)

    @OUTER.replace(idempotency_key=provider)
    def outer():
        for attempt in ONCE.replace(idempotency_key=random_key):
            with attempt:
                shop.send("a")

    with contextlib.suppress(TimeoutError):
        outer()
    assert (len(shop.seen), shop.keys("a")) == (calls, 1)


def test_only_keys_that_can_differ_make_every_call_keep_a_scope():
    retry_policy(idempotency_key=key_from_args("a"))
    assert not ambient.tracking
    retry_policy(idempotency_key=random_key)
    assert ambient.tracking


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
    + [(TimeoutError, grouped), (KeyError, direct)],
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


def test_a_client_that_is_built_again_in_each_attempt_does_not_change_the_key():
    shop = Shop(a=2)
    OUTER.call(lambda: shop.charge("a", requests.Session()))
    assert (len(shop.seen), shop.keys("a")) == (3, 1)


@pytest.mark.parametrize("outer", [OUTER, OUTER.replace(idempotency_key=random_key)])
@pytest.mark.parametrize(("error", "calls"), [(TimeoutError, 1), (ConnectionRefusedError, 3)])
@pytest.mark.parametrize(
    "way", [lambda policy, fn, order: policy.call(fn, order), lambda policy, fn, order: policy.call(lambda: fn(order))]
)
def test_any_other_object_that_is_built_again_stops_rather_than_doubles(outer, error, calls, way):
    script, inner = Script(error), ONCE.replace(idempotency_key=random_key)
    raised = caught(outer.call, lambda: way(inner, script, object()))
    assert (script.calls, "key_from_args" in str(raised)) == (calls, calls == 1)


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


def test_calls_are_told_apart_by_their_instance_and_equal_objects_are_the_same():
    class Account:
        def __init__(self, name):
            self.name = name

        def __eq__(self, other):
            return self.name == other.name

        def charge(self, amounts):
            shop.send(self.name)

    shop, inner = Shop(a=1, b=1, c=1), ONCE.replace(idempotency_key=lambda call: f"{call.name}-{uuid.uuid4()}")

    @OUTER
    def outer():
        for name in "cba" if shop.seen else "abc":
            with contextlib.suppress(TimeoutError):
                inner.call(Account(name).charge, range(3))
        if len(shop.seen) == 3:
            raise TryAgain

    outer()
    assert (len(shop.seen), shop.keys("a"), shop.keys("b"), shop.keys("c")) == (6, 1, 1, 1)


def test_derived_keys_are_the_same_in_every_release():
    inner = retry_policy(idempotency_key=random_key)
    assert (
        retry_policy(idempotency_key=lambda call: "outer").call(inner.call, current_key)
        == "23354d52-97d1-899a-8790-c1230ac53777"
    )


def test_unsafe_work_that_verify_rules_out_is_not_held_against_the_outer_call():
    pay = ONCE.replace(idempotent=False, verify=lambda call: None)(Script(TimeoutError, "paid"))
    assert OUTER.call(pay) == "paid"


@pytest.mark.parametrize(("step", "reason"), [("hang", "unsafe"), (ConnectionRefusedError, "max_tries")])
def test_unsafe_work_stops_the_outer_policy_while_it_runs_but_not_between_its_tries(step, reason, fake_clock):
    async def pay():
        await fake_clock.asleep(60 * (Script(step)() == "hang"))

    @OUTER.replace(attempt_timeout=1)
    async def job():
        await asyncio.shield(retry_policy(idempotent=False, backoff=fixed(60)).acall(pay))

    assert failure_of(caught(asyncio.run, job())).reason == reason
