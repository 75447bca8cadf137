import math
import os
import threading
import time
from datetime import timedelta
from typing import Any
from urllib.parse import quote, urlsplit

from .. import _validate
from .._errors import StoreError
from .._runtime.names import full_name
from .._storage.store import FORMAT, KEEP, Space, Step, Store, T

# Algorithms stay in Python, so all that the server does is compare and set. It answers with its time, and with what
# it holds if that is not what we expected. KEYS: the row, and its two indexes if it has any.
# ARGV: the expected value, the action, the new value, its life in ms, its due time, its name in the indexes.
_SWAP = """
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local held = redis.call('GET', KEYS[1]) or ''
if held ~= ARGV[1] then return {now, held} end
if ARGV[2] == 'set' then
  if KEYS[2] then redis.call('ZADD', KEYS[2], 0, ARGV[6]); redis.call('ZADD', KEYS[3], ARGV[5], ARGV[6]) end
  if ARGV[4] == '0' then redis.call('SET', KEYS[1], ARGV[3]) else redis.call('SET', KEYS[1], ARGV[3], 'PX', ARGV[4]) end
elseif ARGV[2] == 'delete' then
  redis.call('DEL', KEYS[1])
  if KEYS[2] then redis.call('ZREM', KEYS[2], ARGV[3]); redis.call('ZREM', KEYS[3], ARGV[3]) end
end
return now
"""
_SCAN = """
local found = {}
for _, key in ipairs(redis.call('ZRANGEBYLEX', KEYS[1], '(' .. ARGV[1], '+', 'LIMIT', 0, ARGV[2])) do
  found[#found + 1] = {key, redis.call('ZSCORE', KEYS[2], key) or '0'}
end
return found
"""
_TIME_IS_FRESH = 5.0  # seconds for which the server's last word on the time is carried forward
_REMEMBERED_ROWS, _REMEMBERED_SIZE = 1024, 16384


class RedisStore(Store):
    """A Redis or Valkey server that many machines share. Needs the `redis` extra.

    Args:
        url: A `redis://`, `rediss://` or `unix://` URL, or your own sync redis-py client (a cluster client too).
        prefix: The start of every key.
        timeout: How long to wait for the server. Your own client keeps its own socket timeouts.
    """

    def __init__(self, url: str | Any, *, prefix: str = "retry_policy", timeout: float | timedelta = 5) -> None:
        try:
            import redis
        except ImportError as error:
            raise ImportError("RedisStore needs redis-py: install retry-policy with the `redis` extra") from error

        self._prefix = quote(_validate.text("prefix", prefix), safe=":")
        self._timeout = _validate.period("timeout", timeout)
        self._errors = (redis.RedisError, redis.exceptions.RedisClusterException, OSError)
        self._owned = isinstance(url, str)
        self._client: Any = url
        if isinstance(url, str):
            try:
                if "@" in url and "@" not in urlsplit(url).netloc:
                    raise ValueError  # part of the password would be taken for the host, and printed
                timeouts: Any = {"socket_timeout": self._timeout, "socket_connect_timeout": self._timeout}
                self._client = redis.Redis.from_url(url.strip(), **timeouts)
                pool = self._client.connection_pool
                pool.connection_class(**pool.connection_kwargs)  # does not connect, but knows the URL's options
            except (ValueError, TypeError):
                raise ValueError(
                    "url must look like redis://[user:password@]host:port/db, with the password percent-encoded, "
                    "and only options that redis-py knows"
                ) from None
        elif not isinstance(url, redis.Redis | redis.RedisCluster):
            raise TypeError(f"url must be a URL or a sync redis-py client, not {full_name(type(url))}")
        where = self._client.get_connection_kwargs()
        server = where.get("path") or f"{where.get('host', 'localhost')}:{where.get('port', 6379)}"
        self.address = f"redis://{'cluster' if isinstance(url, redis.RedisCluster) else server}/{where.get('db', 0)}"
        self._swap, self._scan = map(self._client.register_script, (_SWAP, _SCAN))
        self._seen: dict[str, str] = {}
        self._time = (-math.inf, 0.0)  # our monotonic time, and the server's time then
        self._queues: dict[int, threading.Lock] = {}

    def update(self, space: Space, key: str, step: Step[T]) -> T:
        keys = [f"{self._base(space)}:row:{key}", *self._indexes(space)]
        # Guess that the row is as we last saw it: without rivals, one round trip is enough.
        done = self._try(keys, key, step)
        give_up = time.monotonic() + self._timeout
        while not done:
            with self._queues.setdefault(os.getpid(), threading.Lock()):  # our threads race others, not each other
                done = self._try(keys, key, step)
            if not done and time.monotonic() > give_up:
                raise StoreError(f"{self!r} is too busy: one row kept changing for {self._timeout:g} s")
        return done[0]

    def _try(self, keys: list[str], key: str, step: Step[T]) -> tuple[T] | None:
        held = self._seen.get(keys[0], "")
        for known in (False, True):
            row, result = step(held or None, self.now())
            if row is KEEP and known:
                return (result,)
            if row is KEEP:
                after, action = held, ["keep"]
            elif row is None:
                after, action = "", ["delete", key]
            else:
                after, action = row.value, ["set", row.value, str(math.ceil((row.ttl or 0) * 1000))]
                action += [repr(row.due), key] if keys[1:] else []
            reply = self._send(self._swap, keys, [part.encode(errors="surrogateescape") for part in (held, *action)])
            swapped = isinstance(reply, int)
            self._time = time.monotonic(), (reply if swapped else reply[0]) / 1e6
            held = after if swapped else _text(reply[1])
            self._remember(keys[0], held)
            if swapped:
                return (result,)
        return None

    def _remember(self, name: str, value: str) -> None:
        if len(self._seen) >= _REMEMBERED_ROWS:
            self._seen = {}
        if 0 < len(value) <= _REMEMBERED_SIZE:
            self._seen[name] = value
        else:
            self._seen.pop(name, None)

    def scan(self, space: Space, after: str, limit: int) -> list[tuple[str, float]]:
        self.now()
        return [(_text(key), float(due)) for key, due in self._send(self._scan, self._indexes(space), [after, limit])]

    def count(self, space: Space) -> int:
        self.now()
        return int(self._send(self._client.zcount, self._indexes(space)[1], "-inf", "(+inf"))

    def now(self) -> float:
        """The server's time, so that the hosts' clocks need not agree."""
        if time.monotonic() - self._time[0] > _TIME_IS_FRESH:
            reply = self._send(self._swap, [f"{self._prefix}:format"], ["", "set", FORMAT, 0])
            if not isinstance(reply, int):
                if not (version := _text(reply[1])).isdecimal():
                    raise StoreError(f"{self!r} holds another program's keys under the prefix {self._prefix!r}")
                self._check_format(int(version))
                reply = reply[0]
            self._time = time.monotonic(), reply / 1e6
        ours, theirs = self._time
        return theirs + (time.monotonic() - ours)

    def close(self) -> None:
        if self._owned:
            self._client.close()

    def _base(self, space: Space) -> str:
        # The braces put a row in its indexes' cluster slot. Other rows spread over the whole cluster.
        name = quote(space.name, safe="/")
        return f"{self._prefix}:{{{name}}}" if space.indexed else f"{self._prefix}:{name}"

    def _indexes(self, space: Space) -> list[str]:
        return [f"{self._base(space)}:keys", f"{self._base(space)}:due"] if space.indexed else []

    def _send(self, command: Any, *args: object) -> Any:
        try:
            return command(*args)
        except self._errors as error:
            raise StoreError(f"{self!r} can't be used: {type(error).__name__}: {error}") from error


def _text(raw: bytes | str) -> str:
    return raw.decode(errors="surrogateescape") if isinstance(raw, bytes) else raw
