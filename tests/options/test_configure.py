import asyncio
import inspect

import pytest

from retry_policy import configure, failure_of, policy_from, retry_policy
from tests.support import drivers
from tests.support.script import Script, caught


def tries(call, *args):
    return len(failure_of(caught(call, *args, Script(TimeoutError))).attempts)


@pytest.fixture
def name(request, fake_clock):
    return request.node.name


def test_before_and_after_and_undone(name):
    early = retry_policy(name=name, max_tries=2)(lambda work: work())
    with configure(name, max_tries=3):
        late = retry_policy(name=name, max_tries=2)(lambda work: work())
        assert (tries(early), tries(late), tries(retry_policy(name="other").call)) == (3, 3, 5)
    assert (tries(early), tries(late)) == (2, 2)


@pytest.mark.parametrize("driver", drivers.ALL)
def test_every_driver_follows(driver, name):
    policy = retry_policy(name=name).replace(max_tries=9)
    assert tries(drivers.ALL[driver], policy) == 9
    with configure(name, max_tries=2):
        assert tries(drivers.ALL[driver], policy) == 2


def test_changes_stack_and_come_off_in_any_order(name):
    policy = retry_policy(name=name)
    first, second = configure(name, max_tries=2, fallback=None), configure(name, max_tries=3)
    assert tries(policy.call) == 3
    first.remove()
    assert tries(policy.call) == 3
    second.remove(), second.remove()
    assert tries(policy.call) == 5


@pytest.mark.parametrize(
    "options", [{"max_tries": 0}, {"tries": 1}, {"name": "x"}, {"attempt_timeout": 1}, {"on_attempt": asyncio.sleep}]
)
def test_a_bad_change_fails_at_once_and_changes_nothing(options, name):
    function = retry_policy(name=name)(lambda work: work())
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        configure(name, **{"max_tries": 2} | options)
    assert tries(function) == 5


def test_undoing_what_a_later_function_relied_on_keeps_it_working(name, caplog):
    with configure(name, attempt_timeout=None):
        function = retry_policy(name=name, attempt_timeout=1)(lambda work: work())
    assert tries(function) == 5
    assert "keeps its last good options" in caplog.text


class Client:
    def __init__(self, retry):
        self.retry = retry

    @policy_from("retry")
    def get(self, work):
        return work()

    @policy_from("retry")
    async def aget(self, work):
        return work()

    @policy_from("retry")
    def pages(self, work):
        yield work()

    @policy_from("retry")
    async def apages(self, work):
        yield work()


@pytest.mark.parametrize("count", [2, 3])
def test_policy_from(count, fake_clock):
    async def first(pages):
        return await anext(pages)

    client = Client(retry_policy(max_tries=count))
    assert tries(client.get) == tries(lambda work: asyncio.run(client.aget(work))) == count
    assert (
        tries(lambda work: next(client.pages(work))) == tries(lambda w: asyncio.run(first(client.apages(w)))) == count
    )
    assert inspect.iscoroutinefunction(client.aget)


def test_policy_from_needs_a_policy():
    with pytest.raises(TypeError, match="'retry' must be a RetryPolicy, not int"):
        Client(3).get(int)
