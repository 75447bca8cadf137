import asyncio
import contextlib
import functools
import inspect
import multiprocessing
import pickle
from collections.abc import Coroutine
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import anyio
import pytest

from retry_policy import (
    CircuitBreaker,
    CircuitOpenError,
    ConcurrencyLimit,
    Ledger,
    PendingQueue,
    RateLimiter,
    current_key,
    fixed,
    random_key,
    retry_policy,
)
from retry_policy.stores import MemoryStore
from tests.support.script import Script

POLICY = retry_policy(backoff=fixed(0))


def flaky():
    return Script(TimeoutError, "ok")


@pytest.mark.parametrize("above", [True, False])
@pytest.mark.parametrize(
    "descriptor", [classmethod, staticmethod, property, functools.cached_property, functools.partialmethod]
)
def test_descriptors(descriptor, above):
    script = flaky()

    def member(*args):
        return script(), len(args)

    decorated = POLICY(descriptor(member)) if above else descriptor(POLICY(member))
    got = type("Owner", (), {"member": decorated})().member
    assert (got() if callable(got) else got) == ("ok", descriptor is not staticmethod)


def test_a_propertys_setter():
    script = flaky()
    owner = type("Owner", (), {"value": POLICY(property(None, lambda self, value: script()))})()
    owner.value = 1
    assert script.calls == 2


def test_objects_keep_their_attributes_and_take_no_self():
    double = POLICY(mock.Mock(side_effect=[TimeoutError, "ok"]))
    assert type("Owner", (), {"member": double})().member() == "ok"
    assert double.call_args_list == [mock.call(), mock.call()]
    assert asyncio.run(POLICY(mock.AsyncMock(side_effect=[TimeoutError, "ok"]))()) == "ok"


def test_partials_and_built_ins():
    power = pickle.loads(pickle.dumps(POLICY(functools.partial(pow, 2))))
    assert (power(3), POLICY(len)("ab"), POLICY(str.upper)("a")) == (8, 2, "A")
    assert repr(power).startswith("<builtins.pow with RetryPolicy(")
    assert retry_policy(labels=lambda call: call.arguments, on_attempt=id).call(max, 1, 2) == 2


def test_a_cache_keeps_its_controls():
    cached = POLICY(functools.cache(flaky()))
    assert (cached(), cached.cache_info().currsize, cached.cache_clear()) == ("ok", 1, None)


def test_acall_takes_any_awaitable_or_none():
    async def main():
        return await POLICY.acall(asyncio.to_thread, flaky()), await POLICY.acall(flaky())

    assert asyncio.run(main()) == ("ok", "ok")


def sdk_style(method):
    return functools.wraps(method)(lambda *args: method(*args))


class TestAPlainFunctionThatReturnsACoroutine:
    @pytest.mark.parametrize("disguise", [sdk_style, lambda method: lambda *args: method(*args)])
    def test_gets_the_same_permits_as_an_async_one(self, disguise, run, fake_clock):
        starts = []

        @retry_policy(limiter=RateLimiter(41, per=40), concurrency=ConcurrencyLimit(2))
        @disguise
        async def work():
            starts.append(fake_clock.monotonic())
            await fake_clock.asleep(5)

        async def main():
            async def one():
                await work()

            async with anyio.create_task_group() as tasks:
                for _ in range(4):
                    tasks.start_soon(one)

        run(main)
        assert starts == pytest.approx([0, 1, 5, 6])

    def test_has_one_key_before_and_after_the_await(self):
        keys, script = [], flaky()

        async def send():
            keys.append(current_key())
            return script()

        asyncio.run(POLICY.replace(idempotency_key=random_key).call(lambda: keys.append(current_key()) or send()))
        assert keys == [keys[0]] * 4

    def test_holds_nothing_until_it_is_awaited(self, fake_clock):
        breaker = CircuitBreaker()
        work = retry_policy(breaker=breaker, concurrency=ConcurrencyLimit(1))(lambda: asyncio.sleep(0, "ok"))
        first, second = work(), work()
        assert asyncio.run(first) == "ok"
        breaker.trip()
        with pytest.raises(CircuitOpenError):
            asyncio.run(second)

    def test_an_async_context_manager_still_is_one(self):
        class Request(Coroutine):
            send = throw = __aenter__ = None

            def __await__(self):
                return asyncio.sleep(0, contextlib.nullcontext(script())).__await__()

        async def main():
            async with POLICY.call(Request) as value:
                waiting, closed = asyncio.create_task(POLICY.call(Request)), POLICY.call(Request)
                cancelled = asyncio.create_task(POLICY.call(Request))
                closed.close(), cancelled.cancel()
                return value, (await waiting).enter_result, (await POLICY.call(Request)).enter_result

        script = flaky()
        assert asyncio.run(main()) == ("ok",) * 3

    @pytest.mark.parametrize("option", ["pending", "ledger"])
    def test_is_pointed_to_acall_where_an_option_must_know(self, option):
        keeper = (PendingQueue if option == "pending" else Ledger)(MemoryStore())

        def send():
            return asyncio.sleep(0, "ok")

        policy = retry_policy(idempotency_key=lambda call: "k", **{option: keeper})
        with pytest.raises(TypeError, match="acall"):
            policy.call(send)
        assert asyncio.run(policy.acall(send)) == "ok"
        assert option == "ledger" or keeper.list() == []


def test_a_fastapi_route_and_dependency():
    import fastapi
    import httpx

    app, opening, reading, answering = fastapi.FastAPI(), flaky(), flaky(), Script(fastapi.Response(status_code=503))

    @POLICY
    def database():
        yield opening()

    @app.get("/orders/{number}")
    @POLICY
    async def order(number: int, connection=fastapi.Depends(database)):  # noqa: B008
        return [number, connection, reading()]

    @app.get("/busy")
    @POLICY
    def busy():
        return answering()

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
            return (await client.get("/orders/7")).json(), (await client.get("/busy")).status_code

    assert (asyncio.run(main()), answering.calls) == (([7, "ok", "ok"], 503), 1)


@pytest.fixture
@POLICY
def connection(tmp_path):
    if not (tmp_path / "tried").exists():
        (tmp_path / "tried").touch()
        raise TimeoutError
    yield "open"


def test_a_pytest_fixture(connection):
    assert connection == "open"


@POLICY
def in_a_process(marker):
    if not marker.exists():
        marker.touch()
        raise TimeoutError
    return "ok"


def test_a_spawned_process_pool(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(in_a_process, tmp_path / "tried").result() == "ok"
    assert not inspect.iscoroutinefunction(in_a_process)
