"""The model server. It honours idempotency keys, and its faults depend only on the seed and the request."""

import random
import threading
from collections import Counter, defaultdict
from typing import NamedTuple

import httpx

from tests.simulation.programs import Write

HANG = 1000.0
ENVOY = "upstream connect error or disconnect/reset before headers. reset reason: connection termination"

REFUSALS = ["refused", "refused", "429", "503"]
LOST_REPLIES = ["timeout", "timeout", "reset", "502", "504", "envoy"]


class Fate(NamedTuple):
    fault: str | None
    applies: bool
    delay: float


class Server:
    def __init__(self, program):
        self.program, self.healthy, self.lock = program, False, threading.Lock()
        self.writes = {step.id: step for step in program.root.walk() if isinstance(step, Write)}
        self.requests = defaultdict(list)  # the fault that each request met, by step
        self.applied, self.confirmed = Counter(), Counter()
        self.owners, self.done, self.problems = {}, set(), []
        self.excused = set()  # the writes that the manual says may now be applied twice
        dice = random.Random(f"{program.seed}/few")
        steps = [step.id for step in program.root.walk() if not step.steps]
        self.few_faults = {(dice.choice(steps), dice.randrange(2)) for _ in range(3)}

    def fate(self, step):
        with self.lock:
            number = len(self.requests[step])
            dice = random.Random(f"{self.program.seed}/{step}/{number}")
            faults = REFUSALS + LOST_REPLIES + ["500"]
            if self.program.stable:
                fails = (step, number) in self.few_faults
            else:
                fails = dice.random() < (self.program.write_faults if step in self.writes else self.program.read_faults)
                faults += ["400", *["hang", "hang"] * self.program.is_async]
            fault = dice.choice(faults) if fails and not self.healthy else None
            self.requests[step].append(fault)
        # A 500 is retried unless the write is declared, which is safe only if such a 500 tells the truth.
        halfway = fault == "500" and step in self.writes and self.writes[step].declared
        applies = fault is None or ((halfway or fault in (*LOST_REPLIES, "hang")) and dice.random() < 0.75)
        return Fate(fault, applies, 0 if self.healthy else HANG if fault == "hang" else dice.uniform(0.01, 1))

    def receive(self, request):
        step, key = int(request.url.path.rpartition("/")[2]), request.headers.get("Idempotency-Key")
        fate = self.fate(step)
        with self.lock:
            if key and self.owners.setdefault(key, step) != step:
                self.problems.append(f"the writes {self.owners[key]} and {step} share a key")
            if fate.applies and step in self.writes and key not in self.done:
                vouched = self.writes[step].vouched and self.confirmed[step] == self.applied[step]
                if self.applied[step] and not (vouched or step in self.excused):
                    self.problems.append(f"the write {step} is applied twice")
                self.applied[step] += 1
                self.done |= {key} - {None}
        return fate

    def confirm(self, steps):
        """A call has told its caller that these writes are done."""
        with self.lock:
            for step in steps:
                self.confirmed[step] = self.applied[step]


def answer(fate):
    match fate.fault:
        case "refused":
            raise httpx.ConnectError("refused")
        case "timeout" | "hang":
            raise httpx.ReadTimeout("timed out")
        case "reset":
            raise httpx.ReadError("reset")
        case "envoy":
            return httpx.Response(503, text=ENVOY)
    return httpx.Response(int(fate.fault or 200))
