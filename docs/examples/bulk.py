"""Send many rows to a shop with a quota: row by row, then merged into batches. Needs tqdm."""

import time
from collections import deque

from shop import Shop, post
from tqdm import tqdm

from retry_policy import RateLimiter, current_key, random_key, retry_policy

arrivals = deque(maxlen=40)
throttled = []


def quota(orders):
    """40 requests in any 2 seconds. One row is bad."""
    if len(arrivals) == 40 and time.monotonic() - arrivals[0] < 2:
        throttled.append(orders)
        return "429 seconds"
    arrivals.append(time.monotonic())
    return "400" if "row-13" in orders else None


shop = Shop(quota)
JOB = retry_policy(limiter=RateLimiter(40, per=2), idempotency_key=random_key)


def send(rows):
    post(shop.url, rows, current_key())


def run(title, requests):
    start = time.monotonic()
    outcomes = tqdm(JOB.map(send, requests, concurrency=8), title, total=len(requests))
    failed = [(outcome.item, str(outcome.failure.error)) for outcome in outcomes if not outcome.ok]
    rows = sum(map(len, requests))
    print(f"{title}: {rows} rows in {len(requests)} requests, {time.monotonic() - start:.1f} s; failed: {failed}")


singles = [f"row-{number}" for number in range(60)]
run("Row by row", [[row] for row in singles])

merged = [f"merged-{number}" for number in range(2000)]
run("Merged", [merged[start : start + 100] for start in range(0, len(merged), 100)])

print(f"{len(throttled)} throttled, {shop.audit({*singles, *merged} - {'row-13'})}")
