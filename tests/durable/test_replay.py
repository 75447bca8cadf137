"""Replaying: several at once, on a timer, under which policy, and what is held against a call."""

import asyncio
import threading
from types import SimpleNamespace

import anyio
import pytest

from retry_policy import Ledger, PendingQueue, RateLimiter, StoreError, key_from_args, policy_from, retry_policy
from retry_policy.stores import MemoryStore
from retry_policy.testing import FakeResponse
from tests.support.script import Script, StatusError, caught
from tests.support.shop import DEAD, PARKED, SENT, SKIPPED, Shop

pytestmark = pytest.mark.usefixtures("fake_clock")


def backlog(store, count, **options):
    shop = Shop(store, *[ConnectionRefusedError] * count, 1, **options)
    [shop.park(order) for order in range(count)]
    return shop


@pytest.mark.parametrize("how", ["replay", "areplay"])
def test_sync_functions_go_in_threads(store, how, run):
    shop, gate = backlog(store, 12), threading.Barrier(4, timeout=60)
    shop.script = gate.wait
    counts = shop.queue.replay(concurrency=4) if how == "replay" else run(lambda: shop.queue.areplay(concurrency=4))
    assert (counts.sent, sorted(shop.seen[12:]), len(shop.queue)) == (12, shop.seen[:12], 0)


@pytest.mark.parametrize("how", ["replay", "areplay"])
def test_async_functions_go_in_tasks(how, run, fake_clock):
    queue, down = PendingQueue(MemoryStore()), Script(*[TimeoutError] * 20, None)

    @retry_policy(pending=queue, max_tries=1)
    async def send(order):
        down(), await fake_clock.asleep(10)

    [caught(asyncio.run, send(order)) for order in range(20)]
    counts = queue.replay(concurrency=5) if how == "replay" else run(lambda: queue.areplay(concurrency=5))
    assert (counts.sent, fake_clock.monotonic()) == (20, 40)


def test_the_limit_holds_with_concurrency(store):
    shop = backlog(store, 9)
    assert (shop.queue.replay(concurrency=4, limit=6).sent, sorted(shop.seen[9:])) == (6, shop.seen[:6])


def test_an_interrupt_in_one_call_ends_the_replay():
    shop = backlog(MemoryStore(), 1)
    shop.script = Script(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        shop.queue.replay(concurrency=2)
    assert shop.states() == [("parked", "interrupted")]


def test_concurrency_inside_a_loop_points_to_areplay():
    queue = PendingQueue(MemoryStore())
    assert "areplay" in str(caught(asyncio.run, retry_policy().acall(queue.replay, concurrency=2)))


@pytest.mark.parametrize("concurrency", [1, 3])
def test_on_a_timer_through_an_outage_of_the_store(concurrency, fake_clock, caplog):
    shop = backlog(store := MemoryStore(), 1)
    shop.script, store.count = Script(TimeoutError, 1), Script(StoreError("down"), 1)
    counts = shop.queue.replay(every=7, limit=2, concurrency=concurrency)
    assert (counts.sent, counts.parked, fake_clock.monotonic()) == (1, 1, 7 + 35)
    assert "replay will try again in 7 s: down" in caplog.text


def test_a_timer_runs_until_it_is_cancelled(run):
    shop = Shop(MemoryStore(), TimeoutError, 1)

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: shop.queue.areplay(every=1, concurrency=2))
            shop.park()
            while len(shop.queue):
                await anyio.sleep(0.001)
            tasks.cancel_scope.cancel()

    run(main)
    assert len(shop.seen) == 2


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (FakeResponse(401), "unauthorized"),
        (StatusError(401), "unauthorized"),
        (SimpleNamespace(status=429, headers={}, body="insufficient_quota"), "quota_spent"),
    ],
)
def test_for_a_week_an_expired_token_or_a_spent_quota_is_not_held_against_a_call(step, reason, fake_clock):
    shop = Shop(MemoryStore(), ConnectionRefusedError, step, queue={"max_replays": 2})
    shop.park()
    for _ in range(8):
        assert (shop.replay(), shop.states()) == (PARKED, [("parked", reason)])
        fake_clock.advance(86401)
    assert (shop.replay(), shop.states()) == (DEAD, [("dead", "max_replays")])


def test_a_401_is_final_for_a_live_call_and_after_unsafe_work():
    shop = Shop(MemoryStore(), FakeResponse(401), ConnectionRefusedError)
    shop.send(1), shop.park()
    shop.script = lambda: retry_policy(idempotent=False).call(int) or FakeResponse(401)
    assert (shop.replay(), shop.states()) == (DEAD, [("dead", "final"), ("dead", "unsafe")])


def test_every_death_is_logged(caplog):
    shop = Shop(MemoryStore(), KeyError, TimeoutError, KeyError)
    caught(shop.send, "secret"), shop.park("secret"), shop.edit(shop.queue.list()[0].id + "0", "junk"), shop.replay()
    deaths = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert [call.id in death and call.reason in death for call, death in zip(shop.queue, deaths, strict=True)] == [
        1
    ] * 3
    assert "may have been applied" in deaths[0]


def test_selecting_records(store):
    shop = Shop(store, TimeoutError, FakeResponse(400), KeyError, TimeoutError)
    shop.park(0), shop.send(1), caught(shop.send, 2), caught(asyncio.run, shop.asend(3))

    def orders(**selection):
        return [call.arguments["order"] for call in shop.queue.list(**selection)]

    assert (orders(reason=" Final"), orders(in_doubt=False), orders(function="asend")) == ([1, 2], [1], [3])
    assert orders(function=shop.queue.list()[0].function, in_doubt=True) == [0, 2]
    assert (shop.queue.requeue(reason="final", in_doubt=False), orders(reason="requeued")) == (1, [1])
    assert type(caught(shop.queue.requeue)) is type(caught(shop.queue.requeue, "id", reason="final")) is TypeError


class TestWhichPolicy:
    """Each queue over the one store stands for another process."""

    @pytest.fixture(autouse=True)
    def set_up(self):
        self.store, self.script = MemoryStore(), Script(ConnectionRefusedError, TimeoutError, "sent")
        self.post = lambda path: self.script()
        self.post.__qualname__ = "post"

    def process(self, *options):
        queue = PendingQueue(self.store)
        return queue, [retry_policy(pending=queue, **{"max_tries": 2} | each)(self.post) for each in options]

    def park(self, **options):
        caught(self.process(options | {"max_tries": 1})[1][0], "/charge")

    @pytest.mark.parametrize("later", [[{}], [{"idempotent": True}], [{"idempotent": False}, {}]])
    def test_a_laxer_policy_does_not_repeat_what_its_own_would_not(self, later):
        self.park(idempotent=False)
        assert (self.process(*later)[0].replay().dead, self.script.calls) == (1, 2)

    @pytest.mark.parametrize("own", [{"name": "bulk"}, {"max_tries": 1}])
    def test_its_own_policy_is_found_among_several(self, own):
        heard = []
        self.park(**own, on_give_up=heard.append)
        queue, _ = self.process(own | {"on_give_up": heard.append, "max_tries": 1}, {"idempotent": False})
        assert (queue.replay().parked, len(heard)) == (1, 2)

    def test_it_waits_for_a_policy_with_its_ledger_or_for_a_person(self, caplog):
        self.park(ledger=Ledger(self.store), idempotency_key=key_from_args())
        queue, _ = self.process({})
        assert (queue.replay().skipped, "idempotency_key and ledger; restore that" in caplog.text) == (1, True)
        assert (queue.requeue(function="post"), queue.replay().sent) == (1, 1)

    def test_rows_that_map_parked_wait_for_their_function(self):
        [*retry_policy(pending=PendingQueue(self.store), max_tries=1).map(self.post, ["/a"])]
        assert (self.process()[0].replay().skipped, self.process({})[0].replay().sent) == (1, 1)


def test_a_method_is_replayed_under_its_instances_policy():
    class Client:
        def __init__(self):
            self.queue = PendingQueue(store, omit="self")
            self.retry = retry_policy(pending=self.queue, max_tries=1)

        @policy_from("retry")
        def send(self, order):
            return script()

    store, script = MemoryStore(), Script(TimeoutError, 1)
    caught(Client().send, 1)
    restarted = Client()
    assert restarted.queue.replay({"self": Client()}).skipped == restarted.queue.replay({"self": 3}).skipped == 1
    assert restarted.queue.replay({"self": restarted}).sent == 1


def test_a_policy_that_fails_before_the_claim_leaves_the_record_alone():
    shop = Shop(MemoryStore(), TimeoutError, 1, limiter=RateLimiter(9, cost=Script(1, KeyError, 1)))
    shop.park()
    assert (shop.replay(), shop.replay()) == (SKIPPED, SENT)
