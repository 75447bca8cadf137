"""Send orders to a flaky shop, sync and async, and double none of them."""

import asyncio
import logging
from collections import defaultdict
from urllib.error import HTTPError

from shop import Shop, post

from retry_policy import current_key, exponential, key_from_args, retry_policy

TROUBLES = {
    "A-1": [],
    "A-2": ["503", "503"],
    "A-3": ["429 seconds"],
    "A-4": ["lost reply"],
    "A-5": ["400"],
    "B-1": ["429 date"],
    "B-2": ["lost reply", "503", "lost reply"],
    "B-3": ["401"],
    "B-4": ["503"],
}
shop = Shop(lambda orders: TROUBLES[orders[0]].pop(0) if TROUBLES[orders[0]] else None)
history = defaultdict(list)

ORDERS = retry_policy(
    backoff=exponential(0.2),
    idempotency_key=key_from_args("order"),
    labels=lambda call: {"order": call.arguments["order"]},
    on_attempt=lambda attempt: history[attempt.labels["order"]].append(attempt),
)


@ORDERS
def send(order):
    post(shop.url, [order], current_key())


@ORDERS
async def send_async(order):
    await asyncio.to_thread(post, shop.url, [order], current_key())


def report(order):
    steps = []
    for attempt in history[order]:
        steps.append("ok" if attempt.ok else str(attempt.status or "reply lost"))
        if attempt.wait is not None:
            steps.append(f"wait {attempt.wait:.2f} s" + (" (Retry-After)" if attempt.retry_after else ""))
    print(f"  {order}  {' > '.join(steps)}{'' if history[order][-1].ok else ', refused: never retried'}")


async def all_at_once(orders):
    await asyncio.gather(*map(send_async, orders), return_exceptions=True)


logging.getLogger("retry_policy").setLevel(logging.ERROR)  # the report below says the same
print("Sync, one by one")
for order in list(TROUBLES)[:5]:
    try:
        send(order)
    except HTTPError as refusal:
        refusal.close()
    report(order)

print("Async, all at once")
asyncio.run(all_at_once(list(TROUBLES)[5:]))
for order in list(TROUBLES)[5:]:
    report(order)

valid = [order for order, attempts in history.items() if attempts[-1].status not in (400, 401)]
attempts = sum(map(len, history.values()))
print(f"{len(history)} orders, {attempts} attempts, {len(history) - len(valid)} refused: {shop.audit(valid)}")
