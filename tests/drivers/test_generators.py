import asyncio
import contextlib
import inspect

import pytest

from retry_policy import current_key, failure_of, fixed, random_key, retry_policy, time_left
from retry_policy._runtime.waiting import complete
from tests.support.script import Script, caught


class Stepped:
    """An async generator that never suspends, driven like a sync one."""

    def __init__(self, generator):
        self.generator = generator

    def step(self, awaitable):
        async def wait():
            return await awaitable

        return complete(wait())

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.send(None)
        except StopAsyncIteration:
            raise StopIteration from None

    def send(self, value):
        return self.step(self.generator.asend(value))

    def throw(self, error):
        return self.step(self.generator.athrow(error))

    def close(self):
        self.step(self.generator.aclose())


class Instant:
    monotonic = time = staticmethod(lambda: 0.0)

    def sleep(self, seconds): ...
    async def asleep(self, seconds): ...


@pytest.fixture(params=["sync", "async", "sync, keyed", "async, keyed", "async, returned"])
def decorate(request):
    """Turns a generator function into a decorated one of the kind under test."""

    def decorate(body, **options):
        async def twin():
            with contextlib.closing(inner := body()):
                step, given = inner.send, None
                while True:
                    try:
                        item = step(given)
                    except StopIteration:
                        return
                    try:
                        step, given = inner.send, (yield item)
                    except Exception as error:
                        step, given = inner.throw, error

        options = {"idempotency_key": random_key if "keyed" in request.param else None} | options
        policy = retry_policy(clock=Instant(), backoff=fixed(1), **options)
        if request.param.startswith("sync"):
            return policy(body)()
        return Stepped(policy((lambda: twin()) if "returned" in request.param else twin)())

    return decorate


def test_retried_until_the_first_item_and_never_after(decorate):
    before, got = Script(TimeoutError, "first"), []

    def items():
        yield before()
        yield "second"
        raise TimeoutError

    with pytest.raises(TimeoutError):
        got.extend(decorate(items))
    assert (got, before.calls) == (["first", "second"], 2)


def test_send_throw_and_close_pass_through(decorate):
    heard = []

    def echo():
        try:
            while True:
                try:
                    heard.append((yield len(heard)))
                except TimeoutError:
                    heard.append("thrown")
        finally:
            heard.append("closed")

    generator = decorate(echo)
    assert [
        next(generator),
        generator.send(0),
        generator.throw(TimeoutError()),
        next(generator),
        generator.send("b"),
    ] == [*range(5)]
    generator.close()
    assert heard == [0, "thrown", None, "b", "closed"]
    generator = decorate(echo)
    next(generator), generator.close()
    assert heard[5:] == ["closed"]


def test_no_items(decorate):
    assert list(decorate(lambda: (item for item in ()))) == []


def test_the_fallback_supplies_the_items(decorate):
    assert list(decorate(lambda: (Script(TimeoutError)() for _ in "x"), fallback=lambda _: [1, 2])) == [1, 2]


def test_the_key_lasts_but_does_not_leak_to_the_consumer(decorate):
    def items():
        yield current_key(), time_left()
        yield current_key(), time_left()

    seen = []
    for item in decorate(items, idempotency_key=random_key, max_time=5):
        seen.append(item)
        with pytest.raises(LookupError):
            current_key()
    assert seen == [(seen[0][0], 5), (seen[0][0], None)]


@pytest.mark.parametrize("options", [{}, {"idempotency_key": random_key}])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_the_return_value(count, options):
    @retry_policy(**options)
    def inner():
        yield from range(count)
        return "done"

    def outer():
        yield (yield from inner())

    assert list(outer()) == [*range(count), "done"]
    assert inspect.isgeneratorfunction(inner)


def test_an_async_fallback_may_be_a_generator():
    async def spare(failure):
        yield 1

    @retry_policy(max_tries=1, fallback=spare)
    async def items():
        yield Script(TimeoutError)()

    assert inspect.isasyncgenfunction(items)
    assert list(Stepped(items())) == [1]


@pytest.mark.parametrize("above", [True, False])
def test_a_context_managers_set_up_is_retried_and_its_body_never(above, fake_clock):
    set_up, body = Script(TimeoutError, "open"), Script(TimeoutError)

    def opened():
        yield set_up()

    manager = (
        retry_policy(contextlib.contextmanager(opened)) if above else contextlib.contextmanager(retry_policy(opened))
    )
    with pytest.raises(TimeoutError), manager():
        body()
    assert (set_up.calls, body.calls) == (2, 1)


@pytest.mark.parametrize("option", ["retry_if_result", "verify"])
def test_options_that_need_a_result_are_refused(option):
    def items():
        yield 1

    policy = retry_policy(**{option: bool})
    for use in (lambda: policy(items), lambda: policy.call(items), lambda: policy.call(lambda: items())):
        with pytest.raises(TypeError, match=f"{option} needs a function that returns"):
            use()


def both_kinds(policy, error):
    """Functions that take every item of a sync and an async generator, which fail after the first."""

    def items():
        yield 1
        raise error

    async def async_items():
        yield 1
        raise error

    async def consume():
        return [item async for item in policy(async_items)()]

    return [lambda: list(policy(items)()), lambda: asyncio.run(consume())]


@pytest.mark.parametrize("kind", [0, 1], ids=["sync", "async"])
@pytest.mark.parametrize(("error_class", "reason"), [(TimeoutError, "mid_stream"), (KeyError, "final")])
def test_a_failure_after_the_first_item_is_reported(kind, error_class, reason, caplog):
    failures, error = [], error_class()
    assert caught(both_kinds(retry_policy(on_give_up=failures.append), error)[kind]) is error
    assert [(failure.reason, failure.error) for failure in failures] == [(reason, error)]
    assert failure_of(error).reason == reason
    explained = "after its first item" in "".join(getattr(error, "__notes__", ()))
    assert explained == ("after its first item" in caplog.text) == (reason == "mid_stream")


def test_what_the_consumer_throws_in_is_not_the_generators_failure():
    policy = retry_policy(on_give_up=(failures := []).append)
    next(items := policy(lambda: (yield from "abc"))()), next(items)

    @policy
    async def async_items():
        yield 1

    async def throw():
        await anext(items := async_items())
        await items.athrow(TimeoutError())

    errors = [caught(items.throw, TimeoutError()), caught(asyncio.run, throw())]
    assert (failures, [hasattr(error, "__notes__") for error in errors]) == ([], [False, False])
