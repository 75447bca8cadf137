"""Running a program. Its steps are written once, as coroutines, which in a sync program never suspend."""

import asyncio
import contextlib
import contextvars
import itertools
import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx

from retry_policy import (
    Applied,
    CallParked,
    Ledger,
    PendingQueue,
    RetryPolicyError,
    current_key,
    fixed,
    key_from_args,
    random_key,
    retry_policy,
)
from retry_policy.integrations.httpx import AsyncRetryTransport, RetryTransport
from tests.simulation.programs import Call, Group, Read
from tests.simulation.server import answer

PROVIDERS = {
    "none": None,
    "random": random_key,
    "custom": lambda call: str(uuid.uuid4()),
    "args": key_from_args("order"),
    "callers": random_key,
}
EXPECTED = (httpx.HTTPError, TimeoutError, RetryPolicyError, ExceptionGroup)
REQUEST_PROVIDERS = PROVIDERS | {"args": key_from_args("url")}


class Token:
    """An argument with no stable form."""

    def __init__(self, call):
        self.call = call


def complete(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("a sync program tried to suspend")


@dataclass
class Reports:
    """What callers have been told."""

    done: set = field(default_factory=set)  # of writes
    parked: set = field(default_factory=set)  # of calls


class Interpreter:
    """Each step returns the ids of the writes that it reports as done."""

    def __init__(self, program, delay, server, reports, store, lease):
        self.program, self.delay, self.is_async = program, delay, program.is_async
        self.server, self.reports, self.stamps, self.left_behind = server, reports, itertools.count(), []
        self.queue, self.ledger = PendingQueue(store, lease=lease), Ledger(store, lease=lease)
        self.clients, self.policies, self.functions, self.tokens = {}, {}, {}, {}
        for call in program.calls():
            self.define(call)

    def options(self, call):
        return {}

    def threads(self):
        return ThreadPoolExecutor()

    def receive(self, request):
        return self.server.receive(request)

    def backoff(self, name):
        """No two waits are alike, so that the order of events never hangs on the order of the loop's turns."""
        return fixed(random.Random(f"{self.program.seed}/{name}").uniform(0.1, 3) if self.is_async else 0)

    def define(self, call):
        self.policies[call.id] = policy = retry_policy(
            max_tries=call.tries,
            backoff=self.backoff(call.id),
            attempt_timeout=call.timeout,
            idempotency_key=PROVIDERS[call.key],
            idempotent=call.idempotent,
            ledger=self.ledger if call.ledger else None,
            pending=self.queue if call.pending else None,
            verify=(lambda _: self.verify(call)) if call.verify else None,
            fallback=(lambda _: self.fall_back(call)) if call.fallback else None,
            **self.options(call),
        )
        self.tokens[call.id] = None if call.twin_of is None else Token(call)

        def work(order, token=None, **key):
            return complete(self.body(token.call if token else call))

        async def async_work(order, token=None, **key):
            return await self.body(token.call if token else call)

        function = async_work if self.is_async else work
        function.__qualname__ = f"call_{call.id}"
        decorated = policy(function)  # a replay finds only what has been decorated
        self.functions[call.id] = function if call.interface == "call" else decorated

    def verify(self, call):
        applied = [self.server.applied[write] > 0 for write in call.writes()]
        if not any(applied):
            return None
        return Applied(call.writes()) if all(applied) else "can't tell"

    def fall_back(self, call):
        if call.pending:
            self.reports.parked.add(call.id)
        return []

    async def body(self, call):
        done = []
        for step in call.steps:
            result = await self.step(step)
            if isinstance(result, httpx.Response):
                return result
            done += result
        self.reports.done.update(done)
        return done

    async def step(self, step):
        if isinstance(step, Call):
            return await self.call(step)
        if isinstance(step, Group):
            return await getattr(self, step.how)(step.steps)
        if isinstance(step, Read):
            (await self.send("none" if step.transport else None, step, "GET")).raise_for_status()
            return []
        key = {None: lambda: None, "current_key": current_key, "uuid4": lambda: str(uuid.uuid4())}[step.header]()
        body = f"{step.id} at {next(self.stamps) if step.timestamp else 0}"
        headers = {"Idempotency-Key": key} if key else {}
        response = await self.send(step.transport, step, "POST", content=body, headers=headers)
        if not step.declared:
            return response
        response.raise_for_status()
        self.server.confirm([step.id])
        return [step.id]

    async def call(self, call):
        try:
            done = await self.through_interface(call)
        except CallParked:
            if call.pending and not any(isinstance(step, Call) and step.pending for step in [*call.walk()][1:]):
                self.reports.parked.add(call.id)
            raise
        except EXPECTED:
            raise
        except Exception as error:
            self.server.problems.append(f"the call {call.id} raised {type(error).__name__}")
            raise
        if isinstance(done, httpx.Response):
            done = done.raise_for_status() and call.writes()
        self.reports.done.update(done)
        self.server.confirm(call.writes() if call.is_keyed and call.id not in self.reports.parked else done)
        return done

    async def through_interface(self, call):
        name = call.id if call.twin_of is None else call.twin_of
        policy, function = self.policies[name], self.functions[name]
        if call.interface == "block" and self.is_async:
            async for attempt in policy:
                with attempt:
                    done = await self.body(call)
            return done
        if call.interface == "block":
            for attempt in policy:
                with attempt:
                    done = await self.body(call)
            return done
        args = [name, self.tokens[call.id]]
        kwargs = {"idempotency_key": f"key-{call.id}"} if call.key == "callers" else {}
        if call.interface == "call":
            function, args = policy.acall if self.is_async else policy.call, [function, *args]
        return await function(*args, **kwargs) if self.is_async else function(*args, **kwargs)

    async def send(self, transport_key, step, method, **options):
        name = None if transport_key is None else step.id
        if name not in self.clients:
            transport = httpx.MockTransport(self.handle_async if self.is_async else self.handle)
            if transport_key is not None:
                provider, tries = REQUEST_PROVIDERS[transport_key], 4 if self.program.stable else 2
                policy = retry_policy(max_tries=tries, backoff=self.backoff(name), idempotency_key=provider)
                policy = policy.replace(**self.options(Call(name)))
                transport = (AsyncRetryTransport if self.is_async else RetryTransport)(policy, transport)
            self.clients[name] = (httpx.AsyncClient if self.is_async else httpx.Client)(transport=transport)
        response = self.clients[name].request(method, f"http://127.0.0.1/{step.id}", **options)
        return await response if self.is_async else response

    def handle(self, request):
        return answer(self.receive(request))

    async def handle_async(self, request):
        fate = self.receive(request)
        await self.delay(fate.delay)
        return answer(fate)

    # The ways in which a group runs its steps.

    async def caught(self, steps):
        with contextlib.suppress(Exception):
            return await self.step(steps[0])
        return []

    async def together(self, steps, context=contextvars.copy_context):
        if self.is_async:
            results = await asyncio.gather(*map(self.step, steps), return_exceptions=True)
        else:
            with self.threads() as pool:
                futures = [pool.submit(context().run, complete, self.step(step)) for step in steps]
            results = [future.exception() or future.result() for future in futures]
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return [write for result in results for write in result]

    async def detached(self, steps):
        return await self.together(steps, contextvars.Context)

    async def cancelling(self, steps):
        parent = asyncio.current_task()
        before = parent.cancelling()
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self.step(step)) for step in steps]
        except ExceptionGroup:
            # Before Python 3.13, a TaskGroup forgets to take back the cancellation that it used to wake its parent.
            while parent.cancelling() > before:
                parent.uncancel()
            raise
        return [write for task in tasks for write in task.result()]

    async def leaving(self, steps):
        tasks = [asyncio.create_task(self.step(step)) for step in steps]
        self.left_behind += tasks
        return [write for result in await asyncio.gather(*tasks) for write in result]

    async def run_the_program(self):
        """Returns whether it succeeded."""
        try:
            succeeded = set(await self.call(self.program.root)) == set(self.program.root.writes())
        except Exception:
            succeeded = False
        except asyncio.CancelledError:
            succeeded = False
            self.server.problems.append("a cancellation escaped from the call that caused it")
        if self.left_behind:
            await asyncio.gather(*self.left_behind, return_exceptions=True)
        return succeeded

    async def main(self):
        """Run the program, let the server recover, and replay."""
        succeeded, self.server.healthy = await self.run_the_program(), True
        for _ in range(3):  # a replayed call may park an inner one
            await self.queue.areplay() if self.is_async else self.queue.replay()
        return succeeded
