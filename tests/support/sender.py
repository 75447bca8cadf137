"""An application, for tests to run in processes of their own. STORE says where its state is."""

import asyncio
import os
import signal
import sys
import threading
import time
import urllib.request

from retry_policy import (
    CallParked,
    CircuitBreaker,
    CircuitOpenError,
    Ledger,
    PendingQueue,
    RateLimiter,
    StoreError,
    current_key,
    fixed,
    key_from_args,
    retry_policy,
)
from retry_policy.stores import PostgresStore, RedisStore, SQLiteStore

where = os.environ["STORE"]
store = {"redis": RedisStore, "postgresql": PostgresStore}.get(where.partition(":")[0], SQLiteStore)(where)
queue = PendingQueue(store, lease=0.3, max_replays=1000)


def note(line):
    """Append to the file that all processes of a test share."""
    file = os.open(os.environ["NOTES"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(file, f"{line}\n".encode())
    os.close(file)


@retry_policy(pending=queue, max_tries=3, backoff=fixed(0.002))
def order(url, number):
    note(number)  # from here on, the library has accepted the order
    request = urllib.request.Request(url, number.encode(), {"Idempotency-Key": current_key()})
    urllib.request.urlopen(request, timeout=20).close()


def send_orders(url, name):
    for number in range(10_000):
        try:
            order(url, f"{name}-{number}")
        except CallParked:
            pass
        except StoreError:
            time.sleep(0.01)


def forked(job, *args):
    if (child := os.fork()) == 0:
        try:
            job(*args)
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    return child


def in_processes(count, job, *args):
    children = [forked(job, *args) for _ in range(count)]
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * count


def kill_senders(url):
    """Fork senders from a process whose store is open, and kill each at a random moment."""
    import random

    len(queue)
    dice = random.Random(0)
    for wave in range(25):
        children = [forked(send_orders, url, f"{wave}.{index}") for index in range(4)]
        for child in children:
            time.sleep(dice.uniform(0, 0.04))
            os.kill(child, 9), os.waitpid(child, 0)
        print(wave, flush=True)


def drain():
    for _ in range(2000):
        if not len(queue):
            return
        queue.replay(), time.sleep(0.02)


@retry_policy(ledger=Ledger(store, lease=0.3 if "die" in sys.argv else 60), idempotency_key=key_from_args("number"))
def pay(number):
    note(number)
    if "die" in sys.argv:
        os.kill(os.getpid(), 9)
    return number


def race():
    assert [pay(number) for number in range(1000)] == [*range(1000)]


def bulk(driver, stop):
    """A job of paid calls, which gets the signal `stop` half-way."""

    def summarize(row):
        note(row)
        if row == 120 and int(stop):
            os.kill(os.getpid(), int(stop))
        return f"summary {row}"

    async def summarize_async(row):
        await asyncio.sleep(0)
        return summarize(row)

    async def in_tasks():
        return [each async for each in job.amap(summarize_async, range(200), concurrency=4)]

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner in the background ignores it
    job = retry_policy(ledger=Ledger(store, lease=0.3), idempotent=True, idempotency_key=key_from_args("row"))
    outcomes = job.map(summarize, range(200), concurrency=4) if driver == "map" else asyncio.run(in_tasks())
    assert [each.value for each in outcomes] == [f"summary {row}" for row in range(200)]


@retry_policy(pending=queue, idempotency_key=key_from_args("number"))
async def slow(number, seconds):
    await asyncio.sleep(seconds)
    return number


def outlive():
    threading.Thread(target=lambda: (threading.main_thread().join(), note(asyncio.run(slow(7, 0))))).start()


def cancel_and_exit():
    async def main():
        tasks = [asyncio.create_task(slow(number, 60)) for number in range(50)]
        await asyncio.sleep(0)
        return tasks

    len(queue), asyncio.run(main())


def fork_among_threads():
    def busy():
        while not done:
            policy.call(int), time.sleep(0.001)

    def child():
        signal.alarm(60), policy.call(int), asyncio.run(slow(os.getpid(), 0))

    policy, done = retry_policy(pending=queue, name="forked"), False
    threads = [threading.Thread(target=busy) for _ in range(3)]
    try:
        [thread.start() for thread in threads]
        for _ in range(10):
            in_processes(2, child)
    finally:
        done = True


def first_call():
    policy, loaded = retry_policy(pending=queue, name="first"), set(sys.modules)
    policy.call(int)
    assert set(sys.modules) == loaded


def paced():
    send = retry_policy(limiter=RateLimiter(50, per=1, name="api", store=store))(lambda: note(time.time()))
    for _ in range(20):
        send()


def probe():
    def slow():
        note("probe")
        for _ in range(6000):
            with open(os.environ["NOTES"]) as notes:
                if notes.read().count("refused") >= 3:
                    return
            time.sleep(0.01)

    try:
        retry_policy(breaker=CircuitBreaker(1, cooldown=600, name="api", store=store)).call(slow)
    except CircuitOpenError:
        note("refused")


if __name__ == "__main__":
    count, job, *arguments = sys.argv[1:]
    job = globals()["race" if job == "die" else job]
    in_processes(int(count), job, *arguments) if int(count) else job(*arguments)
