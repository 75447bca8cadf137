"""The shop goes down and comes back. No order is lost, and none is doubled."""

import contextlib
import logging
import sqlite3
import tempfile
import time
from pathlib import Path

from shop import Shop, post

from retry_policy import (
    CallParked,
    CircuitBreaker,
    PendingQueue,
    add_listener,
    current_key,
    fixed,
    key_from_args,
    retry_policy,
)
from retry_policy.stores import SQLiteStore

weather = []  # what happens to the next requests; the last one stays
shop = Shop(lambda orders: weather.pop(0) if len(weather) > 1 else next(iter(weather), None))

cleanup = contextlib.ExitStack()
folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
store = cleanup.enter_context(SQLiteStore(folder / "orders.db"))
log = cleanup.enter_context(contextlib.closing(sqlite3.connect(folder / "log.db")))
log.execute("CREATE TABLE attempts (order_id, number, result)")


def log_attempt(attempt):
    result = "ok" if attempt.ok else attempt.status or attempt.error_type
    with log:
        log.execute("INSERT INTO attempts VALUES (?, ?, ?)", (attempt.labels["order"], attempt.number, result))


def alert(change):
    print(f"  {'ALERT: ' if change.new == 'open' else ''}the breaker {change.name!r} is {change.new}")


queue = PendingQueue(store)
add_listener(on_breaker_change=alert)


@retry_policy(
    backoff=fixed(0.1),
    idempotency_key=key_from_args("order"),
    breaker=CircuitBreaker(failures=4, cooldown=1.5, name="shop", store=store),
    pending=queue,
    labels=lambda call: {"order": call.arguments["order"]},
    on_attempt=log_attempt,
)
def send(order):
    post(shop.url, [order], current_key())


def place(*orders):
    for order in orders:
        try:
            send(order)
            print(f"  {order} sent")
        except CallParked:
            print(f"  {order} parked")


logging.getLogger("retry_policy").setLevel(logging.ERROR)  # the story below says the same
with cleanup:
    print("A blip")
    weather[:] = ["503", None]
    place("A-1")

    print("An outage, which begins just after A-2 is booked")
    weather[:] = ["lost reply", "503"]
    place("A-2", "A-3", "A-4")
    print(f"  {len(queue)} orders wait in the queue")

    print("The shop is back")
    weather.clear()
    for _ in range(100):
        if (replayed := queue.replay()).sent:
            print(f"  replay sent {replayed.sent}")
        if not len(queue):
            break
        time.sleep(0.2)

    print("The log of attempts")
    for row in log.execute("SELECT * FROM attempts"):
        print("  {}  try {}  {}".format(*row))
    print(shop.audit(["A-1", "A-2", "A-3", "A-4"]))
