"""Test code that retries, without waiting."""

from ._clock import FakeClock
from ._doubles import FakeResponse, no_retries
from ._inject import LOST_REPLY, inject

__all__ = ["LOST_REPLY", "FakeClock", "FakeResponse", "inject", "no_retries"]
