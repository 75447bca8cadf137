"""Workers' time limits pass through like KeyboardInterrupt."""

import anthropic
import httpx2
import pytest
from billiard.exceptions import SoftTimeLimitExceeded
from dramatiq.middleware import TimeLimitExceeded
from rq.timeouts import JobTimeoutException

from retry_policy import CircuitBreaker, PendingQueue, add_listener, fixed, retry_policy
from retry_policy.stores import MemoryStore
from tests.support import drivers
from tests.support.script import Script, caught

POLICY = retry_policy(retry_on=Exception, backoff=fixed(0))


@pytest.mark.parametrize("driver", [name for name in drivers.ALL if "-" not in name or name.endswith("e-asyncio")])
def test_through_every_driver(driver):
    with pytest.raises(SoftTimeLimitExceeded):
        drivers.ALL[driver](POLICY, script := Script(SoftTimeLimitExceeded))
    assert script.calls == 1


def test_a_bulk_job_ends_too():
    with pytest.raises(JobTimeoutException):
        list(POLICY.map(script := Script(JobTimeoutException), range(5)))
    assert script.calls == 1


@pytest.mark.parametrize("limit", [SoftTimeLimitExceeded, JobTimeoutException, TimeLimitExceeded])
@pytest.mark.parametrize("options", [{}, {"never_on": SoftTimeLimitExceeded}, {"retry_on": 503}])
def test_when_an_sdk_has_wrapped_one(limit, options):
    http = httpx2.Client(transport=httpx2.MockTransport(script := Script(limit)))
    client = anthropic.Anthropic(api_key="dummy", base_url="http://127.0.0.1", max_retries=0, http_client=http)
    with pytest.raises(limit):
        retry_policy(backoff=fixed(0), **options).call(client.models.list)
    assert script.calls == 1


def test_from_inside_a_group():
    with pytest.raises(SoftTimeLimitExceeded):
        POLICY.call(Script(ExceptionGroup("", [TimeoutError(), SoftTimeLimitExceeded()]), "ok"))


def test_but_the_programs_own_answer_to_one_is_left_alone():
    def work():
        try:
            raise SoftTimeLimitExceeded
        except SoftTimeLimitExceeded as limit:
            raise RuntimeError("out of time") from limit

    assert type(caught(retry_policy(work))) is RuntimeError


@pytest.mark.parametrize("option", ["on_attempt", "on_give_up", "labels", "verify", "never_on", "backoff"])
def test_from_inside_a_callback(option):
    policy = POLICY.replace(max_tries=2, **{option: Script(SoftTimeLimitExceeded)})
    assert type(caught(policy.call, Script(TimeoutError))) is SoftTimeLimitExceeded


def test_from_inside_a_listener():
    with add_listener(on_breaker_change=Script(SoftTimeLimitExceeded)), pytest.raises(SoftTimeLimitExceeded):
        POLICY.replace(breaker=CircuitBreaker(1)).call(Script(TimeoutError))


def test_a_pending_call_is_parked_and_a_replay_ends():
    queue = PendingQueue(MemoryStore())

    @retry_policy(pending=queue)
    def send(order):
        raise SoftTimeLimitExceeded

    caught(send, 1)
    assert type(caught(queue.replay)) is SoftTimeLimitExceeded
    assert [(call.state, call.reason) for call in queue] == [("parked", "interrupted")]
