"""Callers that vanish: an interrupt at any point, or an event loop that stops under them."""

import asyncio
import gc
import itertools
import sys
import threading

import pytest

from retry_policy import ConcurrencyLimit, RateLimiter, fixed, retry_policy, time_left
from tests.support.script import Script

GUARDS = {
    "concurrency": lambda: {"concurrency": ConcurrencyLimit(1)},
    "both": lambda: {"concurrency": ConcurrencyLimit(1), "limiter": RateLimiter(10**6, cost=lambda call: 1)},
}


@pytest.mark.parametrize("guards", GUARDS)
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_interrupt_after_any_call_leaks_nothing(guards):
    def interrupt(frame, event, argument):
        """Python looks for signals when a function begins, and when a built-in one has returned."""
        if event in ("call", "c_return") and next(events) == moment:
            raise KeyboardInterrupt

    for moment in range(1000):
        policy, events = retry_policy(**GUARDS[guards](), max_time=10), itertools.count()
        (work := policy(lambda: None))()
        try:
            sys.setprofile(interrupt), work(), sys.setprofile(None)
            break
        except KeyboardInterrupt:
            pass
        gc.collect(1)
        assert (time_left(), policy.call(int)) == (None, 0), moment
    assert 10 < moment < 999
    assert retry_policy(backoff=fixed(0)).call(Script(TimeoutError, 1)) == 1


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_loop_that_ends_with_tasks_in_the_line_holds_up_no_one(closed):
    options = {"concurrency": ConcurrencyLimit(2)} if closed else {}
    policy, loop = retry_policy(limiter=RateLimiter(20), max_time=30, **options), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    tasks = [loop.create_task(policy.acall(asyncio.sleep, 1000)) for _ in range(5)]
    loop.run_until_complete(asyncio.sleep(0))
    closed and loop.close()
    assert (policy.call(int), any(task.done() for task in tasks)) == (0, False)
    loop.close()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_nor_one_who_was_waiting_already():
    policy, loop = retry_policy(concurrency=ConcurrencyLimit(1), max_time=30), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    task, results = loop.create_task(policy.acall(asyncio.sleep, 1000)), []
    loop.run_until_complete(asyncio.sleep(0))
    (thread := threading.Thread(target=lambda: results.append(policy.call(int)))).start()
    assert any(policy.concurrency._lines.real.waiting for _ in range(10**8))
    loop.close(), thread.join()
    assert (results, task.done()) == ([0], False)
