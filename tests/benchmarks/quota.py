"""Bulk jobs against servers with quotas, in virtual time. `--plot FILE` draws one of them."""

import argparse
import itertools
import logging
import multiprocessing
from collections import Counter

import aiolimiter
import tenacity

from retry_policy import RateLimiter
from tests.support.quota_jobs import Job, paced
from tests.support.quotas import KINDS, SlidingWindow

USUAL = [(10, 5), (20, 10), (60, 60), (100, 60), (300, 60)]
OTHERS = [(12, 7), (35, 20), (75, 45), (130, 40), (250, 55)]  # held out: never fit the adaptive limiter on these
FAST = [(1000, 60), (200, 10)]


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

        async def limited():
            async with limiter:
                return await send()

        return with_tenacity(limited, loop)

    return decorate


CLIENTS = {
    "RateLimiter(limit, per)": lambda job: paced(RateLimiter(job.limit, job.per)),
    "RateLimiter.adaptive()": lambda job: paced(RateLimiter.adaptive()),
    "tenacity": lambda job: with_tenacity,
    "tenacity + aiolimiter": with_aiolimiter,
}


def jobs(limits, change=1, workers=(8, 20, 50)):
    cases = itertools.product(KINDS, limits, workers, (True, False))
    return [Job(kind, *limit, *rest, change, seed=seed) for seed, (kind, limit, *rest) in enumerate(cases)]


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
    known, adaptive, *_ = CLIENTS
    groups = [(client, "steady", jobs(USUAL)) for client in CLIENTS]
    groups += [(client, "other limits", jobs(OTHERS)) for client in (known, adaptive)]
    groups += [(adaptive, "halves", jobs(USUAL + OTHERS, 0.5)), (adaptive, "doubles", jobs(USUAL + OTHERS, 2))]
    groups += [
        (adaptive, "1,000 a minute and more", jobs(FAST)),
        (adaptive, "1 or 2 workers", jobs(USUAL, workers=(1, 2))),
    ]
    print("| Client | Limit | Cases | Most 429s | Most rows lost | Time, median | Time, worst |\n" + "|---" * 7 + "|")
    with multiprocessing.Pool() as pool:
        for client, title, cases in groups:
            throttled, lost, times = map(
                sorted, zip(*pool.starmap(measure, [(client, job) for job in cases]), strict=True)
            )
            figures = f"{throttled[-1]:,} ({throttled[-1] / 1500:.1%}) | {lost[-1]}"
            figures += f" | {times[len(times) // 2]:.3f}x | {times[-1]:.3f}x"
            print(f"| {client} | {title} | {len(cases)} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot")
    plot(path) if (path := parser.parse_args().plot) else main()
