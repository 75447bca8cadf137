"""Places to share state and to keep calls."""

from ._memory import MemoryStore
from ._redis import RedisStore
from ._sqlite import SQLiteStore

__all__ = ["MemoryStore", "RedisStore", "SQLiteStore"]
