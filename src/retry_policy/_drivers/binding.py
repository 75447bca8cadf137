"""A policy applied to one callable."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .. import _scope
from .._call.run import Run
from .._callables.parameters import Args, Kwargs
from .._callables.streams import FILES, has_stream
from .._callables.target import ASYNC_KINDS, Kind, Target
from .._classify.responses import is_deferred, plain_types, status_of
from .._guards.base import Shortcut
from .._options import configure
from .._options.plan import Plan
from .._runtime.ambient import ambient
from .._runtime.clock import Clock
from .._runtime.waiting import AWAITING, BLOCKING, Mode
from .._scope import Link, Scope
from .functions import drive, drive_async

if TYPE_CHECKING:
    from .._durable.leases import Lease

# From the values of a wrapper's parameters to the call that they stand for.
Unpack = Callable[[Sequence[Any]], tuple[Target, Args, Kwargs]]


class Binding:
    """A target, and the plan that it follows now. `configure` may change that plan."""

    unpack: Unpack  # set by the wrapper, if there is one

    def __init__(self, declared: Plan, target: Target) -> None:
        self.declared = declared
        self.target = target
        self.mode: Mode = AWAITING if target.kind in ASYNC_KINDS else BLOCKING
        self.setup: Setup | None = None  # made by the wrapper when it is first needed
        configure.follow(self)

    def check(self, plan: Plan) -> None:
        plan.check(self.target.kind)
        self.target.check(plan.options)
        if plan.pending is not None:
            plan.pending._check(self.target)

    def bind(self, plan: Plan) -> None:
        if plan.guards or plan.durable:
            self.target.look_through_wrappers()
        if plan.pending is not None:
            plan.pending._register(self.target, functools.partial(_resend, plan, self.target), plan.clock)
        with ambient.lock:
            self.plan, self.setup = plan, None

    def forget_settings(self) -> None:
        self.setup = None

    def make_setup(self) -> "Setup":
        with ambient.lock:
            self.setup = setup = Setup(self)
            ambient.followers.add(self)
        return setup

    def needs_a_run(self) -> bool:
        """Whether there is something to do even for a call that succeeds at once."""
        plan, target = self.plan, self.target
        return bool(
            plan.idempotency_key
            or plan.idempotent is False
            or plan.durable
            or plan.attempt_timeout
            or plan.on_attempt is not None
            or ambient.on_attempt
            or plan.classifier.sees_every_result
            or (plan.async_options and self.mode is BLOCKING)  # to be refused
            or target.declares(FILES)
            or has_stream(target.fn)
        )

    def start(self, target: Target, args: Args, kwargs: Kwargs) -> Run:
        return Run.start(self.plan, target, args, kwargs, self.mode)


class CallBinding(Binding):
    """For `policy.call` and `policy.acall`, which are given another target each time."""

    def __init__(self, declared: Plan, kind: Kind) -> None:
        super().__init__(declared, Target(operator.call, kind))

    def check(self, plan: Plan) -> None:
        pass

    def bind(self, plan: Plan) -> None:
        with ambient.lock:
            self.plan, self.setup = plan, None

    def start(self, target: Target, args: Args, kwargs: Kwargs) -> Run:
        plan = self.plan
        if plan.pending is not None:
            return Binding(self.declared, target).start(target, args, kwargs)
        plan.check(target.kind)
        if plan.guards or plan.durable:
            target.look_through_wrappers()
        return Run.start(plan, target, args, kwargs, self.mode)


def _resend(plan: Plan, target: Target, args: Args, kwargs: Kwargs, lease: "Lease") -> Any:
    run = Run.start(plan, target, args, kwargs, AWAITING if target.is_awaited else BLOCKING)
    run.replayed = lease
    return drive_async(run) if target.is_awaited else drive(run)


class Setup:
    """What a wrapper needs to make a first attempt without a `Run`, under the settings of one moment.

    The call's link is `[outer link, setup, what start() returned, *the values of the wrapper's parameters]`.
    """

    __slots__ = ("_clock", "_hearers", "_mode", "_plan", "_unpack", "guarded", "start")

    def __init__(self, binding: Binding) -> None:
        self._plan = plan = binding.plan
        self._clock = plan.clock or ambient.clock
        self._mode = binding.mode
        self._unpack = binding.unpack
        shortcuts = [shortcut for guard in plan.guards if (shortcut := guard.shortcut(self._clock))]
        self.guarded = bool(shortcuts)
        # The guards that hear of a success, each with the place of its ticket.
        self._hearers = [(each.succeeded, place) for place, each in enumerate(shortcuts, 1) if each.succeeded]
        # Returns the time, or with guards a list of the time and their tickets. None means that a `Run` is needed.
        self.start: Callable[[], Any] = self._clock.monotonic
        if binding.needs_a_run() or len(shortcuts) < len(plan.guards):
            self.start = _never
        elif shortcuts:
            self.start = _through_guards(shortcuts, self._clock, binding.target)

    def open_scope(self, link: Link) -> Scope:
        parts = link[:]  # another thread may end the call, and empty the link, at any moment
        began = parts[2][0] if self.guarded else parts[2]
        return Scope(link, self._plan, *self._unpack(parts[3:]), self._clock, self._plan.deadline_from(began))

    def finish(self, link: Link, value: Any) -> Run | None:
        """End a call whose first attempt has returned, or else give the `Run` that must judge the value."""
        outer = link[0]
        if type(value) not in plain_types:
            status = status_of(value)
            # Inside another call, even a good response may show a write that the outer call must not repeat.
            if is_deferred(value) if status is None else status >= 400 or outer is not None:
                return self.resume(link, value)
        for succeeded, place in self._hearers:
            succeeded(link[2][0], link[2][place])
        if outer is None:
            link.clear()
        else:
            _scope.close(link)
        return None

    def resume(self, link: Link, value: Any = None) -> Run:
        """Build the `Run` after all, as the first attempt did not simply succeed."""
        scope = _scope.scope_of(link)
        assert scope is not None
        began, *tickets = link[2] if self.guarded else (link[2],)
        del link[2:]
        return Run.resume(scope, self._mode, began, tickets, value)


def _never() -> None:
    return None


def _through_guards(shortcuts: list[Shortcut], clock: Clock, target: Target) -> Callable[[], list[Any] | None]:
    monotonic, admits = clock.monotonic, [shortcut.admit for shortcut in shortcuts]

    def start() -> list[Any] | None:
        if target.defers:  # the attempt starts only when its coroutine is awaited
            return None
        admitted = [now := monotonic()]
        for admit in admits:
            if (ticket := admit(now)) is None:
                return None
            admitted.append(ticket)
        return admitted

    return start
