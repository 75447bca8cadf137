"""Places to share state and to keep calls, and what it takes to write another."""

from .._storage.store import KEEP, Row, Space, Store
from ._memory import MemoryStore
from ._postgres import PostgresStore
from ._redis import RedisStore
from ._sqlite import SQLiteStore

__all__ = ["KEEP", "MemoryStore", "PostgresStore", "RedisStore", "Row", "SQLiteStore", "Space", "Store"]
