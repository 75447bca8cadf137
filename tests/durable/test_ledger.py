import asyncio
import contextlib
import dataclasses
import re
from contextvars import Context
from decimal import Decimal

import pytest

from retry_policy import (
    Applied,
    CallParked,
    Ledger,
    LedgerError,
    PendingQueue,
    current_key,
    failure_of,
    fixed,
    key_from_args,
    retry_policy,
)
from retry_policy._durable import records
from retry_policy._durable.ledger import _row_key
from retry_policy._storage.store import Row
from retry_policy.stores import MemoryStore
from retry_policy.testing import FakeResponse
from tests.support.drivers import WITH_RESULTS
from tests.support.script import Script, StatusError, caught
from tests.support.timeline import together

pytestmark = pytest.mark.usefixtures("fake_clock")


def once(store, script, **options):
    @retry_policy(ledger=Ledger(store, ttl=1000), idempotency_key=lambda call: "k", backoff=fixed(1), **options)
    def pay(amount=1, client=None):
        return script()

    return pay


def test_a_repeat_gets_the_recorded_result_until_it_expires(store, fake_clock):
    script = Script({"paid": (Decimal("1.0"),)}, None)
    assert once(store, script)(client=object()) == once(store, script)(1, object()) == {"paid": (Decimal("1.0"),)}
    fake_clock.advance(1000)
    assert (once(store, script)(), once(store, script)(), script.calls) == (None, None, 2)


def test_a_repeat_with_other_arguments_or_another_function_is_refused(store):
    (pay := once(store, script := Script(1)))(1)
    with pytest.raises(LedgerError, match="other arguments"):
        pay(2)
    with pytest.raises(LedgerError, match=r"another function, .*pay"):
        retry_policy(ledger=Ledger(store)).call(script, idempotency_key="k")
    assert script.calls == 1


def test_a_result_that_cannot_be_stored_is_returned_once(store):
    pay = once(store, script := Script(FakeResponse(200)))
    assert (pay().status, "a FakeResponse, could not be stored" in str(caught(pay)), script.calls) == (200, True, 1)


@pytest.mark.parametrize("step", [ConnectionRefusedError, StatusError(402), FakeResponse(503)])
def test_what_was_not_applied_may_run_again(store, step):
    pay = once(store, Script(step, "paid"), max_tries=1)
    with contextlib.suppress(Exception):
        pay()
    assert pay() == "paid"


def test_a_fallback_is_never_recorded(store):
    pay = once(store, Script(ConnectionRefusedError, "paid"), max_tries=1, fallback=lambda _: "spare")
    assert (pay(), pay()) == ("spare", "paid")


@pytest.mark.parametrize("step", [TimeoutError, KeyError, KeyboardInterrupt, FakeResponse(500)])
def test_an_unknown_outcome_is_never_rerun_blindly(store, step, fake_clock):
    pay = once(store, script := Script(step, "paid"))
    with contextlib.suppress(BaseException):
        pay()
    fake_clock.advance(10**6)
    assert ("may have been applied" in str(caught(pay)), script.calls) == (True, 1)
    assert (Ledger(store).forget("k"), Ledger(store).forget("k"), pay()) == (True, False, "paid")


@pytest.mark.parametrize(
    ("verify", "result", "calls"),
    [
        (None, LedgerError, 1),
        (Script(Applied("found")), "found", 1),
        (Script(None), "again", 2),
        (Script(KeyError), LedgerError, 1),
    ],
)
def test_a_twin_whose_owner_died(store, verify, result, calls, fake_clock):
    def dies():
        if script() == "first":
            records.live.clear()
            outcomes.append(Context().run(caught, pay) if result is LedgerError else Context().run(pay))
            raise KeyboardInterrupt
        return "again"

    script, outcomes, pay = Script("first", "second"), [], once(store, dies, verify=verify)
    with pytest.raises(KeyboardInterrupt):
        pay()
    assert (outcomes[0] == result or type(outcomes[0]) is result, script.calls) == (True, calls)
    assert fake_clock.monotonic() >= 30
    assert type(caught(pay)) is LedgerError if result is LedgerError else pay() == result


def test_concurrent_twins_wait_for_the_one_run(store, run, fake_clock):
    script = Script("paid")

    @retry_policy(ledger=Ledger(store), idempotency_key=key_from_args("order"))
    async def pay(order):
        await fake_clock.asleep(2)
        return script()

    assert [value for _, value in together(run, fake_clock, *[(0, lambda: pay(1))] * 4)] == ["paid"] * 4
    assert script.calls == 1


def test_a_twin_waits_no_longer_than_max_time(store):
    pay = once(store, lambda: (str(Context().run(caught, pay)), str(caught(Ledger(store).forget, "k"))), max_time=5)
    assert pay() == ("another call with this key is still running, and max_time is up", "this key is running now")


def test_damaged_entries(store):
    ledger, pay = Ledger(store), once(store, script := Script(b"x"))
    pay()
    for damage, message in (
        (lambda value: value.replace("bytes", "junk"), "can't be read"),
        (lambda value: "{", "damaged"),
    ):
        store.update(
            ledger._records.space, _row_key("k"), lambda value, now, damage=damage: (Row(damage(value or "")), None)
        )
        assert message in str(caught(pay))
    assert script.calls == 1


def test_it_needs_a_key():
    policy = retry_policy(ledger=Ledger(MemoryStore()))
    assert "key_from_args" in str(caught(policy.call, int))
    assert policy.call(lambda idempotency_key: current_key(), "mine") == "mine"


def test_with_a_queue_a_parked_call_and_its_repeat_run_once(store):
    queue, script = PendingQueue(store), Script(ConnectionRefusedError, ConnectionRefusedError, FakeResponse(200))
    pay = once(store, script, pending=queue, max_tries=1)
    assert type(caught(pay)) is type(caught(pay)) is CallParked
    assert (queue.replay().sent, script.calls, queue.list()) == (1, 3, [])


def test_requeue_vouches_to_the_ledger_too(store):
    pay = once(store, Script(TimeoutError, "paid"), pending=(queue := PendingQueue(store)))
    caught(pay)
    assert caught(pay).key == "k"
    queue.requeue(queue.list()[0].id)
    assert (queue.replay().sent, pay()) == (1, "paid")


def test_a_call_does_not_wait_for_itself():
    pay = once(MemoryStore(), lambda: pay())
    assert "inside another with the same key" in str(caught(pay))


def test_a_refused_argument_leaves_the_key_free(store):
    pay = once(store, Script("paid"), pending=PendingQueue(store))
    assert (type(caught(pay, object())), pay()) == (TypeError, "paid")


class TestVerify:
    @pytest.mark.parametrize("driver", ["function", "coroutine-asyncio", "coroutine-trio"])
    @pytest.mark.parametrize(
        ("steps", "answers", "options", "ending", "calls", "waits"),
        [
            ([TimeoutError], [Applied("found")], {}, "found", 1, [1]),
            ([FakeResponse(500)], [Applied("found")], {}, "found", 1, [1]),
            ([TimeoutError, "ok"], [None], {}, "ok", 2, [1]),
            ([TimeoutError], [False], {}, "unsafe", 1, [1]),
            ([TimeoutError], [KeyError], {}, "unsafe", 1, [1]),
            ([TimeoutError], [True], {"idempotent": True}, "unverified", 1, [1]),
            ([TimeoutError], [None], {}, "max_tries", 2, [1, 1]),
            ([TimeoutError], [None, Applied("found")], {}, "found", 2, [1, 1]),
            ([TimeoutError], [Applied("found")], {"max_time": 0.5}, "found", 1, []),
            ([TimeoutError], [None], {"max_time": 0.5}, "unsafe", 1, []),
            ([ConnectionRefusedError], [Applied("wrong")], {}, "max_tries", 2, [1]),
            ([KeyError], [Applied("wrong")], {}, "final", 1, []),
        ],
    )
    def test_table(self, driver, steps, answers, options, ending, calls, waits, fake_clock):
        options = {"idempotent": False, "max_tries": 2, "backoff": fixed(1), "verify": Script(*answers)} | options
        script = Script(*steps)
        try:
            got = WITH_RESULTS[driver](retry_policy(**options), script)
        except Exception as error:
            got = failure_of(error).reason
            assert type(error) is steps[0]
        assert (got, script.calls, fake_clock.sleeps) == (ending, calls, waits)

    def test_it_may_be_async_and_sees_the_call_and_its_key(self):
        async def verify(call):
            return Applied((call.arguments, call.key, current_key()))

        async def pay(order):
            raise TimeoutError

        policy = retry_policy(verify=verify, idempotency_key=lambda call: "k")
        assert asyncio.run(policy.acall(pay, 7)) == ({"order": 7}, "k", "k")


def test_once_verify_has_ruled_the_work_out_the_key_is_free(store):
    caught(once(store, Script(TimeoutError), max_tries=1, verify=lambda call: None))
    assert once(store, Script("paid"))() == "paid"


def test_a_wrong_answer_from_verify_is_named_and_the_error_has_the_key(store, caplog):
    caught(once(store, Script(TimeoutError)))
    error = caught(once(store, Script("paid"), verify=lambda call: False))
    assert (type(error), error.key, "may have been applied" in str(error)) == (LedgerError, "k", True)
    assert "verify must return Applied(value) or None, not bool" in caplog.text


def test_a_call_may_have_others_inside_it():
    policy = retry_policy(ledger=Ledger(MemoryStore()))
    assert policy.call(lambda idempotency_key: policy.call(lambda idempotency_key: 1, "inner"), "outer") == 1


def test_a_hasty_no_from_verify_leaves_the_outcome_unknown(store):
    caught(once(store, Script(TimeoutError), max_time=0.5, verify=lambda call: None))
    assert type(caught(once(store, Script("paid")))) is LedgerError


def test_a_result_that_cannot_be_stored_is_logged_at_once(caplog):
    once(MemoryStore(), Script({"response": FakeResponse(200)}))()
    assert re.search(r"ERROR .*pay succeeded, but .* can't keep its result .*FakeResponse", caplog.text)


@dataclasses.dataclass
class Receipt:
    number: int


class TestCheckpoint:
    @pytest.mark.parametrize("step", [TimeoutError, KeyError, KeyboardInterrupt, FakeResponse(500), FakeResponse(200)])
    def test_an_unknown_outcome_runs_again_and_a_result_is_kept(self, store, step):
        pay = once(store, script := Script(step, "paid"), idempotent=True, max_tries=1)
        with contextlib.suppress(BaseException):
            pay()
        assert (pay(), pay(), script.calls) == ("paid", "paid", 2)

    def test_a_result_whose_class_has_changed_runs_again(self, store, monkeypatch):
        pay = once(store, Script(Receipt(1), "paid"), idempotent=True)
        pay(), monkeypatch.setattr(Receipt, "__dataclass_fields__", {})
        assert "has no field number" in str(caught(once(store, int)))
        assert pay() == pay() == "paid"

    def test_verify_is_still_asked(self, store):
        caught(once(store, Script(KeyError), idempotent=True, verify=id))
        assert once(store, Script("again"), idempotent=True, verify=Script(Applied("found")))() == "found"

    def test_it_does_not_hide_an_inner_doubt_from_outer_calls(self):
        inner = retry_policy(idempotent=False)(script := Script(TimeoutError))
        caught(retry_policy(once(MemoryStore(), inner, idempotent=True)))
        assert script.calls == 1


def test_a_replay_that_waits_too_long_for_a_twin_stays_parked(store):
    def attempt():
        return (script(), Context().run(queue.replay).parked)

    queue, script = PendingQueue(store), Script(ConnectionRefusedError, "paid")
    caught(once(store, attempt, pending=queue, max_tries=1, max_time=5))
    assert once(store, attempt)() == ("paid", 1)
    assert (queue.replay().sent, script.calls) == (1, 2)
