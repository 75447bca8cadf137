"""Growing a program from a seed. Every program keeps to the manual, so any double or loss is the library's."""

import itertools
import random
from dataclasses import dataclass, field, fields, replace

STABLE_KEYS = ("args", "callers")


@dataclass
class Step:
    id: int

    steps = ()

    def walk(self):
        yield self
        for step in self.steps:
            yield from step.walk()

    def writes(self):
        return [step.id for step in self.walk() if isinstance(step, Write)]

    def lines(self):
        shown = [each for each in fields(self) if each.name != "steps" and getattr(self, each.name) != each.default]
        yield f"{type(self).__name__}({', '.join(f'{each.name}={getattr(self, each.name)!r}' for each in shown)})"
        for step in self.steps:
            yield from (f"    {line}" for line in step.lines())


@dataclass
class Read(Step):
    """A GET."""

    transport: bool = False


@dataclass
class Write(Step):
    """A POST, which must be applied at most once."""

    header: str | None = None  # "current_key", or "uuid4" for a new one each time
    transport: str | None = None  # the key of the transport's policy: "none", "random" or "args"
    timestamp: bool = False  # its body is different each time
    declared: bool = True  # or else only its method shows that it is a write
    vouched: bool = False  # a call around it has idempotent=True, and so may repeat it once it has succeeded


@dataclass
class Group(Step):
    """Steps that run `caught` (their errors are ignored), or at once: `together`, `cancelling` or `leaving` the rest
    when one fails. A step that is `detached` runs in a thread without the context."""

    how: str = ""
    steps: list = field(default_factory=list)


@dataclass
class Call(Step):
    """A function under a policy."""

    key: str = "none"  # or "random", "custom", "args", "callers"
    idempotent: bool | None = None
    ledger: bool = False
    pending: bool = False
    verify: bool = False
    fallback: bool = False
    limited: bool = False  # it waits for a rate limiter
    tries: int = 3
    timeout: float | None = None
    interface: str = "decorator"  # or "call", "block"
    twin_of: int | None = None  # it is that call's function again, with another `Token`
    steps: list = field(default_factory=list)

    @property
    def is_keyed(self):
        return self.key != "none" or self.pending


@dataclass
class Program:
    seed: int
    is_async: bool
    stable: bool  # its keys all repeat and its faults are few, so it must succeed
    read_faults: float  # the share of requests that fail
    write_faults: float
    root: Call

    def calls(self):
        return [step for step in self.root.walk() if isinstance(step, Call)]

    def __str__(self):
        kind = f"{'async' if self.is_async else 'sync'}{', stable' if self.stable else ''}"
        return "\n".join([f"seed {self.seed} ({kind})", *self.root.lines()])


@dataclass(frozen=True)
class Place:
    """What is around a step."""

    depth: int = 0
    under_key: bool = False
    keys_requests: bool = False
    vouched: bool = False
    # Calls may be made again that will not know what this run of them did: by a replay, or by an unkeyed outer call.
    forgetful: bool = False
    only_stable: bool = False


class Grower:
    def __init__(self, seed, on_workers):
        self.dice, self.ids, self.on_workers = random.Random(seed), itertools.count(), on_workers
        self.is_async, self.stable = self.chance(0.5), self.chance(0.15) and not on_workers

    def chance(self, probability):
        return self.dice.random() < probability

    def options(self, call, place):
        call.tries = 4 if self.stable else self.dice.choice([1, 2, 2, 3])
        if not self.stable:
            call.verify, call.fallback = self.chance(0.15), self.chance(0.15)
            call.timeout = self.dice.uniform(0.5, 12) if self.is_async and self.chance(0.25) else None
        call.limited = self.on_workers and self.chance(0.4)
        call.interface = self.dice.choice(["decorator", "decorator", "call", "block"])
        if call.ledger or call.pending or call.verify or call.fallback or call.key in STABLE_KEYS:
            call.interface = call.interface.replace("block", "decorator")
        return call

    def key(self, place):
        if place.only_stable:
            return self.dice.choice([*STABLE_KEYS, *["random"] * place.under_key])
        return self.dice.choice([*STABLE_KEYS, "random", "random", "custom"])

    def writer(self, place, declared=False):
        """A call that makes one write, as the manual asks."""
        call, write = Call(next(self.ids)), Write(next(self.ids), vouched=place.vouched)
        kinds = ["keyed", "keyed", "keyed", "unsafe", "unsafe", "ledger", *["bare"] * (not declared)]
        kind = "keyed" if place.only_stable else self.dice.choice(kinds)
        call.pending = not self.stable and self.chance(0.5 if self.on_workers else 0.2)
        if kind == "keyed":
            call.key, write.header = self.key(place), "current_key"
            if call.pending and call.key == "random" and self.chance(0.5):
                call.key = "none"  # the queue makes one up
        elif kind == "unsafe":
            call.idempotent = False
        elif kind == "ledger":
            call.ledger, call.key = True, self.dice.choice(STABLE_KEYS)
        else:
            call.pending, write.declared, write.header = False, False, self.dice.choice([None, "uuid4"])
        before = [Read(next(self.ids))] if self.chance(0.2) else []
        after = [Read(next(self.ids))] if kind == "keyed" and self.chance(0.2) else []
        call.steps = [*before, write, *after]
        self.options(call, place)
        if kind == "bare":  # a response shows the write only if it is the call's result
            call.interface = call.interface.replace("block", "call")
        return call

    def twins(self, place):
        first = None
        for _ in range(2):
            call = Call(next(self.ids), key="random", tries=4 if self.stable else 2)
            call.twin_of = first = call.id if first is None else first
            call.steps = [Write(next(self.ids), "current_key", vouched=place.vouched)]
            yield call

    def request(self, place):
        keys = ["args", *["none"] * place.keys_requests, *["random"] * place.under_key]
        key = self.dice.choice(keys if place.only_stable else ["none", "random", "args"])
        write = Write(next(self.ids), transport=key, vouched=place.vouched)
        if not place.only_stable:
            write.timestamp = place.keys_requests and not place.forgetful and self.chance(0.3)
            write.header = "uuid4" if self.chance(0.1) else None
        return write

    def outer(self, place):
        call = Call(next(self.ids), key=self.key(place) if self.chance(0.5) else "none")
        if not self.stable:
            share = 0.15 if not self.on_workers else 0.3 if place.depth else 0.7
            call.pending = self.chance(share) and (call.key != "none" or not place.only_stable or place.under_key)
            if self.chance(0.2):
                can_vouch = call.key in STABLE_KEYS or not call.is_keyed
                call.idempotent = can_vouch and self.chance(0.6)
            elif self.chance(0.1):
                call.ledger, call.key = True, self.dice.choice(STABLE_KEYS)
        keys_requests = call.key != "none" and call.idempotent is not False and not call.ledger
        # A parked call with a key that repeats may run twice: in another worker's replay, and in an outer retry.
        key_repeats = call.key in STABLE_KEYS or (call.key != "custom" and place.under_key)
        may_run_twice = call.pending and place.depth > 0 and ((key_repeats and self.on_workers) or place.vouched)
        inside = replace(
            place,
            depth=place.depth + 1,
            under_key=place.under_key or call.is_keyed,
            keys_requests=keys_requests if call.is_keyed else place.keys_requests,
            vouched=place.vouched or call.idempotent is True,
            forgetful=place.forgetful or call.pending or not (call.is_keyed or place.under_key),
            only_stable=place.only_stable or may_run_twice,
        )
        call.steps = [step for _ in range(self.dice.randint(1, 3)) for step in self.steps(inside)]
        if self.chance(0.8 if place.depth == 0 else 0.4):  # a failure after the writes is what tempts a repeat
            call.steps.append(Read(next(self.ids)))
        if place.depth == 0 and not (self.is_async or self.stable) and self.chance(0.2):
            call.steps.append(self.detached(inside))
        return self.options(call, place)

    def detached(self, place):
        """Only an error or a response comes back from such a thread, so it goes last, and hides neither."""
        call = self.writer(replace(place, under_key=False))
        call.fallback = False
        return Group(next(self.ids), "detached", [call])

    def steps(self, place, grouped=False):
        roll = self.dice.random()
        if roll < 0.08:
            return [Read(next(self.ids), self.chance(0.3))]
        if roll < 0.3:
            return [self.request(place)]
        if roll < 0.35 and not grouped and (place.under_key or not place.only_stable):
            return list(self.twins(place))
        if roll < 0.62 - 0.06 * place.depth and place.depth < 4:
            return [self.outer(place)]
        if roll < 0.78 and not grouped:
            return [self.group(place)]
        return [self.writer(place)]

    def group(self, place):
        ways = ["together", *["cancelling", "leaving"] * self.is_async, *["caught", "caught"] * (not self.stable)]
        group = Group(next(self.ids), self.dice.choice(ways))
        for _ in range(1 if group.how == "caught" else 2):
            if group.how == "leaving":  # such a task is known only by a call that it has begun, and has declared
                group.steps.append(self.writer(place, declared=True))
            else:
                group.steps += self.steps(place, grouped=True)
        return group


def grow(seed, on_workers=False):
    grower = Grower(seed, on_workers)
    root = grower.outer(Place(only_stable=grower.stable))
    faults = grower.dice.choice([0.2, 0.4, 0.6]), grower.dice.choice([0.05, 0.25, 0.5])
    return Program(seed, grower.is_async, grower.stable, *faults, root)
