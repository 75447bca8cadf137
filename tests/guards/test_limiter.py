import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retry_policy import ConcurrencyLimit, LimitError, RateLimiter, failure_of, fixed, retry_policy
from retry_policy._guards.pacing.even import Pace
from retry_policy.testing import FakeClock, FakeResponse
from tests.support.script import Script, StatusError, caught
from tests.support.timeline import times, together


def every_second(**options):
    return RateLimiter(41, per=40, **options)  # exactly one a second, with the headroom


def starts(limiter, clock, arguments):
    send = retry_policy(limiter=limiter)(lambda argument: clock.monotonic())
    return [round(send(argument), 3) for argument in arguments]


def test_even_pace_and_no_credit_for_idling(fake_clock):
    limiter = every_second()
    assert starts(limiter, fake_clock, range(3)) == [0, 1, 2]
    fake_clock.advance(98)
    assert starts(limiter, fake_clock, range(3)) == [100, 101, 102]


def test_batches(fake_clock):
    assert starts(every_second(burst=3), fake_clock, range(7)) == [0, 0, 0, 3, 3, 3, 6]


def test_cost(fake_clock):
    limiter = every_second(cost=lambda call: call.arguments["argument"])
    assert starts(limiter, fake_clock, [5, 1, 41, 1]) == [0, 5, 45.8, 86.8]


@pytest.mark.parametrize(
    ("cost", "message"), [(42, "can never fit"), (-1, "cost"), (float("nan"), "cost"), ("1", "cost")]
)
def test_a_cost_that_cannot_be_paid_is_refused_at_once(cost, message, fake_clock):
    with pytest.raises((ValueError, TypeError), match=message):
        retry_policy(limiter=every_second(cost=lambda call: cost)).call(script := Script(1))
    assert (script.calls, fake_clock.sleeps) == (0, [])


def test_each_tenant_has_its_own_allowance_in_bounded_memory(fake_clock):
    limiter = RateLimiter(1, per=1, by=lambda call: call.arguments["argument"])
    assert starts(limiter, fake_clock, "abab") == [0, 0, 1.025, 1.025]
    starts(limiter, fake_clock, [*range(1000), 0])
    assert fake_clock.monotonic() == pytest.approx(2.05)
    for tenant in range(10_000):
        starts(limiter, fake_clock, [tenant]), fake_clock.advance(0.1)
    assert len(limiter._supplies.get(fake_clock).known) < 400
    with pytest.raises(TypeError, match="by must be hashable"):
        starts(limiter, fake_clock, [[]])


def test_several_limiters_are_paid_together_and_one_tenant_does_not_block_another(run, fake_clock):
    user, project = RateLimiter(41, per=200, by=lambda call: call.arguments["user"]), every_second()

    @retry_policy(limiter=[project, user, project])
    async def send(user): ...

    ends = together(run, fake_clock, *[(0, lambda name=name: send(name)) for name in "aabcb"])
    assert times(ends) == [0, 5, 1, 2, 6]


@given(st.integers(1, 30), st.data())
def test_never_more_than_the_limit_in_any_window(limit, data):
    burst, weighted = data.draw(st.integers(1, limit)), data.draw(st.booleans())
    costs = st.floats(0, limit) if weighted else st.just(1)
    calls = data.draw(
        st.lists(st.tuples(st.sampled_from([0, 0, 0, 0.004, 0.3, 2, 11]), costs), min_size=40, max_size=90)
    )
    limiter = RateLimiter(limit, per=10, burst=burst, cost=(lambda call: call.arguments["cost"]) if weighted else None)
    clock, sent = FakeClock(), []
    send = retry_policy(limiter=limiter, clock=clock)(lambda cost: sent.append((clock.monotonic(), cost)))
    for gap, cost in calls:
        clock.advance(gap), send(cost)
    assert all(sum(cost for at, cost in sent if start <= at <= start + 10.15) <= limit + 1e-6 for start, _ in sent)


def test_the_log_of_a_large_limit_stays_small():
    rule = Pace(10**6, 1, 1000, weighted=True)
    state = rule.initial
    for step in range(30_000):
        state, _ = rule.take(state, step / 10_000, 1, True)
    assert len(state[4]) <= 10


def test_waiters_go_in_order_and_a_cancelled_one_wastes_nothing(run, fake_clock):
    send, scopes = retry_policy(limiter=every_second())(anyio.lowlevel.checkpoint), []

    async def cancellable():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await send()

    async def cancel():
        [scope.cancel() for scope in scopes]

    jobs = [(0, job) for job in (send, cancellable, send, cancellable, send)]
    assert times(together(run, fake_clock, *jobs, (0.5, cancel))) == [0, 0.5, 1, 0.5, 2, 0.5]


@pytest.mark.parametrize("make", [FakeResponse, StatusError])
@pytest.mark.parametrize(("headers", "pause"), [({"Retry-After": "10"}, 10), ({}, 6)])
def test_one_throttle_pauses_those_already_waiting(make, headers, pause, run, fake_clock, caplog):
    policy, script = retry_policy(limiter=every_second(name="api"), backoff=fixed(6)), Script(make(429, headers), 1)

    async def slow():
        await fake_clock.asleep(0.5)
        return script()

    ends = together(run, fake_clock, *[(0, lambda: policy.acall(slow))] * 3)
    assert times(ends) == pytest.approx([pause + 3.06, pause + 1, pause + 2.03], abs=0.001)  # 3% slower
    assert f"RateLimiter(41, per=40, name='api') was throttled, and pauses all its callers for {pause} s" in caplog.text


def test_a_503_pauses_no_one(fake_clock):
    policy = retry_policy(limiter=every_second(), max_tries=1)
    policy.call(FakeResponse, 503, {"Retry-After": "60"}), policy.call(int)
    assert fake_clock.sleeps == [1]


def test_a_pause_that_is_too_long_refuses_at_once(run, fake_clock):
    policy = retry_policy(limiter=every_second())

    async def throttled():
        await fake_clock.asleep(0.5)
        return FakeResponse(429, {"Retry-After": "500"})

    def quick(**options):
        return lambda: policy.replace(**options).acall(int)

    patient = quick(max_retry_after=600)
    jobs = [
        (0, lambda: policy.acall(throttled)),
        (0, patient),
        (0, quick()),
        (0, quick(max_retry_after=600, max_time=9)),
        (2, quick()),
    ]
    ends = together(run, fake_clock, *jobs)
    assert times(ends) == [0.5, 500.5, 0.5, 0.5, 2]
    assert [failure_of(error).reason for _, error in ends[2:]] == ["max_retry_after", "max_time", "max_retry_after"]
    assert ends[4][1].retry_after == pytest.approx(498.5, abs=0.01)


def test_a_queue_that_is_too_long_for_max_time_refuses_at_once(run, fake_clock):
    policy = retry_policy(limiter=every_second(), max_time=2.5, fallback=lambda failure: failure.reason)
    ends = together(run, fake_clock, *[(0, lambda: policy.acall(int))] * 7)
    assert ends[:3] == [(0, 0), (1, 0), (2, 0)]
    assert ends[3:] == [(0, "max_time")] * 4


def test_a_refusal_keeps_the_last_real_error(fake_clock):
    error = caught(retry_policy(limiter=RateLimiter(1, 60), max_time=9).call, Script(TimeoutError))
    assert (type(error), type(error.__cause__)) == (LimitError, TimeoutError)
    assert error.__cause__.__traceback__


def test_callers_who_queued_for_a_slot_do_not_leave_in_a_bunch(run, fake_clock):
    sent = []

    @retry_policy(limiter=every_second(), concurrency=ConcurrencyLimit(2))
    async def send():
        sent.append(round(fake_clock.monotonic(), 3))
        await fake_clock.asleep(max(10 - fake_clock.monotonic(), 0))

    together(run, fake_clock, *[(0, send)] * 5)
    assert sent == [0, 1, 10, 11, 12]


def test_a_sync_call_inside_the_loop_does_not_deadlock(fake_clock):
    policy = retry_policy(limiter=every_second())

    async def blocking():
        return policy.call(fake_clock.monotonic)

    jobs = [(0, lambda: policy.acall(fake_clock.monotonic))] * 2
    ends = together(lambda main: asyncio.run(main()), fake_clock, *jobs, (0.5, blocking))
    assert sorted(round(value, 3) for _, value in ends) == [0, 1, 2]


def test_threads_and_tasks_share_one_limiter_on_real_time(server):
    """A slow machine can only stretch this. The count in every window is checked by the benchmark."""
    policy, url, stamps = retry_policy(limiter=RateLimiter(400)), server.url("200"), []

    def in_thread(_):
        return policy.call(lambda: stamps.append(time.monotonic()) or client.get(url)).status_code

    async def in_tasks():
        async with httpx.AsyncClient(timeout=60) as client:
            sends = (policy.acall(lambda: stamps.append(time.monotonic()) or client.get(url)) for _ in range(200))
            return [response.status_code for response in await asyncio.gather(*sends)]

    with httpx.Client(timeout=60) as client, ThreadPoolExecutor(32) as pool:
        start, threads = time.monotonic(), pool.map(in_thread, range(256))
        assert [*asyncio.run(in_tasks()), *threads] == [200] * 456
    assert all(stamp - start >= count / 400 for count, stamp in enumerate(sorted(stamps)))


def test_threads_take_turns_on_the_fake_clock(fake_clock):
    policy = retry_policy(limiter=every_second())
    assert all(outcome.ok for outcome in policy.map(abs, range(100), concurrency=16))
    assert fake_clock.monotonic() == pytest.approx(99)


def test_a_waiter_whose_loop_has_closed_is_passed_over():
    policy, loop = retry_policy(concurrency=ConcurrencyLimit(1), max_time=60), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    holding, release = threading.Event(), threading.Event()
    (thread := threading.Thread(target=policy.call, args=[lambda: holding.set() or release.wait()])).start()
    holding.wait()
    task = loop.create_task(policy.acall(int))
    loop.run_until_complete(asyncio.sleep(0)), loop.close(), release.set(), thread.join()
    assert (policy.call(int), task.done()) == (0, False)


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (lambda: RateLimiter(0), "limit"),
        (lambda: RateLimiter(0.5), "limit"),
        (lambda: RateLimiter(5, per=0), "per"),
        (lambda: RateLimiter(5.0, burst=6), "burst"),
        (lambda: RateLimiter(5, cost=3), "cost"),
        (lambda: RateLimiter.adaptive(by="user"), "by"),
        (lambda: RateLimiter(5, store="file.db"), "store needs a name"),
        (lambda: RateLimiter(5, store="file.db", name="n"), "store must be"),
    ],
)
def test_bad_values(make, option):
    with pytest.raises((TypeError, ValueError), match=f"^{option}"):
        make()


def test_a_throttle_slows_a_stated_limit_a_little_and_it_recovers(fake_clock):
    policy = retry_policy(limiter=every_second(), max_tries=1)
    [policy.call(FakeResponse, 429) for _ in range(20)], [policy.call(int) for _ in range(3)]
    assert fake_clock.sleeps[-1] == pytest.approx(1.25, abs=0.001)
    state = policy.limiter._supply(fake_clock, None).holder.state
    for second in range(25_000):
        state, _ = policy.limiter._rule.take(state, 1e6 + 2 * second, 1, True)
    assert policy.limiter._rule.take(state, 1e6 + 2 * second, 1, True)[1] == pytest.approx(1)


@pytest.mark.parametrize("make", [every_second, RateLimiter.adaptive])
def test_reset_ends_a_pause_for_those_who_wait(make, run, fake_clock):
    policy = retry_policy(limiter=make(), max_tries=1)
    policy.call(FakeResponse, 429, {"Retry-After": "100"})

    async def reset():
        policy.limiter.reset()

    assert times(together(run, fake_clock, (0, lambda: policy.acall(int)), (7, reset))) == [7, 7]


class TestUsed:
    def policy(self, used=lambda result: result, **options):
        return retry_policy(limiter=RateLimiter(41, per=40, cost=lambda call: 10, used=used, **options))

    def test_the_true_cost_is_settled_up_or_down(self, store, fake_clock):
        send = self.policy(name="tokens", store=store)(lambda used: starts.append(fake_clock.monotonic()) or used)
        starts = []
        [send(used) for used in (2, 3, 15, 1)]
        assert starts == pytest.approx([0, 2, 5, 20], abs=0.001)

    def test_a_refund_wakes_the_next_caller(self, run, fake_clock):
        async def send():
            await fake_clock.asleep(3)
            return 2

        policy = self.policy()
        assert times(together(run, fake_clock, *[(0, lambda: policy.acall(send))] * 2)) == [3, 6]

    @pytest.mark.parametrize("answer", [KeyError, None, -1])
    def test_if_it_fails_the_estimate_stands_and_the_result_is_kept(self, answer, fake_clock, caplog):
        policy = self.policy(Script(answer))
        assert (policy.call(int), policy.call(fake_clock.monotonic), "used" in caplog.text) == (0, 10, True)

    def test_a_wild_figure_costs_one_period(self, fake_clock):
        policy = self.policy()
        policy.call(int, 1e12), policy.call(int)
        assert 40 < fake_clock.monotonic() < 42

    def test_it_needs_an_estimate(self):
        assert "used needs cost" in str(caught(RateLimiter, 5, used=len))


def test_an_error_in_the_users_clock_reaches_the_task_that_waits_for_a_pause(run):
    class Sleepless:
        monotonic = time = staticmethod(lambda: 0.0)

        def sleep(self, seconds):
            raise NotImplementedError("this clock does not sleep")

        async def asleep(self, seconds):
            self.sleep(seconds)

    async def throttled():
        return FakeResponse(429, {"Retry-After": "5"})

    async def main():
        policy = retry_policy(limiter=RateLimiter(100), max_tries=1, clock=Sleepless())
        await policy.acall(throttled)
        with pytest.raises(NotImplementedError, match="does not sleep"):
            await policy.acall(throttled)

    run(main)
