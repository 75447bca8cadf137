"""The store on a Redis server."""

import encodings.idna  # noqa: F401  # the first connection would import it, and a child forked just then would hang
import math
import re
from datetime import timedelta
from typing import Any
from urllib.parse import quote, urlsplit

from .. import _validate
from .._errors import StoreError
from .._runtime import forks
from .._runtime.names import full_name
from .._storage.store import FORMAT, KEEP, Space
from .._storage.swapping import Answer, Swap, SwappingStore

# KEYS: the rows, and then their two indexes if they have any. ARGV, for each row: the expected value, the action, the
# new value, its life in ms, its due time, and its name in the indexes. The reply is the time, and then the place of
# each row that was not swapped, with what it holds or, in a list, the server's error.
#
# A full server refuses a script's first write only if that could take memory. New rows come first, and are refused.
# Other rows begin with PERSIST, so that a full queue can still be claimed, and drained.
_SWAP = """
local time, rows = redis.call('TIME'), #ARGV / 6
local reply, names, dues = {time[1] * 1000000 + time[2]}, KEYS[rows + 1], KEYS[rows + 2]
for row = 1, rows do
  local expected, action, value, life, due, name = unpack(ARGV, row * 6 - 5, row * 6)
  local key = KEYS[row]
  local held, problem = redis.call('GET', key) or '', nil
  if held ~= expected then
    problem = held
  elseif action == 'set' then
    if held ~= '' then redis.call('PERSIST', key) end
    local done = life == '0' and redis.pcall('SET', key, value) or redis.pcall('SET', key, value, 'PX', life)
    if done.err then
      problem = {done.err}
    elseif names then
      redis.call('ZADD', names, 0, name); redis.call('ZADD', dues, due, name)
    end
  elseif action == 'delete' then
    redis.call('DEL', key)
    if names then redis.call('ZREM', names, name); redis.call('ZREM', dues, name) end
  end
  if problem then reply[#reply + 1] = {row - 1, problem} end
end
return reply
"""
_SCAN = """
local found = {}
for _, key in ipairs(redis.call('ZRANGEBYLEX', KEYS[1], '(' .. ARGV[1], '+', 'LIMIT', 0, ARGV[2])) do
  found[#found + 1] = {key, redis.call('ZSCORE', KEYS[2], key) or '0'}
end
return found
"""


class RedisStore(SwappingStore):
    """A Redis or Valkey server that many machines share. Needs the `redis` extra.

    Args:
        url: A `redis://`, `rediss://`, `valkey://`, `valkeys://` or `unix://` URL. Or your own sync redis-py client,
            which may be a cluster's or a Sentinel's.
        prefix: The start of every key.
        timeout: How long to wait for the server. Your own client keeps its own socket timeouts.
    """

    def __init__(self, url: str | Any, *, prefix: str = "retry_policy", timeout: float | timedelta = 5) -> None:
        try:
            import redis
        except ImportError as error:
            raise ImportError("RedisStore needs redis-py: install retry-policy with the `redis` extra") from error

        super().__init__(timeout)
        self._prefix = quote(_validate.text("prefix", prefix), safe=":")
        self._errors = (redis.RedisError, redis.exceptions.RedisClusterException, OSError)
        self._owned = isinstance(url, str)
        self._is_cluster = isinstance(url, redis.RedisCluster)
        if not isinstance(url, str | redis.Redis | redis.RedisCluster):
            raise TypeError(f"url must be a URL or a sync redis-py client, not {full_name(type(url))}")
        self._client: Any = self._client_for(url) if isinstance(url, str) else url
        self.address = self._printable_address()
        self._swap_script, self._scan_script = map(self._client.register_script, (_SWAP, _SCAN))

    def _client_for(self, url: str) -> Any:
        import redis

        url = re.sub(r"^\w+:", lambda scheme: scheme[0].lower().replace("valkey", "redis"), url.strip())
        try:
            if "@" in url and "@" not in urlsplit(url).netloc:
                raise ValueError  # part of the password would be taken for the host, and printed
            client = redis.Redis.from_url(url, socket_timeout=self._timeout, socket_connect_timeout=self._timeout)
            pool = client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # does not connect, but knows the URL's options
        except (ValueError, TypeError):
            raise ValueError(
                "url must look like redis://[user:password@]host:port/db, with the password percent-encoded, "
                "and only options that redis-py knows"
            ) from None
        return client

    def _printable_address(self) -> str:
        if self._is_cluster:
            return "redis://cluster/0"
        where = self._client.get_connection_kwargs()
        if service := getattr(self._client.connection_pool, "service_name", None):
            return f"redis+sentinel://{service}/{where.get('db', 0)}"
        server = where.get("path") or f"{where.get('host', 'localhost')}:{where.get('port', 6379)}"
        return f"redis://{server}/{where.get('db', 0)}"

    def _swap(self, space: Space, swaps: list[Swap]) -> tuple[float, list[Answer]]:
        base = self._base(space)
        ordered = sorted(swaps, key=lambda swap: swap.expected != "" or swap.change is None)
        keys = [f"{base}:row:{swap.key}" for swap in ordered]
        if self._is_cluster and not space.indexed:  # each row is in a slot of its own
            pipeline = self._client.pipeline()
            for key, swap in zip(keys, ordered, strict=True):
                pipeline.execute_command("EVAL", _SWAP, 1, key, *_arguments(swap))
            replies = self._send(pipeline.execute)
        else:
            arguments = [argument for swap in ordered for argument in _arguments(swap)]
            replies = [self._send(self._swap_script, keys + self._indexes(space), arguments)]
        answers = {
            ordered[first + place].key: self._answer(problem)
            for first, reply in enumerate(replies)
            for place, problem in reply[1:]
        }
        return replies[0][0] / 1e6, [answers.get(swap.key) for swap in swaps]

    def _answer(self, problem: Any) -> Answer:
        return StoreError(f"{self!r} can't be used: {_text(problem[0])}") if type(problem) is list else _text(problem)

    def _ask_the_time(self) -> float:
        """And make sure of the format on the way."""
        now, *problems = self._send(self._swap_script, [f"{self._prefix}:format"], ["", "set", FORMAT, 0, "", ""])
        for _, problem in problems:
            if isinstance(version := self._answer(problem), StoreError):
                raise version
            if not (version and version.isdecimal()):
                raise StoreError(f"{self!r} holds another program's keys under the prefix {self._prefix!r}")
            self._check_format(int(version))
        return float(now / 1e6)

    def scan(self, space: Space, after: str, limit: int) -> list[tuple[str, float]]:
        self.now()
        found = self._send(self._scan_script, self._indexes(space), [after, limit])
        return [(_text(key), float(due)) for key, due in found]

    def count(self, space: Space) -> int:
        self.now()
        return int(self._send(self._client.zcount, self._indexes(space)[1], "-inf", "(+inf"))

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
            with forks.this_thread.lock:  # redis-py has locks that a child would find taken
                return command(*args)
        except self._errors as error:
            raise StoreError(f"{self!r} can't be used: {type(error).__name__}: {error}") from error


def _arguments(swap: Swap) -> list[bytes]:
    if (row := swap.change) is None or row is KEEP:
        action = ["keep" if row is KEEP else "delete", "", "", ""]
    else:
        action = ["set", row.value, str(math.ceil((row.ttl or 0) * 1000)), repr(row.due)]
    return [part.encode(errors="surrogateescape") for part in (swap.expected, *action, swap.key)]


def _text(raw: bytes | str) -> str:
    return raw.decode(errors="surrogateescape") if isinstance(raw, bytes) else raw
