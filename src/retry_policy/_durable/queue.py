"""The pending queue, which keeps each call until it succeeds."""

import builtins
import math
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import timedelta
from functools import partial
from types import FunctionType
from typing import Any

from .. import _validate
from .._callables.parameters import Args, Kwargs
from .._callables.target import Target
from .._errors import RetryPolicyError
from .._runtime.ambient import ambient
from .._runtime.clock import Clock
from .._runtime.logs import logger, printable
from .._runtime.names import full_name
from .._runtime.waiting import AWAITING, BLOCKING, complete
from .._storage import codec
from .._storage.store import Store
from .leases import Lease, RecordSet
from .records import Move, Record
from .replay import PAGE, Replay, Sender
from .view import PendingCall, Replayed, view

Omitted = Mapping[str, Any] | Callable[[PendingCall], Mapping[str, Any]] | None

queues: weakref.WeakSet["PendingQueue"] = weakref.WeakSet()  # for the command line to find


class PendingQueue:
    """Record each call before its first attempt, and keep it until it succeeds.

    Args:
        store: Where the records are kept.
        name: Keeps several queues in one store apart.
        omit: Arguments that are not stored, such as `self`, a client or a token. `replay` is given them instead.
        max_replays: After this many replays that sent it, a call is dead.
        key_ttl: How long the server remembers keys. An older call whose outcome is unknown is dead.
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
        self._omit = [_validate.text("each name in omit", name) for name in ([omit] if isinstance(omit, str) else omit)]
        self._max_replays = _validate.count("max_replays", max_replays)
        self._key_ttl = _validate.period("key_ttl", key_ttl)
        self._senders: dict[str, Sender] = {}
        self._clock: Clock | None = None  # the `clock` option of the policy that uses it
        self._last_id = 0
        self._id_lock = threading.RLock()
        queues.add(self)

    def replay(self, omitted: Omitted = None, *, limit: int | None = None) -> Replayed:
        """Send the calls that are due, oldest first, each through its own policy and with its own key.

        Args:
            omitted: The omitted arguments by name, or a function from a `PendingCall` to them.
            limit: Send at most this many.
        """
        return complete(self._replay(omitted, limit).run(BLOCKING))

    async def areplay(self, omitted: Omitted = None, *, limit: int | None = None) -> Replayed:
        """`replay`, for async code. Calls of sync functions are sent from a thread."""
        return await self._replay(omitted, limit).run(AWAITING)

    def list(self) -> builtins.list[PendingCall]:
        """All records, dead ones too, oldest first. Iterating over the queue gives the same, lazily."""
        return [call for call in self]  # noqa: C416 - list(self) would count the records first

    def __iter__(self) -> Iterator[PendingCall]:
        after = ""
        while page := self._records.store.scan(self._records.space, after, PAGE):
            for after, _ in page:
                if (move := self._send(after, "look")).state != "absent":
                    yield view(after, move)

    def requeue(self, id: str) -> None:
        """Make a dead or parked call due now, with its replays uncounted. You vouch that it is safe to send."""
        self._by_hand(id, "requeue", replays=0, doubt=False, busy=False, reason="requeued", detail=None)

    def drop(self, id: str) -> None:
        """Delete a call for good."""
        self._by_hand(id, "drop")

    def __len__(self) -> int:
        """The number of calls still to be sent. Dead ones don't count."""
        return self._records.store.count(self._records.space)

    def _now(self) -> Clock:
        return self._clock or ambient.clock

    def _send(self, id: str, event: str, **fields: Any) -> Move:
        return self._records.send(id, event, self._now(), **fields)

    def _find(self, id: str, event: str, **fields: Any) -> Move:
        move = self._send(printable(_validate.text("id", id).strip().lower()), event, **fields)
        if move.state == "absent":
            raise KeyError(f"no record has the id {id!r}")
        return move

    def _get(self, id: str) -> PendingCall:
        return view(id, self._find(id, "look"))

    def _by_hand(self, id: str, event: str, **fields: Any) -> None:
        if not (move := self._find(id, event, **fields)).moved:
            problem = "is damaged, and can only be dropped" if move.state == "damaged" else "is being sent now"
            raise RetryPolicyError(f"the record {id} {problem}")

    def _replay(self, omitted: Omitted, limit: int | None) -> Replay:
        if not (omitted is None or callable(omitted) or isinstance(omitted, Mapping)):
            raise _validate.wrong_type("omitted", "a dict of arguments, or a function that returns one", omitted)
        most = math.inf if limit is None else _validate.count("limit", limit)
        supply = omitted if callable(omitted) else lambda _: omitted or {}
        return Replay(self._records, self._now(), self._senders, supply, most, self._max_replays)

    def _check(self, target: Target) -> None:
        """A record names its function, so that name must stand for one thing only."""
        fn, name = target.fn, full_name(target.fn, ":")
        if isinstance(fn, partial) or name.endswith("<lambda>"):
            raise TypeError("pending needs a named function, as a replay can't find a lambda or a partial again")
        old = self._senders[name].target.fn if name in self._senders else fn
        if old != fn and (
            type(fn) is not FunctionType or (fn.__closure__ and fn.__code__ is getattr(old, "__code__", 0))
        ):
            raise TypeError(
                f"pending already has another {target.name}, and a replay could not tell the two apart: "
                "decorate the function where it is defined, and pass what differs as arguments"
            )

    def _register(self, target: Target, resend: Callable[[Args, Kwargs, Lease], Any], clock: Clock | None) -> None:
        if (name := full_name(target.fn, ":")) not in self._senders and self._omit:
            import difflib

            stored = target.parameters.named.difference(self._omit)
            for unknown in set(self._omit) - target.parameters.named:
                for near in difflib.get_close_matches(unknown, stored, 1, 0.8):
                    logger.warning("omit names %r, but %s takes %r, which will be stored", unknown, target.name, near)
        self._senders[name] = Sender(target, resend)
        self._clock = clock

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

    def _start(self, lease: Lease, record: Record) -> None:
        now = self._records.now(lease.clock)
        with self._id_lock:
            self._last_id = max(self._last_id + 1, int(now * 1e6))
            lease.key = f"{self._last_id:014x}{os.urandom(5).hex()}"
        lease.take("start", **record)

    def __repr__(self) -> str:
        return f"PendingQueue({self._records.store!r}, name={self._records.name!r})"
