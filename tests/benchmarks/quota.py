"""Bulk jobs against servers with quotas, in virtual time. `--plot FILE` draws one of them."""

import argparse
import asyncio
import contextlib
import itertools
import logging
import multiprocessing
from collections import Counter
from types import SimpleNamespace

import aiolimiter
import tenacity
from botocore.exceptions import CapacityNotAvailableError
from botocore.retries import adaptive, bucket, throttling

from retry_policy import RateLimiter
from tests.support.quota_jobs import Job, paced, with_estimates
from tests.support.quotas import KINDS, STYLES, SlidingWindow

USUAL = [(10, 5), (20, 10), (60, 60), (100, 60), (300, 60)]
OTHERS = [(12, 7), (35, 20), (75, 45), (130, 40), (250, 55)]  # held out: never fit the adaptive limiter on these
FAST = [(24, 1), (45, 1), (330, 10)]  # held out too, as are the next two
REPORTED = [(35, 20), (130, 40), (250, 55)]
TOKENS = [(30_000, 60), (24_000, 90)]


def with_tenacity(send, loop):
    def wait(state):
        hint = state.outcome.result().headers.get("Retry-After")
        return float(hint) if hint else tenacity.wait_random_exponential(1, 32)(state)

    return tenacity.retry(
        retry=tenacity.retry_if_result(lambda response: response.status == 429),
        stop=tenacity.stop_after_attempt(10),
        wait=wait,
        retry_error_callback=lambda state: None,
    )(send)


def with_aiolimiter(job):
    def decorate(send, loop):
        limiter = aiolimiter.AsyncLimiter(job.limit, job.per)

        async def limited(cost):
            async with limiter:
                return await send(cost)

        return with_tenacity(limited, loop)

    return decorate


def with_botocore(send, loop):
    """Its adaptive limiter, on the loop's time. Its bucket blocks, so the waiting is done here."""

    class Clock(bucket.Clock):
        current_time = staticmethod(loop.time)

    tokens = bucket.TokenBucket(max_rate=1, clock=Clock())
    detector = SimpleNamespace(is_throttling_error=lambda response: response.status == 429)
    cubic = throttling.CubicCalculator(starting_max_rate=0, start_time=loop.time())
    limiter, turn = (
        adaptive.ClientRateLimiter(cubic, adaptive.RateClocker(Clock()), tokens, detector, Clock()),
        asyncio.Lock(),
    )

    async def limited(cost):
        async with turn:
            while limiter._enabled:
                with contextlib.suppress(CapacityNotAvailableError):
                    tokens.acquire(block=False)
                    break
                await asyncio.sleep(max((1 - tokens.available_capacity) / tokens.max_rate, 0.001))
        limiter.on_receiving_response(response=(response := await send(cost)))
        return response

    return with_tenacity(limited, loop)


CLIENTS = {
    "RateLimiter(limit, per)": lambda job: paced(RateLimiter(job.limit, job.per)),
    "RateLimiter.adaptive()": lambda job: paced(RateLimiter.adaptive()),
    "tenacity": lambda job: with_tenacity,
    "tenacity + aiolimiter": with_aiolimiter,
    "tenacity + botocore's adaptive mode": lambda job: with_botocore,
    "RateLimiter(cost=, used=)": lambda job: paced(with_estimates(job)),
}


def jobs(limits, change=1, workers=(8, 50), hints=(True, False), **options):
    cases = enumerate(itertools.product(KINDS, limits, workers, hints), 1000)
    return [Job(kind, *limit, *rest, change, seed=seed, **options) for seed, (kind, limit, *rest) in cases]


def measure(client, job):
    logging.disable()
    return job.run(CLIENTS[client](job))


def plot(path):
    import matplotlib.pyplot as plt

    figure, rows = plt.subplots(3, sharex=True, sharey=True, figsize=(8, 6), layout="constrained")
    for axes, client in zip(rows, ["tenacity", "RateLimiter(limit, per)", "RateLimiter.adaptive()"], strict=True):
        throttled, lost, time = measure(client, job := Job(SlidingWindow, 300, 60, 20, hints=False))
        counts, bins = Counter((at // 5 * 5, ok) for at, ok in job.requests), range(0, 350, 5)
        good, bad = ([counts[start, ok] / 5 for start in bins] for ok in (True, False))
        axes.bar(bins, good, 4.4, align="edge", color="#2a6f97", label="accepted")
        axes.bar(bins, bad, 4.4, good, align="edge", color="#e07a3f", label="429")
        axes.axhline(5, color="0.3", linewidth=0.8, linestyle="--", label="the limit")
        axes.set_title(f"{client}: {throttled} throttled, {lost} rows lost, {time:.2f}x the time", loc="left", size=10)
        axes.spines[["top", "right"]].set_visible(False)
    rows[1].legend(frameon=False, ncols=3), rows[1].set_ylabel("requests a second"), rows[2].set_xlabel("seconds")
    figure.savefig(path, dpi=100)


def main():
    stated, unknown, *peers, settling = CLIENTS
    one = {"workers": (20,)}
    reported = {"limits": REPORTED, "hints": (True,), **one}
    groups = [(client, "steady", jobs(USUAL, **one)) for client in (stated, unknown, *peers)]
    groups += [(unknown, "other limits", jobs(OTHERS)), (unknown, "1 or 2 workers", jobs(OTHERS[::4], workers=(1, 2)))]
    groups += [(unknown, name, jobs(OTHERS, change, **one)) for name, change in (("halves", 0.5), ("doubles", 2))]
    groups += [(client, "24 to 45 a second", jobs(FAST, rows=3000, **one)) for client in (unknown, peers[-1])]
    groups += [(unknown, f"reported, {style} style", jobs(style=style, **reported)) for style in STYLES]
    for trouble in ("stale", "out of order", "absent", "shared"):
        groups += [(unknown, f"reported, but {trouble}", jobs(style="Discord", trouble=trouble, **reported))]
    tokens = {"limits": TOKENS, "hints": (True,), "tokens": True, **one}
    groups += [(unknown, "reported, in tokens", jobs(style="OpenAI", **tokens))]
    groups += [(settling, "tokens, estimated at 5x", jobs(**tokens))]
    groups += [(stated, "10 or 25 a second, 40 ms of jitter", jobs([(10, 1), (25, 1)], jitter=0.04, **one))]
    print("| Client | Limit | Cases | Most 429s | Most rows lost | Time, median | Time, worst |\n" + "|---" * 7 + "|")
    with multiprocessing.Pool() as pool:
        for client, title, cases in groups:
            throttled, lost, times = map(
                sorted, zip(*pool.starmap(measure, [(client, job) for job in cases]), strict=True)
            )
            figures = f"{throttled[-1]:,} ({throttled[-1] / cases[0].rows:.1%}) | {lost[-1]}"
            figures += f" | {times[len(times) // 2]:.3f}x | {times[-1]:.3f}x"
            print(f"| {client} | {title} | {len(cases)} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot")
    plot(path) if (path := parser.parse_args().plot) else main()
