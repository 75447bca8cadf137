import asyncio
import contextlib
import itertools
import threading

import anyio
import pytest

from retry_policy import RateLimiter, fixed, key_from_args, retry_policy, time_left
from retry_policy.testing import FakeResponse
from tests.support.drivers import LOOPS
from tests.support.script import Script

POLICY = retry_policy(max_tries=2, backoff=fixed(0))


@pytest.fixture(params=["map", "asyncio", "trio"])
def collect(request):
    def collect(policy, fn, items, concurrency, most=None, into=None):
        into = [] if into is None else into

        async def main():
            async with contextlib.aclosing(policy.amap(fn, items, concurrency)) as outcomes:
                async for outcome in outcomes:
                    into.append(outcome)
                    if len(into) == most:
                        break

        if request.param == "map":
            with contextlib.closing(policy.map(fn, items, concurrency)) as outcomes:
                into.extend(itertools.islice(outcomes, most))
        else:
            LOOPS[request.param](main)
        return into

    return collect


@pytest.mark.parametrize("concurrency", [1, 3])
class TestBoth:
    def test_one_bad_row_does_not_end_the_job(self, collect, concurrency):
        rows = [
            Script(TimeoutError, 1),
            Script(KeyError),
            Script(TimeoutError),
            Script(missing := FakeResponse(404)),
            Script(2),
        ]
        outcomes = collect(POLICY, lambda row: row(), rows, concurrency)
        assert [outcome.item for outcome in outcomes] == rows
        assert [(o.ok, o.value, o.failure and o.failure.reason) for o in outcomes] == [
            (True, 1, None),
            (False, None, "final"),
            (False, None, "max_tries"),
            (False, missing, "final"),
            (True, 2, None),
        ]
        assert type(outcomes[1].failure.error) is KeyError

    def test_a_fallbacks_value_is_not_a_success(self, collect, concurrency):
        (outcome,) = collect(POLICY.replace(fallback=lambda _: "spare"), Script(TimeoutError), [1], concurrency)
        assert (outcome.ok, outcome.value, outcome.failure.reason) == (False, "spare", "max_tries")

    def test_a_row_that_is_refused_is_an_outcome(self, collect, concurrency):
        policy = POLICY.replace(idempotency_key=key_from_args("row", namespace="n"))
        outcomes = collect(policy, lambda row: row, [object(), 1], concurrency)
        assert [(outcome.ok, type(outcome.failure and outcome.failure.error)) for outcome in outcomes] == [
            (False, TypeError),
            (True, type(None)),
        ]

    def test_it_is_lazy(self, collect, concurrency):
        source = itertools.count()
        assert [outcome.value for outcome in collect(POLICY, abs, source, concurrency, most=100)] == [*range(100)]
        assert next(source) <= 100 + (concurrency > 1) * 8 * concurrency

    def test_a_broken_source_loses_no_outcome(self, collect, concurrency):
        with pytest.raises(ZeroDivisionError):
            collect(POLICY, abs, (6 // n for n in (3, 2, 1, 0)), concurrency, into=(outcomes := []))
        assert [outcome.value for outcome in outcomes] == [2, 3, 6]

    def test_it_is_paced_and_within_the_callers_deadline(self, collect, concurrency, fake_clock):
        paced = POLICY.replace(limiter=RateLimiter(41, per=40))
        outcomes = retry_policy(max_time=100).call(collect, paced, lambda _: time_left(), range(6), concurrency)
        assert (all(outcome.value <= 100 for outcome in outcomes), fake_clock.monotonic()) == (True, pytest.approx(5))


def test_threads_run_together():
    barrier = threading.Barrier(4, timeout=60)
    assert all(outcome.ok for outcome in POLICY.map(lambda _: barrier.wait(), range(8), concurrency=4))


def test_tasks_run_together_and_come_out_in_order(run, fake_clock):
    async def source():
        for seconds in (4, 3, 2, 1, 1):
            yield seconds

    async def main():
        return [outcome.item async for outcome in POLICY.amap(fake_clock.asleep, source(), concurrency=4)]

    assert (run(main), fake_clock.monotonic()) == ([4, 3, 2, 1, 1], 4)


def test_cancelling_the_consumer_cancels_the_rows(run, fake_clock):
    ended = []

    async def row(item):
        try:
            await fake_clock.asleep(60)
        finally:
            ended.append(item)

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: anext_of(POLICY.amap(row, range(50), concurrency=3)))
            await fake_clock.asleep(1)
            tasks.cancel_scope.cancel()
        await fake_clock.asleep(1)

    async def anext_of(outcomes):
        await anext(outcomes)

    run(main)
    assert (sorted(ended), fake_clock.monotonic()) == ([0, 1, 2], 2)


def test_a_rows_own_cancellation_reaches_the_consumer():
    async def main():
        return [outcome async for outcome in POLICY.amap(Script(asyncio.CancelledError, 1), range(9), concurrency=2)]

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())


def test_misuse_is_refused():
    for use, message in [
        (lambda: POLICY.map(asyncio.sleep, [0]), "amap"),
        (lambda: list(POLICY.map(lambda seconds: asyncio.sleep(seconds), [0])), "amap"),
        (lambda: POLICY.amap(lambda item: (yield), [0]), "generator"),
        (lambda: POLICY.map(abs, [0], concurrency=0), "concurrency"),
        (lambda: POLICY.map([0], abs), "fn"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            use()


def test_a_row_that_is_refused_before_any_attempt_is_logged(caplog):
    (outcome,) = retry_policy(idempotency_key=lambda call: call.arguments["hunter2"]).map(lambda row: row, [1])
    assert (type(outcome.failure.error), outcome.failure.attempts) == (KeyError, ())
    assert ("a row ended in KeyError" in caplog.text, "hunter2" in caplog.text) == (True, False)
