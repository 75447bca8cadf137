"""redis-py."""

from collections.abc import Sequence
from typing import Any

from .. import probe
from ..family import CONFLICT, FINAL, UNSENT, WRAPPER, ErrorKind, Frames, functions, variables
from ..request import Request
from ..services import Service
from ..verdict import LOST

_READS = """
    GET MGET GETRANGE STRLEN EXISTS TYPE TTL PTTL KEYS SCAN DBSIZE PING INFO TIME HGET HMGET HGETALL HEXISTS HKEYS HVALS
    HLEN HSCAN LINDEX LLEN LRANGE SCARD SISMEMBER SMEMBERS SSCAN SINTER SUNION SDIFF ZCARD ZCOUNT ZRANGE ZRANGEBYSCORE
    ZREVRANGE ZRANK ZREVRANK ZSCORE ZSCAN XLEN XRANGE XREVRANGE XREAD GETBIT BITCOUNT PFCOUNT JSON.GET FT.SEARCH
"""


class Redis(Service):
    """Its `ConnectionError` and `TimeoutError` are not the built-in ones."""

    packages = ("redis", "valkey")
    client_classes = ("Redis", "RedisCluster")
    errors = {
        WRAPPER: "ConnectionError TimeoutError",
        UNSENT: "BusyLoadingError MaxConnectionsError MaxClientsReachedError ReadOnlyError "
        "TryAgainError ClusterDownError",
        FINAL: "AuthenticationError AuthorizationError",
    }
    connecting = frozenset({"get_connection"})
    reading = frozenset({"get_message", "listen"})

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        if type(error).__name__ == "WatchError":  # it also stands for a connection that broke, perhaps after EXEC
            return CONFLICT if str(error).startswith("Watched variable changed") else WRAPPER
        return by_class

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        super().describe(request, errors, frames)
        # Its own retries may have sent the command before, and a pipeline's other commands may have gone through.
        retried = any(names.get("failures", 0) > 1 for names in variables(frames, self) if "do" in names)
        if request.known_effect is None and (retried or "_execute_pipeline" in functions(frames)):
            request.known_effect = LOST

    def is_read(self, errors: Sequence[BaseException], frames: Frames) -> bool:
        sent = [frame.f_locals.get("args") for _, frame in frames if frame.f_code.co_name == "execute_command"]
        commands = [probe.as_text(args[0]).upper() for args in sent if args]
        return super().is_read(errors, frames) or (bool(commands) and set(commands) <= set(_READS.split()))
