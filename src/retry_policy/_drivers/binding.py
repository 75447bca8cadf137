"""A policy applied to one callable."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .. import _scope
from .._call import report
from .._call.attempt import AttemptState
from .._call.run import Run, call_of, load_for
from .._callables.parameters import Args, Kwargs
from .._callables.streams import FILES, has_stream
from .._callables.target import ASYNC_KINDS, Kind, Target
from .._classify.responses import is_deferred, plain_types, status_of
from .._guards.permits import gate_for
from .._options import configure
from .._options.plan import Plan
from .._runtime.ambient import ambient
from .._runtime.waiting import AWAITING, BLOCKING, Mode
from .._scope import Link, Scope
from .functions import drive, drive_async

if TYPE_CHECKING:
    from .._durable.leases import Lease

# From the values of a wrapper's parameters to the call that they stand for.
Unpack = Callable[[Sequence[Any]], tuple[Target, Args, Kwargs]]


class Binding:
    """A target, and the plan that it follows now. `configure` may change that plan."""

    def __init__(self, declared: Plan, target: Target) -> None:
        self.declared = declared
        self.target = target
        self.mode: Mode = AWAITING if target.kind in ASYNC_KINDS else BLOCKING
        self.setup: Setup | None = None  # made when it is first needed
        self.unpack: Unpack = lambda values: (target, (), {})  # a wrapper replaces this
        self._namesakes = configure.follow(self)

    def check(self, plan: Plan) -> None:
        plan.check(self.target.kind)
        self.target.check(plan.options)
        if plan.pending is not None:
            plan.pending._senders.check(self.target)

    def bind(self, plan: Plan) -> None:
        if plan.guards or plan.durable:
            self.target.look_through_wrappers()
        if plan.pending is not None:
            plan.pending._register(self.target, plan, functools.partial(_resend, plan, self.target))
        self._adopt(plan)

    def _adopt(self, plan: Plan) -> None:
        load_for(plan)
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
            or ambient.injections
            or plan.classifier.sees_every_result
            or (plan.async_options and self.mode is BLOCKING)  # to be refused
            or (plan.guards and target.defers)  # the attempt starts only when its coroutine is awaited
            or target.declares(FILES)
            or has_stream(target.fn)
        )

    def start(self, target: Target, args: Args, kwargs: Kwargs) -> Run:
        setup = self.setup or self.make_setup()
        return Run.start(setup.plan, target, args, kwargs, self.mode, setup.gate)


class CallBinding(Binding):
    """For `policy.call` and `policy.acall`, which are given another target each time."""

    def __init__(self, declared: Plan, kind: Kind) -> None:
        super().__init__(declared, Target(operator.call, kind))

    def check(self, plan: Plan) -> None:
        pass

    def bind(self, plan: Plan) -> None:
        self._adopt(plan)

    def start(self, target: Target, args: Args, kwargs: Kwargs) -> Run:
        plan = self.plan
        if plan.pending is not None:
            return Binding(self.declared, target).start(target, args, kwargs)
        plan.check(target.kind)
        if plan.guards or plan.durable:
            target.look_through_wrappers()
        return super().start(target, args, kwargs)


def _resend(plan: Plan, target: Target, args: Args, kwargs: Kwargs, lease: "Lease", idempotent: bool | None) -> Any:
    if idempotent is not plan.idempotent:  # the policy that parked the call was more careful
        plan = Plan({**plan.options, "idempotent": idempotent})
    run = Run.start(plan, target, args, kwargs, AWAITING if target.is_awaited else BLOCKING)
    run.replayed = lease
    return drive_async(run) if target.is_awaited else drive(run)


class Setup:
    """A binding under the settings of one moment, and what a wrapper needs to make a first attempt without a `Run`.

    The call's link is `[outer link, setup, what start() returned, *the values of the wrapper's parameters]`.
    """

    __slots__ = ("_mode", "_target", "_unpack", "clock", "gate", "has_hooks", "is_plain", "plan", "start")

    def __init__(self, binding: Binding) -> None:
        self.plan = plan = binding.plan
        self.clock = plan.clock or ambient.clock
        self.gate = gate_for(plan.guards, self.clock)
        self.has_hooks = plan.on_attempt is not None or bool(ambient.on_attempt)
        self.is_plain = self.gate is None and not self.has_hooks  # a success has nobody to tell
        self._mode = binding.mode
        self._target = binding.target
        self._unpack = binding.unpack
        # Begins the first attempt, and returns the time. With a gate it returns the admission, which starts with the
        # time. None means that a `Run` is needed.
        self.start: Callable[[], Any] = self.clock.monotonic
        if binding.needs_a_run() or (plan.guards and self.gate is None):
            self.start = _never
        elif self.gate is not None:
            self.start = self.gate.enter

    def open_scope(self, link: Link) -> Scope:
        parts = link[:]  # another thread may end the call, and empty the link, at any moment
        began = parts[2][0] if self.gate else parts[2]
        return Scope(link, self.plan, *self._unpack(parts[3:]), self.clock, self.plan.deadline_from(began))

    def finish(self, link: Link, value: Any) -> Run | None:
        """End a call whose first attempt has returned, or else give the `Run` that must judge the value."""
        outer = link[0]
        if type(value) not in plain_types:
            status = status_of(value)
            # Inside another call, even a good response may show a write that the outer call must not repeat.
            if is_deferred(value) if status is None else status >= 400 or outer is not None:
                return self.resume(link, value)
        if self.gate is not None:
            self.gate.succeeded(link[2])
        if self.has_hooks:
            return None  # `tell` must follow
        if outer is None:
            link.clear()
        else:
            _scope.close(link)
        return None

    async def tell(self, link: Link, value: Any) -> None:
        """Tell the hooks of a call that `finish` has found to be a success, and end it."""
        try:
            began, scope = link[2][0] if self.gate else link[2], self.open_scope(link)
            call = call_of(scope)
            attempt = AttemptState(began)
            attempt.value = value
            record = report.describe(
                attempt, 1, self.clock.monotonic() - began, scope, report.labels_of(self.plan, call)
            )
            await report.tell_of_attempt(self.plan, record, attempt, call, self._mode)
        finally:
            _scope.close(link)

    def resume(self, link: Link, value: Any = None) -> Run:
        """Build the `Run` after all, as the first attempt did not simply succeed."""
        scope = _scope.scope_of(link)
        assert scope is not None
        started = link[2]
        del link[2:]
        run = Run(scope, self._mode, started[0] if self.gate else started, self.gate)
        run.take_over(value, started if self.gate else None)
        if self.gate is not None and scope.target is self._target and is_deferred(value):
            self.start = _never  # from now on the guards are passed only when the work starts
        return run


def _never() -> None:
    return None
