import gc

import pytest

from retry_policy import CircuitBreaker, ConcurrencyLimit, current_key, fixed, random_key, retry_policy
from retry_policy.stores import MemoryStore
from tests.support.script import Script


def test_numbers_keys_and_name(fake_clock):
    script, seen, attempts = Script(TimeoutError, TimeoutError, "ok"), [], []
    for attempt in retry_policy(idempotency_key=random_key, on_attempt=attempts.append):
        with attempt:
            seen.append((attempt.number, attempt.key, current_key()))
            script()
    assert seen == [(number, attempts[0].key, attempts[0].key) for number in (1, 2, 3)]
    assert attempts[2].name == f"{__name__}.test_numbers_keys_and_name"


def test_a_final_error_comes_straight_out_of_the_with():
    with pytest.raises(KeyError):
        for attempt in retry_policy():
            with attempt:
                raise KeyError
            pytest.fail("the error was swallowed")


def test_leaving_early_frees_the_slot_and_counts_the_success(fake_clock):
    breaker = CircuitBreaker(cooldown=1)
    policy = retry_policy(concurrency=ConcurrencyLimit(1), breaker=breaker, max_time=1)
    breaker.trip(), fake_clock.advance(1)
    for _ in policy:
        break
    del _
    for attempt in policy:
        with attempt:
            break
    assert breaker.state == "closed"
    assert policy.call(int) == 0


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="with attempt"):
        list(retry_policy())
    for attempt in retry_policy():
        with attempt, pytest.raises(TypeError, match="only once"), attempt:
            pass
    for option in ({"fallback": id}, {"attempt_timeout": 1}, {"retry_if_result": bool}):
        with pytest.raises(TypeError, match=next(iter(option))):
            iter(retry_policy(**option))


def test_a_failing_callback_frees_the_slot():
    policy = retry_policy(backoff=Script(KeyError), concurrency=ConcurrencyLimit(1), max_time=1)
    with pytest.raises(KeyError):
        for attempt in policy:
            with attempt:
                raise TimeoutError
    assert policy.call(int) == 0


@pytest.mark.parametrize("leave", [False, True])
def test_async_hooks_and_stores_in_an_async_block(leave, run, fake_clock):
    told, script = [], Script(TimeoutError, "ok")

    async def hook(attempt):
        await fake_clock.asleep(0)
        told.append(attempt.ok)

    async def main():
        breaker = CircuitBreaker(name="b", store=MemoryStore())
        async for attempt in retry_policy(on_attempt=hook, breaker=breaker, backoff=fixed(1)):
            with attempt:
                script()
                if leave:
                    break
        for _ in range(10_000 * leave):
            await fake_clock.asleep(0 if told[1:] else 1)
            if told[1:]:
                break

    run(main)
    assert told == [False, True]


def test_leaving_after_a_failed_attempt_is_logged(caplog):
    def mistake():
        for attempt in retry_policy():
            with attempt:
                Script(TimeoutError)()
            break

    mistake(), gc.collect()
    assert "put break or return inside the with" in caplog.text


def test_a_block_does_not_take_on_the_error_that_its_caller_is_handling(fake_clock):
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        for attempt in retry_policy():
            with attempt:
                if attempt.number == 1:
                    Script(TimeoutError)()
    assert attempt.number == 2
