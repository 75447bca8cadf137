"""The pending queue, which keeps each call until it succeeds."""

import builtins
import functools
import math
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

from .. import _validate
from .._callables.parameters import Args, Kwargs
from .._callables.target import Target
from .._errors import RetryPolicyError
from .._runtime.ambient import ambient
from .._runtime.clock import Clock
from .._runtime.logs import logger, printable
from .._runtime.names import full_name
from .._runtime.waiting import AWAITING, BLOCKING, Mode
from .._storage import codec
from .._storage.store import KEEP, Change, Store
from .ids import Ids
from .leases import RecordSet
from .records import LOOK, Event, Move, Record, inner_records
from .replay import READ_AHEAD, Replay
from .senders import Sender, Senders, summary
from .view import PendingCall, Replayed, Selection, log_death, view

Omitted = Mapping[str, Any] | Callable[[PendingCall], Mapping[str, Any]] | None

_DROP = Event("drop", {})
# A person has vouched for the call, so all that spoke against sending it is forgotten.
_NO_DOUBT = {"doubt": False, "busy": False, "inner": 0, "keyed": False}
_REQUEUE = Event(
    "requeue", {**_NO_DOUBT, "replays": 0, "excused": 0, "policy": None, "detail": None, "reason": "requeued"}
)

queues: weakref.WeakSet["PendingQueue"] = weakref.WeakSet()  # for the command line to find


class PendingQueue:
    """Record each call before its first attempt, and keep it until it succeeds.

    Args:
        store: Where the records are kept.
        name: Keeps several queues in one store apart.
        omit: Arguments that are not stored, such as `self`, a client or a token. `replay` is given them instead.
        max_replays: After this many replays that sent it, a call is dead.
        key_ttl: How long the server remembers keys. An older call is dead if a replay could double a keyed write.
        lease: How long after its process dies a call comes back.
    """

    def __init__(
        self,
        store: Store,
        *,
        name: str = "default",
        omit: str | Collection[str] = (),
        max_replays: int = 25,
        key_ttl: float | timedelta = 86400,
        lease: float | timedelta = 30,
    ) -> None:
        if not isinstance(omit, Collection):
            raise _validate.wrong_type("omit", "names of parameters", omit)
        self._records = RecordSet(store, "pending", name, lease)
        self._ids = Ids(store, name)
        self._omit = [_validate.text("each name in omit", name) for name in ([omit] if isinstance(omit, str) else omit)]
        self._max_replays = _validate.count("max_replays", max_replays)
        self._key_ttl = _validate.period("key_ttl", key_ttl)
        self._senders = Senders()
        self._clock: Clock | None = None  # the `clock` option of the policy that uses it
        queues.add(self)

    def replay(
        self,
        omitted: Omitted = None,
        *,
        limit: int | None = None,
        concurrency: int = 1,
        every: float | timedelta | None = None,
    ) -> Replayed:
        """Send the calls that are due, oldest first, each through its own policy and with its own key.

        Args:
            omitted: The omitted arguments by name, or a function from a `PendingCall` to them.
            limit: Send at most this many.
            concurrency: Send this many at once: sync functions in threads, and async ones in tasks.
            every: Do not return, but look again after each pause of this length, until interrupted.
        """
        return self._replay(omitted, limit, concurrency, every).run_blocking()

    async def areplay(
        self,
        omitted: Omitted = None,
        *,
        limit: int | None = None,
        concurrency: int = 1,
        every: float | timedelta | None = None,
    ) -> Replayed:
        """`replay`, for async code. Calls of sync functions are sent from threads."""
        return await self._replay(omitted, limit, concurrency, every).run(AWAITING)

    def list(
        self, *, reason: str | None = None, function: str | None = None, in_doubt: bool | None = None
    ) -> builtins.list[PendingCall]:
        """The records, dead ones too, oldest first. Iterating over the queue gives them all, lazily.

        Args:
            reason: Only those with this reason.
            function: Only those of this function, as `module:name` or just `name`.
            in_doubt: Only those that may have been applied, or only the others.
        """
        return [*filter(Selection(reason, function, in_doubt), self)]

    def __iter__(self) -> Iterator[PendingCall]:
        after = ""
        while page := self._records.store.scan(self._records.space, after, READ_AHEAD):
            for after, move in self._records.look([key for key, _ in page], self._now()).items():
                if move.state != "absent":
                    yield view(after, move)

    def requeue(
        self,
        id: str | None = None,
        *,
        reason: str | None = None,
        function: str | None = None,
        in_doubt: bool | None = None,
    ) -> int:
        """Make dead or parked calls due now, with their replays uncounted. You vouch that they are safe to send.

        Give one call's id, or select calls as for `list`. Returns how many were requeued.
        """
        selection = Selection(reason, function, in_doubt)
        if (id is None) == selection.is_everything:
            raise TypeError("requeue takes either an id, or any of reason, function and in_doubt")
        if id is None:
            return sum(self._requeue_if(call.id, selection) for call in filter(selection, self))
        self._by_hand(id, _REQUEUE)
        return 1

    def drop(self, id: str) -> None:
        """Delete a call for good. Inner calls that were parked with it become dead."""
        if (seen := self._find(id, LOOK)).state != "running":
            for inner in inner_records(seen.record):
                self._supersede(BLOCKING, inner, "its outer call was dropped").result()
        self._ids.follow(_clean(id), BLOCKING, self._by_hand(id, _DROP))

    def __len__(self) -> int:
        """The number of calls still to be sent. Dead ones don't count."""
        return self._records.store.count(self._records.space)

    def _now(self) -> Clock:
        return self._clock or ambient.clock

    def _send(self, id: str, event: Event) -> Move:
        return self._records.send(BLOCKING, id, self._records.step(event), self._now()).result()

    def _find(self, id: str, event: Event) -> Move:
        if (move := self._send(_clean(id), event)).state == "absent":
            raise KeyError(f"no record has the id {id!r}")
        return move

    def _get(self, id: str) -> PendingCall:
        return view(id, self._find(id, LOOK))

    def _by_hand(self, id: str, event: Event) -> Move:
        if not (move := self._find(id, event)).moved:
            problem = "is damaged, and can only be dropped" if move.state == "damaged" else "is being sent now"
            raise RetryPolicyError(f"the record {id} {problem}")
        return move

    def _supersede(self, mode: Mode, id: str, why: str) -> Future[Move]:
        step = self._records.step(Event("supersede", {"reason": "superseded", "detail": why, "busy": False}))
        future = self._records.send(mode, id, step, self._now())
        future.add_done_callback(functools.partial(_log_if_moved, id))
        return future

    def _requeue_if(self, id: str, selection: Selection) -> bool:
        """In one step, as a replay may have put the call in doubt since it was listed."""

        def step(value: str | None, now: float) -> tuple[Change, Move]:
            _, seen = self._records.step(LOOK)(value, now)
            return self._records.step(_REQUEUE)(value, now) if selection(view(id, seen)) else (KEEP, seen)

        return self._records.send(BLOCKING, id, step, self._now()).result().moved

    def _replay(self, omitted: Omitted, limit: int | None, concurrency: int, every: object) -> Replay:
        if not (omitted is None or callable(omitted) or isinstance(omitted, Mapping)):
            raise _validate.wrong_type("omitted", "a dict of arguments, or a function that returns one", omitted)
        return Replay(
            self._records,
            self._now(),
            self._senders,
            supply=omitted if callable(omitted) else lambda _: omitted or {},
            max_replays=self._max_replays,
            limit=math.inf if limit is None else _validate.count("limit", limit),
            concurrency=_validate.count("concurrency", concurrency, high=100_000),
            every=None if every is None else _validate.period("every", every),
        )

    def _register(self, target: Target, plan: Any, resend: Callable[..., Any]) -> None:
        if self._omit and not self._senders.of(full_name(target.fn, ":")):
            import difflib

            stored = target.parameters.named.difference(self._omit)
            for unknown in set(self._omit) - target.parameters.named:
                for near in difflib.get_close_matches(unknown, stored, 1, 0.8):
                    logger.warning("omit names %r, but %s takes %r, which will be stored", unknown, target.name, near)
        self._senders.add(Sender(target, summary(plan), resend))
        self._clock = plan.clock

    def _describe(self, target: Target, args: Args, kwargs: Kwargs) -> Record:
        """The record of a call. Refuses arguments that would not come back as they are."""
        given, encoder, stored = target.parameters.given(args, kwargs), codec.Encoder(), {}
        for name, value in given.items():
            try:
                if name not in self._omit:
                    stored[name] = encoder.encode(value)
            except (TypeError, ValueError) as error:
                raise type(error)(
                    f"pending can't store the argument {name!r}: {error}; "
                    f"pass plain data, or use PendingQueue(omit={name!r}) and give it to replay"
                ) from None
        return {
            "function": full_name(target.fn, ":"),
            "arguments": {"$": "dict", "v": [*map(list, stored.items())]} if "$" in stored else stored,
            "omitted": [name for name in self._omit if name in given],
        }

    def __repr__(self) -> str:
        return f"PendingQueue({self._records.store!r}, name={self._records.name!r})"


def _log_if_moved(id: str, future: Future[Move]) -> None:
    if future.exception() is None and (move := future.result()).moved:
        log_death(id, move.record)


def _clean(id: object) -> str:
    return printable(_validate.text("id", id).strip().lower())
