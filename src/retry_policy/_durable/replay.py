"""One pass over a pending queue."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import copy_context
from typing import Any, NamedTuple

from .. import _scope
from .._callables.parameters import Args, Kwargs
from .._callables.target import Target
from .._runtime import interrupts, loops
from .._runtime.clock import Clock
from .._runtime.logs import logger, printable
from .._runtime.names import loaded_module, module_name
from .._runtime.waiting import Mode
from .._storage.codec import Changed
from .leases import Lease, RecordSet
from .records import Move
from .view import PendingCall, Replayed, view

PAGE = 500


class Sender(NamedTuple):
    """A function that has been decorated with a queue, and how to send one of its records."""

    target: Target
    resend: Callable[[Args, Kwargs, Lease], Any]


class _NotHere(Exception):
    """Another process may be able to send this record."""


class _Unusable(Exception):
    """No process can send this record as it is. The arguments are the reason and the detail."""


class Replay:
    """Claims each record that is due, sends it, and counts how that went."""

    def __init__(
        self,
        record_set: RecordSet,
        clock: Clock,
        senders: Mapping[str, Sender],
        supply: Callable[[PendingCall], Mapping[str, Any]],
        limit: float,
        max_replays: int,
    ) -> None:
        self.record_set, self.clock, self.senders = record_set, clock, senders
        self.supply, self.limit, self.max_replays = supply, limit, max_replays
        self.counts = Replayed()
        self.told: set[str] = set()
        self.stack = ExitStack()

    async def run(self, mode: Mode) -> Replayed:
        store, space, counts = self.record_set.store, self.record_set.space, self.counts
        ask = functools.partial(mode.offload, store._submit)
        # Calls that are parked meanwhile must not keep the pass going for ever.
        limit, key = min(self.limit, await ask(lambda: store.count(space))), ""
        with self.stack:
            while limit and (page := await ask(functools.partial(store.scan, space, key, PAGE))):
                now = await ask(lambda: self.record_set.now(self.clock))
                for key, due in page:
                    if due <= now and counts.sent + counts.parked + counts.dead < limit:
                        move = await ask(functools.partial(self.record_set.send, key, "look", self.clock))
                        if move.state in ("due", "abandoned", "damaged"):
                            await self._one(mode, key, move)
                if counts.sent + counts.parked + counts.dead >= limit:
                    break
        return counts

    async def _one(self, mode: Mode, key: str, seen: Move) -> None:
        lease, send, problem = Lease(self.record_set, key, self.clock), None, None
        try:
            send = await self._prepare(mode, lease, seen) if seen.record else None
        except _Unusable as unusable:
            problem = unusable.args
        except _NotHere as why:
            self.counts.skipped += 1
            if str(why) not in self.told:
                self.told.add(str(why))
                logger.warning("replay skips %s", printable(str(why)))
            return

        submit = self.record_set.store._submit
        uncounted = {"busy": False, "replays": seen.record.get("replays", 0)}
        move = await mode.offload(submit, lambda: lease.take("claim"), lambda _: lease.end("park", **uncounted))
        if move is None or not (move.moved or move.state == "damaged"):
            return  # another worker was quicker
        if move.moved and lease.record["replays"] > self.max_replays:  # its senders keep dying
            problem = problem or ("max_replays", None)
        if move.moved and problem:
            fields = {"reason": problem[0], "detail": problem[1], "replays": lease.record["replays"] - 1}
            await mode.offload(submit, lambda: lease.end("bury", **fields))
        elif move.moved and send:
            await self._send(mode, *send)

        ending = lease.ending[0] if lease.ending else "bury"
        self.counts.sent += ending == "clear"
        self.counts.parked += ending == "park"
        if ending == "bury":
            self.counts.dead += 1
            reason = lease.ending[2]["reason"] if lease.ending else "damaged"
            logger.error("the pending call %s is set aside as dead: %s", printable(key), reason)

    async def _send(self, mode: Mode, is_async: bool, send: Callable[[], Any]) -> None:
        # A replayed call is nobody's inner call, wherever replay is called from.
        token = _scope.active.set(None)
        try:
            if is_async and mode.is_async:
                await send()
            elif is_async:
                self._runner.run(send(), context=copy_context())
            else:
                await mode.offload(lambda job: self._thread.submit(job), functools.partial(copy_context().run, send))
        except Exception as error:  # the record says how it went
            interrupts.do_not_swallow(error)
        finally:
            _scope.active.reset(token)

    @functools.cached_property
    def _runner(self) -> Any:
        """One loop for the whole pass, as an async function's client may be bound to it."""
        import asyncio

        return self.stack.enter_context(asyncio.Runner())

    @functools.cached_property
    def _thread(self) -> Any:
        from concurrent.futures import ThreadPoolExecutor

        self.stack.callback((pool := ThreadPoolExecutor(1, "retry_policy-replay")).shutdown, wait=False)
        return pool

    async def _prepare(self, mode: Mode, lease: Lease, seen: Move) -> tuple[bool, Callable[[], Any]]:
        call = view(lease.key, seen)
        target, resend = self._sender(call.function)
        is_async = target.is_awaited
        if is_async and not mode.is_async and loops.current():
            raise TypeError("replay can't send an async function's calls from inside an event loop: await areplay")
        try:
            values, omitted = call.arguments, [str(name) for name in seen.record["omitted"]]
            if not isinstance(call.key, str):
                raise ValueError
        except Changed as error:
            if loaded_module(error.module) is None and _importable(error.module):
                raise _NotHere(f"{call.function}: the module {error.module} is not imported") from None
            raise _Unusable("signature", str(error)) from None
        except Exception:
            raise _Unusable("damaged", "it can't be decoded") from None
        try:
            supplied = dict(await mode.resolve(self.supply(call)) or {}) if omitted else {}
        except Exception as error:
            interrupts.do_not_swallow(error)
            raise _NotHere(f"{call.function}: the function given as omitted raised {type(error).__name__}") from None
        if missing := [name for name in omitted if name not in supplied]:
            raise _NotHere(f"{call.function}: give it the omitted {', '.join(missing)}")
        try:
            args, kwargs = target.parameters.spread(values | {name: supplied[name] for name in omitted})
        except TypeError as error:
            raise _Unusable("signature", str(error)) from None
        return is_async, lambda: resend(args, kwargs, lease)

    def _sender(self, function: str) -> Sender:
        name, _, qualified = function.partition(":")
        if sender := self.senders.get(function):
            return sender
        module = loaded_module(name)
        if module and (sender := self.senders.get(f"{module_name(module.__name__)}:{qualified}")):
            return sender
        if module is None and _importable(name):
            raise _NotHere(f"{function}: its module is not imported")
        raise _Unusable("unknown_function", "no function of this name is decorated with this queue")


def _importable(name: str) -> bool:
    """Look only at the first package that is not loaded: finding anything below it would run its code."""
    parts = name.split(".")
    first = next(n for i in range(len(parts)) if (n := ".".join(parts[: i + 1])) not in sys.modules or n == name)
    try:
        return importlib.util.find_spec(first) is not None
    except (ImportError, ValueError):
        return False
