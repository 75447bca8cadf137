import asyncio
import functools
import pickle
import uuid
from decimal import Decimal

import anyio
import pytest
import requests

from retry_policy import (
    Applied,
    CallParked,
    CircuitBreaker,
    Ledger,
    PendingQueue,
    RetryPolicyError,
    StoreError,
    configure,
    failure_of,
    key_from_args,
    retry_policy,
)
from retry_policy._durable import records
from retry_policy.stores import MemoryStore
from retry_policy.testing import FakeResponse
from tests.support.script import Script, StatusError, caught
from tests.support.shop import DEAD, NOTHING, PARKED, SENT, SKIPPED, Shop


@pytest.fixture(autouse=True)
def clock(fake_clock):
    return fake_clock


def test_recorded_before_the_attempt_and_cleared_after(store):
    shop = Shop(store, 1)
    shop.script = lambda: (shop.states(), len(shop.queue), shop.replay())
    assert shop.send(1) == ([("running", None)], 1, NOTHING)
    assert (shop.states(), len(shop.queue)) == ([], 0)


def test_parked_and_replayed_oldest_first_with_the_same_keys(store, clock):
    shop = Shop(store, *[TimeoutError] * 3, 1)
    error = caught(shop.send, "a")
    shop.park("b"), shop.park("c")
    assert (type(error.__cause__), pickle.loads(pickle.dumps(error)).id) == (TimeoutError, error.id)
    call = shop.queue.list()[0]
    assert (call.id, call.arguments, call.key, call.detail) == (
        error.id,
        {"order": "a"},
        shop.seen[0][1],
        "TimeoutError",
    )
    assert (call.created_at, call.not_before, call.in_doubt) == (clock.time(), clock.time(), True)
    assert (shop.replay(limit=1), shop.replay(), len(shop.queue)) == (SENT, (2, 0, 0, 0), 0)
    assert shop.seen[3:] == shop.seen[:3]


def test_arguments_come_back_as_they_were_passed(store):
    shop = Shop(store, TimeoutError, 1)
    shop.park((1, b"x"), Decimal("2.0"), client="c", order="clash", **{"$": 1})
    shop.replay()
    assert shop.arguments == ((1, b"x"), (Decimal("2.0"),), "c", {"order": "clash", "$": 1})


@pytest.mark.parametrize("replay", ["sync", "async"])
def test_sync_and_async_functions_replay_either_way(store, replay, run):
    shop = Shop(store, TimeoutError, TimeoutError, 1)
    shop.park(1), caught(run, lambda: shop.asend(2))
    assert (shop.queue.replay() if replay == "sync" else run(shop.queue.areplay)).sent == 2
    assert shop.seen[2:] == shop.seen[:2]


def test_replay_inside_a_loop_points_to_areplay():
    shop = Shop(MemoryStore(), TimeoutError)
    caught(asyncio.run, shop.asend(1))
    assert "areplay" in str(caught(asyncio.run, retry_policy().acall(shop.replay)))
    assert shop.states() == [("parked", "max_tries")]


def test_a_long_hint_sets_the_not_before_time(store, clock):
    shop = Shop(store, response := FakeResponse(429, {"Retry-After": "3600"}), 1, max_tries=5)
    assert (caught(shop.send, 1).retry_after, response.closed) == (3600, True)
    clock.advance(3599)
    assert (shop.replay(), clock.advance(1), shop.replay()) == (NOTHING, None, SENT)


def test_a_replay_that_sent_nothing_does_not_count(store, clock):
    shop = Shop(store, 1, breaker=CircuitBreaker(), queue={"max_replays": 1})
    for _ in range(3):
        shop.policy.breaker.trip()
        assert shop.replay() == PARKED if shop.states() else shop.park()
        clock.advance(30)
    assert (shop.queue.list()[0].replays, shop.replay(), len(shop.seen)) == (0, SENT, 1)


def test_replays_back_off_and_end(store, clock):
    shop = Shop(store, TimeoutError, queue={"max_replays": 3})
    id = shop.park()
    counts = [(clock.advance(wait), shop.replay())[1] for wait in (0, 29, 1, 59, 1, 9999)]
    assert counts == [PARKED, NOTHING, PARKED, NOTHING, DEAD, NOTHING]
    assert (shop.states(), len(shop.queue)) == ([("dead", "max_replays")], 0)
    shop.script = int
    shop.queue.requeue(f" {id.upper()}")
    assert shop.replay() == SENT


def test_a_fallback_answers_but_never_completes_a_record(store):
    shop = Shop(store, TimeoutError, fallback=(fallback := Script("spare")))
    assert (shop.send(1), shop.replay(), fallback.calls, len(shop.queue)) == ("spare", PARKED, 1, 1)


@pytest.mark.parametrize(
    ("step", "options", "reason"),
    [(KeyError, {}, "final"), (FakeResponse(400), {}, "final"), (TimeoutError, {"idempotent": False}, "unsafe")],
)
def test_what_must_not_be_replayed_is_kept_as_dead(store, step, options, reason):
    shop = Shop(store, step, **options)
    assert shop.send(1) is step if isinstance(step, FakeResponse) else type(caught(shop.send, 1)) is step
    assert (shop.replay(), shop.states(), len(shop.queue)) == (NOTHING, [("dead", reason)], 0)


def test_an_unkeyed_post_whose_reply_is_lost_is_dead(server):
    queue = PendingQueue(MemoryStore())
    caught(retry_policy(pending=queue).call, requests.post, server.url("drop"))
    assert [(call.state, call.reason) for call in queue] == [("dead", "unsafe")]


@pytest.mark.parametrize(
    ("step", "options", "counts"),
    [
        (TimeoutError, {}, DEAD),
        (ConnectionRefusedError, {}, SENT),
        (TimeoutError, {"idempotent": True}, SENT),
        (TimeoutError, {"verify": Script("no idea", None)}, SENT),
    ],
)
def test_after_the_key_has_expired(store, step, options, counts, clock):
    shop = Shop(store, step, 1, **options)
    shop.park(), clock.advance(86401)
    assert shop.replay() == counts


def test_verify_is_asked_before_a_replay_repeats(store):
    shop = Shop(store, TimeoutError, verify=Script(KeyError, Applied(1)))
    shop.park()
    assert (shop.replay(), len(shop.seen)) == (SENT, 1)


def test_an_outer_policy_does_not_retry_a_parked_call(store):
    shop = Shop(store, TimeoutError)
    caught(retry_policy(retry_on=Exception).call, shop.send, 1)
    assert len(shop.queue) == 1


def test_an_argument_that_cannot_be_stored_is_refused_before_the_attempt(store):
    shop = Shop(store, 1)
    with pytest.raises(TypeError, match=r"can't store the argument 'client'.*omit="):
        shop.send(1, client=object())
    with pytest.raises(ValueError, match="8 MiB"):
        shop.send(b"x" * 2**24)
    assert (shop.seen, shop.states()) == ([], [])


def test_omitted_arguments(store, caplog):
    shop = Shop(store, TimeoutError, TimeoutError, 1, queue={"omit": ["client", "token"]})
    shop.park(1, client=object(), token="hunter2"), shop.park(2, client=object())
    assert [call.arguments for call in shop.queue] == [{"order": 1}, {"order": 2}]
    assert shop.replay() == shop.replay(Script(KeyError)) == shop.replay(Script(None)) == (0, 0, 0, 2)
    assert "give it the omitted client, token" in caplog.text
    assert (shop.replay({"client": "new"}), shop.arguments) == ((1, 0, 0, 1), (2, (), "new", {}))
    shop.replay(lambda call: {"client": call.arguments["order"], "token": "t"})
    assert shop.arguments == (1, (), 1, {"token": "t"})


def test_a_misspelt_omit_is_pointed_out(caplog):
    Shop(MemoryStore(), queue={"omit": ["clent", "self"]})
    assert [message.startswith("omit names 'clent'") for message in caplog.messages] == [True]


def test_a_queue_that_was_configured_away_still_replays_what_it_holds():
    shop = Shop(MemoryStore(), TimeoutError, 1, name="configured-away")
    shop.park()
    with configure("configured-away", pending=None):
        assert (shop.replay(), shop.seen[1]) == (SENT, shop.seen[0])


def test_a_method():
    queue, script = PendingQueue(MemoryStore(), omit="self"), Script(TimeoutError, 1)

    class Client:
        @retry_policy(max_tries=1, pending=queue)
        def send(self, order, idempotency_key):
            self.keys = [idempotency_key]
            return script()

    caught((old := Client()).send, 1)
    assert queue.replay({"self": (new := Client())}).sent == 1
    assert new.keys == old.keys


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("not json", "damaged"),
        ("[" * 5000, "damaged"),
        ({"state": "lost"}, "damaged"),
        ({"due": "soon"}, "damaged"),
        ({"key": None}, "damaged"),
        ({"arguments": {"order": {"$": "uuid", "v": ""}}}, "damaged"),
        ({"policy": {"needs": 3}}, "damaged"),
        ({"outer": 3}, "damaged"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_record_is_set_aside_and_does_not_block_the_rest(store, change, reason):
    shop = Shop(store, TimeoutError, TimeoutError, 1)
    shop.edit(id := shop.park(1), change), shop.park(2)
    assert (shop.replay(), shop.states(), shop.replay(), len(shop.queue)) == (
        (1, 0, 1, 0),
        [("dead", reason)],
        NOTHING,
        0,
    )
    shop.queue.drop(id)
    assert shop.states() == []


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        *[({"function": name}, "import its module") for name in ("this:send", "os:system", "no.such.module:send")],
        ({"arguments": {}}, "the arguments don't fit"),
        ({"arguments": {"order": {"$": "enum", "v": ["this:E", "A"]}}}, "its module is not imported"),
        ({"arguments": {"order": {"$": "dataclass", "v": ["gone:Order", {}, {}]}}}, "is gone"),
        ({"arguments": {"order": {"$": "pickle", "v": ""}}}, "not one that this release"),
    ],
)
def test_what_this_process_cannot_run_is_left_for_another(store, change, advice, caplog):
    shop = Shop(store, TimeoutError)
    shop.edit(shop.park(), change)
    assert (shop.replay(), shop.states()) == (SKIPPED, [("parked", "max_tries")])
    assert advice in caplog.text


def test_requeue_and_drop_refuse_what_they_cannot_do(store):
    shop = Shop(store, TimeoutError)
    with pytest.raises(KeyError, match="no record"):
        shop.queue.drop("nope")
    shop.script = lambda: caught(shop.queue.drop, shop.queue.list()[0].id)
    assert (type(error := shop.send(1)), "being sent" in str(error)) == (RetryPolicyError, True)


def test_a_name_must_stand_for_one_function():
    policy = retry_policy(pending=PendingQueue(MemoryStore()))

    def make(tenant):
        def send():
            return tenant

        return send

    policy(make("a")), policy(Script(1).__call__)
    for fn in (make("b"), Script(1).__call__, lambda: 1, functools.partial(print)):
        with pytest.raises(TypeError, match="pending"):
            policy(fn)


def test_a_cancelled_call_stays(store, run):
    shop = Shop(store, 1)

    async def main():
        with anyio.CancelScope() as scope:

            @shop.policy
            async def cancelled():
                scope.cancel()
                await anyio.lowlevel.checkpoint()

            await cancelled()

    run(main)
    assert any(shop.states() == [("parked", "interrupted")] for _ in range(100_000))


def test_a_callback_that_fails_buries_the_call(store):
    shop = Shop(store, 1, retry_if_result=Script(KeyError))
    assert (type(caught(shop.send, 1)), shop.states()) == (KeyError, [("dead", "final")])


class TestLeases:
    def vanish(self, clock, seconds=31):
        """Be what other processes see of one that has stopped."""
        records.live.clear(), clock.advance(seconds)

    def test_a_live_call_is_left_alone_through_long_attempts_and_waits(self, store, clock):
        shop, counts = Shop(store, StatusError(503, {"Retry-After": "100"}), 1, max_tries=2), []

        def sleep(seconds):
            self.vanish(clock, seconds), counts.append(shop.replay())

        def attempt(script=shop.script):
            script.calls or (clock.advance(1000), counts.append(shop.replay()))
            return script()

        clock.sleep, shop.script = sleep, attempt
        assert (shop.send(1), counts) == (1, [NOTHING, NOTHING])

    def test_the_keeper_renews_during_an_attempt(self, store, clock):
        shop = Shop(store, 1, queue={"lease": 0.05})

        def attempt():
            clock.advance(1000)
            return any(shop.queue.list()[0].not_before > clock.time() for _ in range(1_000_000))

        shop.script = attempt
        assert shop.send(1)

    @pytest.mark.parametrize(("idempotent", "counts"), [(None, SENT), (False, DEAD)])
    def test_a_sender_that_was_presumed_dead_is_fenced_out(self, store, idempotent, counts, clock):
        shop, seen = Shop(store, 1, max_tries=5, idempotent=idempotent), []

        def stalls():
            shop.script = int
            self.vanish(clock), seen.extend([shop.states(), shop.replay()])
            raise ConnectionRefusedError

        shop.script = stalls
        assert failure_of(caught(shop.send, 1)).reason == "lease_lost"
        assert seen == [[("parked", "abandoned")], counts]
        assert shop.states() == ([] if counts == SENT else [("dead", "unsafe")])

    def test_a_sender_that_died_between_attempts_leaves_no_doubt(self, store, clock):
        shop, counts = Shop(store, ConnectionRefusedError, 1, max_tries=2, idempotent=False), []
        clock.sleep = lambda seconds: (self.vanish(clock, 60), counts.append(shop.replay()))
        caught(shop.send, 1)
        assert (counts, len(shop.seen)) == ([SENT], 2)

    def test_a_call_that_keeps_killing_its_senders_ends_up_dead(self, store):
        shop = Shop(store, TimeoutError)
        shop.edit(shop.park(), {"state": "running", "owner": "gone", "due": 0, "replays": 25})
        assert (shop.replay(), shop.states()) == (DEAD, [("dead", "max_replays")])


class Flaky(MemoryStore):
    down = False

    def update_many(self, *args):
        if self.down:
            raise StoreError("down")
        return super().update_many(*args)


@pytest.mark.parametrize("step", [1, TimeoutError])
def test_a_store_that_fails_during_the_call_loses_nothing(step):
    shop = Shop(store := Flaky(), 1, max_tries=5, queue={"lease": 0.05})
    shop.script = lambda: setattr(store, "down", True) or Script(step)()
    assert shop.send(1) == 1 if step == 1 else shop.park()
    assert (type(caught(shop.send, 2)), len(shop.seen)) == (StoreError, 1)
    store.down = False
    assert any(shop.states() == ([] if step == 1 else [("parked", "lease_lost")]) for _ in range(10_000_000))


def test_bad_values():
    for option, value in {"omit": 3, "max_replays": 0, "key_ttl": -1, "lease": 0, "name": ""}.items():
        with pytest.raises((TypeError, ValueError), match=option):
            PendingQueue(MemoryStore(), **{option: value})
    for option, value in {"omitted": 3, "limit": 0, "concurrency": 0, "every": 0}.items():
        with pytest.raises((TypeError, ValueError), match=option):
            PendingQueue(MemoryStore()).replay(**{option: value})


@pytest.mark.parametrize(
    ("charging", "age", "charges", "state"),
    [
        ({}, 3600, 2, []),  # with the same key, which the server still knows
        ({}, 86401, 1, [("dead", "unsafe")]),
        ({"idempotent": True}, 86401, 2, []),
        ({"ledger": Ledger(MemoryStore())}, 86401, 1, []),
    ],
)
def test_a_late_replay_does_not_repeat_a_keyed_step_that_succeeded(charging, age, charges, state, store, fake_clock):
    queue, paid, mail = PendingQueue(store), [], Script(ConnectionRefusedError, ConnectionRefusedError, "sent")
    charge = retry_policy(idempotency_key=key_from_args("order", namespace="charge"), **charging)

    @retry_policy(pending=queue, max_tries=1)
    def checkout(order):
        if order:
            charge.call(lambda order: paid.append(order), order)
        return mail()

    assert {type(caught(checkout, order)) for order in (uuid.uuid4().hex, None)} == {CallParked}
    fake_clock.advance(age)
    queue.replay()
    assert (len(paid), [(call.state, call.reason) for call in queue.list()]) == (charges, state)
    assert (queue.requeue(reason="unsafe"), queue.replay().sent) == (len(state), len(state))
