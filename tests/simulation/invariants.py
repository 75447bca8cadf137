"""What must hold for every program."""

import asyncio
from dataclasses import dataclass

from retry_policy.stores import MemoryStore
from retry_policy.testing import FakeClock
from tests.simulation.interpreter import Interpreter, Reports, complete
from tests.simulation.programs import Call, grow
from tests.simulation.server import Server
from tests.simulation.workers import World
from tests.support.virtual_loop import VirtualLoop


@dataclass
class Result:
    succeeded: bool
    requests: dict
    problems: list
    story: list = ()  # what happened to the workers, and which records are left


def run(program, sleep):
    interpreter = Interpreter(program, sleep, Server(program), Reports(), MemoryStore(), lease=0.05)
    if program.is_async:
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            succeeded = runner.run(interpreter.main())
    else:
        succeeded = complete(interpreter.main())
    server = interpreter.server
    problems = [*server.problems, *lost_work(interpreter)]
    if program.stable and not succeeded:
        problems.append("it has stable keys and few faults, and did not succeed")
    return Result(succeeded, dict(server.requests), problems)


def lost_work(interpreter, replays_met_faults=False):
    applied, records = interpreter.server.applied, interpreter.queue.list()
    for write in sorted(interpreter.reports.done):
        if not applied[write]:
            yield f"the write {write} was reported done, and was never applied"
    # A call whose outcome is unknown is kept for a person instead.
    stuck = [record for record in records if record.state == "dead" or record.reason == "unverified"]
    if replays_met_faults and any(record.replays for record in records):
        stuck = records  # they go on failing, or wait for a call that does
    # So is one that the server refused for good when an outer retry made it again.
    stuck = [record for record in stuck if record.in_doubt or record.detail == "status 400" or replays_met_faults]
    kept = {record.function.partition(":")[2] for record in stuck}
    for call in interpreter.program.root.walk():
        missing = call.id in interpreter.reports.parked and [write for write in needed(call) if not applied[write]]
        if missing and f"call_{call.id}" not in kept:
            yield f"the call {call.id} was reported parked, and its writes {missing} were never applied"


def needed(step):
    """The writes without which a step does not succeed."""
    if getattr(step, "how", None) == "caught":
        return []
    inner = [each for each in step.steps if not (isinstance(each, Call) and each.fallback)]
    return [write for each in inner for write in needed(each)] if step.steps else step.writes()


def check(seed):
    """The result on the real clock, whose event loop skips its waits, with the problems found on either clock."""
    program = grow(seed)
    real = run(program, asyncio.sleep)
    with FakeClock() as clock:
        fake = run(program, clock.asleep)
    real.problems += [problem for problem in fake.problems if problem not in real.problems]
    if (real.succeeded, real.requests) != (fake.succeeded, fake.requests):
        real.problems.append("the real and the fake clock disagree")
    return real


def check_on_workers(seed):
    onlooker = (world := World(grow(seed, on_workers=True))).run()
    problems = [*world.server.problems, *lost_work(onlooker, replays_met_faults=True), *died_waiting(world, onlooker)]
    left = [(record.function.rpartition(":")[2], record.state, record.reason) for record in onlooker.queue]
    return Result(not len(onlooker.queue), dict(world.server.requests), problems, [*world.story, *left])


def died_waiting(world, onlooker):
    for record in onlooker.queue:
        if record.state == "dead" and int(record.function.rpartition("_")[2]) not in world.begun:
            yield f"{record.function} is dead, and was still waiting for its turn"


def describe(seed, result, on_workers=False):
    facts = f"faults met, by step: {result.requests}", f"mishaps and records: {result.story}"
    return "\n".join([*result.problems, str(grow(seed, on_workers)), *facts])
