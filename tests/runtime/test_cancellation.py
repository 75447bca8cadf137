import asyncio
import contextlib
import gc

import anyio
import pytest
import trio

from retry_policy import ConcurrencyLimit, failure_of, fixed, retry_policy
from tests.support.script import Script, caught

POLICY = retry_policy(backoff=fixed(0), retry_on=BaseException)


async def as_function(policy, work):
    await policy(work)()


async def as_generator(policy, work):
    @policy
    async def items():
        yield await work()

    await anext(items())


async def as_block(policy, work):
    async for attempt in policy:
        with attempt:
            await work()


@pytest.fixture(params=[as_function, as_generator, as_block])
def use(request):
    return request.param


@pytest.mark.parametrize("clean_up", [None, ConnectionError, TimeoutError])
@pytest.mark.parametrize("failures", [0, 1])
def test_cancellation_gets_out_even_if_clean_up_raises(clean_up, failures, use, run):
    script, scopes = Script(*[TimeoutError] * failures, "ok"), []

    async def work():
        script()
        try:
            scopes[0].cancel()
            await anyio.sleep_forever()
        finally:
            if clean_up:
                raise clean_up

    async def main():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await use(POLICY.replace(max_tries=failures + 2), work)
        return scope.cancelled_caught

    assert run(main)
    assert script.calls == failures + 1


def test_an_outer_asyncio_timeout_is_not_lost(use):
    calls = []

    async def work():
        try:
            calls.append(await asyncio.sleep(0))
            await asyncio.Event().wait()
        finally:
            raise ConnectionError

    async def main():
        async with asyncio.timeout(0.01):
            await use(POLICY, work)

    assert (type(caught(asyncio.run, main())), len(calls) <= 1) == (TimeoutError, True)


def test_cancellation_during_the_wait(use, run, fake_clock):
    async def work():
        script()

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(use, retry_policy(backoff=fixed(10)), work)
            await fake_clock.asleep(15)
            tasks.cancel_scope.cancel()

    script = Script(TimeoutError)
    run(main)
    assert (script.calls, fake_clock.monotonic()) == (2, 15)


def flaky_with_own_timeout():
    script = Script(0, 0, None)

    async def work():
        async with asyncio.timeout(script()):
            await asyncio.sleep(0.001)
        return "ok"

    return POLICY(work)


def test_a_cancelled_task_may_still_retry_in_its_clean_up():
    async def main():
        asyncio.current_task().cancel()
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            return await flaky_with_own_timeout()(), await POLICY.acall(Script(TimeoutError, "ok"))

    assert asyncio.run(main()) == ("ok", "ok")


def test_a_count_leaked_by_a_task_group_does_not_stop_retries():
    async def fail():
        await asyncio.sleep(0)
        raise KeyError

    async def main():
        with contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())
        return await flaky_with_own_timeout()()

    assert asyncio.run(main()) == "ok"


@pytest.mark.parametrize("own_clock", [False, True])
def test_a_zero_wait_lets_other_tasks_run(own_clock, run):
    class Instant:
        monotonic = time = staticmethod(lambda: 0.0)
        sleep = None.__eq__

        async def asleep(self, seconds): ...

    async def main():
        ready = anyio.Event()

        async def other():
            ready.set()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(other)
            policy = POLICY.replace(retry_if_result=lambda done: not done, clock=Instant() if own_clock else None)
            return await policy.acall(ready.is_set)

    assert run(main)


class TestAttemptTimeout:
    def test_cancels_a_slow_attempt_and_retries(self, use, run, fake_clock):
        script, attempts = Script(60, 60, 4), []

        async def work():
            await fake_clock.asleep(script())

        run(lambda: use(retry_policy(attempt_timeout=5, backoff=fixed(1), on_attempt=attempts.append), work))
        assert [(a.error_type, a.duration) for a in attempts] == [("TimeoutError", 5), ("TimeoutError", 5), (None, 4)]

    @pytest.mark.parametrize("clock", ["real", "fake", "own"])
    @pytest.mark.parametrize("clean_up", [None, ConnectionError])
    def test_ends_a_real_hang(self, clock, clean_up, use, run, request):
        class Own:
            monotonic = time = staticmethod(lambda: 0.0)
            sleep, asleep = None.__eq__, staticmethod(anyio.sleep)

        async def work():
            try:
                await anyio.sleep_forever()
            finally:
                if clean_up:
                    raise clean_up

        async def main():
            with pytest.raises(clean_up or TimeoutError) as raised:
                await use(
                    POLICY.replace(attempt_timeout=0.002, max_tries=2, clock=Own() if clock == "own" else None), work
                )
            await anyio.sleep(0.001)  # no cancellation is left over
            return len(failure_of(raised.value).attempts)

        clock == "fake" and request.getfixturevalue("fake_clock")
        assert run(main) == 2

    def test_does_not_swallow_an_outer_cancellation(self, run, fake_clock):
        async def main():
            with anyio.CancelScope() as scope:

                async def work():
                    try:
                        await fake_clock.asleep(60)
                    finally:
                        scope.cancel()

                await retry_policy(attempt_timeout=1).acall(work)
            return scope.cancelled_caught

        assert run(main)

    def test_a_trio_group_keeps_its_real_errors(self, fake_clock):
        async def child():
            try:
                await fake_clock.asleep(60)
            finally:
                script()

        @retry_policy(attempt_timeout=1, max_tries=2)
        async def work():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(child)
                await fake_clock.asleep(60)

        script = Script(ConnectionError, None)
        assert (type(caught(trio.run, work)), script.calls) == (TimeoutError, 2)

    def test_is_refused_for_a_sync_function(self):
        with pytest.raises(TypeError, match=r"attempt_timeout can't interrupt.*time_left"):
            retry_policy(attempt_timeout=1)(print)


@pytest.mark.parametrize("options", [{"max_time": 600}, {"concurrency": ConcurrencyLimit(1), "max_time": 1}])
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # the collector may also find earlier tests' sockets
def test_a_coroutine_that_is_dropped_half_way_cleans_up(options):
    policy, loop = retry_policy(**options), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    task = loop.create_task(policy.acall(asyncio.Event().wait))
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    del task
    gc.collect()
    assert policy.call(int) == 0


def test_an_earlier_cancellation_that_was_dealt_with_does_not_stop_later_attempts():
    async def work():
        if script() == "home-made timeout":
            try:
                raise asyncio.CancelledError
            except asyncio.CancelledError:
                raise ConnectionError from None

    async def main():
        asyncio.current_task().cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
        await POLICY.acall(work)

    script = Script(TimeoutError, "home-made timeout", "ok")
    asyncio.run(main())
    assert script.calls == 3
