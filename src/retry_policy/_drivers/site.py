"""A policy applied to one callable, and the fast path of a call that succeeds."""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from time import monotonic
from types import CoroutineType
from typing import Any

from .. import _overrides
from .._ambient import ambient
from .._classify.responses import is_deferred, ordinary, plain, status_of
from .._durable.book import Lease
from .._engine.run import Run
from .._engine.state import RESTED
from .._options import Plan
from .._scope import Scope, active
from .._streams import FILES, has_stream, inert
from .._target import ASYNC_KINDS, Args, Kind, Kwargs, Target
from .._waiting import AWAITING, BLOCKING, Mode
from .functions import attempt_async, dispatch, drive, drive_async, hand_over


class Site:
    def __init__(self, declared: Plan, target: Target) -> None:
        self.declared = declared
        self.target = target
        self.mode: Mode = AWAITING if target.kind in ASYNC_KINDS else BLOCKING
        _overrides.follow(self)

    def check(self, plan: Plan) -> None:
        plan.check(self.target.kind)
        self.target.check(plan.options)
        if plan.pending is not None:
            plan.pending._check(self.target)

    def bind(self, plan: Plan) -> None:
        self._follow(plan, self.target.declares(FILES) or has_stream(self.target.fn))
        if plan.guards or plan.durable:
            foresee(self.target)
        if plan.pending is not None:
            plan.pending._register(self.target, functools.partial(self._resend, plan), plan.clock)

    def _follow(self, plan: Plan, careful: bool) -> None:
        """Copy out what the fast path reads."""
        self.plan = plan
        self.careful = careful or plan.careful
        self.gate = plan.gate
        self.max_time = None if plan.max_time == math.inf else plan.max_time
        self.extras = bool(self.gate or self.max_time)

    def start(self, args: Args, kwargs: Kwargs, scope: Scope | None = None) -> Run:
        return Run(self.plan, self.target, args, kwargs, self.mode, scope)

    def take_over(
        self, args: Args, kwargs: Kwargs, scope: Scope | None, started: float, ticket: int | None, value: Any = None
    ) -> Run:
        """Build the state that the fast path did without."""
        run = self.start(args, kwargs, scope)
        run.adopt(started, ticket, value)
        return run

    def _resend(self, plan: Plan, args: Args, kwargs: Kwargs, lease: Lease) -> Any:
        is_async = self.target.is_awaited
        run = Run(plan, self.target, args, kwargs, AWAITING if is_async else BLOCKING)
        run.replayed = lease
        return drive_async(run) if is_async else drive(run)


def foresee(target: Target) -> None:
    """A sync decorator around an async function, as SDKs have them, returns a coroutine when a loop is running."""
    wraps = target.kind is Kind.FUNCTION and hasattr(target.fn, "__wrapped__")
    if wraps and inspect.iscoroutinefunction(inspect.unwrap(target.fn)):
        target.defers = CoroutineType


class AnySite(Site):
    """For `policy.call` and `policy.acall`: the callable is the first argument."""

    def __init__(self, declared: Plan, kind: Kind) -> None:
        super().__init__(declared, Target(operator.call, kind))

    def check(self, plan: Plan) -> None:
        pass

    def bind(self, plan: Plan) -> None:
        self._follow(plan, self.mode is BLOCKING and bool(plan.async_options))

    def start(self, args: Args, kwargs: Kwargs, scope: Scope | None = None) -> Run:
        if not (args and callable(args[0])):
            raise TypeError("the first argument must be the function to call")
        plan, target = self.plan, Target(args[0], Kind.COROUTINE if self.mode is AWAITING else None)
        if plan.pending is not None:
            return Site(self.declared, target).start(args[1:], kwargs, scope)
        plan.check(target.kind)
        if plan.guards or plan.durable:
            foresee(target)
        return Run(plan, target, args[1:], kwargs, self.mode, scope)


def _any_streams(kwargs: Kwargs) -> bool:
    for value in kwargs.values():
        if type(value) not in inert and has_stream(value):
            return True
    return FILES in kwargs


def _is_success(value: Any) -> bool:
    return (status_of(value) or 0) < 400 and not is_deferred(value)


# The two wrappers below are twins. Sharing their lines would take a call, which is a fifth of their whole cost.


def wrap_function(site: Site) -> Callable[..., Any]:
    fn = site.target.fn

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if site.careful or ambient.careful or (kwargs and _any_streams(kwargs)):
            return dispatch(site.start(args, kwargs))
        for value in args:
            if type(value) not in inert and has_stream(value):
                return dispatch(site.start(args, kwargs))
        started = monotonic()
        ticket = scope = None
        if site.extras or ambient.tracking:
            if (gate := site.gate) is not None and (site.target.defers or (ticket := gate.enter(started)) is None):
                return dispatch(site.start(args, kwargs))
            if site.max_time or ambient.tracking:
                scope = Scope()
                scope.parent, scope.live = active.get(), True
                if site.max_time:
                    scope.deadline = started + site.max_time
                token = active.set(scope)
        try:
            value = fn(*args, **kwargs) if kwargs else fn(*args)
        except BaseException as error:
            if not (run := site.take_over(args, kwargs, scope, started, ticket)).catch(error):
                raise
        else:
            try:
                fine = type(value) in plain or (
                    type(value) in ordinary
                    and (not hasattr(value, "headers") or (getattr(value, "status_code", 0) or value.status) < 400)
                )
            except Exception:
                fine = False
            if fine or _is_success(value):
                if ticket is not None:
                    gate.succeeded(ticket, started)  # type: ignore[union-attr]
                if scope is not None:
                    scope.parent, scope.live = None, False
                return value
            run = site.take_over(args, kwargs, scope, started, ticket, value)
            value = None
        finally:
            if scope is not None:
                active.reset(token)
        return hand_over(run) if is_deferred(run.value) else drive(run)

    return wrapper


def wrap_coroutine(site: Site) -> Callable[..., Any]:
    fn = site.target.fn

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        if site.careful or ambient.careful or (kwargs and _any_streams(kwargs)):
            return await drive_async(site.start(args, kwargs))
        for value in args:
            if type(value) not in inert and has_stream(value):
                return await drive_async(site.start(args, kwargs))
        started = monotonic()
        ticket = scope = None
        if site.extras or ambient.tracking:
            if (gate := site.gate) is not None and (ticket := gate.enter(started)) is None:
                return await drive_async(site.start(args, kwargs))
            if site.max_time or ambient.tracking:
                scope = Scope()
                scope.parent, scope.live = active.get(), True
                if site.max_time:
                    scope.deadline = started + site.max_time
                token = active.set(scope)
        try:
            value = fn(*args, **kwargs) if kwargs else fn(*args)
            if type(value) is CoroutineType or inspect.isawaitable(value):
                value = await value
        except BaseException as error:
            value = None
            if not (run := site.take_over(args, kwargs, scope, started, ticket)).catch(error):
                raise
        else:
            try:
                fine = not hasattr(value, "headers") or (getattr(value, "status_code", 0) or value.status) < 400
            except Exception:
                fine = False
            if fine or (status_of(value) or 0) < 400:
                if ticket is not None:
                    gate.succeeded(ticket, started)  # type: ignore[union-attr]
                if scope is not None:
                    scope.parent, scope.live = None, False
                return value
            run = site.take_over(args, kwargs, scope, started, ticket, value)
            value = None
        finally:
            if scope is not None:
                try:
                    active.reset(token)
                except ValueError:  # the collector is closing this coroutine, from another context
                    pass
        # This frame does the waiting itself: two more under it would add a fifth to what each waiting call holds.
        while await run.advance(sleep=False):
            try:
                await (run.mode.sleep(run.clock, run.wait) if run.phase is RESTED else attempt_async(run))
            except BaseException as error:
                run.abandon(error)
                raise
        return run.outcome()

    return wrapper
