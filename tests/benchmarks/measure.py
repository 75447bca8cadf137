"""Timing and tables. Rivals take turns and each keeps its best round, so that noise hits them alike."""

import asyncio
import gc
import inspect
import time


def loop_of(call, *args, awaited=False, **kwargs):
    """A function that makes `count` calls, awaiting them if need be."""
    if not (awaited or inspect.iscoroutinefunction(call)):

        def calls(count):
            for _ in range(count):
                call(*args, **kwargs)

        return calls

    async def async_calls(count):
        for _ in range(count):
            await call(*args, **kwargs)

    return async_calls


def best(loops, seconds=0.02, rounds=15):
    """Nanoseconds per pass, for each of the named loops."""

    async def timed(loop, count):
        start = time.perf_counter()
        if inspect.isawaitable(work := loop(count)):
            await work
        return (time.perf_counter() - start) / count

    async def main():
        counts = {
            name: await timed(loop, 3) and max(3, int(seconds / await timed(loop, 10))) for name, loop in loops.items()
        }
        gc.collect()
        times = [{name: await timed(loop, counts[name]) for name, loop in loops.items()} for _ in range(rounds)]
        return {name: min(round[name] for round in times) * 1e9 for name in loops}

    return asyncio.run(main())


def resident():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * 4096


def table(header, rows):
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print(
            "| " + " | ".join(f"{cell:,.0f}" if isinstance(cell, int | float) else cell for cell in row) + " |",
            flush=True,
        )
