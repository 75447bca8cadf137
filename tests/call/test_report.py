import asyncio
import dataclasses
import functools
import io
import json
import logging
import pickle

import pytest
import requests
import structlog
from pythonjsonlogger.json import JsonFormatter

from retry_policy import (
    TRANSIENT,
    Attempt,
    CircuitBreaker,
    add_listener,
    current_key,
    failure_of,
    fixed,
    random_key,
    retry_policy,
)
from retry_policy.testing import FakeResponse
from tests.support.script import Script, StatusError, caught

SECRET = "hunter2"


def test_attempts_and_the_failure(fake_clock):
    attempts, failures, start = [], [], fake_clock.time()
    script = Script(StatusError(429, {"Retry-After": "7"}), FakeResponse(500), TimeoutError)

    @retry_policy(
        max_tries=3,
        backoff=fixed(2),
        idempotency_key=lambda call: "k",
        labels=lambda call: {"order": call.arguments["order"]},
        on_attempt=attempts.append,
        on_give_up=failures.append,
    )
    def send(order):
        fake_clock.advance(0.5)
        return script()

    error = caught(send, 42)
    name = f"{__name__}.test_attempts_and_the_failure.<locals>.send"
    same = {"name": name, "duration": 0.5, "ok": False, "key": "k", "labels": {"order": 42}}
    assert attempts == [
        Attempt(number=1, started_at=start, status=429, error_type="StatusError", retry_after=7, wait=7, **same),
        Attempt(number=2, started_at=start + 7.5, status=500, wait=2, **same),
        Attempt(number=3, started_at=start + 10, error_type="TimeoutError", **same),
    ]
    (failure,) = failures
    assert (failure.name, failure.reason, failure.key, failure.error) == (name, "max_tries", "k", error)
    assert (failure.attempts, failure.call.arguments, failure.call.key) == (tuple(attempts), {"order": 42}, "k")
    assert failure_of(error) == dataclasses.replace(failure, call=None)
    assert failure_of(KeyError()) is None


def test_a_success_is_reported_with_its_status_and_host(server):
    retry_policy(name="shop", on_attempt=(attempts := []).append).call(requests.get, server.url("200"))
    assert [(a.name, a.ok, a.status, a.host, a.wait) for a in attempts] == [("shop", True, 200, "127.0.0.1", None)]


def test_the_fast_paths_first_attempt_is_timed():
    (attempt,) = failure_of(caught(retry_policy().call, Script(KeyError))).attempts
    assert 0 < attempt.duration < 600


def test_a_failure_keeps_the_last_100_attempts(fake_clock):
    failure = failure_of(caught(retry_policy(max_tries=150).call, Script(TimeoutError)))
    assert [attempt.number for attempt in failure.attempts] == [*range(51, 151)]


@pytest.mark.parametrize("label", [1, lambda: "not picklable"])
def test_the_error_stays_picklable(label, fake_clock):
    error = caught(retry_policy(labels=lambda call: {"x": label}).call, Script(TimeoutError), lambda: "an argument")
    assert len(failure_of(pickle.loads(pickle.dumps(error))).attempts) == 5


def test_a_refusal_is_picklable(fake_clock):
    error = caught(retry_policy(breaker=CircuitBreaker(1)).call, Script(TimeoutError))
    assert pickle.loads(pickle.dumps(error)).retry_after == 30


def test_the_fallback_gets_the_response_open_and_then_it_is_released(fake_clock):
    response = FakeResponse(503)
    assert retry_policy(max_tries=1, fallback=lambda failure: failure.result.closed).call(Script(response)) is False
    assert response.closed
    kept = retry_policy(max_tries=1, fallback=lambda failure: failure.result).call(Script(FakeResponse(503)))
    assert not kept.closed


def test_no_fallback_for_what_may_have_been_applied():
    assert type(caught(retry_policy(idempotent=False, fallback=id).call, Script(TimeoutError))) is TimeoutError


def test_a_fallback_may_raise():
    assert type(caught(retry_policy(max_tries=1, fallback=Script(KeyError)).call, Script(TimeoutError))) is KeyError


def test_async_hooks_are_awaited(run, fake_clock):
    told = []

    async def hook(event):
        await fake_clock.asleep(0)
        told.append(type(event).__name__)
        return "spare"

    async def work():
        raise TimeoutError

    assert run(retry_policy(max_tries=2, on_attempt=hook, on_give_up=lambda f: hook(f), fallback=hook)(work)) == "spare"
    assert told == ["Attempt", "Attempt", "Failure", "Failure"]


@pytest.mark.parametrize("option", ["on_attempt", "on_give_up", "fallback", "verify"])
def test_async_hooks_are_refused_for_sync_functions(option):
    policy = retry_policy(**{option: functools.partial(asyncio.sleep, 0)})
    for use in (policy, policy.call):
        with pytest.raises(TypeError, match=f"{option} is async.*acall"):
            use(int.__call__)


def test_a_hidden_async_fallback_is_refused_too():
    with pytest.raises(TypeError, match="acall"):
        retry_policy(max_tries=1, fallback=lambda _: asyncio.sleep(0)).call(Script(TimeoutError))


@pytest.mark.parametrize("option", ["on_attempt", "on_give_up", "labels"])
def test_a_hook_that_raises_is_logged_and_changes_nothing(option, caplog, fake_clock):
    policy = retry_policy(max_tries=2, **{option: Script(ValueError(SECRET))})
    assert policy.call(Script(TimeoutError, "ok")) == "ok"
    assert type(caught(policy.call, Script(TimeoutError))) is TimeoutError
    assert f"{option} raised ValueError at " in caplog.text
    assert SECRET not in caplog.text


def test_the_log(caplog, server, fake_clock):
    policy = retry_policy(name="shop\n%s", max_tries=3, backoff=fixed(1))
    policy(print), policy.call(requests.get, server.url("200")), policy.call(requests.get, server.url("404"))
    policy.call(requests.get, server.url("429+5,drop,503"))
    assert [record[1:] for record in caplog.record_tuples if record[0] == "retry_policy"] == [
        (logging.WARNING, "shop\\n%s: attempt 1 failed (status 429 from 127.0.0.1); retrying in 5.00 s"),
        (logging.WARNING, "shop\\n%s: attempt 2 failed (ConnectionError from 127.0.0.1); retrying in 1.00 s"),
        (
            logging.WARNING,
            "shop\\n%s: gave up after 3 tries in 6.00 s: max_tries reached; last failure: status 503 from 127.0.0.1",
        ),
    ]


def test_no_secret_gets_out(caplog, server, fake_clock):
    events = []
    caplog.set_level(logging.DEBUG, "retry_policy")
    policy = retry_policy(
        idempotency_key=lambda call: events.append(call) or SECRET,
        on_attempt=events.append,
        on_give_up=functools.partial(lambda token, failure: events.append(failure), SECRET),
    )

    def send(token):
        url = f"{server.url('503')}/{token}?token={token}".replace("//", f"//user:{token}@")
        requests.get(url, headers={"Authorization": token, "Idempotency-Key": current_key()}).raise_for_status()

    (outcome,) = policy.map(send, [SECRET])
    assert SECRET in str(outcome.failure.error)
    assert SECRET not in repr([caplog.text, events, policy, outcome, outcome.failure.error.__notes__])
    assert SECRET not in repr([vars(record) for record in caplog.records])


def test_listeners_hear_every_policy_until_removed():
    heard, policy = [], retry_policy(max_tries=1, breaker=CircuitBreaker(1, name="shop"))
    handle = add_listener(on_attempt=heard.append, on_give_up=heard.append, on_breaker_change=heard.append)
    with add_listener(on_attempt=Script(KeyError), on_breaker_change=Script(KeyError)):
        policy.call(int)
        caught(policy.call, Script(TimeoutError))
    handle.remove(), handle.remove()
    retry_policy(idempotency_key=random_key).call(int)
    assert [type(event).__name__ for event in heard] == ["Attempt", "BreakerChange", "Attempt", "Failure"]
    assert dataclasses.astuple(heard[1]) == ("shop", "closed", "open")
    with pytest.raises(TypeError, match="on_attempt must be a plain function"):
        add_listener(on_attempt=asyncio.sleep)


def test_the_note_joins_the_users_own_and_only_the_log_has_the_time(fake_clock, caplog):
    (error := KeyError()).add_note("mine")
    fake_clock.advance(100)
    caught(retry_policy(backoff=fixed(2)).call, Script(TimeoutError, error))
    assert error.__notes__ == [
        "mine",
        "retry_policy: gave up after 2 tries: this failure is not one to retry",
    ]
    assert "gave up after 2 tries in 2.00 s" in caplog.text
    assert "after 1 try:" in caught(retry_policy(max_tries=1).call, Script(TimeoutError)).__notes__[0]


def test_a_refusals_wait_is_on_the_failure(fake_clock):
    assert failure_of(caught(retry_policy(breaker=CircuitBreaker(1)).call, Script(TimeoutError))).retry_after == 30


def test_labels_that_fail_are_asked_once(fake_clock):
    caught(retry_policy(labels=(labels := Script(KeyError))).call, Script(TimeoutError))
    assert labels.calls == 1


@pytest.mark.parametrize("method", ["update", "__ior__", "setdefault", "__setitem__"])
def test_a_hook_cannot_put_labels_on_other_calls(method):
    arguments = [{"order": 1}] if method in ("update", "__ior__") else ["order", 1]
    retry_policy(on_attempt=lambda attempt: getattr(attempt.labels, method)(*arguments)).call(int)
    retry_policy(on_attempt=(attempts := []).append).call(int)
    assert attempts[0].labels == {}


@pytest.mark.parametrize("status", [400, 401])
@pytest.mark.parametrize("rules", [Exception, "4xx", [TRANSIENT, StatusError]], ids=repr)
def test_a_rule_that_a_400_or_401_overrules_gets_a_note(rules, status):
    assert "only by its number" in caught(retry_policy(retry_on=rules).call, Script(StatusError(status))).__notes__[0]
    assert not hasattr(caught(retry_policy().call, Script(StatusError(status))), "__notes__")


def test_a_logger_of_ones_own_or_none(caplog, fake_clock):
    caught(retry_policy(max_tries=2, logger=logging.getLogger("shop")).call, Script(TimeoutError))
    assert caught(retry_policy(max_tries=2, logger=None).call, Script(TimeoutError)).__notes__
    assert [record.name for record in caplog.records] == ["shop", "shop"]
    with pytest.raises(TypeError, match=r"logger must be a logging\.Logger"):
        retry_policy(logger="shop")


STRUCTLOG = structlog.stdlib.ProcessorFormatter(
    processor=structlog.processors.JSONRenderer(), foreign_pre_chain=[structlog.stdlib.ExtraAdder()]
)


@pytest.mark.parametrize("formatter", [JsonFormatter(), STRUCTLOG], ids=["python-json-logger", "structlog"])
def test_structured_logs_have_the_fields_and_labels_and_no_secret(formatter, server, fake_clock):
    logger, handler = logging.Logger("shop"), logging.StreamHandler(output := io.StringIO())
    handler.setFormatter(formatter), logger.addHandler(handler)
    labels = {"order": "A-17", "name": "a log record has one too", "message": "and this\n"}

    @retry_policy(name="pay", max_tries=2, logger=logger, labels=lambda _: labels, idempotency_key=lambda _: SECRET)
    def pay(url):
        requests.get(url, headers={"Authorization": SECRET}).raise_for_status()

    start = fake_clock.time()
    caught(pay, f"{server.url('503+3,500')}/{SECRET}")
    retry, give_up = map(json.loads, output.getvalue().splitlines())
    assert {name: value for name, value in retry.items() if name.startswith("retry_")} == {
        "retry_name": "pay",
        "retry_number": 1,
        "retry_started_at": start,
        "retry_duration": 0,
        "retry_status": 503,
        "retry_error_type": "HTTPError",
        "retry_host": "127.0.0.1",
        "retry_after": 3,
        "retry_wait": fake_clock.sleeps[0],
        "retry_labels": labels,
    }
    assert (give_up["retry_reason"], give_up["retry_status"], give_up["retry_labels"]) == ("max_tries", 500, labels)
    assert SECRET not in output.getvalue()
