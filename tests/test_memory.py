"""With the collector off, so that a cycle shows."""

import contextlib
import gc
import logging
import sys
import weakref

import pytest

from retry_policy import CircuitBreaker, RateLimiter, configure, fixed, random_key, retry_policy
from retry_policy.testing import FakeResponse
from tests.support import drivers
from tests.support.script import Script


class Big:
    pass


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    logging.disable()
    yield
    logging.disable(logging.NOTSET)
    gc.enable()


OPTIONS = [
    dict,
    lambda: {"max_time": 600, "idempotency_key": random_key, "on_attempt": id, "on_give_up": id},
    lambda: {"breaker": CircuitBreaker(2), "limiter": RateLimiter(10**9)},
    lambda: {"breaker": CircuitBreaker(), "verify": lambda call: None, "fallback": id},
]
STEPS = [["ok"], [TimeoutError, "ok"], [TimeoutError], [KeyError], [FakeResponse(503)]]
USES = [
    name for name in drivers.ALL if "-" not in name or name.endswith(("e-asyncio", "e-trio", "k-asyncio", "r-asyncio"))
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("steps", STEPS, ids=repr)
def test_arguments_are_freed_when_the_call_ends(options, steps, run):
    policy, script = retry_policy(backoff=fixed(0), **options()), Script(*steps)

    async def work(argument):
        return script()

    async def main():
        for call in (policy(script), policy(work), policy(lambda argument: work(argument))):
            alive = weakref.ref(argument := Big())
            with contextlib.suppress(Exception):
                if hasattr(value := call(argument), "send"):
                    await value
            argument = value = None
            assert alive() is None

    run(main)


@pytest.mark.parametrize("options", OPTIONS[:3])
@pytest.mark.parametrize("driver", USES)
def test_a_failed_attempts_locals_are_freed_before_the_wait(options, driver):
    alive, during = [], []

    class Watching:
        monotonic = time = staticmethod(lambda: float(len(during)))

        def sleep(self, seconds):
            during.append(alive[-1]())

        async def asleep(self, seconds):
            self.sleep(seconds)

    def work():
        alive.append(weakref.ref(_local := Big()))
        if len(alive) == 1:
            raise TimeoutError

    drivers.ALL[driver](retry_policy(clock=Watching(), **options()), work)
    assert during == [None]


def test_freeing_locals_leaves_other_tasks_alone():
    def reader():
        try:
            raise TimeoutError
        except TimeoutError as error:
            yield error
        yield "still running"

    suspended = reader()
    retry_policy(max_time=600, backoff=fixed(0)).call(Script(next(suspended), "ok"))
    assert next(suspended) == "still running"


def test_endless_attempts_hold_flat_memory():
    blocks, attempts = [], iter(range(30_001))

    def work():
        if (number := next(attempts)) % 10_000 == 0:
            blocks.append(sys.getallocatedblocks())
        if number < 30_000:
            raise TimeoutError

    retry_policy(max_tries=None, backoff=fixed(0)).call(work)
    assert blocks[3] - blocks[1] < 5000  # a leak is 20,000 or more. The count is the whole process's, so it wanders


def test_a_long_outer_call_forgets_inner_calls_that_succeeded():
    keyed = retry_policy(idempotency_key=random_key)
    inner = keyed(lambda number: keyed.call(lambda: number))

    def blocks_after(count):
        for number in range(count):
            inner(number)
        return sys.getallocatedblocks()

    assert retry_policy().call(lambda: -blocks_after(2000) + blocks_after(10_000)) < 5000


def test_a_name_is_forgotten_with_its_last_policy():
    def blocks_after(names):
        for name in names:
            with configure(name, max_tries=2):
                retry_policy(name=name).call(int)
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(f"first-{number}" for number in range(100))
    assert blocks_after(f"tenant-{number}" for number in range(3000)) - before < 5000  # a leak is 20,000 or more
