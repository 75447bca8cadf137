"""What must hold for every program."""

import asyncio
from dataclasses import dataclass

from retry_policy.testing import FakeClock
from tests.simulation.interpreter import Interpreter, complete
from tests.simulation.programs import Call, grow
from tests.support.virtual_loop import VirtualLoop


@dataclass
class Result:
    succeeded: bool
    requests: dict
    problems: list


def run(program, sleep):
    interpreter = Interpreter(program, sleep)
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


def lost_work(interpreter):
    applied, records = interpreter.server.applied, interpreter.queue.list()
    for write in sorted(interpreter.reported_done):
        if not applied[write]:
            yield f"the write {write} was reported done, and was never applied"
    # A call whose outcome is unknown is kept for a person instead.
    stuck = [record for record in records if record.state == "dead" or record.reason == "unverified"]
    kept = {record.function.partition(":")[2] for record in stuck if record.in_doubt}
    for call in interpreter.program.root.walk():
        missing = call.id in interpreter.reported_parked and [write for write in needed(call) if not applied[write]]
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


def describe(seed, result):
    return "\n".join([*result.problems, str(grow(seed)), f"faults met, by step: {result.requests}"])
