"""Every way to run work under a policy, behind one signature: `driver(policy, work)` returns what `work()` did."""

import asyncio
import contextlib
import functools
import importlib.util

import anyio
import trio

from retry_policy import policy_from


def on_uvloop(main):
    import uvloop

    return uvloop.run(main())


LOOPS = {
    "asyncio": lambda main: asyncio.run(main()),
    "trio": trio.run,
    "anyio-asyncio": anyio.run,
    "anyio-trio": functools.partial(anyio.run, backend="trio"),
}
if importlib.util.find_spec("uvloop"):
    LOOPS["uvloop"] = on_uvloop


def function(policy, work):
    return policy(lambda: work())()


def call(policy, work):
    return policy.call(work)


def partial(policy, work):
    return policy(functools.partial(lambda _: work(), 1))()


def instance_policy(policy, work):
    class Client:
        retry = policy

        @policy_from("retry")
        def method(self):
            return work()

    return Client().method()


def mapped(policy, work):
    (outcome,) = policy.map(lambda _: work(), [1], concurrency=2)
    return unpack(outcome)


def unpack(outcome):
    if outcome.failure and outcome.failure.error and outcome.value is None:
        raise outcome.failure.error
    return outcome.value


def generator(policy, work):
    @policy
    def items():
        yield work()

    (item,) = items()
    return item


def returned_generator(policy, work):
    (item,) = policy(lambda: (work() for _ in "x"))()
    return item


def context_manager(policy, work):
    @policy
    @contextlib.contextmanager
    def opened():
        yield work()

    with opened() as value:
        return value


def block(policy, work):
    for attempt in policy:
        with attempt:
            return work()
    raise AssertionError("the loop ended without a result")


async def later(work):
    await anyio.lowlevel.checkpoint()
    return work()


async def coroutine(policy, work):
    return await policy(later)(work)


async def acall(policy, work):
    return await policy.acall(lambda: later(work))


async def returned_coroutine(policy, work):
    return await policy(lambda: later(work))()


async def callable_object(policy, work):
    class Caller:
        async def __call__(self):
            return await later(work)

    return await policy(Caller())()


async def amapped(policy, work):
    (outcome,) = [outcome async for outcome in policy.amap(later, [work], concurrency=2)]
    return unpack(outcome)


async def async_generator(policy, work):
    @policy
    async def items():
        yield await later(work)

    (item,) = [item async for item in items()]
    return item


async def async_context_manager(policy, work):
    @contextlib.asynccontextmanager
    @policy
    async def opened():
        yield await later(work)

    async with opened() as value:
        return value


async def async_block(policy, work):
    async for attempt in policy:
        with attempt:
            return await later(work)
    raise AssertionError("the loop ended without a result")


def table(sync, asynchronous):
    def on(loop, driver):
        return lambda policy, work: loop(functools.partial(driver, policy, work))

    drivers = {driver.__name__: driver for driver in sync}
    return drivers | {f"{d.__name__}-{name}": on(loop, d) for d in asynchronous for name, loop in LOOPS.items()}


# Only these have a result to judge.
WITH_RESULTS = table(
    [function, call, partial, instance_policy, mapped], [coroutine, acall, returned_coroutine, callable_object, amapped]
)
ALL = WITH_RESULTS | table(
    [generator, returned_generator, context_manager, block], [async_generator, async_context_manager, async_block]
)
