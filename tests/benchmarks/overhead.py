"""What a call costs, beside the other libraries. In nanoseconds."""

import asyncio
import functools
import inspect
import itertools
import logging
import os
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import backoff
import httpx
import pyresilience
import redress
import stamina
import tenacity
from google.api_core import retry as google

from retry_policy import CircuitBreaker, RateLimiter, fixed, random_key, retry_policy
from tests.benchmarks.measure import best, loop_of, table


def echo(value):
    return value


async def async_echo(value):
    return value


def anything(*args, **kwargs):
    return 1


async def async_anything(*args, **kwargs):
    return 1


def by_hand(fn):
    def wrapper(*args, **kwargs):
        for attempt in range(5):
            try:
                return fn(*args, **kwargs)
            except OSError:
                time.sleep(2**attempt)
        raise TimeoutError

    async def async_wrapper(*args, **kwargs):
        for attempt in range(5):
            try:
                return await fn(*args, **kwargs)
            except OSError:
                await asyncio.sleep(2**attempt)
        raise TimeoutError

    return async_wrapper if inspect.iscoroutinefunction(fn) else wrapper


PEERS = {
    "google-api-core": lambda fn: (google.AsyncRetry if inspect.iscoroutinefunction(fn) else google.Retry)()(fn),
    "pyresilience": pyresilience.resilient(retry=pyresilience.RetryConfig(max_attempts=5)),
    "python-backoff": backoff.on_exception(backoff.expo, OSError, max_tries=5),
    "redress": redress.retry,
    "stamina": stamina.retry(on=OSError),
    "tenacity": tenacity.retry(stop=tenacity.stop_after_attempt(5)),
}
VALUES = {
    "plain": 1,
    "object": SimpleNamespace(id=1),
    "large dict": {str(number): [number] for number in range(10_000)},
    "response": httpx.Response(200),
}
COMPILED = tempfile.TemporaryDirectory()
KINDS = {"sync": echo, "async": async_echo}


def by_keyword(call, value):
    def calls(count):
        for _ in range(count):
            call(value=value)

    async def async_calls(count):
        for _ in range(count):
            await call(value=value)

    return async_calls if inspect.iscoroutinefunction(call) else calls


def successes():
    rivals = {"retry-policy": retry_policy, "with max_time": retry_policy(max_time=60), "by hand": by_hand, **PEERS}
    for (kind, fn), (name, value) in itertools.product(KINDS.items(), VALUES.items()):
        times = best({rival: by_keyword(decorate(fn), value) for rival, decorate in rivals.items()})
        ours = max(times["retry-policy"], times["with max_time"])
        yield f"{kind}, {name}", *times.values(), f"{ours / min(times[peer] for peer in PEERS):.2f}x"


def compared(title, ours, peer, theirs):
    times = best({"ours": ours, "theirs": theirs})
    return title, times["ours"], peer, times["theirs"], f"{times['ours'] / times['theirs']:.2f}x"


def retries():
    failing = itertools.cycle([True, True, True, False])

    def flaky():
        if next(failing):
            raise ConnectionError

    async def async_flaky():
        flaky()

    logger = logging.getLogger("retry_policy")
    logger.propagate, logger.handlers = False, [logging.NullHandler()]
    theirs = functools.partial(tenacity.retry, stop=tenacity.stop_after_attempt(5))
    ours = retry_policy(backoff=fixed(0))
    logger.setLevel(logging.ERROR)
    yield compared("three retries, sync", loop_of(ours(flaky)), "tenacity", loop_of(theirs(sleep=id)(flaky)))
    # Both give the event loop a turn in place of each wait.
    yield compared("three retries, async", loop_of(ours(async_flaky)), "tenacity", loop_of(theirs()(async_flaky)))
    logger.setLevel(logging.WARNING)
    logged = theirs(sleep=id, before_sleep=tenacity.before_sleep_log(logger, logging.WARNING))
    yield compared("three retries, both logging", loop_of(ours(flaky)), "tenacity", loop_of(logged(flaky)))


def shapes():
    def items():
        yield from range(3)

    async def async_items():
        for item in range(3):
            yield item

    def drained(decorate):
        generator, async_generator = decorate(items), decorate(async_items)

        async def drain():
            async for _ in async_generator():
                pass

        return loop_of(lambda: list(generator())), loop_of(drain)

    def blocks(make):
        def block():
            for attempt in make():
                with attempt:
                    pass

        async def async_block():
            async for attempt in make():
                with attempt:
                    pass

        return loop_of(block), loop_of(async_block)

    policy = retry_policy()
    ours = *drained(policy), *blocks(lambda: policy)
    theirs = *drained(PEERS["stamina"]), *blocks(lambda: stamina.retry_context(on=OSError))
    for title, one, other in zip(["generator", "async generator", "block", "async block"], ours, theirs, strict=True):
        yield compared(title, one, "stamina", other)


def options():
    guarded = pyresilience.resilient(
        retry=pyresilience.RetryConfig(max_attempts=5),
        circuit_breaker=pyresilience.CircuitBreakerConfig(),
        rate_limiter=pyresilience.RateLimiterConfig(max_calls=10**9, period=1),
    )
    policy = retry_policy(limiter=RateLimiter(10**9), breaker=CircuitBreaker())
    for kind, fn in KINDS.items():
        yield compared(f"limiter and breaker, {kind}", loop_of(policy(fn), 1), "pyresilience", loop_of(guarded(fn), 1))

    def beside_the_fastest(title, policy, kinds=KINDS, inside=lambda loop: loop):
        for kind, fn in kinds.items():
            theirs = loop_of(PEERS["google-api-core"](fn), 1)
            yield compared(f"{title}, {kind}", inside(loop_of(policy(fn), 1)), "google-api-core", theirs)

    yield from beside_the_fastest("a positional argument", retry_policy)
    yield from beside_the_fastest("inside another call", retry_policy, inside=retry_policy())
    yield from beside_the_fastest("*args and **kwargs", retry_policy, {"sync": anything, "async": async_anything})


def import_seconds(statement):
    """In a fresh process, with compiled files in place."""
    program = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    command = [sys.executable, "-X", f"pycache_prefix={COMPILED.name}", "-c", program]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""}))


def imports():
    for title, statements in {
        "import": ("import retry_policy", "import tenacity"),
        "import and decorate": (
            "import retry_policy; retry_policy.retry_policy(id)",
            "import tenacity; tenacity.retry(id)",
        ),
    }.items():
        rounds = [[import_seconds(statement) * 1e9 for statement in statements] for _ in range(30)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        yield title, ours, "tenacity", theirs, f"{ours / theirs:.2f}x"


if __name__ == "__main__":
    retry_policy(idempotency_key=random_key).call(int)  # a keyed policy in the process must cost the others nothing
    table(
        ["A call that succeeds", "retry-policy", "with max_time", "by hand", *PEERS, "Over the fastest peer"],
        successes(),
    )
    table(
        ["Case", "retry-policy", "Peer", "Peer's", "Ratio"], itertools.chain(retries(), shapes(), options(), imports())
    )
