"""Sending the calls of a pending queue that are due."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .. import _scope
from .._callables.target import by_instance
from .._errors import StoreError
from .._runtime import interrupts, loops, threads
from .._runtime.clock import Clock
from .._runtime.logs import logger, printable
from .._runtime.tasks import Tasks
from .._runtime.waiting import AWAITING, BLOCKING, Mode, complete
from .._storage.codec import Changed
from .leases import Lease, RecordSet
from .records import Move, Record
from .senders import NotHere, Senders, name_here
from .view import PendingCall, Replayed, log_death, view

T = TypeVar("T")

_PAGE = 500  # keys
READ_AHEAD = 50  # records
_UNKNOWN_FUNCTION = (
    "no function of this name is decorated with this queue; import its module, and if it is only ever passed to a "
    "policy's call or map, write policy(function) once"
)


class Taken(Exception):
    """Another worker was quicker to claim the record."""


class _Damaged(Exception):
    """No process can send this record."""


@dataclass
class Replay:
    """Claims each record that is due, sends it, and counts how that went."""

    record_set: RecordSet
    clock: Clock
    senders: Senders
    supply: Callable[[PendingCall], Mapping[str, Any]]
    max_replays: int
    limit: float
    concurrency: int
    every: float | None
    counts: Replayed = field(default_factory=Replayed)
    _told: set[str] = field(default_factory=set)
    _stack: ExitStack = field(default_factory=ExitStack)
    _in_threads: set[Any] = field(default_factory=set)

    def run_blocking(self) -> Replayed:
        with self._stack:
            if self.concurrency == 1:
                return complete(self.run(BLOCKING))
            if loops.current():
                raise TypeError("replay can't send several calls at once from inside an event loop: await areplay")
            try:
                return self._runner.run(self.run(AWAITING))  # type: ignore[no-any-return]
            finally:
                for call in self._in_threads.copy():  # an interrupt does not reach these, so see them through
                    call.exception()

    async def run(self, mode: Mode) -> Replayed:
        while True:
            try:
                await self._one_pass(mode)
            except StoreError as error:
                if self.every is None:
                    raise
                logger.error("replay will try again in %g s: %s", self.every, error)
            if self.every is None or self._handled >= self.limit:
                return self.counts
            await mode.sleep(self.clock, self.every)

    @property
    def _handled(self) -> int:
        return self.counts.sent + self.counts.parked + self.counts.dead

    async def _one_pass(self, mode: Mode) -> None:
        store, space = self.record_set.store, self.record_set.space
        # Calls that are parked meanwhile must not keep the pass going for ever.
        limit = min(self.limit, self._handled + await self._ask(mode, store.count, space))
        after, tasks = "", Tasks()
        try:
            while self._handled < limit and (page := await self._ask(mode, store.scan, space, after, _PAGE)):
                after, now = page[-1][0], await self._ask(mode, self.record_set.now, self.clock)
                keys, seen = [key for key, due in page if due <= now], dict[str, Move]()
                for place, key in enumerate(keys):
                    seen = seen or await self._look(mode, keys[place : place + READ_AHEAD])
                    while tasks and (len(tasks) >= self.concurrency or self._handled + len(tasks) >= limit):
                        await tasks.one_ended()
                    if self._handled >= limit:
                        break
                    if self.concurrency == 1:
                        await self._one(mode, key, seen.pop(key))
                    else:
                        tasks.start(functools.partial(self._one, mode, key, seen.pop(key)))
            await tasks.all_ended()
        except StoreError:
            await tasks.all_ended(raising=False)  # cancelling them would put their calls in doubt
            raise
        finally:
            tasks.cancel()

    async def _ask(self, mode: Mode, question: Callable[..., T], *args: Any) -> T:
        if mode.may_block or self.record_set.store._is_instant:
            return question(*args)
        return await mode.result(threads.start(functools.partial(question, *args)))

    async def _look(self, mode: Mode, keys: list[str]) -> dict[str, Move]:
        return await self._ask(mode, self.record_set.look, keys, self.clock)

    async def _one(self, mode: Mode, key: str, seen: Move) -> None:
        lease = Lease(self.record_set, key, self.clock)
        lease.record = seen.record
        try:
            if seen.state == "damaged":
                raise _Damaged
            if seen.state not in ("due", "abandoned") or await self._is_left_to_an_outer_call(mode, seen.record):
                return
            if seen.state == "abandoned" and seen.record["replays"] >= self.max_replays:  # its senders keep dying
                await self._bury(mode, lease, "max_replays", None)
            else:
                await self._send(mode, lease, *await self._prepare(mode, lease, seen))
        except _Damaged:
            await self._bury(mode, lease, "damaged", "it can't be decoded")
        except NotHere as why:
            self._skip(f"{seen.record['function']}: {why}")
        if lease.was_taken and lease.ending:
            self.counts.sent += lease.ending.name == "clear"
            self.counts.parked += lease.ending.name in ("park", "give_back")
            self.counts.dead += lease.ending.name == "bury"

    async def _is_left_to_an_outer_call(self, mode: Mode, record: Record) -> bool:
        """The outer call will make this one again, unless it is stuck. Sending it now would run it twice."""
        if not isinstance(outer := record.get("outer", []), list):
            raise _Damaged
        if not outer:
            return False
        found = [move.record for move in (await self._look(mode, [*map(str, outer)])).values()]
        reasons = [each.get("reason") for each in found if each and each["state"] != "dead"]
        return bool(reasons) and "unverified" not in reasons

    def _skip(self, why: str) -> None:
        self.counts.skipped += 1
        if why not in self._told:
            self._told.add(why)
            logger.warning("replay skips %s", printable(why))

    async def _bury(self, mode: Mode, lease: Lease, reason: str, detail: str | None) -> None:
        fields = {"reason": reason, "detail": detail}
        claim = lease.send(mode, "claim", {"busy": False})
        await mode.result(lease.end(mode, "bury", **fields))
        if (move := claim.result()).moved or move.state == "damaged":
            self.counts.dead += 1
            log_death(lease.key, move.record | fields)

    async def _send(self, mode: Mode, lease: Lease, is_async: bool, send: Callable[[], Any]) -> None:
        # A replayed call is nobody's inner call, wherever replay is called from.
        token = _scope.active.set(None)
        try:
            if is_async and mode.is_async:
                await send()
            elif is_async:
                self._runner.run(send(), context=copy_context())
            elif mode.may_block:
                copy_context().run(send)
            else:
                self._in_threads.add(call := threads.start(functools.partial(copy_context().run, send)))
                call.add_done_callback(self._in_threads.discard)
                await mode.result(call)
        except Exception as error:  # once it has been claimed, the record says how it went
            interrupts.do_not_swallow(error)
            if not lease.was_taken and isinstance(error, StoreError):
                raise
            if not (lease.was_taken or isinstance(error, Taken)):
                raise NotHere(f"its policy raised {type(error).__name__} before the call could start") from None
        finally:
            _scope.active.reset(token)

    @functools.cached_property
    def _runner(self) -> Any:
        """One loop for the whole replay, as an async function's client may be bound to it."""
        import asyncio

        return self._stack.enter_context(asyncio.Runner())

    async def _prepare(self, mode: Mode, lease: Lease, seen: Move) -> tuple[bool, Callable[[], Any]]:
        """All that can stand in the way is found out before the record is claimed."""
        call = view(lease.key, seen)
        function = call.function if self.senders.of(call.function) else name_here(call.function)
        method, known = by_instance.get(function), self.senders.of(function)
        if not (target := known[-1].target if known else method and method.target):
            raise NotHere(_UNKNOWN_FUNCTION)
        values = await self._arguments(mode, call, seen.record)
        try:
            args, kwargs = target.parameters.spread(values)
            if method:
                method.bind(args)
        except TypeError as error:
            raise NotHere(f"the arguments don't fit ({error}); a release that takes them can send it") from None
        if not self.senders.of(function):
            raise NotHere(_UNKNOWN_FUNCTION)
        try:
            sender, idempotent = self.senders.for_record(function, seen.record.get("policy"))
        except (TypeError, KeyError, ValueError):
            raise _Damaged from None
        if sender.target.is_awaited and not mode.is_async and loops.current():
            raise TypeError("replay can't send an async function's calls from inside an event loop: await areplay")
        return sender.target.is_awaited, lambda: sender.resend(args, kwargs, lease, idempotent)

    async def _arguments(self, mode: Mode, call: PendingCall, record: Record) -> dict[str, Any]:
        try:
            values, omitted = call.arguments, [str(name) for name in record["omitted"]]
            if not isinstance(call.key, str):
                raise ValueError
        except Changed as error:
            raise NotHere(f"{error}; a release that has it can send the call") from None
        except Exception:
            raise _Damaged from None
        try:
            supplied = dict(await mode.resolve(self.supply(call)) or {}) if omitted else {}
        except Exception as error:
            interrupts.do_not_swallow(error)
            raise NotHere(f"the function given as omitted raised {type(error).__name__}") from None
        if missing := [name for name in omitted if name not in supplied]:
            raise NotHere(f"give it the omitted {', '.join(missing)}")
        return values | {name: supplied[name] for name in omitted}
